"""The replay of a recording: check the inputs, compute, check the values read, and then write."""

from collections.abc import Container, Sequence
from operator import call as call_reader
from typing import Any, NamedTuple

import torch
from torch import Tensor

from marlx import _ops
from marlx._capture._arguments import Call, Structure
from marlx._capture._eager_operations import EagerOperation, current
from marlx._capture._errors import OtherPath
from marlx._capture._phases import Phase, Phases
from marlx._capture._python_state import PythonState, Slot
from marlx._capture._speeding import Compiler, CudaGraph
from marlx._capture._tape import Value, geometry_of
from marlx._capture._whole_steps import uninterrupted


class Inputs(NamedTuple):
    """Where a program's inputs come from."""

    fixed: dict[Value, Tensor]  # weights, the optimizer's state and constants
    originals: list[Tensor]  # the objects for those, where the Python state does not have them
    # The call's tensors, then the slots', which may be others each time. A gradient may be None.
    tensor_slots: list[Slot]
    tensors: list[Value | None]
    recorded: list[Tensor | None]  # what they were
    pinned: Container[int]  # ids of tensors that the function can also reach in another way
    # The call's floats, then the slots', and the tensors that they are put into.
    float_slots: list[Slot]
    floats: dict[Value, Tensor]
    written: set[Value]


class Outputs(NamedTuple):
    """What becomes of a program's results: first the leaves of ``structure``, then gradients."""

    structure: Structure
    are_floats: list[bool]
    gradients: list[Tensor]  # the tensors that get them
    cleared: list[Tensor]  # those whose gradient becomes None


class _InputReader:
    """Collects a call's inputs, if they are like the recorded ones."""

    def __init__(self, inputs: Inputs, used: Container[Value]) -> None:
        self.values = [*inputs.fixed, *inputs.floats, *inputs.tensors]
        self._constant = [*inputs.fixed.values(), *inputs.floats.values()]
        self._memory = _ops.Snapshot([], [], inputs.originals)
        self._tensor_readers = [slot.reader() for slot in inputs.tensor_slots]
        self._float_readers = [slot.reader() for slot in inputs.float_slots]
        self._floats = list(inputs.floats.values())
        self._numbers: list[Any] = [None] * len(self._floats)

        recorded, n_arguments = inputs.recorded, len(inputs.recorded) - len(inputs.tensor_slots)
        self._types = list(map(type, recorded))
        read = {i: t for i, t in enumerate(recorded) if t is not None and inputs.tensors[i] in used}
        self._geometries = [(i, geometry_of(t)) for i, t in read.items() if i >= n_arguments]
        # The recording cannot tell by which of two ways the function has reached one tensor.
        self._pinned = [(i, t) for i, t in read.items() if id(t) in inputs.pinned]
        last = {id(tensor): i for i, tensor in read.items()}
        self._twins = [(i, last[id(t)]) for i, t in read.items() if last[id(t)] != i]
        self._distinct = list(last.values())
        self._written = [i for i in self._distinct if inputs.tensors[i] in inputs.written]
        self._fixed_memory = {_memory_of(tensor) for tensor in inputs.fixed.values()}
        self._written_memory = {
            _memory_of(t) for v, t in inputs.fixed.items() if v in inputs.written
        }

    def read(self, call: Call) -> list[Any]:
        tensors = [*call.tensors, *map(call_reader, self._tensor_readers)]
        numbers = [*call.floats.values(), *map(call_reader, self._float_readers)]
        if not (
            self._memory.holds()
            and list(map(type, tensors)) == self._types
            and all(isinstance(number, float) for number in numbers)
            and all(_is_like(tensors[i], geometry) for i, geometry in self._geometries)
            and all(tensors[i] is tensor for i, tensor in self._pinned)
            and all(tensors[i] is tensors[j] for i, j in self._twins)
        ):
            raise OtherPath("its gradients or other tensors keep changing", has_computed=False)
        if (self._written or self._written_memory) and self._share_written_memory(tensors):
            raise OtherPath("it writes to memory that an argument shares", has_computed=False)
        for index, number in enumerate(numbers):
            if number is not self._numbers[index]:
                self._floats[index].fill_(number)
        self._numbers = numbers
        return self._constant + tensors

    def _share_written_memory(self, tensors: list[Tensor]) -> bool:
        memory = [_memory_of(tensors[i]) for i in self._distinct]
        return not self._written_memory.isdisjoint(memory) or any(
            memory.count(place) > 1 or place in self._fixed_memory
            for place in [_memory_of(tensors[i]) for i in self._written]
        )


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _is_like(tensor: Tensor, geometry: Any) -> bool:
    return geometry_of(tensor) == geometry and not tensor.requires_grad


class _Step:
    """Runs a phase on the list of the values so far, and adds its outputs to the list."""

    def __init__(self, phase: Phase, values: list[Any]) -> None:
        places = {value: index for index, value in enumerate(values)}
        self.phase, self.run = phase, phase.module.forward
        self._places = [places[value] for value in phase.inputs]
        self.is_fast = False
        values += phase.outputs

    def inputs(self, tensors: list[Any]) -> list[Tensor]:
        return [tensors[place] for place in self._places]

    def __call__(self, tensors: list[Any]) -> Sequence[Tensor]:
        outputs = self.run(*self.inputs(tensors))
        tensors += outputs
        return outputs


class Program:
    """Its first replay runs the operations one by one, so one that never fits is never compiled."""

    def __init__(
        self,
        state: PythonState,
        inputs: Inputs,
        phases: Phases,
        outputs: Outputs,
        check_lines: list[str],
        eager_operations: list[EagerOperation],
        compiler: Compiler,
    ) -> None:
        self.state, self.holds = state, state.guard()
        self._reader = _InputReader(inputs, {value for phase in phases for value in phase.inputs})
        values = list(self._reader.values)
        self._compute, self._write, self._results = (_Step(phase, values) for phase in phases)
        self._outputs, self._check_lines = outputs, check_lines
        self._eager_operations, self._compiler = eager_operations, compiler
        self._fixed, self._written = {*inputs.fixed, *inputs.floats}, inputs.written
        self._writes = any(value.operation is None for value in inputs.written)
        self._generators = _generators_of(eager_operations)
        self._has_run = False

    def take_over(self, state: PythonState) -> None:
        """From now on, watches the objects of ``state``, which describes the same."""
        self.state, self.holds = state, state.guard()

    def run(self, call: Call) -> Any:
        """Raises OtherPath, with nothing changed, if the function must be called after all."""
        tensors = self._reader.read(call)
        current.operations = self._eager_operations
        states = [generator.get_state() for generator in self._generators]
        try:
            self._compute_and_check(tensors)
        except BaseException as error:
            for generator, state in zip(self._generators, states, strict=True):
                generator.set_state(state)
            # The function raises the same error, with its own line and in torch's own words.
            if isinstance(error, RuntimeError | IndexError | ArithmeticError):
                raise OtherPath(f"its replay fails ({error})") from error
            raise
        if not self._writes:
            return self._finish(call, tensors)
        with uninterrupted():
            return self._finish(call, tensors)

    def _compute_and_check(self, tensors: list[Any]) -> None:
        self._speed_up(self._compute, tensors)
        outputs = self._compute(tensors)
        for holds, line in zip(outputs, self._check_lines, strict=False):
            if not holds:
                raise OtherPath(f"it depends on a value that keeps changing, at {line}")
        self._speed_up(self._write, tensors)
        self._has_run = True

    def _speed_up(self, step: _Step, tensors: list[Any]) -> None:
        if step.is_fast or not self._has_run:
            return
        phase, inputs = step.phase, step.inputs(tensors)
        if _fits_a_cuda_graph(phase, inputs, self._eager_operations):
            fixed = [value in self._fixed for value in phase.inputs]
            written = [value in self._written for value in phase.inputs]
            step.run = CudaGraph(phase.module, inputs, fixed, written)
        elif all(tensor.is_cpu for tensor in inputs):
            step.run = self._compiler(phase.module, inputs)
        step.is_fast = True

    def _finish(self, call: Call, tensors: list[Any]) -> Any:
        self._write(tensors)
        results = self._results(tensors)
        structure, are_floats, with_gradients, cleared = self._outputs
        for leaf, gradient in zip(with_gradients, results[len(are_floats) :], strict=True):
            leaf.grad = gradient
        for leaf in cleared:
            leaf.grad = None
        pairs = zip(results, are_floats, strict=False)
        return call.deliver(structure, [y.item() if is_float else y for y, is_float in pairs])


def _generators_of(operations: list[EagerOperation]) -> list[torch.Generator]:
    found = []
    for operation in operations:
        if torch.Tag.nondeterministic_seeded in operation.operation.tags:
            device = operation.results[0].device
            default = (
                torch.cuda.default_generators[device.index]
                if device.type == "cuda"
                else torch.default_generator
            )
            found.append(operation.arguments[1].get("generator") or default)
    return list(dict.fromkeys(found))


def _fits_a_cuda_graph(
    phase: Phase, inputs: list[Tensor], operations: list[EagerOperation]
) -> bool:
    """Whether it stays on one GPU, and never waits for it."""
    nodes = phase.module.graph.nodes
    devices = {tensor.device for tensor in inputs}
    devices |= {node.kwargs["device"] for node in nodes if node.kwargs.get("device")}
    return (
        len({device.type for device in devices}) == 1
        and len({tensor.device for tensor in inputs}) == 1
        and inputs[0].is_cuda
        and not any(o.waits_for_device or o.arguments[1].get("generator") for o in operations)
    )
