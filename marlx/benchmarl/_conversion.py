"""Converts the networks inside BenchMARL's models by changing their classes."""

from typing import Any

from benchmarl.models import Model, gru, lstm
from torch import Tensor, nn
from torchrl.modules import MLP

from marlx.benchmarl._time_loops import GRU, LSTM, MultiAgentGRU, MultiAgentLSTM
from marlx.nn._sequence import children_of, plan_of, run_unstacked
from marlx.torchrl import _conversion as torchrl_conversion
from marlx.torchrl._dotted_names import expose_branches

_FUSED_CLASSES = {
    lstm.LSTM: LSTM,
    lstm.MultiAgentLSTM: MultiAgentLSTM,
    gru.GRU: GRU,
    gru.MultiAgentGRU: MultiAgentGRU,
}


class FusedMLP(MLP):
    """One of the ordinary MLPs that a model keeps in a list when its input has no agent axis."""

    def forward(self, x: Tensor) -> Tensor:
        return run_unstacked(plan_of(children_of(self, None)), x)


def convert(module: Any) -> None:
    """Converts ``module`` itself if it is one of BenchMARL's, but not the teams inside it."""
    if type(module) in _FUSED_CLASSES:
        module.__class__ = _FUSED_CLASSES[type(module)]
        if "params" in module._modules:
            expose_branches(module.params)
        # A real module: torchrl's losses look for one when they choose vmap's randomness.
        if module.dropout:
            module.between_layers = nn.Dropout(module.dropout).train(module.training)
    elif isinstance(module, Model) and type(module._modules.get("mlp")) is nn.ModuleList:
        for net in module.mlp:
            if type(net) is MLP and not net._reshape_out:
                net.__class__ = FusedMLP


def convert_model(model: Model) -> None:
    for module in list(model.modules()):
        convert(module)
        torchrl_conversion.convert(module)
