"""Kernel calls whose layers are fixed, so that the extension parses them only once."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from marlx._ops import launch, network_slots, routing
from marlx._ops.autograd import LEAST_STAGED_INPUT
from marlx._ops.extension import MAX_ELEMENTS
from marlx._ops.kernel import Kernel
from marlx._ops.mlp import MLP_KERNEL, activity_flags, run_mlp
from marlx._ops.network import ROWS, Layer, Network, needs_whole_batch
from marlx._ops.network_call import NetworkCall
from marlx._ops.network_kernel import NETWORK_KERNEL
from marlx._ops.slots import MLP_DATA_SLOTS, Settings, encode_mlp
from marlx._ops.team import PLAIN, Team


class PreparedCall:
    """A call with all arguments but the data. It refers to the parameters, not their values."""

    def __init__(self) -> None:
        self._native: Any = None
        self._was_called = False

    def __call__(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def shortcut(self, x: Any) -> Tensor | None:
        """The result, if the extension can give it in one step; else None.

        It takes only an x with the agents and features of an earlier call, so a caller that checked
        that one need not check again.
        """
        native = self._native
        return native.forward(x) if native is not None and routing.is_plain_inference() else None

    def _prepare(self, kernel: Kernel, tensors: list[Any], settings: Settings) -> None:
        # Weights that a loss swaps in are used once, and not worth preparing.
        is_repeated, self._was_called = self._was_called, True
        if not is_repeated or (self._native is not None and self._native.is_current()):
            return
        x = tensors[0]
        if x.is_cpu and routing.choose(tensors) is routing.DIRECT:
            # A large common input may run as several calls, which the general way decides.
            most_elements = LEAST_STAGED_INPUT if x.shape[-2] == 1 else MAX_ELEMENTS
            self._native = launch.prepare(kernel, tensors, settings, most_elements)


class PreparedLayers(PreparedCall):
    """`_ops.mlp`."""

    def __init__(
        self, layers: Sequence[Layer[Tensor]], team: Team = PLAIN, unstacked: bool = False
    ) -> None:
        super().__init__()
        x: Any = None  # each call brings its own
        tensors, self._settings = encode_mlp(x, None, layers, team)
        self._parameters = tensors[MLP_DATA_SLOTS:]
        self._unstacked = unstacked

    def __call__(self, x: Tensor, active: Tensor | None = None) -> Tensor:
        is_inference = active is None and routing.is_plain_inference()
        if is_inference and self._native is not None:
            y = self._native.forward(x)
            if y is not None:
                return y
        tensors = [x, activity_flags(active), *self._parameters]
        y = run_mlp(tensors, self._settings, self._unstacked)[0]
        if is_inference:
            self._prepare(MLP_KERNEL, tensors, self._settings)
        return y


class PreparedNetwork(PreparedCall):
    """A `NetworkCall` with one input and one output."""

    def __init__(self, network: Network[Tensor], unstacked: bool = False) -> None:
        super().__init__()
        numbered, self._parameters = network.numbered()
        call = self._call = NetworkCall(numbered, unstacked)
        is_training = call.is_random or any(needs_whole_batch(s) for s, _ in network.operations)
        self._is_one_step = call.layout == ROWS and not is_training

    def __call__(self, x: Tensor) -> Tensor:
        if (y := self.shortcut(x)) is not None:
            return y
        (y,) = self._call([x], self._parameters)
        is_inference = self._is_one_step and routing.is_plain_inference()
        if is_inference and self._call.suits_kernel([x], self._parameters):
            tensors = network_slots.encode_tensors([x], None, self._parameters)
            self._prepare(NETWORK_KERNEL, tensors, self._call.settings)
        return y


def prepare(network: Network[Tensor], unstacked: bool = False) -> PreparedCall:
    layers = network.as_layers()
    if layers is None:
        return PreparedNetwork(network, unstacked)
    return PreparedLayers(layers, unstacked=unstacked)
