"""Writes down the torch operations of a call, forward and backward, while they really run."""

import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tag, Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from marlx import _ops, _torch
from marlx._capture._eager_operations import OPERATOR, EagerOperation, new_tensors
from marlx._capture._errors import NotReplayable
from marlx._capture._numbers import TracedFloat, call_with_floats
from marlx._capture._python_code import current_line, is_users
from marlx._capture._python_state import PLAIN
from marlx._capture._tape import Check, Value, geometry_of, leaves_of, map_leaves

aten = torch.ops.aten
_CONSTANTS = (*PLAIN, torch.layout, torch.memory_format, torch.Generator, Tensor, list, tuple)
# Views that do not say so, or that change a tensor in place, and the ordinary view for each.
_AS_VIEW = {
    aten._unsafe_view.default: aten.view.default,
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
    aten.as_strided_.default: aten.as_strided.default,
    aten.detach_.default: aten.alias.default,
    aten.squeeze_.default: aten.squeeze.default,
    aten.squeeze_.dim: aten.squeeze.dim,
    aten.squeeze_.dims: aten.squeeze.dims,
    aten.t_.default: aten.t.default,
    aten.transpose_.default: aten.transpose.int,
    aten.unsqueeze_.default: aten.unsqueeze.default,
}
# In training, these update the statistics in arguments 3 and 4 without saying so.
_BATCH_NORMS = (aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm)
# Their arguments start with a tensor, an axis and an index.
_INDEX_ALONG_AN_AXIS = frozenset(
    {
        aten.gather,
        aten.index_select,
        aten.scatter,
        aten.scatter_,
        aten.scatter_add,
        aten.scatter_add_,
    }
)
_NORM = aten.linalg_vector_norm.default
_DIVISIONS = frozenset({"div", "floor_divide", "remainder", "fmod"})
_EXPOSE_MEMORY = frozenset({"numpy", "__array__", "__dlpack__", "__repr__", "__reduce_ex__"})
_READ_LISTS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})


class Recorder(_torch.recording().DispatchMode):  # type: ignore[misc]
    """Inside ``active``, fills its tape. Whatever happens, the call runs as it would without it.

    Attributes:
        tape: the operations but for the views, which are found through their users.
        outside: the tensors that the call has used and did not make, beside ``add_input``'s.
        refusal: why the tape is of no use, or an empty string.
    """

    def __init__(self, is_rehearsal: bool, before_write: Callable[[Tensor], None]) -> None:
        """In a rehearsal, ``item()`` returns plain floats, and stacks loop over their members."""
        super().__init__()
        self.is_rehearsal, self._before_write = is_rehearsal, before_write
        self.tape: list[Value] = []
        self.checks: list[Check] = []
        self.eager_operations: list[EagerOperation] = []
        self.outside: dict[Value, Tensor] = {}
        self.token: Value | None = None
        self.refusal = ""
        self._inputs: dict[Value, Tensor] = {}
        self._values = WeakIdKeyDictionary()  # by tensor
        self._in_memory = WeakIdKeyDictionary()  # by storage, then by place and geometry
        self._functions = _FunctionWatcher(self)
        self.watched_tensors: set[int] = set()

    @contextmanager
    def active(self) -> Iterator[None]:
        with self, self._functions:
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For a stack, while it proves its graph."""
        profile = sys.getprofile()
        sys.setprofile(None)
        private = _torch.recording()
        try:
            with private.without_dispatch_modes(), private.without_function_mode():
                yield
        finally:
            sys.setprofile(profile)

    def add_input(self, tensor: Tensor) -> Value:
        """For a tensor that may be another one at each replay."""
        if tensor not in self._values:
            self._inputs[self._bind(tensor, Value())] = tensor
        return self._values[tensor]

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or f"{reason}, at {current_line()}"

    def value_of(self, tensor: Tensor) -> Value:
        if (value := self._values.get(tensor)) is not None:
            return value
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise NotReplayable(f"it uses a {type(tensor).__name__}")
        # Another object for known memory, such as `tensor.data`, is the same value.
        known = self._in_memory.get(_storage_of(tensor), {})
        value = known.get(_place_of(tensor))
        is_watched = id(tensor) in self.watched_tensors
        if value is not None and (value.base in self.outside or not is_watched):
            self._values[tensor] = value
            return value
        if not is_watched and any(other.base.operation for other in known.values()):
            raise NotReplayable("it uses a view that torch did not report")
        self.outside[value := self._bind(tensor, Value())] = tensor
        return value

    def _bind(self, tensor: Tensor, value: Value) -> Value:
        self._values[tensor] = value
        self._in_memory.setdefault(_storage_of(tensor), {}).setdefault(_place_of(tensor), value)
        return value

    def _append(self, operation: Any, *args: Any, **fields: Any) -> Value:
        self.tape.append(Value(operation, args, **fields))
        return self.tape[-1]

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operation.namespace == "profiler":
            return operation(*args, **kwargs)
        if _torch.is_composite(operation):  # which arrives whole in inference mode
            with self:
                return _torch.run_composite(operation, args, kwargs)
        written = _written_by(operation, args, kwargs)
        try:
            operands = map_leaves(self.value_of, Tensor, (args, kwargs))
            for tensor in written:
                if self.value_of(tensor).base.operation is None:
                    self._before_write(tensor)
        except NotReplayable as reason:
            self.refuse(str(reason))
            return operation(*args, **kwargs)
        places = list(map(_place_of, written))
        try:
            result = operation(*args, **kwargs)
        except Exception:
            self.refuse("it handles an error of torch's")
            raise
        try:
            if list(map(_place_of, written)) != places:
                raise NotReplayable("it resizes a tensor")
            self._record(operation, (args, kwargs), operands, written, result)
        except NotReplayable as reason:
            self.refuse(str(reason))
        return result

    def _record(
        self, operation: Any, arguments: Any, operands: Any, written: list[Tensor], result: Any
    ) -> None:
        (args, kwargs), tags = operands, operation.tags
        for argument in (*arguments[0], *arguments[1].values()):
            if not isinstance(argument, _CONSTANTS):
                raise NotReplayable(f"it passes a {type(argument).__name__} to {operation}")
        if operation is aten.lift_fresh.default:  # torch.tensor(...)
            self.outside.pop(args[0], None)
            self._in_memory.pop(_storage_of(result), None)
            self._bind(result, self._append(aten.clone.default, self.constant(result)))
        elif operation is aten._local_scalar_dense.default:
            self.check(self._append(aten.eq.Scalar, args[0], result))
        elif operation in (aten.detach.default, aten.alias.default):
            self._bind(result, args[0])
        elif operation is aten._foreach_norm.Scalar:  # which Inductor would leave unfused
            for tensor, norm in zip(args[0], result, strict=True):
                order, dtype = args[1] if len(args) > 1 else 2, {"dtype": norm.dtype}
                self._bind(norm, self._append(_NORM, tensor, order, kwargs=dtype))
        elif operation.is_view or operation in _AS_VIEW:
            self._record_view(operation, args, kwargs, result)
        elif Tag.inplace_view in tags:
            raise NotReplayable(f"it calls {operation}")
        elif _must_stay_eager(operation, arguments[0], written, result):
            self._record_eager(operation, arguments, written, result)
        elif written or leaves_of(Tensor, result):
            if operation.overloadpacket in _INDEX_ALONG_AN_AXIS:
                source, axis = arguments[0][:2]
                size = source.shape[axis] if source.ndim else 1
                args = (*args[:2], self._checked_index(args[2], size), *args[3:])
            value = self._append(operation, *args, kwargs=kwargs)
            value.writes = [self._values[tensor] for tensor in written]
            value.can_fail = operation in _ops.LAUNCHES
            self._bind_results(result, value, written)

    def _checked_index(self, index: Value, size: int) -> Value:
        """With a bad index, Inductor's threads would end the process, and a GPU its context."""
        clamped = self._append(aten.clamp.default, index, 0, size - 1)
        self.check(self._append(aten.eq.Tensor, index, clamped))
        return clamped

    def _record_view(self, operation: Any, args: Any, kwargs: Any, result: Any) -> None:
        if operation is aten.as_strided.default and args[0].base in self._inputs:
            raise NotReplayable("it calls as_strided on an argument")
        if Tag.inplace_view in operation.tags and args[0].operation is None:
            raise NotReplayable(f"it calls {operation} on a tensor that it did not make")
        view = Value(_AS_VIEW.get(operation, operation), args, kwargs, viewed=args[0])
        self._bind_results(result, view, [])

    def _bind_results(self, result: Any, value: Value, written: list[Tensor]) -> None:
        if isinstance(result, Tensor):
            if all(result is not tensor for tensor in written):
                self._bind(result, value)
        elif isinstance(result, tuple | list):
            for index, part in enumerate(result):
                item = Value(operator.getitem, (value, index), viewed=value.viewed and value)
                if part is not None and not written and item.viewed is None:
                    self.tape.append(item)
                self._bind_results(part, item, written)

    def _record_eager(
        self, operation: Any, arguments: Any, written: list[Tensor], result: Any
    ) -> None:
        tensors = leaves_of(Tensor, arguments)
        positions = [i for i, t in enumerate(tensors) if any(t is other for other in written)]
        results = [tensors[i] for i in positions] + new_tensors(result, written)
        eager = EagerOperation(
            operation,
            map_leaves(geometry_of, Tensor, arguments),
            positions,
            list(map(geometry_of, results)),
            answer=None if results else result,
            has_gradients=torch.is_grad_enabled(),
            line=current_line(),
            waits_for_device=_reads_values(operation, arguments[0]),
        )
        token = self.token or self.constant(torch.zeros(1, device=(tensors or results)[0].device))
        values = [self._values[tensor] for tensor in tensors]
        call = self._append(OPERATOR, values, token, len(self.eager_operations), repr(eager))
        self.eager_operations.append(eager)
        self.token = self._append(operator.getitem, call, 0)
        for index, tensor in enumerate(results):
            value = self._append(operator.getitem, call, index + 1)
            if index < len(positions):
                target = values[positions[index]]
                self._append(aten.copy_.default, target, value, writes=[target])
            else:
                self._bind(tensor, value)
        self.tape[-1].can_fail = True

    def constant(self, tensor: Tensor) -> Value:
        self.outside[value := Value()] = tensor.clone()
        return value

    def check(self, holds: Value) -> None:
        holds = self._append(aten.all.default, holds, can_fail=True)
        self.checks.append(Check(holds, current_line()))

    def check_values(self, tensor: Tensor) -> None:
        """For a tensor that is read without an operation."""
        with _torch.recording().without_dispatch_modes():
            expected = self.constant(tensor.detach())
        try:
            self.check(self._append(aten.eq.Tensor, self.value_of(tensor), expected))
        except NotReplayable as reason:
            self.refuse(str(reason))


class _FunctionWatcher(TorchFunctionMode):
    """Sees what never reaches torch's dispatcher: traced floats, and direct reads of memory."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, kwargs = self._recorder, kwargs or {}
        name = getattr(function, "__name__", "")
        if name == "item" and args[0].is_floating_point() and not recorder.is_rehearsal:
            with _torch.recording().without_dispatch_modes():
                value = function(*args)
            return TracedFloat(value, args[0].detach().reshape(()).to(torch.float64, copy=True))
        if name == "tolist":
            recorder.check_values(args[0])
        elif name in _READ_LISTS:
            for tensor in leaves_of(Tensor, [a for a in args if isinstance(a, list | tuple)]):
                recorder.check_values(tensor)
        elif name in _EXPOSE_MEMORY or (name == "data_ptr" and is_users(sys._getframe(1))):
            recorder.refuse(f"it reads a tensor's memory with {name}")
        elif name == "__set__" and function.__self__.__name__ == "data":
            recorder.refuse("it assigns to a tensor's data")
        if not recorder.is_rehearsal and leaves_of(TracedFloat, (args, kwargs)):
            return call_with_floats(function, args, kwargs)
        return function(*args, **kwargs)


def _storage_of(tensor: Tensor) -> Any:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise NotReplayable("it uses a sparse or nested tensor")
    return tensor.untyped_storage()


def _place_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), geometry_of(tensor), tensor.is_conj(), tensor.is_neg()


@cache
def _written_arguments(operation: Any) -> list[tuple[int, str]]:
    if Tag.inplace_view in operation.tags:
        return []
    arguments = enumerate(_torch.schema_of(operation).arguments)
    return [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]


def _written_by(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    if operation.overloadpacket in _BATCH_NORMS and args[5]:
        return leaves_of(Tensor, args[3:5])
    found = _written_arguments(operation)
    return leaves_of(Tensor, [args[i] if i < len(args) else kwargs.get(name) for i, name in found])


def _reads_values(operation: Any, args: Any) -> bool:
    """Whether the host may have to see a tensor's values, if only to know a result's shape."""
    if operation is aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in leaves_of(Tensor, args[1]))
    tags = {Tag.dynamic_output_shape, Tag.data_dependent_output}
    return operation.namespace != "aten" or not tags.isdisjoint(operation.tags)


def _may_refuse_values(operation: Any, result: Any) -> bool:
    """Whether it takes indices, or divides integers."""
    if operation.overloadpacket.__name__.rstrip("_") in _DIVISIONS:
        return not result.is_floating_point()
    names = {argument.name for argument in _torch.schema_of(operation).arguments}
    has_indices = not names.isdisjoint(("index", "indices", "ignore_index"))
    is_arithmetic = operation.overloadpacket in (*_INDEX_ALONG_AN_AXIS, aten.select_backward)
    return has_indices and not is_arithmetic


def _must_stay_eager(operation: Any, args: Any, written: list[Tensor], result: Any) -> bool:
    return operation not in _ops.LAUNCHES and (
        Tag.nondeterministic_seeded in operation.tags
        or _reads_values(operation, args)
        or _may_refuse_values(operation, result)
        or (result is None and not written)  # an assertion
        or (bool(written) and type(result) is tuple)  # such as a batch norm in training
        or "rnn" in operation.overloadpacket.__name__  # only oneDNN knows its workspace's size
    )
