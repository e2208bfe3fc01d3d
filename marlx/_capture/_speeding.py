"""Makes a phase fast: Inductor compiles it for the CPU, and on a GPU it becomes a CUDA graph."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from marlx import _ops, _torch
from marlx._capture._eager_operations import OPERATOR, run_eagerly
from marlx._capture._tape import geometry_of

Runnable = Callable[..., Sequence[Tensor]]
MOST_COMPILATIONS = 32
# A program checks its inputs itself.
_OPTIONS: dict[str, Any] = {"size_asserts": False, "alignment_asserts": False}
# What compiled programs call in place of marlx's operators. It is where their code can find it.
_UNDISPATCHED = {str(op): run for op, run in (_ops.LAUNCHES | {OPERATOR: run_eagerly}).items()}
vars(torch.ops.marlx)["undispatched"] = _UNDISPATCHED


class Compiler:
    """Compiles each graph once, however many recordings have it.

    Inductor also keeps it on disk, under a key that has marlx's build: the operators name it.
    """

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self.compiled: dict[Any, Runnable] = {}
        self._has_failed = False

    def __call__(self, module: GraphModule, inputs: Sequence[Tensor]) -> Runnable:
        names = [str(node.target) for node in module.graph.nodes if node.op == "call_function"]
        # A fused optimizer is one pass already, to which Inductor could only add copies.
        if not names or any("_fused_" in name for name in names) or self._has_failed:
            return module.forward
        key = module.code, tuple(map(geometry_of, inputs)), torch.get_num_threads()
        if key not in self.compiled:
            if len(self.compiled) == MOST_COMPILATIONS:
                self._warn(f"it has been compiled {MOST_COMPILATIONS} times")
                return module.forward
            try:
                self.compiled[key] = _compile(module, inputs)
            except Exception as error:  # the operations can still run one by one
                self._has_failed = True
                self._warn(f"Inductor cannot compile it ({str(error).strip().splitlines()[0]})")
                return module.forward
        return self.compiled[key]


def _compile(module: GraphModule, inputs: Sequence[Tensor]) -> Runnable:
    private = _torch.recording()
    examples = [geometry_of(tensor).empty() for tensor in inputs]
    writers = {
        f"torch.ops.{name}": private.CallWriter(python=partial(_write_direct_call, name))
        for name in _UNDISPATCHED
    }
    private.call_writers.update(writers)
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            options = {"config_patches": _OPTIONS}
            return private.compile(
                module, examples, dynamic_shapes="from_example_inputs", options=options
            )
    finally:
        for name in writers:
            private.call_writers.pop(name, None)


def _write_direct_call(name: str, node: Any, write_line: Callable[[str], None]) -> None:
    """The dispatcher's way to a Python function takes longer than a small kernel."""
    arguments = ", ".join(node.codegen_args())
    write_line(f"{node.get_name()} = torch.ops.marlx.undispatched[{name!r}]({arguments})")


class CudaGraph:
    """Runs ``module`` from a CUDA graph. Inputs that are not ``fixed`` are copied in and out."""

    def __init__(
        self, module: GraphModule, inputs: Sequence[Tensor], fixed: list[bool], written: list[bool]
    ) -> None:
        self._inputs = [
            x if is_fixed else geometry_of(x).empty()
            for x, is_fixed in zip(inputs, fixed, strict=True)
        ]
        self._copied = [i for i, is_fixed in enumerate(fixed) if not is_fixed]
        self._written = [i for i in self._copied if written[i]]
        self._outputs, self._replay = _record_on_gpu(module, self._inputs)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        for index in self._copied:
            _distinct(self._inputs[index]).copy_(_distinct(inputs[index]))
        self._replay()
        for index in self._written:
            inputs[index].copy_(self._inputs[index])
        return [output.clone() for output in self._outputs]  # the next replay overwrites those


def _record_on_gpu(
    module: GraphModule, inputs: list[Tensor]
) -> tuple[Sequence[Tensor], Callable[[], None]]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(inputs[0].device), torch.cuda.graph(graph):
        return module.forward(*inputs), graph.replay


def _distinct(tensor: Tensor) -> Tensor:
    """Without the repeats of an expanded tensor, which cannot be written to."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(1 if step == 0 else None) for step in tensor.stride())]
