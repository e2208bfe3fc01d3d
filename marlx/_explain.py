"""Says which layers of a model reach the kernels, by running a copy of it once."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from marlx import _ops, _torch
from marlx._modules import TeamModule, dotted, has_hooks, network_of

_CALL_OF_A_MODULE = nn.Module.__call__.__code__


class Entry(NamedTuple):
    layers: str  # each as "name (class)", with commas between them
    fused: bool
    reason: str


class Explanation(tuple[Entry, ...]):
    """An entry for each kernel call and each other layer, in the order that they first ran."""

    def __repr__(self) -> str:
        """A table with a line for each layer."""
        rows = []
        for layers, fused, reason in self:
            first, *others = layers.split(", ")
            rows.append(("fused" if fused else "not fused", first, reason))
            rows += [("fused" if fused else "not fused", name, "the same call") for name in others]
        width = max((len(name) for _, name, _ in rows), default=0)
        lines = [f"{state:9}  {name:{width}}  {reason}" for state, name, reason in rows]
        return "\n".join(lines) or "no layer with weights ran"


def explain(model: Callable[..., Any], *inputs: Any, **kwargs: Any) -> Explanation:
    """Which layers of ``model(*inputs, **kwargs)`` run fused, which do not, and why.

    A stack is explained as it runs once it is warm. A module is copied first, so it and its inputs
    stay as they are, and so does torch's random state. ``model`` may also be a function, or come
    from ``torch.compile``.
    """
    if not callable(model):
        raise TypeError(f"model: expected a module or a function, got {type(model).__name__}")
    is_compiled = _is_compiled(model)
    if is_compiled:  # the marlx backend tells of its work by itself
        with _ops.observe() as calls:
            _run(_copy(model), inputs, kwargs)
        if calls:
            return Explanation(dict.fromkeys(map(_compiled_entry, calls)))
    model = _copy(model)
    if isinstance(model, nn.Module) and any(map(nn.parameter.is_lazy, model.parameters())):
        _run(model, inputs, kwargs)  # the first call is unlike the rest
    # Any other compiled model is explained by its eager code.
    stance = torch.compiler.set_stance("force_eager") if is_compiled else nullcontext()
    with stance, _ops.observe(remarks=True) as log:
        recorder = _Recorder(model, log)
        with recorder.watching():
            _run(model, inputs, kwargs)
    return Explanation(recorder.entries)


def _copy(model: Any) -> Any:
    memo: dict[int, Any] = {}
    for module in model.modules() if isinstance(model, nn.Module) else ():
        for value in vars(module).values():
            # deepcopy refuses a computed tensor, such as the one that weight_norm keeps.
            if type(value) is Tensor and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
        if _torchrl_base(module) is not None:
            from marlx.torchrl import prepare_deepcopy  # torchrl is loaded, as we see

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
    return any(map(_torch.is_compiled, parts))


def _compiled_entry(call: Any) -> Entry:
    where, _, why = call.reason.partition(": ")
    return Entry(where, call.fused, why) if why else Entry(call.kernel, call.fused, call.reason)


class _Running:
    """A module's call that has not returned yet."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.is_listed = False  # by an entry of its own, or through what it has called
        self.loop_reason = ""


class _Recorder:
    """Follows the calls of modules, and gives each kernel call to the layers that it computes."""

    def __init__(self, model: Any, log: list[Any]) -> None:
        self.entries: list[Entry] = []
        self._log = log
        self._names: dict[nn.Module, str] = {}
        self._running: list[_Running] = []
        self._announced: Sequence[nn.Module | str] = ()
        self._listed: set[str] = set()
        self._buffers: dict[Tensor, Tensor] = {}
        if isinstance(model, nn.Module):
            self._learn_names(model, "")

    @contextmanager
    def watching(self) -> Iterator[None]:
        # A profiler sees every module, also in a function. Hooks would change how they run.
        earlier = sys.getprofile()
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(earlier if callable(earlier) else None)
            for buffer, before in self._buffers.items():
                buffer.data.copy_(before)
        self._read_log()

    def _on_event(self, frame: FrameType, event: str, _: Any) -> None:
        if frame.f_code is _CALL_OF_A_MODULE and event in ("call", "return"):
            module = frame.f_locals["self"]
            if not (torch.compiler.is_compiling() or isinstance(module, torch.fx.GraphModule)):
                self._read_log()
                self._announced = ()
                self._enter(module) if event == "call" else self._leave()

    def _learn_names(self, root: nn.Module, prefix: str) -> None:
        for name, module in root.named_modules(prefix=prefix):
            self._names.setdefault(module, name)

    def _learn_members(self) -> None:
        """They may be new. Their layers have the names under which the team holds their weights."""
        for running in self._running:
            prefix = self._names[running.module]
            for path, network in getattr(running.module, "_hidden_networks", list)():
                self._learn_names(network, dotted(prefix, path) if path else prefix)

    def _enter(self, module: nn.Module) -> None:
        if module not in self._names:
            self._learn_members()
        if module not in self._names:  # so it is no part of the copy
            self._learn_names(module, type(module).__name__)
            for buffer in module.buffers():
                if not (_is_mapped(buffer) or nn.parameter.is_lazy(buffer)):
                    self._buffers.setdefault(buffer, buffer.detach().clone())
        self._running.append(_Running(module))

    def _leave(self) -> None:
        running = self._running[-1]
        module = running.module
        tensors = [*module.parameters(), *vars(module).values()]
        weights = [tensor for tensor in tensors if isinstance(tensor, Tensor)]
        callers = [caller.module for caller in reversed(self._running[:-1])]
        is_listed = running.is_listed and not is_parametrized(module)
        if not is_listed and (weights or any(map(_is_team, callers))):
            self._add(
                [module], False, self._why_not(module, callers, any(map(_is_mapped, weights)))
            )
        self._running.pop()

    def _read_log(self) -> None:
        while self._log:
            event = self._log.pop(0)
            if isinstance(event, _ops.LoggedCall):
                self._add_call(event)
            elif not event.layers:
                self._running[-1].loop_reason = event.reason
            elif event.reason:
                self._add(event.layers, False, event.reason)
            else:
                self._announced = event.layers

    def _add_call(self, call: _ops.LoggedCall) -> None:
        running = [self._running[-1].module] if self._running else []
        layers = self._announced or running  # a deep network may take several calls
        reason = f"{call.kernel} kernel, {call.reason}" if call.fused else call.reason
        if call.fused and layers == running and running and has_hooks(running[0]):
            reason += "; apart from its neighbours, for its hooks"
        self._add(layers or ["marlx.functional"], call.fused, reason)

    def _add(self, layers: Sequence[nn.Module | str], fused: bool, reason: str) -> None:
        if any(not isinstance(layer, str) and layer not in self._names for layer in layers):
            self._learn_members()
        for running in self._running:
            running.is_listed = True
        labels = [self._label(layer) for layer in layers]
        modules = [label for label, layer in zip(labels, layers, strict=True) if label is not layer]
        if modules and self._listed.issuperset(modules):
            return
        labels = [label for label in labels if label not in self._listed]
        self._listed.update(modules)
        if why := next((r.loop_reason for r in reversed(self._running) if r.loop_reason), ""):
            reason += f"; the members run in a loop, because {why}"
        if why and any(isinstance(layer, nn.RNNCellBase) for layer in layers):
            team = "LSTM" if any(isinstance(layer, nn.LSTMCell) for layer in layers) else "GRU"
            reason += f"; a call for each step: marlx.nn.{team} runs a whole sequence in one"
        if (entry := Entry(", ".join(labels), fused, reason)) not in self.entries:
            self.entries.append(entry)

    def _label(self, layer: nn.Module | str) -> str:
        if isinstance(layer, str):
            return layer
        return f"{self._names.get(layer) or 'model'} ({type(layer).__name__})"

    def _why_not(self, module: nn.Module, callers: list[nn.Module], is_mapped: bool) -> str:
        """``callers`` are the modules that were running ``module``, the innermost first."""
        for caller in callers:
            if isinstance(caller, TeamModule):
                return self._why_not_in_team(module)
            if (reason := _stock_reason(caller)) is not None:
                return reason
        if is_mapped:
            return 'it runs under torch.vmap; use marlx.stack, or torch.compile(backend="marlx")'
        return "it is an ordinary torch layer, outside any marlx module"

    def _why_not_in_team(self, module: nn.Module) -> str:
        if _torch.has_global_hooks():
            return "global module hooks must see every layer"
        if has_hooks(module):
            return "it has hooks"
        if any(running.loop_reason for running in self._running):
            return "torch computes it"
        layer = network_of(module, lambda name: getattr(module, name, None))
        return _ops.why_unfused(layer, type(module).__name__)


def _is_mapped(tensor: Tensor) -> bool:
    return torch.func.debug_unwrap(tensor) is not tensor


def _is_team(module: nn.Module) -> bool:
    return isinstance(module, TeamModule) or _stock_reason(module) is not None


def _torchrl_base(module: nn.Module) -> type | None:
    return next((cls for cls in type(module).__mro__ if cls.__name__ == "MultiAgentNetBase"), None)


def _stock_reason(module: nn.Module) -> str | None:
    """Why a multi-agent module of torchrl or BenchMARL is not fused. Neither is imported."""
    kind, base = type(module), _torchrl_base(module)
    if base is not None and kind.forward is not vars(base)["forward"]:
        return f"{kind.__name__} has a forward of its own, so marlx.accelerate leaves it alone"
    is_ensemble = kind.__name__ == "TdMpc2QEnsemble" and kind.__module__.startswith("torchrl.")
    if base is not None or is_ensemble:
        return f"{kind.__name__} computes as torchrl does; marlx.accelerate(model) converts it"
    if kind.__module__.startswith("benchmarl.models"):
        return (
            f"BenchMARL's {kind.__name__} runs it; use marlx.benchmarl or marlx.accelerate(model)"
        )
    return None
