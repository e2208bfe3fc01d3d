"""Shows that one member's graph only computes its results, and removes its in-place calls.

The nodes of such a graph can run for all members at once, or member by member, in any grouping.
"""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.nn import functional as F

from marlx import _ops, _torch
from marlx._graphs._calls import (
    is_pointwise,
    name_of,
    out_of_place_name,
    written_by,
)
from marlx._graphs._editor import place
from marlx._graphs._regions import is_known_function
from marlx._graphs._values import example, in_memory, shares_memory

# The modules of functions that do nothing but what their arguments and results show.
_TRUSTED_MODULES = {
    *("torch", "torch.functional", "torch.nn.functional", "torch._C", "torch._C._nn"),
    *("torch._C._linalg", "torch._C._special", "torch._C._fft", "_operator", "builtins", "math"),
}
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool, torch.dtype, torch.device)
# These update running statistics without counting that as a write.
_KEEPING_STATISTICS = ("batch_norm", "instance_norm")


class NeedsLoop(Exception):
    """Says, in words for users, why the members must run one after another."""


def make_pure(graph: Graph, own_inputs: Collection[Node]) -> None:
    """Raises NeedsLoop unless that can be done. No member shares `own_inputs` with another."""
    nodes = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    for node in nodes:
        _check_kind(node)
    writers = [node for node in nodes if _writes(node, own_inputs)]
    for node in writers:
        _hand_over(graph, node)
    for node in writers:  # only now, since the step above reads the original examples
        _make_out_of_place(node)
    for node in nodes:
        # The members' tensors lie between each other's, which `view` would refuse.
        if (
            node.target in ("view", "view_as")
            and example(node).dtype == example(node.args[0]).dtype
        ):
            node.target = "reshape" if node.target == "view" else "reshape_as"


def _describe(node: Node) -> str:
    return f"{getattr(node.target, '__name__', node.target)} at {place(node)}"


def _check_kind(node: Node) -> None:
    target: Any = node.target
    is_trusted = (
        node.op == "call_method"
        or target in _ops.OPERATORS
        or name_of(node) == "transpose"
        or getattr(target, "namespace", None) == "aten"
        or (node.op == "call_function" and getattr(target, "__module__", "") in _TRUSTED_MODULES)
    )
    results = example(node) if isinstance(example(node), tuple | list) else [example(node)]
    if name_of(node) == "setitem":
        raise NeedsLoop(f"it writes into a tensor at {place(node)}")
    if target is torch.lstm and _ops.read_recurrent(target, node.args, node.kwargs) is None:
        # torch 2.11 records wrong shapes for its states.
        raise NeedsLoop(f"the LSTM at {place(node)} has projections or a packed sequence")
    is_value = any(isinstance(result, (Tensor, *_NUMBERS)) for result in results)
    if not (is_trusted and is_value) or name_of(node) in ("as_strided", "stride", "is_contiguous"):
        raise NeedsLoop(f"{_describe(node)} may do more than compute a result")
    sized = [result for result in results if isinstance(result, (Tensor, *_NUMBERS[2:5]))]
    if free_unbacked_symbols(sized) or name_of(node) == "item":
        raise NeedsLoop(f"{_describe(node)} depends on the values of a tensor")


def _writes(node: Node, own_inputs: Collection[Node]) -> bool:
    """Whether the node has a write that must be removed. Raises for one that cannot be."""
    if name_of(node) in _KEEPING_STATISTICS:
        statistics = [*node.args[1:3], *map(node.kwargs.get, ("running_mean", "running_var"))]
        is_functional = node.target is getattr(F, name_of(node))
        if not is_functional or any(s is not None and s not in own_inputs for s in statistics):
            raise NeedsLoop(f"the members share the statistics of {_describe(node)}")
        return False
    target = written_by(node)
    if target in own_inputs and _is_counter(node):
        return False
    if target is not None and (out_of_place_name(node) != name_of(node) or _was_written(target)):
        if target is not node.args[0]:
            raise NeedsLoop(f"{_describe(node)} changes one of its arguments")
        return True
    # Some functions write in secret, such as an embedding with max_norm.
    if not is_known_function(node) and any(map(_was_written, node.all_input_nodes)):
        raise NeedsLoop(f"{_describe(node)} may change one of its arguments")
    return False


def _was_written(node: Node) -> bool:
    """Whether anything in the whole graph writes to the node's tensor."""
    tensor = in_memory(node)
    return tensor is not None and (tensor.is_inference() or _torch.version(tensor) > 0)


def _is_counter(node: Node) -> bool:
    """BatchNorm's count of batches, which nothing else in the graph reads."""
    counter: Any = node.args[0]
    return (
        node.target == "add_" and node.args[1:] == (1,) and [*counter.users, *node.users] == [node]
    )


def _hand_over(graph: Graph, writer: Node) -> None:
    """Lets later nodes read the writer's result, which is right if nothing else sees the write."""
    target: Any = writer.args[0]
    target.replace_all_uses_with(writer, lambda user: user > writer)
    for node in graph.nodes:
        if node is writer:
            return
        if shares_memory(node, writer):
            if node.op == "placeholder":
                raise NeedsLoop(f"{_describe(writer)} writes to an input, parameter or buffer")
            if any(user > writer for user in node.users):
                raise NeedsLoop(f"{_describe(writer)} writes to a tensor that has another view")


def _make_out_of_place(node: Node) -> None:
    name, before = out_of_place_name(node), example(node)
    failure = NeedsLoop(f"{_describe(node)} works in place")
    if not (is_pointwise(name) or name in ("dropout", "truediv", *_ops.ACTIVATION_FUNCTIONS)):
        raise failure
    if name == name_of(node):  # it has an `inplace` flag, which Dynamo writes out in full
        if "inplace" in node.kwargs:
            node.update_kwarg("inplace", False)
        elif node.args[-1] is True:
            node.update_arg(len(node.args) - 1, False)
        else:
            raise failure
    elif node.op == "call_method":
        node.target = name
    else:
        homes = [operator] if node.target is getattr(operator, name_of(node), None) else [F, torch]
        twins = [getattr(home, name) for home in homes if hasattr(home, name)]
        if not twins:
            raise failure
        node.target = twins[0]
    # Out of place, an operand of another dtype would change the result's.
    operands = [example(n) for n in node.all_input_nodes if isinstance(example(n), Tensor)]
    if any(operand.dtype not in (before.dtype, torch.bool) for operand in operands):
        raise failure
    node.meta["example_value"] = torch.empty_like(before)
