"""A quick test, before each replay, that the Python objects are still the recorded ones."""

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import call, is_
from typing import Any, NamedTuple

from torch import Tensor

from marlx import _ops

# A new snapshot costs as much as reading all its entries this many times.
_READINGS_PER_SNAPSHOT = 16


class Watched(NamedTuple):
    """For a snapshot: whole dicts and lists, the classes of objects, and tensors' memory."""

    containers: list[Any]
    objects: list[Any]
    tensors: list[Tensor]


@dataclass
class Readings:
    readers: list[Callable[[], Any]] = field(default_factory=list)  # must give the same objects
    measures: list[Callable[[], Any]] = field(default_factory=list)  # must give equal ones
    dicts: dict[int, dict[Any, Any]] = field(default_factory=dict)  # those read by ``add``'s

    def add(self, holder: dict[Any, Any], reader: Callable[[], Any]) -> None:
        self.dicts[id(holder)] = holder
        self.readers.append(reader)

    def as_now(self) -> Callable[[], bool]:
        readers, measures = self.readers, self.measures
        objects, sizes = list(map(call, readers)), list(map(call, measures))
        # The measures come first: a reader raises past the end of a list.
        return lambda: (
            list(map(call, measures)) == sizes and all(map(is_, map(call, readers), objects))
        )


class Guard:
    """It also fails where an object was replaced by an equal one."""

    def __init__(self, watched: Watched, in_quiet_dicts: Readings, elsewhere: Readings) -> None:
        self._snapshot = _ops.Snapshot(*watched)
        self._quiet_entries_hold, self._others_hold = in_quiet_dicts.as_now(), elsewhere.as_now()
        # Most entries lie in the dicts of libraries. While nothing at all is written to those,
        # they need not be read.
        self._quiet_dicts = list(in_quiet_dicts.dicts.values())
        self._untouched = _ops.Snapshot(self._quiet_dicts, [], [])
        self._readings = 0

    def __call__(self) -> bool:
        if not (self._snapshot.holds() and self._others_hold()):
            return False
        if self._untouched.holds():
            return True
        self._readings += 1
        is_due = self._readings % _READINGS_PER_SNAPSHOT == 0
        untouched = _ops.Snapshot(self._quiet_dicts, [], []) if is_due else self._untouched
        if not self._quiet_entries_hold():
            return False
        self._untouched = untouched
        return True
