"""One real call of the function, watched from all sides, and the program made from it."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from marlx._capture._arguments import Call
from marlx._capture._errors import NotReplayable
from marlx._capture._numbers import TracedFloat
from marlx._capture._phases import split
from marlx._capture._program import Inputs, Outputs, Program
from marlx._capture._python_code import ExecutedCode
from marlx._capture._python_state import PythonState, Slot
from marlx._capture._recorder import Recorder
from marlx._capture._speeding import Compiler
from marlx._capture._tape import Value, geometry_of
from marlx._capture._whole_steps import Undo


class Recording:
    """Making one calls the function.

    A rehearsal shows which code runs, and whether it has side effects. Only after a clean one may a
    recording hand the function traced floats, which must not end up in the user's objects.

    Attributes:
        result: what the function returned, detached.
        is_complete: False if it ran code, or trained a tensor, that was not known beforehand.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        call: Call,
        before: PythonState,
        code: ExecutedCode,
        trained: list[Tensor],
        is_rehearsal: bool,
    ) -> None:
        """``trained`` are tensors that need gradients, beside those in ``before``."""
        self._call, self._before, self._code = call, before, code
        undo = Undo()
        recorder = self._recorder = Recorder(is_rehearsal, undo.save)
        recorder.watched_tensors = set(map(id, before.tensors))
        self._leaves = _trainable([*before.tensors, *trained])
        self._add_inputs(before)
        call.remember()
        traced = self._floats_traced(not is_rehearsal)
        with traced as (args, kwargs), undo.on_error(), recorder.active(), code.watching():
            result = function(*args, **kwargs)
        self.written = undo.tensors
        self._has_changed_arguments = call.has_other_changes()
        self._structure, self._results = call.outcome(result)
        self.result = call.deliver(self._structure, list(map(detached, self._results)))

        self.trained = _trainable(list(recorder.outside.values()))
        self.is_complete = set(map(id, self._leaves)).issuperset(map(id, self.trained))

    def side_effect(self, describe: Callable[[], PythonState]) -> str:
        """What the call has changed outside torch, or an empty string."""
        before, after, code = self._before, describe(), self._code
        self.is_complete &= not code.take_in_new_code()
        if code.effect:
            return code.effect
        if self._has_changed_arguments:
            return f"it changes {code.with_line('an argument')}"
        if generators := before.draws_until(after):
            return f"it draws from {code.with_line(generators[0])}"
        if paths := before.differences(after):
            return f"it changes {code.with_line(paths[0])}"
        return ""

    @property
    def refusal(self) -> str:
        """Why no recording of this function would be right, or an empty string."""
        if any(tensor.requires_grad for tensor in self._call.tensors):
            return "a tensor among its arguments needs a gradient"
        for leaf in self._results:
            if not isinstance(leaf, Tensor | float):
                return f"it returns a {type(leaf).__name__}, or stores one in a tensordict"
        return self._recorder.refusal

    def _add_inputs(self, state: PythonState) -> None:
        variables = state.variables.values()
        gradients = [Slot(leaf, "grad", True) for leaf in self._leaves]
        self._float_slots = [slot for slot in variables if isinstance(slot.reader()(), float)]
        self._tensor_slots = [s for s in variables if isinstance(s.reader()(), Tensor)] + gradients
        self._tensors = [*self._call.tensors, *(slot.reader()() for slot in self._tensor_slots)]
        numbers = [*self._call.floats.values(), *(slot.reader()() for slot in self._float_slots)]
        used = (*self._call.tensors, *self._leaves)
        device = next((tensor.device for tensor in used if tensor.is_cuda), "cpu")
        self._floats = [
            TracedFloat(number, torch.tensor(number, dtype=torch.float64, device=device))
            for number in numbers
        ]
        add = self._recorder.add_input
        self._float_values = [add(number.tensor) for number in self._floats]
        self._tensor_values = [None if t is None or t.is_sparse else add(t) for t in self._tensors]

    @contextmanager
    def _floats_traced(self, is_wanted: bool) -> Iterator[tuple[Any, Any]]:
        count = len(self._call.floats)
        pairs = list(zip(self._float_slots, self._floats[count:], strict=True)) if is_wanted else []
        for slot, number in pairs:
            slot.write(number)
        try:
            traced = zip(self._call.floats, self._floats if is_wanted else (), strict=False)
            yield self._call.with_floats(dict(traced))
        finally:
            for slot, number in pairs:
                if slot.reader()() is number:
                    slot.write(number.value)

    def program(self, state: PythonState, compiler: Compiler) -> Program:
        recorder = self._recorder
        gradients = zip(
            self._leaves, self._tensors[len(self._tensors) - len(self._leaves) :], strict=True
        )
        changed = [leaf for leaf, before in gradients if leaf.grad is not before]
        are_floats = [type(leaf) is TracedFloat for leaf in self._results]
        tensors = [leaf.tensor if type(leaf) is TracedFloat else leaf for leaf in self._results]
        tensors += [leaf.grad for leaf in changed if leaf.grad is not None]
        results = list(map(recorder.value_of, tensors))
        outputs = Outputs(
            self._structure,
            are_floats,
            gradients=[leaf for leaf in changed if leaf.grad is not None],
            cleared=[leaf for leaf in changed if leaf.grad is None],
        )
        written = {target.base for value in recorder.tape for target in value.writes}
        fixed = _without_shared_memory(recorder.outside, written)
        checks = [check.holds for check in recorder.checks]
        phases = split(
            recorder.tape, checks + ([recorder.token] if recorder.token else []), results
        )
        inputs = Inputs(
            fixed={value: tensor.detach() for value, tensor in fixed.items()},
            originals=[
                t for t in recorder.outside.values() if id(t) not in recorder.watched_tensors
            ],
            tensor_slots=self._tensor_slots,
            tensors=self._tensor_values,
            recorded=self._tensors,
            pinned=recorder.watched_tensors,
            float_slots=self._float_slots,
            floats=dict(zip(self._float_values, (n.tensor for n in self._floats), strict=True)),
            written={target.base for value in recorder.tape for target in value.writes},
        )
        lines = [check.line for check in recorder.checks]
        return Program(state, inputs, phases, outputs, lines, recorder.eager_operations, compiler)


def detached(leaf: Any) -> Any:
    if type(leaf) is TracedFloat:
        return leaf.value
    return leaf.detach() if isinstance(leaf, Tensor) and leaf.requires_grad else leaf


def _trainable(tensors: list[Tensor]) -> list[Tensor]:
    return list({id(t): t for t in tensors if t.requires_grad and t.is_leaf}.values())


def _without_shared_memory(
    outside: dict[Value, Tensor], written: Container[Value]
) -> dict[Value, Tensor]:
    """Where tensors share memory that is written to, makes them views of one that has all of it."""
    groups: dict[int, dict[Value, Tensor]] = {}
    for value, tensor in outside.items():
        groups.setdefault(id(tensor.untyped_storage()), {})[value] = tensor
    fixed: dict[Value, Tensor] = {}
    for group in groups.values():
        if len(group) == 1 or not any(value in written for value in group):
            fixed |= group
            continue
        first = next(iter(group.values()))
        storage = first.untyped_storage()
        if any(tensor.dtype != first.dtype for tensor in group.values()):
            raise NotReplayable("it writes to memory that tensors of several dtypes share")
        wholes = [v for v, t in group.items() if t.is_contiguous() and t.nbytes == storage.nbytes()]
        whole = wholes[0] if wholes else Value()
        fixed[whole] = group[whole] if wholes else first.new_empty(0).set_(storage)
        for value, tensor in group.items():
            if value is not whole:
                value.operation, value.viewed = torch.ops.aten.as_strided.default, whole
                value.args = whole, *geometry_of(tensor)[:2], tensor.storage_offset()
    return fixed
