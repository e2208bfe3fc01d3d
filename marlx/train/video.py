"""Records episodes as a GIF, or through ffmpeg in any other format. It needs no display."""

import io
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import nn
from torchrl.envs import EnvBase

from marlx.train import storage
from marlx.train.errors import RunError, UsageError
from marlx.train.evaluation import episode_returns

FRAMES_PER_SECOND = 20
MOST_FRAMES = 5000  # they are held in memory
_BY_FFMPEG = (".mp4", ".webm", ".mkv", ".mov")


def check_video(path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix not in (".gif", *_BY_FFMPEG):
        raise UsageError(f"--video must end in one of .gif, {', '.join(_BY_FFMPEG)}, got {path}")
    if suffix != ".gif" and shutil.which("ffmpeg") is None:
        raise UsageError(f"a {suffix} video needs ffmpeg on PATH: install it, or name a .gif file")
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no directory {path.parent}")


def record(policy: nn.Module, env: EnvBase, episodes: int, path: Path) -> int:
    """Plays `episodes` in turn in `env`, a batch of one. Returns the number of frames."""
    frames: list[Image.Image] = []

    def take_frame() -> None:
        if len(frames) < MOST_FRAMES:
            frames.append(_picture_of(env))

    for _ in range(episodes):
        episode_returns(policy, env, take_frame)
    storage.write(path, _gif(frames) if path.suffix.lower() == ".gif" else _film(frames, path))
    return len(frames)


def _picture_of(env: Any) -> Image.Image:
    pixels = np.asarray(env.render() if hasattr(env, "render") else None)
    if pixels.ndim != 3 or pixels.shape[-1] not in (3, 4) or pixels.dtype != np.uint8:
        raise UsageError("--video needs an environment whose render() returns uint8 [H, W, 3]")
    return Image.fromarray(pixels).convert("RGB")


def _gif(frames: list[Image.Image]) -> bytes:
    file = io.BytesIO()
    timing = {"duration": 1000 // FRAMES_PER_SECOND, "loop": 0}
    frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], **timing)
    return file.getvalue()


def _film(frames: list[Image.Image], path: Path) -> bytes:
    width, height = frames[0].size
    source = f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {FRAMES_PER_SECOND} -i -"
    # Players expect this pixel format, which needs even sides.
    coding = "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -pix_fmt yuv420p"
    with tempfile.TemporaryDirectory() as directory:
        film = Path(directory, f"film{path.suffix}")
        command = ["ffmpeg", "-v", "error", *source.split(), *coding.split(), str(film)]
        pixels = b"".join(frame.tobytes() for frame in frames)
        done = subprocess.run(command, input=pixels, capture_output=True)
        if done.returncode:
            raise RunError(f"ffmpeg cannot write {path}: {done.stderr.decode(errors='replace')}")
        return film.read_bytes()
