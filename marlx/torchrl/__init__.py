"""Modules for torchrl: drop-ins for its multi-agent networks, and recurrent policies."""

# The names outside __all__ are for marlx.accelerate, marlx.explain and marlx.benchmarl.
from marlx.torchrl._conversion import convert  # noqa: F401
from marlx.torchrl._convnet import MultiAgentConvNet, convnet_chain  # noqa: F401
from marlx.torchrl._dotted_names import expose_branches  # noqa: F401
from marlx.torchrl._lazy import prepare_deepcopy  # noqa: F401
from marlx.torchrl._mlp import MultiAgentMLP
from marlx.torchrl._recurrent import MultiAgentGRUModule, MultiAgentLSTMModule
from marlx.torchrl._weight_sets import apply_per_set  # noqa: F401

__all__ = ["MultiAgentConvNet", "MultiAgentGRUModule", "MultiAgentLSTMModule", "MultiAgentMLP"]
