"""Converts the networks inside BenchMARL's models by changing their classes."""

from collections.abc import Iterable
from typing import Any

from benchmarl.models import Model, deepsets, gru, lstm
from torch import Tensor, nn
from torchrl.modules import MLP

from marlx._stacking import chain_of_children, team_wide_plan
from marlx.benchmarl._time_loops import GRU, LSTM, MultiAgentGRU, MultiAgentLSTM
from marlx.torchrl import convert as convert_torchrl
from marlx.torchrl import expose_branches

_FUSED_CLASSES = {
    lstm.LSTM: LSTM,
    lstm.MultiAgentLSTM: MultiAgentLSTM,
    gru.GRU: GRU,
    gru.MultiAgentGRU: MultiAgentGRU,
}


class FusedMLP(MLP):
    """One of the ordinary MLPs that some models keep for each agent."""

    def forward(self, x: Tensor) -> Tensor:
        # A loss swaps the weights for plain attributes.
        names = [(key, name) for key in self._modules for name in ("weight", "bias")]
        found = {f"{key}.{name}": getattr(self._modules[key], name, None) for key, name in names}
        tensors = {name: tensor for name, tensor in found.items() if tensor is not None}
        plan = team_wide_plan(chain_of_children(self), tensors, unstacked=True)
        return super().forward(x) if plan is None else plan.run_unstacked(x)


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
    elif isinstance(module, Model) and type(module._modules.get("mlp")) is nn.ModuleList:
        _convert_mlps(module.mlp)
    elif type(module) in (deepsets._DeepsetsNet, AgentsOwnDeepsets):
        _convert_mlps([module.local_nn, module.global_nn])
    elif getattr(type(module), "_forward", None) is deepsets.Deepsets._forward:
        own = () if module.share_params else module._modules.get("local_deepsets", ())
        for agent, net in enumerate(own):
            if type(net) is deepsets._DeepsetsNet:
                net.__class__, net.agent = AgentsOwnDeepsets, agent
    return isinstance(module, (FusedMLP, *_FUSED_CLASSES.values()))


def _convert_mlps(nets: Iterable[nn.Module]) -> None:
    for net in nets:
        if type(net) is MLP and not net._reshape_out:
            net.__class__ = FusedMLP


def convert_model(model: Model) -> None:
    for module in list(model.modules()):
        convert(module)
        convert_torchrl(module)
