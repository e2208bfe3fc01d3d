"""Replays a call where a program fits, records it where none does, and can give up."""

import threading
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial, update_wrapper
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from marlx import _ops, _torch
from marlx._capture._arguments import Call
from marlx._capture._errors import NotReplayable, OtherPath
from marlx._capture._program import Program
from marlx._capture._python_code import ExecutedCode
from marlx._capture._python_state import PythonState
from marlx._capture._recording import Recording, detached
from marlx._capture._speeding import Compiler
from marlx._capture._whole_steps import Undo

MOST_PROGRAMS = 16
# A recording, or a replay that is thrown away, costs one unit of patience, and a replay earns some.
_PATIENCE = 40.0
_EARNED_BY_A_REPLAY = 0.1
# The first call makes the optimizer's state, and the next may still fill a cache.
_MOST_CALLS_WITH_SIDE_EFFECTS = 4


class CapturedFunction:
    _state_attributes = ("_function",)

    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(self, function, updated=())
        self._function = function
        self._lock = threading.Lock()
        self._code = ExecutedCode()
        self._compiler = Compiler(partial(self._warn, "is replayed without compiling"))
        self._programs: list[tuple[Any, Program]] = []  # with their keys, the latest used first
        self._rehearsed: set[Any] = set()
        self._changes: Counter[str] = Counter()
        self._varying: set[str] = set()
        self._trained: list[Tensor] = []
        self._written: list[Tensor] = []
        self._patience, self._calls_with_side_effects = _PATIENCE, 0
        self._last_miss = ""
        self._has_given_up = self._has_warned = False
        self.replays = 0

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return CapturedFunction, (self._function,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not _ops.is_eager() or _torch.current_recorder() is not None:
            return self._function(*args, **kwargs)  # whatever is watching must see it all
        call = Call(args, kwargs)
        if self._has_given_up or not self._lock.acquire(blocking=False):
            return self._call_plainly(call)
        try:
            return self._replay_or_record(call)
        finally:
            self._lock.release()

    def _replay_or_record(self, call: Call) -> Any:
        key = call.structure, _settings_of_torch()
        programs = [program for other, program in self._programs if other == key]
        if not programs:
            self._last_miss = "its arguments keep changing their shapes or kinds"
        try:
            for program in self._that_hold(programs, call):
                try:
                    result = self._replay(program, call)
                except OtherPath as reason:
                    self._last_miss = str(reason)
                    self._patience -= reason.has_computed
                    continue
                if program is not self._programs[0][1]:
                    self._programs.sort(key=lambda entry: entry[1] is not program)
                self._patience = min(self._patience + _EARNED_BY_A_REPLAY, _PATIENCE)
                self.replays += 1
                if self._patience < 0:
                    self._give_up(self._last_miss)
                return result
            self._patience -= 1
            if self._patience < 0:
                raise NotReplayable(self._last_miss)
            before = self._describe(call)
        except NotReplayable as reason:
            self._give_up(str(reason))
            return self._call_plainly(call)
        return self._record(call, key, before)

    def _replay(self, program: Program, call: Call) -> Any:
        # The recording has autocast's casts already.
        with torch.no_grad(), _torch.recording().without_autocast():
            return program.run(call)

    def _that_hold(self, programs: list[Program], call: Call) -> Any:
        """Those of ``programs`` whose Python state is the present one."""
        stale = []
        for program in programs:
            if program.holds():
                yield program
            else:
                stale.append(program)
        if not stale:
            return
        state = self._describe(call)
        changes = [program.state.differences(state) for program in stale]
        for program, paths in zip(stale, changes, strict=True):
            if not paths:
                program.take_over(state)
                yield program
        if len(stale) == len(programs) and all(changes):
            self._note_changes(min(changes, key=len), state)

    def _note_changes(self, paths: list[str], state: PythonState) -> None:
        """A float that has changed, or a tensor that is replaced twice, becomes an input."""
        self._changes.update(paths)
        self._last_miss = f"there is always another value in {self._code.with_line(paths[0])}"
        for path in paths:
            if path in state.could_vary and self._changes[path] > (
                0 if state.could_vary[path] else 4
            ):
                self._varying.add(path)

    def _describe(self, call: Call) -> PythonState:
        roots = {f"argument {index}": value for index, value in enumerate(call.objects)}
        name = getattr(self._function, "__name__", type(self._function).__name__)
        return PythonState({name: self._function, **roots}, self._code, self._varying)

    def _record(self, call: Call, key: Any, before: PythonState) -> Any:
        is_rehearsal = key not in self._rehearsed
        self._rehearsed.discard(key)
        recording = Recording(self._function, call, before, self._code, self._trained, is_rehearsal)
        self._trained, self._written = recording.trained, recording.written
        try:
            side_effect = recording.side_effect(partial(self._describe, call))
            self._calls_with_side_effects = self._calls_with_side_effects + 1 if side_effect else 0
            if self._calls_with_side_effects == _MOST_CALLS_WITH_SIDE_EFFECTS:
                raise NotReplayable(side_effect)
            if side_effect or not recording.is_complete:
                self._last_miss = side_effect or self._last_miss
            elif recording.refusal:
                raise NotReplayable(recording.refusal)
            elif is_rehearsal:
                self._rehearsed.add(key)
            else:
                program = recording.program(self._describe(call), self._compiler)
                self._programs = [(key, program), *self._programs][:MOST_PROGRAMS]
        except NotReplayable as reason:
            self._give_up(str(reason))
        return recording.result

    def _call_plainly(self, call: Call) -> Any:
        undo = Undo()
        for tensor in self._written:
            undo.save(tensor)
        call.remember()
        with undo.on_error():
            result = self._function(*call.args, **call.kwargs)
        structure, leaves = call.outcome(result)
        return call.deliver(structure, list(map(detached, leaves)))

    def _give_up(self, reason: str) -> None:
        self._has_given_up, self._programs = True, []
        self._warn("runs without replay", reason)

    def _warn(self, outcome: str, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            name = getattr(self._function, "__qualname__", type(self._function).__name__)
            skipped = (__file__.removesuffix("_function.py"),)
            warnings.warn(f"marlx.capture: {name} {outcome}: {reason}", skip_file_prefixes=skipped)


def _settings_of_torch() -> tuple[Any, ...]:
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.is_anomaly_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cuda.matmul.fp32_precision,
    )
