"""Decides when members are traced, and finds the proved program that serves a call.

Tracing takes from a tenth of a second to some seconds, so members start in the loop. The work they
do is counted, never timed, so that a seed gives the same run again.
"""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from marlx import _ops, _torch
from marlx._modules import PlanCache, has_hooks, named_tensors
from marlx._stacking._loop import Inputs
from marlx._stacking._members import Members
from marlx._stacking._objects import copy_modules, leads_to, own_attributes, parts_of, watch
from marlx._stacking._structure import has_axes, leaves_of, map_tensors

if TYPE_CHECKING:
    from marlx._stacking._proof import Example, Program

# Work is counted in calls of one member, and large inputs count as one more per this many elements.
_ELEMENTS_PER_CALL = 2**12
_WORK_BEFORE_TRACING = 256
# Each further trace, and each new set of stand-ins, waits for work that costs about as much.
_WORK_BETWEEN_TRACES = 1024
_CALLS_BETWEEN_STAND_INS = 32
_BACKOFF = 4  # each failure in a row makes both waits this many times as long
_MOST_PROGRAMS = 8
_MOST_STAND_INS = 8
_TENSOR_TABLES = ("_parameters", "_buffers", "_non_persistent_buffers_set")


@dataclass
class _StandIns:
    """Copies of the members, for Dynamo's guards to read, with stand-ins for their tensors."""

    snapshot: Any  # of the members' Python state, while which the copies are right
    kinds: list[Any]  # of the stacked tensors
    modules: list[nn.Module]
    names: dict[int, str]
    # Those whose guards run on each call. The snapshot shows that the others are still like them.
    checked: list[nn.Module]
    tested: dict["Program", bool] = field(default_factory=dict)  # whether it holds for all members


@dataclass
class _Mode:
    """The progress in one kind of call, such as training with gradients."""

    programs: list["Program"] = field(default_factory=list)
    work: int = 0
    due: int = 0
    calls: int = 0  # since stand-ins were last made
    served: int = 0  # members' calls that programs have run since the last trace
    failures: int = 0  # traces in a row that were refused, or hardly used


class WarmUp:
    def __init__(self, members: Members) -> None:
        self._members = members
        self._modes: dict[Any, _Mode] = {}
        self._stand_ins: list[_StandIns] = []
        self._example: tuple[Any, Example | None] = (
            None,
            None,
        )  # the latest, and its arguments' kinds
        self._marker = torch.zeros((), device="cpu")

    def run(self, tensors: dict[str, Tensor], inputs: Inputs) -> tuple[Any] | None:
        """The result from a proved program, in a tuple, or None if the members must loop.

        ``tensors`` are as the holder has them.
        """
        modules = self._members.modules
        are_repeated = len(inputs.agents) > len(modules)
        key = torch.is_grad_enabled(), modules[0].training, len(inputs.args), are_repeated
        mode = self._modes.get(key) or self._modes.setdefault(key, _Mode(due=_WORK_BEFORE_TRACING))
        mode.calls += 1
        is_urgent = _ops.is_explaining()
        recorder = None if _torch.context is None else _torch.current_recorder()
        if recorder is not None:
            if recorder.is_rehearsal:  # in which `capture` must see the members' own code run
                return None
            mode.work = mode.due  # the recording will be replayed many times
        if not mode.programs and not is_urgent and not self._is_due(mode, inputs):
            return None
        reason = _obstacle(self._members, inputs)
        if not reason:
            with nullcontext() if recorder is None else recorder.paused():
                found = _outside_vmap(lambda: self._find(mode, tensors, inputs, is_urgent))
            if not isinstance(found, str):
                program, example = found
                mode.served += len(inputs.agents)
                per_agent = self._members.per_agent(tensors, inputs.agents)
                return (program.run(per_agent, modules, example, inputs),)
            reason = found
        _ops.remark([], reason)
        return None

    def _is_due(self, mode: _Mode, inputs: Inputs) -> bool:
        mode.work += len(inputs.agents) * (1 + inputs.elements() // _ELEMENTS_PER_CALL)
        return mode.work >= mode.due

    def _find(
        self, mode: _Mode, tensors: Mapping[str, Tensor], inputs: Inputs, is_urgent: bool
    ) -> tuple["Program", "Example"] | str:
        """A program and the call as it sees it, or the reason why there is none."""
        kinds = [(name, t.shape, t.dtype, t.device, t.requires_grad) for name, t in tensors.items()]
        example = self._example_for(inputs)
        stand_ins = next(
            (s for s in self._stand_ins if s.kinds == kinds and s.snapshot.holds()), None
        )
        if (
            stand_ins is not None
            and not is_urgent
            and (program := _accepted(mode, stand_ins, example))
        ):
            return program, example
        is_due = is_urgent or not mode.programs or self._is_due(mode, inputs)
        is_early = mode.calls < _CALLS_BETWEEN_STAND_INS * _BACKOFF**mode.failures
        if not is_due and (stand_ins is not None or is_early):
            return "it is still warming up"
        with self._members.lock:
            if stand_ins is None:
                mode.calls = 0
                made = self._make_stand_ins(tensors, kinds)
                if isinstance(made, str):
                    return _refuse(mode, made)
                stand_ins = made
                self._stand_ins = [stand_ins, *self._stand_ins][:_MOST_STAND_INS]
                if not is_urgent and (program := _accepted(mode, stand_ins, example)):
                    return program, example
            if not is_due:
                return "it is still warming up"
            return self._trace(
                mode, stand_ins, self._members.own_names(inputs.agents), example, keep=not is_urgent
            )

    def _example_for(self, inputs: Inputs) -> "Example":
        """Making stand-ins takes as long as a small network, so those of like calls are kept."""
        args, kinds = inputs.args, None
        if _are_only_tensors(inputs):
            kinds = [(x.shape, x.dtype, x.device, x.requires_grad) for x in args]
            kinds += inputs.in_dims, torch.is_inference_mode_enabled()  # type: ignore[arg-type]
            earlier_kinds, earlier = self._example
            if earlier is not None and earlier_kinds == kinds:
                return type(earlier)(*earlier[:4], list(args), earlier.axes)
        from marlx._stacking._proof import Example

        example = Example(*_example_of(inputs, self._marker))
        if kinds is not None:
            self._example = kinds, example._replace(tensors=[])
        return example

    def _trace(
        self, mode: _Mode, stand_ins: _StandIns, own_names: set[str], example: "Example", keep: bool
    ) -> tuple["Program", "Example"] | str:
        from marlx._stacking._proof import NeedsLoop, Program

        first = self._members.modules[0]
        try:
            program = Program(first, stand_ins.modules[0], stand_ins.names, own_names, example)
        except NeedsLoop as error:
            return _refuse(mode, str(error))
        if not program.accepts(stand_ins.modules, example):
            return _refuse(mode, "the members differ in an attribute that their forward reads")
        # An attribute that changes at every step spoils each program at once.
        _wait(mode, has_failed=bool(mode.programs) and mode.served < _WORK_BETWEEN_TRACES)
        # Dynamo's first trace patches nn.Module, so new stand-ins may be needed at once.
        mode.calls = _CALLS_BETWEEN_STAND_INS
        if keep:
            stand_ins.tested[program] = True
            mode.programs = [program, *mode.programs][:_MOST_PROGRAMS]
        return program, example

    def _make_stand_ins(self, tensors: Mapping[str, Tensor], kinds: list[Any]) -> _StandIns | str:
        members = self._members
        layers = [layer for module in members.modules for layer in module.modules()]
        if any(map(has_hooks, layers)):
            return "it has hooks, which must fire once for each member"
        if any(type(layer._modules) is not dict for layer in layers):
            for layer in layers:  # an OrderedDict can be reordered without a trace
                layer._modules = dict(layer._modules)
        replacements: dict[int, Any] = {}
        stand_ins: dict[int, tuple[str, Tensor]] = {}  # by the id of the stacked tensor
        with torch.inference_mode(False):
            for module in members.modules:
                for name, view in named_tensors(module).items():
                    if id(tensors[name]) not in stand_ins:
                        stand_ins[id(tensors[name])] = name, _stand_in(tensors[name], view)
                    replacements[id(view)] = stand_ins[id(tensors[name])][1]
        parts = parts_of(members.modules)
        for layer in layers:  # the copies read the members' own objects wherever they can
            for value in own_attributes(layer).values():
                if not isinstance(value, PlanCache) and not leads_to(value, parts):
                    replacements[id(value)] = value
        copies = copy_modules(members.modules, replacements)
        snapshot, is_complete = _snapshot_of(members.modules)
        names = {id(tensor): name for name, tensor in stand_ins.values()}
        return _StandIns(snapshot, kinds, copies, names, copies[:1] if is_complete else copies)


def _accepted(mode: _Mode, stand_ins: _StandIns, example: "Example") -> "Program | None":
    for program in mode.programs:
        if stand_ins.tested.get(program, True) and program.accepts(stand_ins.checked, example):
            if program not in stand_ins.tested:
                stand_ins.tested[program] = program.accepts(stand_ins.modules, example)
            if stand_ins.tested[program]:
                return program
    return None


def _refuse(mode: _Mode, reason: str) -> str:
    """The members may change, so tracing is tried again later."""
    _wait(mode, has_failed=True)
    return reason


def _wait(mode: _Mode, has_failed: bool) -> None:
    mode.failures = mode.failures + 1 if has_failed else 0
    mode.work, mode.served, mode.due = 0, 0, _WORK_BETWEEN_TRACES * _BACKOFF**mode.failures


def _obstacle(members: Members, inputs: Inputs) -> str:
    if members.has_tensor_hooks:
        return "its parameters have hooks, which must fire once for each member"
    if members.irregular:
        return f"the members' buffers {members.irregular[0]} have no common shape"
    if not _ops.is_eager(allow_vmap=True):
        return "a transform other than vmap is running, or a tracer"
    if _torch.has_global_hooks():
        return "global module hooks must see every layer"
    if _torch.may_be_checkpointed():
        return "it may be under a checkpoint, whose backward must repeat the very same steps"
    for leaf in (
        inputs.args if _are_only_tensors(inputs) else leaves_of((inputs.args, inputs.kwargs))
    ):
        if has_axes(leaf) and (
            type(leaf) not in (Tensor, nn.Parameter)
            or leaf.layout != torch.strided
            or leaf.is_nested
        ):
            return f"it is given a {type(leaf).__name__}, and only plain tensors are traced"
    if _torch.graphs() is None or _torch.dynamo() is None:
        return "marlx cannot trace with this version of torch"
    return ""


def _are_only_tensors(inputs: Inputs) -> bool:
    return not inputs.kwargs and all(type(argument) is Tensor for argument in inputs.args)


def _outside_vmap(function: Any) -> Any:
    return function() if _ops.is_eager() else _torch.outside_transforms(function)


def _example_of(inputs: Inputs, marker: Tensor) -> tuple[Any, ...]:
    """The fields of an Example."""
    stand_ins: list[Tensor] = []
    tensors: list[Tensor] = []
    axes: list[int | None] = []

    def replaced(value: Any, dim: int | None) -> Any:
        def stand_in(tensor: Tensor) -> Tensor:
            axis = None if dim is None else dim % tensor.ndim
            shape = tensor.shape if axis is None else tensor.shape[:axis] + tensor.shape[axis + 1 :]
            options: Any = {"dtype": tensor.dtype, "device": tensor.device}
            stand_ins.append(torch.empty(shape, **options, requires_grad=tensor.requires_grad))
            tensors.append(tensor)
            axes.append(axis)
            return stand_ins[-1]

        return map_tensors(stand_in, value)

    args = tuple(map(replaced, inputs.args, inputs.in_dims))
    kwargs = replaced(inputs.kwargs, None) if inputs.kwargs else {}
    return args, kwargs, marker, stand_ins, tensors, axes


def _stand_in(stacked: Tensor, view: Tensor) -> Tensor:
    empty = torch.empty(stacked.shape[1:], dtype=stacked.dtype, device=stacked.device)
    if isinstance(view, nn.Parameter):
        return nn.Parameter(empty, stacked.requires_grad)
    return empty.requires_grad_(stacked.requires_grad)


def _snapshot_of(modules: list[nn.Module]) -> tuple[Any, bool]:
    """Of the members' Python state, and whether it would show any change in just one of them."""
    containers, objects, unwatched = [], [], []
    for module in modules:
        # The tensors are the holder's to describe.
        tables = (vars(m)[name] for m in module.modules() for name in _TENSOR_TABLES)
        skipped = set(map(id, (*tables, *named_tensors(module).values())))
        own_containers, own_objects, others = watch(module, skipped)
        containers += own_containers
        objects += own_objects
        unwatched.append(set(map(id, others)))
    return _ops.Snapshot(containers, objects, []), all(ids == unwatched[0] for ids in unwatched)
