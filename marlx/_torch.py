"""Every private name of torch that marlx uses, each looked up once.

The names come in groups. If torch drops one, its whole group is None, marlx warns once, and the
group's users take a public way that gives the same results more slowly.

Not listed are the tables in which an ``nn.Module`` keeps its parameters, buffers, children and
hooks. Every pickled module holds those by name, so torch cannot drop them.
"""

import pkgutil
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

# The paths that have been looked up so far.
PRIVATE_NAMES: list[str] = []


def _look_up(consequence: str, **paths: str) -> Any:
    """The objects at ``paths`` under their short names, or None if one of them is missing."""
    found = SimpleNamespace()
    for name, path in paths.items():
        PRIVATE_NAMES.append(path)
        try:
            setattr(found, name, pkgutil.resolve_name(path))
        except (AttributeError, ImportError):
            warnings.warn(
                f"torch {torch.__version__} has no {path.replace(':', '.')}, so {consequence}. "
                "A newer marlx may know this torch.",
                stacklevel=2,
            )
            return None
    return found


# What is going on around a call.
context = _look_up(
    "marlx computes in plain torch, without its kernels",
    transforms_active="torch._C:_are_functorch_transforms_active",
    transforms="torch._C._functorch:get_interpreter_stack",
    vmap_transform="torch._C._functorch:TransformType.Vmap",
    dispatch_modes="torch._C:_len_torch_dispatch_stack",
    dispatch_mode_at="torch._C:_get_dispatch_stack_at",
    forward_ad="torch.autograd:forward_ad",
    forward_ad_level_at_import="torch.autograd.forward_ad:_current_level",
    is_legacy_batched="torch._C._functorch:is_legacy_batchedtensor",
    disabled_torch_function="torch._C:_disabled_torch_function_impl",
    FakeTensor="torch._subclasses.fake_tensor:FakeTensor",
    FunctionalTensor="torch._subclasses.functional_tensor:FunctionalTensor",
)

# The parts of torch.vmap. Using them directly is several times as quick as calling it.
vmap = _look_up(
    "calls under vmap take longer",
    enter="torch._C._functorch:_vmap_increment_nesting",
    leave="torch._C._functorch:_vmap_decrement_nesting",
    add_batch_dim="torch._C._functorch:_add_batch_dim",
    remove_batch_dim="torch._C._functorch:_remove_batch_dim",
    unwrap_batched="torch._C._functorch:_unwrap_batched",
    innermost="torch._functorch.pyfunctorch:retrieve_current_functorch_interpreter",
    suspended="torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack",
)

# What Inductor's generated code allocates with. It takes a third of new_empty's time.
allocator = _look_up(
    "small calls take longer",
    on_cpu="torch._C:_dynamo.guards._empty_strided_cpu",
    on_current_gpu="torch._C:_dynamo.guards._empty_strided_cuda",
)

_global_hooks = _look_up(
    "modules run layer by layer, in case there are global hooks",
    forward_pre="torch.nn.modules.module:_global_forward_pre_hooks",
    forward="torch.nn.modules.module:_global_forward_hooks",
    backward_pre="torch.nn.modules.module:_global_backward_pre_hooks",
    backward="torch.nn.modules.module:_global_backward_hooks",
)
# The dicts of the hooks that every module calls. If they are unknown, one that is never empty.
GLOBAL_HOOK_TABLES: tuple[dict[Any, Any], ...] = (
    tuple(vars(_global_hooks).values()) if _global_hooks else ({"unknown": None},)
)

_checkpointing = _look_up(
    "stacks of your own classes always run in a loop",
    saved_tensor_hooks="torch._C._autograd:_top_saved_tensors_default_hooks",
    graph_task="torch._C:_current_graph_task_id",
    is_forward_ad_enabled="torch._C:_is_fwd_grad_enabled",
)

# What an nn.Module has before its own constructor adds to it, and the hook tables among that.
MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
HOOK_TABLES = tuple(
    name for name, value in vars(nn.Module()).items() if "hook" in name and isinstance(value, dict)
)
TENSOR_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
CALL_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_pre_hooks",
    "_backward_hooks",
)


@cache
def graphs() -> Any:
    """For reading and editing Dynamo's graphs. Looked up at first use, as it is slow to import."""
    return context and _look_up(
        'backend="marlx" is not available, and stacks of your own classes run in a loop',
        is_batched="torch._C._functorch:is_batchedtensor",
        level_of="torch._C._functorch:maybe_get_level",
        batch_dim_of="torch._C._functorch:maybe_get_bdim",
        unwrapped="torch._C._functorch:get_unwrapped",
        # Dynamo records a tensordict's vmap with the first module's functions, and a tensor's
        # with the second's.
        functorch="torch._C:_functorch",
        predispatch="torch._functorch:predispatch",
        add_batch_dim="torch._functorch.predispatch:_add_batch_dim",
        remove_batch_dim="torch._functorch.predispatch:_remove_batch_dim",
        Inductor="torch:_TorchCompileInductorWrapper",
    )


@cache
def dynamo() -> Any:
    """For tracing one member of a stack. Looked up at first use, as it is slow to import."""
    return _look_up(
        "stacks of your own classes run in a loop",
        settings="torch._dynamo.config:patch",
        mark_dynamic="torch._dynamo:maybe_mark_dynamic",
        cache_entries="torch._dynamo.eval_frame:_debug_get_cache_entry_list",
        current_translator="torch._dynamo.symbolic_convert:InstructionTranslator.current_tx",
        modified_variables="torch._dynamo.side_effects:SideEffects._get_modified_vars",
        NewObject="torch._dynamo.variables.base:AttributeMutationNew",
        NewValue="torch._dynamo.variables.base:ValueMutationNew",
        Error="torch._dynamo.exc:TorchDynamoException",
    )


_CALL_WRITERS = "torch._inductor.codegen.custom_extern_kernel_codegen"


@cache
def recording() -> Any:
    """For `capture`. Looked up at first use, as it is slow to import."""
    return context and _look_up(
        "marlx.capture replays nothing",
        DispatchMode="torch.utils._python_dispatch:TorchDispatchMode",
        without_dispatch_modes="torch.utils._python_dispatch:_disable_current_modes",
        without_function_mode="torch.overrides:_pop_mode_temporarily",
        without_autocast="torch._C:_DisableAutocast",
        compile="torch._inductor:standalone_compile",
        call_writers=f"{_CALL_WRITERS}:CUSTOM_EXTERN_KERNEL_CODEGEN",
        CallWriter=f"{_CALL_WRITERS}:CustomCodegen",
    )


def current_recorder() -> Any:
    """The dispatch mode of `capture`, if it is the only one; else None."""
    mode = context.dispatch_mode_at(0) if context.dispatch_modes() == 1 else None
    return mode if hasattr(mode, "is_rehearsal") else None


@cache
def is_composite(operation: Any) -> bool:
    """Whether an operator is made of others, with no kernel of its own."""
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, operation.name())
    return has("CompositeImplicitAutograd") and not has("CPU")


def run_composite(operation: Any, args: Any, kwargs: Any) -> Any:
    return operation._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def schema_of(operation: Any) -> Any:
    return operation._schema


def has_global_hooks() -> bool:
    return any(len(table) > 0 for table in GLOBAL_HOOK_TABLES)


def forward_ad_active() -> bool:
    """Needs ``context``."""
    return context.forward_ad._current_level >= 0


def may_be_checkpointed() -> bool:
    """Whether backward may run this code again, or is doing so, and expects the very same steps."""
    if _checkpointing is None:
        return True
    # A reentrant checkpoint runs inside an autograd.Function, which turns forward mode off.
    in_function = not (_checkpointing.is_forward_ad_enabled() or torch.is_inference_mode_enabled())
    return (
        in_function
        or _checkpointing.saved_tensor_hooks(False) is not None
        or _checkpointing.graph_task() != -1
    )


def in_fresh_thread[T](function: Callable[[], T]) -> T:
    """Away from all that belongs to a thread: transforms, modes, streams and memory pools."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def outside_transforms[T](function: Callable[[], T]) -> T:
    """Calls ``function`` as if no vmap or other torch.func transform were running."""
    if vmap is None:
        return in_fresh_thread(function)
    with vmap.suspended():
        return function()


_uncompiled: dict[Callable[..., Any], Callable[..., Any]] = {}


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break, torch.compile would take up each function that this one calls."""
    if "torch._dynamo" not in sys.modules:  # so nothing is compiled, and importing it takes seconds
        return function
    if function not in _uncompiled:
        _uncompiled[function] = torch.compiler.disable(function)
    return _uncompiled[function]


def tensor_hooks(tensor: torch.Tensor) -> dict[int, Callable[..., Any]] | None:
    """The table that ``register_hook`` fills. None until its first use."""
    return tensor._backward_hooks


def post_accumulate_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    return list((tensor._post_accumulate_grad_hooks or {}).values())


def version(tensor: torch.Tensor) -> int:
    """How often ``tensor`` was written to. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def is_compiled(model: Any) -> bool:
    """Whether it came from torch.compile. A wrong no only makes ``explain`` say less."""
    return hasattr(model, "_torchdynamo_orig_callable")


def _exporting_flag() -> bool:
    return torch.compiler._is_exporting_flag  # type: ignore[attr-defined]


# Inside torch.compile, torch 2.11 takes is_exporting() to be always true, but it reads the flag.
is_exporting: Callable[[], bool] = (
    _exporting_flag
    if hasattr(torch.compiler, "_is_exporting_flag")
    else torch.compiler.is_exporting
)
