"""Finds out which Python code a call runs, and so which names it can read."""

import dis
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from io import IOBase
from itertools import takewhile
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

# What their code reads is known: the attributes of their own objects, and a few global switches.
_LIBRARIES = frozenset({"marlx", "numpy", "tensordict", "torch", "torchrl", "__future__"})
# With one of these, code can read an attribute that it does not name.
_REFLECTION = frozenset({"getattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"})
_IN_BETWEEN = ("marlx._capture", "torch._", "torch.utils._", "torch.overrides")
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")
_SEEDING = frozenset({"manual_seed", "seed", "set_state", "set_offset"})


def is_library(module: Any) -> bool:
    package = str(module or "torch").partition(".")[0]  # a graph's generated code has no module
    return package in _LIBRARIES or package in sys.stdlib_module_names


def is_users(frame: FrameType) -> bool:
    return not is_library(frame.f_globals.get("__name__"))


def current_line() -> str:
    """The user's innermost line, and the library's if the user's has called one."""
    frame: FrameType | None = sys._getframe(1)
    inner = ""
    while frame is not None:
        line = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        if is_users(frame):
            return f"{line} (in {inner})" if inner else line
        if not inner and not frame.f_globals.get("__name__", "").startswith(_IN_BETWEEN):
            inner = line
        frame = frame.f_back
    return inner


class _Names(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]
    methods: frozenset[str]  # attributes that are called at once


@cache
def _names_in(code: CodeType) -> _Names:
    found: dict[str, set[str]] = {kind: set() for kind in _Names._fields}
    for step in dis.get_instructions(code):
        if step.opname.endswith("_GLOBAL"):
            found["globals"].add(step.argval)
        elif step.opname.endswith("_ATTR"):
            is_called = step.opname == "LOAD_ATTR" and (step.arg or 0) & 1
            found["methods" if is_called else "attributes"].add(step.argval)
    return _Names(**{kind: frozenset(names) for kind, names in found.items()})


class ExecutedCode:
    """All code that the watched calls have run so far.

    Attributes:
        globals: for each module, its variables and the names of those that the code uses.
        effect: what the latest watched call did outside torch, or an empty string.
    """

    def __init__(self) -> None:
        self._is_users: dict[CodeType, bool] = {}
        self.globals: dict[int, tuple[dict[str, Any], set[str]]] = {}
        self._attributes: set[str] = set()
        self._methods: set[str] = set()
        self._reflects = False
        self._news: dict[CodeType, dict[str, Any]] = {}  # with its globals
        self.effect = ""

    def __contains__(self, code: CodeType) -> bool:
        return code in self._is_users

    def names(self, attribute: str) -> bool:
        """Whether the user's code has this attribute's name in it."""
        return attribute in self._attributes

    def may_read(self, name: str, value: Any) -> bool:
        """Whether the user's code may read this attribute of an object of theirs."""
        if name in self._attributes or (self._reflects and not name.startswith("__")):
            return True
        # `optimizer.step()` does not read a trainer's counter `step`.
        return name in self._methods and callable(value)

    @contextmanager
    def watching(self) -> Iterator[None]:
        self.effect = ""
        earlier = sys.getprofile()
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(earlier)

    def take_in_new_code(self) -> bool:
        """Adds what the watched calls have run. Returns whether any was the user's, and new."""
        news, self._news = self._news, {}
        for code, variables in news.items():
            module = variables.get("__name__")
            self._is_users[code] = is_users = not is_library(module)
            if is_users or str(module).startswith(("torch", "tensordict")):
                names = _names_in(code)
                self.globals.setdefault(id(variables), (variables, set()))[1].update(names.globals)
            if is_users:
                self._attributes |= names.attributes
                self._methods |= names.methods
                self._reflects |= not _REFLECTION.isdisjoint(code.co_names)
        return any(self._is_users[code] for code in news)

    def with_line(self, path: str) -> str:
        """``path``, such as ``self.count``, and a line that assigns to it or else reads it."""
        names = re.findall(r"[A-Za-z_]\w*", path)
        users_first = sorted(self._is_users, key=lambda code: not self._is_users[code])
        steps = [
            (step, code)
            for code in users_first
            if code.co_name != "__init__"
            and not {*code.co_names, *code.co_freevars}.isdisjoint(names)
            for step in dis.get_instructions(code)
        ]
        found = [(s, code) for s, code in steps if s.opname in _STORES and s.argval == names[-1]]
        for name in reversed(names):
            found += [(s, code) for s, code in steps if self._is_users[code] and s.argval == name]
        lines = [(code.co_filename, s.positions.lineno) for s, code in found if s.positions]
        lines += [(code.co_filename, code.co_firstlineno) for code in users_first]
        return f"{path}, at {lines[0][0]}:{lines[0][1]}" if lines else path

    def _on_event(self, frame: FrameType, event: str, called: Any) -> None:
        if event == "call":
            is_new = frame.f_code not in self._is_users and frame.f_code not in self._news
            if is_new and not _is_importing(frame):
                self._news[frame.f_code] = frame.f_globals
            if frame.f_code is logging.Logger.makeRecord.__code__:
                self.effect = self.effect or f"it logs a message, at {current_line()}"
        elif event == "c_call" and not self.effect and (effect := _effect_of(called, frame)):
            self.effect = f"it {effect}, at {current_line()}"


def _is_importing(frame: FrameType) -> bool:
    """A lazy import runs once, and a later call will not read what its code has read."""
    names = (caller.f_globals.get("__name__") for caller, _ in walk_stack(frame))
    inside_the_call = takewhile(lambda name: name != "marlx._capture._recording", names)
    return "importlib._bootstrap" in inside_the_call


def _effect_of(builtin: Any, caller: FrameType) -> str:
    owner = getattr(builtin, "__self__", None)
    if builtin.__name__ in _SEEDING and isinstance(owner, torch.Generator):
        return "sets the state of a random generator"
    if not is_users(caller):
        return ""
    if builtin in (print, input, open) or isinstance(owner, IOBase):
        return f"calls {builtin.__name__}"
    return "reads the clock" if builtin.__module__ == "time" else ""
