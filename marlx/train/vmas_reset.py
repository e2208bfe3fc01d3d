"""Starts new episodes in many of a VMAS simulator's environments at once.

VMAS resets all environments or one, and resetting one costs nearly as much as resetting all. So
this resets all, and then gives the others their state back.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

# The scenarios whose episodes can end early, and which keep all that they draw and change in
# tensors with a row for each environment. A test shows for each that the other environments go on
# unchanged, and that the new episodes are VMAS's own.
SEPARABLE_SCENARIOS = (
    *("balance", "buzz_wire", "dispersion", "dropout", "navigation"),
    *("reverse_transport", "transport"),
)


def reset_together(simulator: Any, chosen: Tensor) -> None:
    """Resets the environments where `chosen`, a mask `[n_envs]`, is set."""
    slots = _batched_tensors(simulator, len(chosen), set())
    before = [(holder, key, holder[key].clone()) for holder, key in slots]
    simulator.reset(return_observations=False)
    for holder, key, old in before:
        new = holder[key]
        holder[key] = torch.where(chosen.view(-1, *[1] * (old.ndim - 1)), new, old)


def _batched_tensors(root: Any, n_envs: int, seen: set[int]) -> Iterator[tuple[Any, Any]]:
    """Where VMAS's objects keep tensors `[n_envs, ...]`, as a dict or list and the key in it."""
    holder = root if callable(root) else getattr(root, "__dict__", root)
    if not isinstance(holder, dict | list) or id(holder) in seen:
        return
    seen.add(id(holder))
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if not isinstance(value, Tensor):
            yield from _batched_tensors(value, n_envs, seen)
        elif value.shape[:1] == (n_envs,):
            yield holder, key
