"""The kernels as torch operations. Nothing outside this package imports the extension."""

from marlx._ops.activations import IDENTITY, Activation, activation_named, activation_of
from marlx._ops.cells import GRU, LSTM, Cell
from marlx._ops.extension import BUILD, fingerprint, fma_burst, info
from marlx._ops.mlp import MAX_LAYERS, FixedLayers, Layer, mlp
from marlx._ops.observation import Call, observe, report
from marlx._ops.recurrent import recurrent
from marlx._ops.registration import UNDISPATCHED
from marlx._ops.team import PLAIN, Team

__all__ = [
    "BUILD",
    "GRU",
    "IDENTITY",
    "LSTM",
    "MAX_LAYERS",
    "PLAIN",
    "UNDISPATCHED",
    "Activation",
    "Call",
    "Cell",
    "FixedLayers",
    "Layer",
    "Team",
    "activation_named",
    "activation_of",
    "fingerprint",
    "fma_burst",
    "info",
    "mlp",
    "observe",
    "recurrent",
    "report",
]
