"""What a family of kernels provides, so that routing, autograd and vmap are written once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from marlx._ops.slots import Settings

Tensors = Sequence[Tensor | None]
Shape = tuple[int, ...]


RunKernel = Callable[["Kernel", Tensors, Settings], Sequence[Tensor]]


class Layout(NamedTuple):
    agents: int
    outputs: list[Shape]
    saved: int  # elements that forward keeps for backward


class Kernel(ABC):
    """A call's tensors come in the slots of slots.py: first the data, then the parameters.

    Data is [*B, ..., A or 1, features], with `x` in slot 0. Parameters are [S, ...], among
    them a weight [S, out, in]. For an ensemble of teams, all of them have one more leading axis.

    A single weight set may come without its axis. Only the direct route takes it so, since there
    a view of each parameter would cost more than a small kernel.
    """

    name: str
    data_slots: int
    x_axes: tuple[str, ...]  # those after the batch
    native_forward: Callable[..., list[Tensor]]
    native_backward: Callable[..., list[Tensor | None]]
    native_prepared: Callable[..., Any]  # only if calls without gradients can be prepared

    def first_weight(self, tensors: Tensors) -> Tensor | None:
        """It tells the number of weight sets."""
        return tensors[self.data_slots]

    def is_ensemble(self, tensors: Tensors) -> bool:
        return required(self.first_weight(tensors)).ndim == 4

    def with_set_axis(self, tensors: Tensors) -> Tensors:
        split, weight = self.data_slots, self.first_weight(tensors)
        if not isinstance(weight, Tensor) or weight.ndim != 2:
            return tensors
        parameters = [p.unsqueeze(0) if isinstance(p, Tensor) else p for p in tensors[split:]]
        return [*tensors[:split], *parameters]

    def run_in_stages(
        self, run: RunKernel, tensors: Tensors, settings: Settings, ensemble: bool
    ) -> Sequence[Tensor] | None:
        """The outputs from several calls of `run`, where those are quicker than one; else None."""
        return None

    def cuda_lacks(self, tensors: Tensors) -> bool:
        """Whether the CUDA kernels cannot take the call whole, so that it must run in stages."""
        return False

    def gradients_to_compute(
        self, needs: Sequence[bool], grads: Tensors, settings: Settings
    ) -> Sequence[bool]:
        """By slot, where autograd `needs` those and has `grads` for the outputs."""
        return needs

    @abstractmethod
    def layout(self, tensors: Tensors, settings: Settings, ensemble: bool) -> Layout:
        """Checks every argument, with errors that name it, and gives the results' sizes."""

    @abstractmethod
    def reference(self, tensors: Tensors, settings: Settings) -> list[Tensor]:
        """The outputs, in plain torch."""

    def output_features(self, tensors: Tensors) -> int:
        """Only for a family that takes teams with mixed sizes."""
        raise NotImplementedError

    @abstractmethod
    def describe(self, tensors: Tensors, settings: Settings) -> tuple[str, int]:
        """What `observe` reports: the kernel's name and its number of layers."""


def required(tensor: Tensor | None) -> Tensor:
    """A slot that the checks have shown to be filled."""
    assert tensor is not None
    return tensor
