"""The drop-in for torchrl's MultiAgentConvNet."""

from functools import wraps
from typing import Any

from torch import Tensor, nn
from torchrl import modules
from torchrl.modules.models.utils import SquashDims

from marlx._modules import has_hooks
from marlx._stacking import LayerPlan, chain_of_children, team_wide_plan
from marlx.torchrl._net import FusedNet

# What torchrl's SquashDims does to images.
_FLATTEN = nn.Flatten(-3)


class FusedConvNet(FusedNet):
    """``FusedNet`` for ``MultiAgentConvNet`` and its subclasses."""

    def _plan(self) -> LayerPlan | None:
        net = self._empty_net
        is_plain = type(net).forward is modules.ConvNet.forward and not has_hooks(net)
        chain = convnet_chain(net) if is_plain else None
        return team_wide_plan(chain, self._tensors(), self.share_params)

    def _compute(self, x: Tensor, in_dim: int | None, out_dim: int) -> Tensor:
        # torch's convolutions take one batch axis, so torchrl's ConvNet makes one of several.
        batch = x.shape[: -3 if self.share_params else out_dim]
        if len(batch) <= 1:
            return super()._compute(x, in_dim, out_dim)
        y = super()._compute(x.flatten(0, len(batch) - 1), in_dim and 1, 1)
        return y.unflatten(0, batch)


class MultiAgentConvNet(modules.MultiAgentConvNet, FusedConvNet):
    """``torchrl.modules.MultiAgentConvNet``, faster: ``[*B,A,C,H,W] -> [*B,A,F]``.

    It has the same arguments, attributes and ``state_dict``, and from the same seed the same
    weights. It adds ``agent(i)`` and ``load_agent(i, module)``, and its ``apply`` visits an
    ordinary network per agent.
    """

    @wraps(modules.MultiAgentConvNet.__init__, assigned=("__annotations__",))  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._adopt()


def convnet_chain(net: nn.Module) -> Any:
    """The layers of torchrl's ConvNet for a plan, or None unless it ends by flattening."""
    last: Any = list(net._modules.values())[-1]
    flattens = type(last) is SquashDims and last.ndims_in == 3 and not has_hooks(last)
    return chain_of_children(net, last=_FLATTEN) if flattens else None
