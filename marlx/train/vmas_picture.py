"""Draws a VMAS world with Pillow. VMAS's own viewer needs OpenGL and a display."""

from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from vmas.simulator.core import Box, Sphere

SIDE = 480  # pixels
_OVERSAMPLING = 2  # Pillow does not smooth edges
_MARGIN = 1.2


def draw_world(world: Any) -> np.ndarray:
    """The shapes of the first environment's landmarks and agents, as `[SIDE, SIDE, 3]`."""
    side = SIDE * _OVERSAMPLING
    spread = [float(agent.state.pos[0].abs().max()) for agent in world.agents]
    scale = side / (2 * _MARGIN * max(1, world.x_semidim or 0, world.y_semidim or 0, *spread))
    image = Image.new("RGB", (side, side), "white")
    pen = ImageDraw.Draw(image, "RGBA")
    for entity in world.entities:
        if entity.is_rendering[0]:
            _draw_entity(pen, entity, side / 2, scale)
    return np.asarray(image.reduce(_OVERSAMPLING))


def _draw_entity(pen: ImageDraw.ImageDraw, entity: Any, middle: float, scale: float) -> None:
    color = np.asarray(entity.color.cpu() if hasattr(entity.color, "cpu") else entity.color)
    red, green, blue = (int(255 * part) for part in np.atleast_2d(color)[0, :3])
    fill, shape = (red, green, blue, 180), entity.shape
    # Points are complex numbers, and the picture's y axis points down.
    centre = complex(*entity.state.pos[0].tolist()).conjugate() * scale + complex(middle, middle)
    along = np.exp(-1j * float(entity.state.rot[0])) * scale / 2
    if isinstance(shape, Sphere):
        pen.circle((centre.real, centre.imag), shape.radius * scale, fill, "black", 2)
        return
    is_box = isinstance(shape, Box)
    signs = ((1, 1), (1, -1), (-1, -1), (-1, 1)) if is_box else ((1, 0), (-1, 0))
    points = [centre + along * complex(x * shape.length, y * shape.width) for x, y in signs]
    corners = [(point.real, point.imag) for point in points]
    if is_box:
        pen.polygon(corners, fill, "black", 2)
    else:
        pen.line(corners, (red, green, blue), 5)
