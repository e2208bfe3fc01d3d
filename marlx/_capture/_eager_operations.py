"""Operations that the compiler must run as they are, and in their order.

Random draws must be the same as in eager code. Others have results whose shape depends on values,
or write to an argument without saying so. Each runs inside the operator marlx::eager, which has no
side effects that a compiler could see, and passes a token on to the next.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from marlx._capture._errors import OtherPath
from marlx._capture._tape import Geometry, geometry_of, leaves_of, map_leaves

# `operations` are those of the program that this thread is running or compiling.
current = threading.local()


@dataclass(frozen=True)
class EagerOperation:
    """A call of ``operation``, with a `Geometry` for each tensor of its ``arguments``.

    Its results are copies of the tensors that it writes to, then the new tensors that it returns.
    Their text is part of the key of a compiled program.
    """

    operation: Any
    arguments: tuple[tuple[Any, ...], dict[str, Any]] = field(repr=False)
    written: list[int]  # positions among the tensors
    results: list[Geometry]
    answer: Any = field(repr=False)  # what it returned, if that was no tensor
    has_gradients: bool = field(repr=False)  # an RNN keeps a workspace only then
    line: str = field(repr=False)
    waits_for_device: bool = field(repr=False)

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        inputs = list(tensors)
        for position, like in zip(self.written, self.results, strict=False):
            inputs[position] = like.empty().copy_(inputs[position])
        given = iter(inputs)
        args, kwargs = map_leaves(lambda _: next(given), Geometry, self.arguments)
        with torch.set_grad_enabled(self.has_gradients):
            returned = self.operation(*args, **kwargs)
        results = [inputs[position] for position in self.written]
        if results and returned is results[0]:  # as after most random draws
            return results
        results += new_tensors(returned, results)
        shapes = [result.shape for result in results]
        if shapes != [r.shape for r in self.results] or (not results and returned != self.answer):
            raise OtherPath(f"it depends on the values of a tensor, at {self.line}")
        pairs = zip(results, self.results, strict=True)
        return [y if geometry_of(y) == like else like.empty().copy_(y) for y, like in pairs]


def new_tensors(returned: Any, written: Sequence[Tensor]) -> list[Tensor]:
    return [y for y in leaves_of(Tensor, returned) if all(y is not x for x in written)]


def run_eagerly(tensors: Sequence[Tensor], token: Tensor, index: int, text: str) -> list[Tensor]:
    return [torch.empty_like(token), *current.operations[index].run(tensors)]


def _fake(tensors: Sequence[Tensor], token: Tensor, index: int, text: str) -> list[Tensor]:
    return [torch.empty_like(token), *(y.empty() for y in current.operations[index].results)]


_library = torch.library.Library("marlx", "FRAGMENT")
_library.define("eager(Tensor[] tensors, Tensor token, int index, str text) -> Tensor[]")
_library.impl("eager", run_eagerly, "CompositeExplicitAutograd")
torch.library.register_fake("marlx::eager", _fake, lib=_library)
OPERATOR = torch.ops.marlx.eager.default
