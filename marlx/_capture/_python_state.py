"""The Python objects that a function can read. A replay is right for as long as they stay."""

import ctypes
import logging
import pickle
import random
import sys
import weakref
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextvars import ContextVar
from enum import Enum
from functools import partial
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.nn.parameter import is_lazy

from marlx import _torch
from marlx._capture._errors import NotReplayable
from marlx._capture._guard import Guard, Readings, Watched
from marlx._capture._python_code import ExecutedCode, is_library

PLAIN = (type(None), bool, int, float, complex, str, bytes, Enum, torch.dtype, torch.device)
MOST_ENTRIES = 200_000
MOST_ARRAY_BYTES = 2**16
_MISSING = object()
_OF_A_TENSORDICT = ("_tensordict", "_batch_size")
# What tensordict and torchrl derive from the rest, or use within one `with` block.
_CACHES = frozenset({"_cache", "_last_op", "_last_op_queue", "__lock_parents_weakrefs"})


class Slot(NamedTuple):
    """A place that holds a value: an item of a dict or list, or an attribute."""

    holder: Any
    key: Any
    is_attribute: bool = False

    def reader(self) -> Callable[[], Any]:
        if self.is_attribute:
            return partial(getattr, self.holder, self.key, _MISSING)
        if isinstance(self.holder, Mapping):
            return partial(self.holder.get, self.key, _MISSING)
        return partial(self.holder.__getitem__, self.key)

    def write(self, value: Any) -> None:
        if self.is_attribute:  # past a frozen dataclass's refusal
            object.__setattr__(self.holder, self.key, value)
        else:
            self.holder[self.key] = value


class PythonState:
    """A description of all that ``roots`` and the globals of ``code`` lead to, as of now.

    Attributes:
        values: by path, such as ``optimizer.param_groups[0]['lr']``, something to compare.
        variables: the slots of the floats and tensors that are a program's inputs, not constants.
        could_vary: the paths that could be made variables, and whether each holds a float.
        tensors: all other tensors.
    """

    def __init__(
        self, roots: Mapping[str, Any], code: ExecutedCode, varying: Container[str]
    ) -> None:
        self._code, self._varying = code, varying
        self.values: dict[str, Any] = dict.fromkeys(roots)
        self.variables: dict[str, Slot] = {}
        self.could_vary: dict[str, bool] = {}
        self.tensors: list[Tensor] = []
        self._generators: dict[str, Any] = {}  # their states: only the call must not move those
        self._seen: dict[int, tuple[str, Any]] = {}
        self._watched = Watched([], [], self.tensors)
        self._in_quiet_dicts, self._elsewhere = Readings(), Readings()
        self._pending: deque[tuple[str, Any]] = deque(roots.items())
        for variables, names in list(code.globals.values()):
            self._add_globals(variables, sorted(names))
        self._add_generator("random", random.getstate.__self__)  # type: ignore[attr-defined]
        if numpy_random := sys.modules.get("numpy.random"):
            self._add_generator("numpy.random", numpy_random.get_state.__self__)
        while self._pending:
            self._visit(*self._pending.popleft())

    def guard(self) -> Guard:
        return Guard(self._watched, self._in_quiet_dicts, self._elsewhere)

    def differences(self, later: "PythonState") -> list[str]:
        """The paths at which the two differ."""
        first, second = self.values, later.values
        if first == second:
            return []
        return [k for k in first | second if first.get(k, _MISSING) != second.get(k, _MISSING)]

    def draws_until(self, later: "PythonState") -> list[str]:
        """The random generators outside torch that have moved."""
        return [k for k, state in self._generators.items() if later._generators.get(k) != state]

    def _add_globals(self, variables: dict[str, Any], names: list[str]) -> None:
        module = variables.get("__name__")
        for name in (name for name in names if name in variables):
            value, slot = variables[name], Slot(variables, name)
            if not is_library(module):
                self._add_slot(name, slot)
            else:
                self._add_switch(f"{module}.{name}", slot, value)

    def _add_switch(self, path: str, slot: Slot, value: Any) -> None:
        """A library's global, if it can be a setting: the kind of exploration, say, or hooks."""
        if isinstance(value, PLAIN) or (isinstance(value, dict) and "hook" in slot.key):
            self._add_slot(path, slot, is_quiet=True)
        elif isinstance(value, ContextVar):
            self._pending.append((path, value))
        elif not callable(value) and not isinstance(value, ModuleType | logging.Logger):
            for name, setting in getattr(value, "__dict__", {}).items():
                if isinstance(setting, (*PLAIN, ContextVar)):
                    self._add_slot(f"{path}.{name}", Slot(value, name, True))

    def _add_slot(
        self, path: str, slot: Slot, is_watched: bool = False, is_quiet: bool = False
    ) -> None:
        """``is_watched`` if a snapshot has all the holder, ``is_quiet`` if that rarely changes."""
        while path in self.values:  # two functions may have variables of one name
            path += "'"
        read = slot.reader()
        value = read()
        is_float = isinstance(value, float)
        is_writable = slot.is_attribute or isinstance(slot.holder, dict | list)
        if is_writable and (is_float or (type(value) is Tensor and not value.requires_grad)):
            self.could_vary[path] = is_float
            if self._varies(path, slot.key, value):
                self.variables[path] = slot
                self.values[path] = "a float" if is_float else "a tensor"
                return
        if is_quiet and not is_watched:
            self._in_quiet_dicts.add(slot.holder, read)
        elif not is_watched:
            self._elsewhere.readers.append(read)
        self.values[path] = None  # until it is visited
        self._pending.append((path, value))
        if len(self.values) > MOST_ENTRIES:
            raise NotReplayable(f"it can read over {MOST_ENTRIES} Python objects, such as {path}")

    def _varies(self, path: str, key: Any, value: Any) -> bool:
        is_rate = isinstance(key, str) and key == "lr" and isinstance(value, float)
        return is_rate or path in self._varying

    def _add_items(
        self, container: Any, items: Iterable[tuple[str, Any]], is_whole: bool = True
    ) -> None:
        """``items`` are paths and keys in a dict or list."""
        items = list(items)
        is_quiet = isinstance(container, dict | list) and not any(
            self._varies(path, key, container[key]) for path, key in items
        )
        if not is_quiet:
            self._elsewhere.measures.append(container.__len__)
        elif is_whole:
            self._watched.containers.append(container)
        else:
            self._in_quiet_dicts.measures.append(container.__len__)
        for path, key in items:
            self._add_slot(path, Slot(container, key), is_quiet and is_whole, is_quiet)

    def _visit(self, path: str, value: Any) -> None:
        if isinstance(value, PLAIN):
            self.values[path] = type(value), repr(value)  # by which a NaN equals itself
        elif isinstance(value, tuple):
            self.values[path] = type(value), len(value)
            self._pending += [(f"{path}[{i}]", item) for i, item in enumerate(value)]
        elif isinstance(value, MethodType):
            self.values[path] = MethodType
            self._pending += [
                (f"{path}.__func__", value.__func__),
                (f"{path}.self", value.__self__),
            ]
        elif isinstance(value, weakref.ref):
            self._pending.append((path, value()))
        elif id(value) in self._seen:
            self.values[path] = "the same as", self._seen[id(value)][0]
        else:
            self._seen[id(value)] = path, value
            self.values[path] = self._enter(path, value)

    def _enter(self, path: str, value: Any) -> Any:
        """Queues what ``value`` holds, and returns what describes the rest of it."""
        if isinstance(value, Tensor):
            return self._enter_tensor(path, value)
        if isinstance(value, dict):
            keys = list(value)
            labels = [repr(k) if isinstance(k, PLAIN) else f"#{i}" for i, k in enumerate(keys)]
            self._add_items(value, zip((f"{path}[{k}]" for k in labels), keys, strict=True))
            return type(value), [_key_of(key) for key in keys]
        if isinstance(value, list | deque):
            self._add_items(value, ((f"{path}[{i}]", i) for i in range(len(value))))
            return type(value), len(value)
        if isinstance(value, set | frozenset):
            return self._measured(partial(_keys_of, value))
        if isinstance(value, ContextVar):
            self._elsewhere.readers.append(partial(value.get, None))
            self._pending.append((f"{path}.get()", value.get(None)))
        elif isinstance(value, FunctionType):
            self._enter_function(path, value)
            return value.__code__
        elif isinstance(value, partial):
            self._pending.append((f"{path}.parts", (value.func, value.args, value.keywords)))
        elif isinstance(value, type | ModuleType):
            self._enter_namespace(path, value)
            return value
        elif isinstance(value, Iterator):
            raise NotReplayable(f"it can advance the iterator {self._code.with_line(path)}")
        elif _is_array(value):
            if memoryview(value).nbytes > MOST_ARRAY_BYTES:
                raise NotReplayable(f"it can read a large array, {self._code.with_line(path)}")
            return self._measured(memoryview(value).tobytes)
        elif not self._add_generator(path, value):
            return self._enter_object(path, value)
        return type(value)

    def _measured(self, measure: Callable[[], Any]) -> Any:
        self._elsewhere.measures.append(measure)
        return measure()

    def _add_generator(self, path: str, value: Any) -> bool:
        if isinstance(value, random.Random):
            self._generators[path] = value.getstate()
        elif type(value).__module__.startswith("numpy.random"):
            self._generators[path] = pickle.dumps(value)
        return path in self._generators

    def _enter_tensor(self, path: str, tensor: Tensor) -> Any:
        if is_lazy(tensor) or tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
            return id(tensor)
        self.tensors.append(tensor)
        if tensor.requires_grad:
            for name in _torch.TENSOR_HOOK_TABLES:
                self._add_slot(f"{path}.{name}", Slot(tensor, name, True))
        memory = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        return *memory, tensor.requires_grad and id(tensor)

    def _enter_function(self, path: str, function: FunctionType) -> None:
        if function.__code__ not in self._code:
            return
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            try:
                self._add_slot(name, Slot(cell, "cell_contents", True))
            except ValueError:  # a variable that has no value yet
                continue
        if not is_library(function.__module__):
            self._pending.append(
                (f"{path}.defaults", (function.__defaults__, function.__kwdefaults__))
            )
            self._add_named(path, vars(function))

    def _enter_namespace(self, path: str, namespace: Any) -> None:
        """A class or a module."""
        if isinstance(namespace, ModuleType):
            if not is_library(namespace.__name__):
                self._add_named(path, vars(namespace))
            return
        for base in namespace.__mro__:
            if not is_library(base.__module__):
                self._add_named(base.__qualname__, vars(base))

    def _add_named(self, path: str, attributes: Mapping[str, Any]) -> None:
        """Those of the user's attributes that their code names or has run."""
        self._elsewhere.measures.append(attributes.__len__)
        for name, value in list(attributes.items()):
            has_run = isinstance(value, FunctionType) and value.__code__ in self._code
            if has_run or self._code.may_read(name, value):
                self._add_slot(f"{path}.{name}", Slot(attributes, name))

    def _enter_object(self, path: str, value: Any) -> Any:
        kind = type(value)
        attributes = getattr(value, "__dict__", None)
        slots = [
            name
            for base in kind.__mro__
            if "__slots__" in vars(base)
            for name, member in vars(base).items()
            if isinstance(member, MemberDescriptorType)
        ]
        if isinstance(value, logging.Logger) or not (slots or isinstance(attributes, dict)):
            return id(value)
        self._watched.objects.append(value)
        self._pending.append((f"{path}.__class__", kind))
        # marlx's own objects name the attributes that are more than a cache.
        if (names := getattr(kind, "_state_attributes", None)) is not None:
            slots, attributes = names, None
        for name in slots:
            self._add_slot(f"{path}.{name}", Slot(value, name, True))
        if attributes is None:
            return kind
        if not any(_is_of_torch(base) for base in kind.__mro__):
            self._add_named(path, attributes)
            return kind
        skipped = {
            name
            for name, held in attributes.items()
            # torchrl's networks keep the iterators that they were built from.
            if (name in _CACHES or isinstance(held, Iterator)) and not self._code.names(name)
        }
        names = (
            _OF_A_TENSORDICT if kind is TensorDict else [k for k in attributes if k not in skipped]
        )
        # A snapshot of the whole dict would fail with each new cache.
        is_whole = _CACHES.isdisjoint(skipped) and not isinstance(value, TensorDictBase)
        self._add_items(attributes, [(f"{path}.{name}", name) for name in names], is_whole)
        return kind


def _is_of_torch(kind: type) -> bool:
    """Then a library's code may read any attribute."""
    return kind.__module__.startswith(("torch", "tensordict", "marlx", "multiprocessing"))


def _is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    is_numpys = numpy is not None and isinstance(value, numpy.ndarray | numpy.generic)
    return is_numpys or isinstance(value, bytearray | ctypes.Array | ctypes._SimpleCData)


def _key_of(key: Any) -> Any:
    return key if isinstance(key, (*PLAIN, tuple)) else id(key)


def _keys_of(keys: Iterable[Any]) -> frozenset[Any]:
    return frozenset(map(_key_of, keys))
