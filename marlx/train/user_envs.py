"""Finds an environment in the user's own code: `FILE.py`, `FILE.py:NAME` or `MODULE:NAME`."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from marlx.train.errors import UsageError

# The base classes that the recipes can train on, by package and name.
_KINDS = {
    ("vmas", "BaseScenario"): "vmas",
    ("pettingzoo", "ParallelEnv"): "pettingzoo",
    ("torchrl", "EnvBase"): "torchrl",
}
_FUNCTIONS = ("parallel_env", "make_env")
CHOICES = "a VMAS scenario, a PettingZoo parallel_env, a torchrl environment or make_env(n_envs)"


def is_users(name: str) -> bool:
    return name.endswith(".py") or ":" in name


def kind_of(cls: type) -> str | None:
    """One of "vmas", "pettingzoo" and "torchrl", or None."""
    found = (_KINDS.get((base.__module__.split(".")[0], base.__name__)) for base in cls.__mro__)
    return next(filter(None, found), None)


@cache
def find_factory(name: str) -> Callable[..., Any]:
    """Imports the code, and returns the class or function that makes the environment."""
    place, _, attribute = (name, "", "") if name.endswith(".py") else name.rpartition(":")
    module = _run_file(Path(place)) if place.endswith(".py") else _import(place)
    found = [key for key in _FUNCTIONS if callable(getattr(module, key, None))][:1] or [
        key
        for key, value in vars(module).items()
        if inspect.isclass(value) and value.__module__ == module.__name__ and kind_of(value)
    ]
    if attribute and not callable(getattr(module, attribute, None)):
        choices = f"; choose from {', '.join(found)}" if found else ""
        raise UsageError(f"{place} has no class or function {attribute}{choices}")
    if not attribute and not found:
        raise UsageError(f"{place} has no environment in it: it needs {CHOICES}")
    if not attribute and len(found) > 1:
        choices = ", ".join(f"{place}:{key}" for key in found)
        raise UsageError(f"{place} has several environments; choose from {choices}")
    return getattr(module, attribute or found[0])


def _run_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"marlx_env_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UsageError(f"there is no file {path}")
    _search(path.resolve().parent)  # for its neighbours, as when Python runs it
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"expected FILE.py, FILE.py:NAME or MODULE:NAME, got the module {name!r}")
    _search(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UsageError(f"cannot import {name}: {error}") from error


def _search(directory: Path) -> None:
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
