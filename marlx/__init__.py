"""Fused per-agent MLP, LSTM and GRU kernels for multi-agent RL in PyTorch."""

from importlib import import_module
from pkgutil import extend_path
from types import ModuleType

# A checkout shadows the installed package but has no compiled module: look in both.
__path__ = extend_path(__path__, __name__)

from marlx import functional, nn
from marlx._accelerate import accelerate
from marlx._capture import capture
from marlx._explain import explain
from marlx._ops import VERSION, info
from marlx._optim import clip_grad_norm_per_agent_, scale_agent_steps
from marlx._stacking import stack

__version__: str = VERSION

__all__ = [
    "accelerate",
    "capture",
    "clip_grad_norm_per_agent_",
    "explain",
    "functional",
    "info",
    "nn",
    "scale_agent_steps",
    "stack",
]


def __getattr__(name: str) -> ModuleType:
    # The adapters import their packages, which are slow to load or not installed.
    if name in ("benchmarl", "torchrl"):
        return import_module(f"marlx.{name}")
    raise AttributeError(f"module 'marlx' has no attribute {name!r}")
