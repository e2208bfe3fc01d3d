"""Records a function of tensors once, and replays it as one program.

_function           when to replay, when to record, and when to give up
_arguments          arguments and results, taken apart into tensors and put together again
_recording          one real call, watched by the next three
_recorder           its torch operations, as a graph
_python_code        the Python code that it runs
_python_state       the Python objects that this code can read, which guard the replay
_guard              the quick test of those
_tape               what a recording is made of
_numbers            floats that change between calls, such as a learning rate
_eager_operations   operations that the compiler must leave as they are, such as random draws
_program            the replay: compute, check, and only then write
_phases, _speeding  the graph cut into those parts, and each part compiled
_whole_steps        what keeps a step whole after an error or Ctrl-C
"""

from collections.abc import Callable
from typing import Any, cast

from marlx import _torch

__all__ = ["capture"]


def capture[Function: Callable[..., Any]](function: Function) -> Function:
    """``function``, replayed as one program once it has run a few times.

    It takes and returns tensors and tensordicts, and may run a loss, ``backward``, clipping, an
    optimizer's step and a target update. The effect is the same as that of calling it, up to
    rounding, and the results are detached. Where that cannot be ensured, it is simply called, after
    one warning. The result's ``replays`` counts the calls that were replayed.
    """
    if not callable(function):
        raise TypeError(f"function: expected a callable, got {type(function).__name__}")
    if _torch.recording() is None:
        return function
    from marlx._capture._function import CapturedFunction  # slow to import

    return cast(Function, CapturedFunction(function))
