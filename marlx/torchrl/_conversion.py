"""Converts a multi-agent network of torchrl's, or of the user's, by changing its class."""

from collections.abc import Callable
from functools import cache
from typing import Any, Self

from torch import nn
from torchrl import modules
from torchrl.modules import MultiAgentNetBase

from marlx.nn._template import KERNEL_CLASSES
from marlx.torchrl._convnet import FusedConvNet, MultiAgentConvNet
from marlx.torchrl._mlp import MultiAgentMLP
from marlx.torchrl._net import FusedNet

_TORCH_CLASSES: dict[type, type] = {ours: theirs for theirs, ours in KERNEL_CLASSES.items()}
_DROP_INS = {modules.MultiAgentMLP: MultiAgentMLP, modules.MultiAgentConvNet: MultiAgentConvNet}
# A subclass that has one of these names of its own would replace a part of FusedNet by accident.
_ADDED_NAMES = {name for name in dir(FusedNet) if not name.endswith("__")} - {
    *dir(MultiAgentNetBase)
}


class _UsersNet(FusedNet):
    """Also brings shared weights to the kernels where the network's ``forward`` is the user's."""

    def _adopt(self) -> None:
        super()._adopt()
        if self.share_params:
            for layer in self._empty_net.modules():
                layer.__class__ = KERNEL_CLASSES.get(type(layer), type(layer))

    def apply(self, fn: Callable[[nn.Module], Any]) -> Self:
        return super().apply(lambda layer: fn(_as_torchs(layer)))

    def _copy_agent(self, i: int) -> nn.Module:
        return super()._copy_agent(i).apply(_as_torchs)  # type: ignore[arg-type]


def _as_torchs(layer: nn.Module) -> nn.Module:
    layer.__class__ = _TORCH_CLASSES.get(type(layer), type(layer))
    return layer


def convert(net: Any) -> None:
    """Does nothing to any other module, nor to a network that computes in its own way."""
    if not isinstance(net, MultiAgentNetBase) or isinstance(net, FusedNet):
        return
    kind: Any = type(net)
    if (
        kind.forward is MultiAgentNetBase.forward
        and kind.vmap_func_module is MultiAgentNetBase.vmap_func_module
        and "forward" not in vars(net)
        and _ADDED_NAMES.isdisjoint(dir(net))
    ):
        net.__class__ = _DROP_INS.get(kind) or _fused_subclass(kind)
        net._adopt()


@cache
def _fused_subclass(kind: type) -> type[nn.Module]:
    def reduce(net: nn.Module, protocol: int) -> Any:  # pickle cannot find this class by name
        return _new_fused, (kind,), net.__getstate__()

    mixin = FusedConvNet if issubclass(kind, modules.MultiAgentConvNet) else _UsersNet
    # The user's class comes first, so that its methods stay in force.
    return type(kind.__name__, (kind, mixin), {"__reduce_ex__": reduce})


def _new_fused(kind: type) -> nn.Module:
    return object.__new__(_fused_subclass(kind))
