"""Says which layers of a model reach the kernels, by running a copy of it once."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from marlx import _ops
from marlx.nn import _hooks
from marlx.nn._deferred import is_waiting
from marlx.nn._per_agent import VMAP_REFUSALS
from marlx.nn._team import TeamModule


class Entry(NamedTuple):
    layers: str
    fused: bool
    reason: str


class Explanation(tuple[Entry, ...]):
    """The entries in the order that they ran, each once. Prints as a table."""

    def __repr__(self) -> str:
        width = max((len(entry.layers) for entry in self), default=0)
        lines = [
            f"{'fused' if fused else 'not fused':9}  {layers:{width}}  {reason}"
            for layers, fused, reason in self
        ]
        return "\n".join(lines) or "no layer with weights ran"


def explain(model: Callable[..., Any], *inputs: Any, **kwargs: Any) -> Explanation:
    """Which layers of ``model(*inputs, **kwargs)`` run fused, which do not, and why.

    A module is copied first, so it and its inputs stay as they are, and so does torch's random
    state. ``model`` may also be a function, or come from ``torch.compile``.
    """
    if not callable(model):
        raise TypeError(f"model: expected a module or a function, got {type(model).__name__}")
    if _is_compiled(model):
        # Hooks would be traced into the graph. The marlx backend tells of its work by itself.
        with _ops.observe() as calls:
            _run(_copy(model), inputs, kwargs)
        if calls:
            return Explanation(dict.fromkeys(map(_compiled_entry, calls)))
    model = _copy(model)
    if isinstance(model, nn.Module) and any(map(nn.parameter.is_lazy, model.parameters())):
        _run(model, inputs, kwargs)  # the first call is unlike the rest
    with torch.compiler.set_stance("force_eager"), _ops.observe() as calls:
        recorder = _Recorder(model, calls)
        with recorder.watching():
            _run(model, inputs, kwargs)
    return Explanation(dict.fromkeys(entry() for entry in recorder.entries))


def _copy(model: Any) -> Any:
    memo: dict[int, Any] = {}
    for module in model.modules() if isinstance(model, nn.Module) else ():
        for value in vars(module).values():
            # deepcopy refuses a computed tensor, such as the one that weight_norm keeps.
            if type(value) is Tensor and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
        if _torchrl_base(module) is not None:
            from marlx.torchrl._lazy import prepare_deepcopy  # torchrl is loaded, as we see

            prepare_deepcopy(module, memo)
    return deepcopy(model, memo)


def _run(model: Callable[..., Any], inputs: Sequence[Any], kwargs: dict[str, Any]) -> None:
    def copied(value: Any) -> Any:  # tensordict modules write into their input
        return value.clone() if hasattr(value, "clone") else value

    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices):
        model(*map(copied, inputs), **{name: copied(value) for name, value in kwargs.items()})


def _is_compiled(model: Any) -> bool:
    parts = model.modules() if isinstance(model, nn.Module) else [model]
    return any(hasattr(part, "_torchdynamo_orig_callable") for part in parts)


def _compiled_entry(call: _ops.Call) -> Entry:
    where, _, why = call.reason.partition(": ")
    return Entry(where, call.fused, why) if why else Entry(call.kernel, call.fused, call.reason)


class _Recorder:
    """Follows the calls of modules, and assigns each kernel call to the layers that it computes."""

    def __init__(self, model: Any, calls: list[_ops.Call]) -> None:
        # Reasons are worded last: whether vmap took a module is known only after its call.
        self.entries: list[Callable[[], Entry]] = []
        self._calls = calls
        self._thread = get_ident()
        self._names: dict[nn.Module, str] = {}
        self._open: list[tuple[nn.Module, int]] = []  # with the number of entries before each
        self._covered: set[nn.Module | None] = set()  # by an entry, or by the layers they call
        self._planned: list[tuple[nn.Module | None, Sequence[nn.Module], int]] = []
        self._buffers: dict[Tensor, Tensor] = {}
        if isinstance(model, nn.Module):
            self._learn_names(model, "")

    @contextmanager
    def watching(self) -> Iterator[None]:
        # Global hooks also see the modules that a function, or a torchrl loss, keeps out of sight.
        with (
            warnings.catch_warnings(),
            torch_module.register_module_forward_pre_hook(self._enter),
            torch_module.register_module_forward_hook(self._leave, always_call=True),
        ):
            warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global")
            _hooks.watchers.append(self._plan)
            try:
                yield
                self._assign_calls()
            finally:
                _hooks.watchers.remove(self._plan)
                for buffer, before in self._buffers.items():
                    buffer.data.copy_(before)

    def _learn_names(self, root: nn.Module, prefix: str) -> None:
        for name, module in root.named_modules(prefix=prefix):
            self._names.setdefault(module, name)
            if "_template" in vars(module):  # a stack calls it in its own place
                self._names.setdefault(module.get_submodule("_template"), name)

    def _plan(self, modules: Sequence[nn.Module], depth: int) -> None:
        if get_ident() == self._thread:
            self._planned.append((self._current(), modules, depth))

    def _current(self) -> nn.Module | None:
        return self._open[-1][0] if self._open else None

    def _enter(self, module: nn.Module, _: Any) -> None:
        if get_ident() != self._thread:
            return
        self._assign_calls()
        if module not in self._names:  # so it is no part of the copy
            self._learn_names(module, type(module).__name__)
            for buffer in module.buffers():
                if not (_is_mapped(buffer) or nn.parameter.is_lazy(buffer)):
                    self._buffers.setdefault(buffer, buffer.detach().clone())
        self._covered.add(self._current())
        self._open.append((module, len(self.entries)))

    def _leave(self, module: nn.Module, _: Any, output: Any) -> None:
        if get_ident() != self._thread or self._current() is not module:
            return
        self._assign_calls()
        self._planned = [run for run in self._planned if run[0] is not module]
        _, entries_before = self._open.pop()
        if is_waiting(output) and not module._modules:  # its kernel call is yet to come
            output.node.modules.append(module)
        delegates = module._modules or isinstance(module, TeamModule)
        if is_waiting(output) or module in self._covered:
            return
        if delegates and len(self.entries) > entries_before:
            return
        callers = [caller for caller, _ in reversed(self._open)]
        tensors = [*module.parameters(), *vars(module).values()]
        weights = [tensor for tensor in tensors if isinstance(tensor, Tensor)]
        if weights or any(map(_is_team, callers)):
            label, mapped = self._label([module]), any(map(_is_mapped, weights))
            self.entries.append(lambda: Entry(label, False, _why_not(module, callers, mapped)))

    def _assign_calls(self) -> None:
        """Gives the calls made since the last hook to the planned runs, or the running module."""
        current = self._current()
        while self._calls:
            call = self._calls.pop(0)
            run = next((run for run in self._planned if run[0] is current), None)
            if run is not None:
                self._planned.remove(run)
                depth = call.layers
                while depth < run[2] and self._calls:  # a very deep run takes several calls
                    depth += self._calls.pop(0).layers
            modules = run[1] if run else [] if current is None else [current]
            self._covered.update(modules)
            reason = f"{call.kernel} kernel, {call.reason}" if call.fused else call.reason
            if call.fused and current is not None and not run and _hooks.has_hooks(current):
                reason += "; apart from its neighbours, for its hooks"
            entry = Entry(self._label(modules) or "marlx.functional", call.fused, reason)
            self.entries.append(lambda entry=entry: entry)  # type: ignore[misc]

    def _label(self, modules: Sequence[nn.Module]) -> str:
        names = [self._names.get(module) or "model" for module in (*modules[:1], *modules[1:][-1:])]
        kinds = ", ".join(type(module).__name__ for module in modules)
        return f"{' to '.join(names)} ({kinds})" if modules else ""


def _is_mapped(tensor: Tensor) -> bool:
    return torch._C._functorch.is_batchedtensor(tensor)


def _is_team(module: nn.Module) -> bool:
    return isinstance(module, TeamModule) or _stock_reason(module) is not None


def _torchrl_base(module: nn.Module) -> type | None:
    return next((cls for cls in type(module).__mro__ if cls.__name__ == "MultiAgentNetBase"), None)


def _stock_reason(module: nn.Module) -> str | None:
    """Why a multi-agent module of torchrl or BenchMARL is not fused. Neither is imported."""
    kind, base = type(module), _torchrl_base(module)
    if base is not None and kind.forward is not vars(base)["forward"]:
        return f"{kind.__name__} has a forward of its own, so marlx.accelerate leaves it alone"
    if base is not None:
        return f"{kind.__name__} computes as torchrl does; marlx.accelerate(model) converts it"
    if kind.__module__.startswith("benchmarl.models"):
        return (
            f"BenchMARL's {kind.__name__} runs it; use marlx.benchmarl or marlx.accelerate(model)"
        )
    return None


def _why_not(module: nn.Module, callers: list[nn.Module], mapped: bool) -> str:
    """``callers`` are the modules that were running ``module``, the innermost first."""
    for depth, caller in enumerate(callers):
        if isinstance(caller, TeamModule):
            return _why_not_in_team(module, callers[:depth])
        if (reason := _stock_reason(caller)) is not None:
            return reason
    if mapped:
        return 'it runs under torch.vmap; use marlx.stack, or torch.compile(backend="marlx")'
    return "it is an ordinary torch layer, outside any marlx module"


def _why_not_in_team(module: nn.Module, between: list[nn.Module]) -> str:
    name = type(module).__name__
    if _hooks.has_global_hooks():
        reason = "global module hooks must see every layer"
    elif _hooks.has_hooks(module):
        reason = "it has hooks"
    elif isinstance(module, nn.Dropout):
        reason = "dropout draws its masks in torch"
    elif isinstance(module, nn.Linear) and between:
        reason = f"the {type(between[0]).__name__} around it has hooks or a forward of its own"
    elif isinstance(module, nn.LayerNorm) or _ops.activation_of(module) is not None:
        reason = f"{name} is fused only straight after a fused layer"
    else:
        reason = f"the kernels have no {name} like this one"
    for part in (module, *between):
        if refusal := vars(part).get(VMAP_REFUSALS, {}).get(part.training):
            return f"{reason}; it runs in a loop over the agents, as vmap refuses it ({refusal})"
    return reason
