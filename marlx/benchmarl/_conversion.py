"""Converts the networks inside BenchMARL's models by changing their classes."""

from collections.abc import Iterable
from typing import Any

from benchmarl.models import Model, deepsets, gru, lstm
from torch import Tensor, nn
from torchrl.modules import MLP, ConvNet

from marlx._stacking import chain_of_children, team_wide_plan
from marlx.benchmarl._time_loops import GRU, LSTM, MultiAgentGRU, MultiAgentLSTM
from marlx.torchrl import convert as convert_torchrl
from marlx.torchrl import convnet_chain, expose_branches

_FUSED_CLASSES = {
    lstm.LSTM: LSTM,
    lstm.MultiAgentLSTM: MultiAgentLSTM,
    gru.GRU: GRU,
    gru.MultiAgentGRU: MultiAgentGRU,
}


class FusedMLP(MLP):
    """One of the ordinary MLPs that some models keep for each agent."""

    def forward(self, x: Tensor) -> Tensor:
        plan = team_wide_plan(chain_of_children(self), _weights_of(self), unstacked=True)
        return super().forward(x) if plan is None else plan.run_unstacked(x)


class FusedConvNet(ConvNet):
    """One of the ordinary CNNs that a model keeps for each agent, where they see a global image."""

    def forward(self, x: Tensor) -> Tensor:
        plan = team_wide_plan(convnet_chain(self), _weights_of(self), unstacked=True)
        if plan is None or x.ndim < 4:
            return super().forward(x)
        return plan.run_unstacked(x.flatten(0, -4)).unflatten(0, x.shape[:-3])


def _weights_of(net: nn.Module) -> dict[str, Tensor]:
    """A loss swaps them for plain attributes."""
    names = [(key, name) for key in net._modules for name in ("weight", "bias")]
    found = {f"{key}.{name}": getattr(net._modules[key], name, None) for key, name in names}
    return {name: tensor for name, tensor in found.items() if tensor is not None}


class AgentsOwnDeepsets(deepsets._DeepsetsNet):
    """BenchMARL gives each agent's network all the agents' sets, and keeps only its own result."""

    agent: int

    def forward(self, sets: Tensor, extra: Tensor | None) -> Tensor:
        own_extra = None if extra is None else extra.select(-2, self.agent)
        y = super().forward(sets.select(-3, self.agent), own_extra)
        return y.unsqueeze(-2).expand(*sets.shape[:-2], -1)


def convert(module: Any) -> bool:
    """Converts ``module`` itself, not the teams inside it. Says whether it runs on the kernels."""
    if type(module) in _FUSED_CLASSES:
        module.__class__ = _FUSED_CLASSES[type(module)]
        if "params" in module._modules:
            expose_branches(module.params)
        # A real module: torchrl's losses look for one when they choose vmap's randomness.
        if module.dropout:
            module.between_layers = nn.Dropout(module.dropout).train(module.training)
    elif type(module) in (deepsets._DeepsetsNet, AgentsOwnDeepsets):
        _convert_nets([module.local_nn, module.global_nn])
    elif getattr(type(module), "_forward", None) is deepsets.Deepsets._forward:
        own = () if module.share_params else module._modules.get("local_deepsets", ())
        for agent, net in enumerate(own):
            if type(net) is deepsets._DeepsetsNet:
                net.__class__, net.agent = AgentsOwnDeepsets, agent
    for name in ("mlp", "cnn") if isinstance(module, Model) else ():
        if type(module._modules.get(name)) is nn.ModuleList:
            _convert_nets(module._modules[name])
    return isinstance(module, (FusedMLP, FusedConvNet, *_FUSED_CLASSES.values()))


def _convert_nets(nets: Iterable[nn.Module]) -> None:
    for net in nets:
        if type(net) is MLP and not net._reshape_out:
            net.__class__ = FusedMLP
        elif type(net) is ConvNet:
            net.__class__ = FusedConvNet


def convert_model(model: Model) -> None:
    for module in list(model.modules()):
        convert(module)
        convert_torchrl(module)
