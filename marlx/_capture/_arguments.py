"""Arguments and results, taken apart into tensors and a structure, and put together again."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from marlx._capture._numbers import TracedFloat
from marlx._capture._python_state import PLAIN

# A hashable tuple that starts with one of these, or with the type of a container or a plain value.
Structure = tuple[Any, ...]
_LEAF, _FLOAT, _OBJECT, _ARGUMENT = "leaf", "float", "object", "argument"


class Call:
    """The arguments of one call.

    Attributes:
        structure: all about them but the values of their tensors and floats.
        floats: the arguments that are floats, by position or name.
        objects: those parts that are neither plain values, tensors nor containers.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.tensors: list[Tensor] = []
        self.floats: dict[int | str, float] = {}
        self.objects: list[Any] = []
        self._tensordicts: list[TensorDict] = []
        self._before: list[dict[str, Any]] = []
        named: Any = (*enumerate(args), *kwargs.items())
        self.structure = tuple([(name, self._argument(name, value)) for name, value in named])

    def _argument(self, name: int | str, value: Any) -> Structure:
        if isinstance(value, float):
            self.floats[name] = value
            return (_FLOAT,)
        return self._describe(value)

    def _describe(self, value: Any) -> Structure:
        kind = type(value)
        if kind is not nn.Parameter and isinstance(value, Tensor) and not value.is_nested:
            self.tensors.append(value)
            stride = value.stride() if value.layout is torch.strided else None
            return kind, value.shape, stride, value.dtype, value.device, value.requires_grad
        if kind is TensorDict:
            self._tensordicts.append(value)
            items = [(key, self._describe(item)) for key, item in value._tensordict.items()]
            return kind, *_header_of(value), value.is_locked, *items
        if kind is dict:
            return kind, *[(key, self._describe(item)) for key, item in value.items()]
        if _is_sequence(value):
            return kind, *map(self._describe, value)
        if isinstance(value, PLAIN):
            return kind, value
        self.objects.append(value)
        return _OBJECT, id(value)

    def with_floats(self, floats: dict[int | str, Any]) -> tuple[list[Any], dict[str, Any]]:
        args = [floats.get(position, value) for position, value in enumerate(self.args)]
        return args, {name: floats.get(name, value) for name, value in self.kwargs.items()}

    def remember(self) -> None:
        """Call this before the function runs, if ``outcome`` is wanted after."""
        self._before = [dict(td.items()) for td in self._tensordicts]
        self._rest = self._all_but_entries()

    def _all_but_entries(self) -> Any:
        leaves: list[Any] = []
        structure = self._take_apart((self.args, self.kwargs), leaves)
        return structure, list(map(id, leaves)), list(map(_header_of, self._tensordicts))

    def has_other_changes(self) -> bool:
        """Whether the function has changed more than the entries of tensordicts."""
        return self._all_but_entries() != self._rest

    def outcome(self, result: Any) -> tuple[Structure, list[Any]]:
        """The result and the changes to the arguments' tensordicts, with the leaves apart."""
        changes = []
        for index, (td, before) in enumerate(zip(self._tensordicts, self._before, strict=True)):
            written = {key: item for key, item in td.items() if item is not before.get(key)}
            removed = tuple(key for key in before if key not in td.keys())  # noqa: SIM118
            if written or removed:
                changes.append((index, written, removed))
        leaves: list[Any] = []
        return self._take_apart((result, changes), leaves), leaves

    def deliver(self, structure: Structure, leaves: Sequence[Any]) -> Any:
        """Makes the changes of an ``outcome``, and returns its result."""
        result, changes = self._put_together(structure, iter(leaves))
        for index, written, removed in changes:
            td = self._tensordicts[index]
            for key in removed:
                td.pop(key, None)
            for key, item in written.items():
                td.set(key, item)
        return result

    def _take_apart(self, value: Any, leaves: list[Any]) -> Structure:
        kind = type(value)
        if kind is TensorDict:
            for index, argument in enumerate(self._tensordicts):
                if argument is value:
                    return _ARGUMENT, index
            return kind, self._take_apart(dict(value.items()), leaves), *_header_of(value)
        if kind is dict:
            return kind, *[(key, self._take_apart(item, leaves)) for key, item in value.items()]
        if _is_sequence(value):
            return kind, *[self._take_apart(item, leaves) for item in value]
        if kind is not TracedFloat and isinstance(value, PLAIN):
            return None, value
        leaves.append(value)
        return (_LEAF,)

    def _put_together(self, structure: Structure, leaves: Iterator[Any]) -> Any:
        kind, *parts = structure
        if kind is _LEAF:
            return next(leaves)
        if kind is None:
            return parts[0]
        if kind is _ARGUMENT:
            return self._tensordicts[parts[0]]
        if kind is TensorDict:
            entries, batch_size, device, names = parts
            items = self._put_together(entries, leaves)
            return TensorDict(items, batch_size, device=device, names=names and list(names))
        if kind is dict:
            return {key: self._put_together(item, leaves) for key, item in parts}
        make: Any = getattr(kind, "_make", kind)
        return make([self._put_together(item, leaves) for item in parts])


def _is_sequence(value: Any) -> bool:
    return type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_make"))


def _header_of(td: TensorDict) -> tuple[Any, ...]:
    names = td.names
    return td.batch_size, td.device, tuple(names) if any(names) else None
