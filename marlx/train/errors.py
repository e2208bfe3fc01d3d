"""The error that the command line shows as one line, without a traceback."""

from importlib.util import find_spec


class Refusal(ValueError):
    """A setting, an environment or a file that a run cannot use."""


def require(package: str, extra: str) -> None:
    if find_spec(package) is None:
        raise Refusal(f'this needs {package}: run pip install ".[{extra}]" in the marlx checkout')
