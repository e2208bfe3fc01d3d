"""Who waits for a layer's call: torch's hooks, which end a fused run, and ``explain``."""

from collections.abc import Callable, Sequence

from torch import nn
from torch.nn.modules import module as torch_module

# The attributes of a module that hold the hooks of its calls.
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

# A watcher owns one global forward hook and one pre-hook, which do not count.
watchers: list[Callable[[Sequence[nn.Module], int], None]] = []


def tell_watchers(modules: Sequence[nn.Module], depth: int) -> None:
    """Announces that the next call computes ``modules``, as ``depth`` layers."""
    for watcher in tuple(watchers):
        watcher(modules, depth)


def has_global_hooks() -> bool:
    if not torch_module._has_any_global_hook():
        return False
    forward = torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks
    return has_backward_hooks(()) or max(map(len, forward)) > len(watchers)


def has_hooks(module: nn.Module) -> object:
    """Truthy if calling ``module`` does more than its class's ``forward``, global hooks aside."""
    state = module.__dict__
    return (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state
    )


def has_backward_hooks(modules: Sequence[nn.Module]) -> bool:
    """True if there is a global one, or one on any of ``modules``."""
    return bool(
        torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
        or any(module._backward_hooks or module._backward_pre_hooks for module in modules)
    )
