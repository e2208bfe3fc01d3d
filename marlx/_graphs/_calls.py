"""Reads a node as a call of a known function, however it is spelt, and knows what it may change."""

import builtins
import operator
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg
from torch.nn import functional as F

from marlx import _ops, _torch
from marlx._graphs._values import constant, example, shares_memory

ACTIVATIONS = _ops.ACTIVATION_FUNCTIONS
PRODUCTS = {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum"}

_REARRANGING = {
    *("getitem", "getattr", "size", "dim", "item", "select", "narrow", "unbind", "split", "chunk"),
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "expand_as"),
    *("t", "transpose", "permute", "movedim", "contiguous", "clone", "detach"),
}
# Their results may be their inputs, although they write nothing.
_ALIASING = {*_REARRANGING, "to", "float", "_add_batch_dim", "_remove_batch_dim"}
# These change no tensor and no global mode, so other work may move across them. So do
# the operators that ATen calls pointwise.
_HARMLESS = {
    *_ALIASING,
    *("cat", "stack", "zeros", "zeros_like", "softmax", "softplus", "truediv", "sum", "mean"),
    *("log_softmax", "argmax", "gather", "one_hot"),
    *("invert", "and_", "or_", "ones", "ones_like", "new_zeros", "arange", "tril", "triu"),
    *("masked_fill", "multi_head_attention_forward", "_transformer_encoder_layer_fwd"),
}
# Their results share memory with nothing, unless they work in place or drop nothing.
_ALLOCATING = {
    *PRODUCTS,
    *ACTIVATIONS,
    "add",
    "dropout",
    "glu",
    "conv2d",
    "layer_norm",
    "rms_norm",
    "scaled_dot_product_attention",
    "gru_cell",
    "lstm_cell",
}

_Arguments = tuple[Any, ...] | None


def _scaled_product(
    input: Any, left: Any, right: Any, *, beta: Any = 1, alpha: Any = 1
) -> _Arguments:
    return (left, right, input) if (beta, alpha) == (1, 1) else None


def _einsum(equation: Any, *operands: Any) -> _Arguments:
    listed = len(operands) == 1 and isinstance(operands[0], list | tuple)
    operands = tuple(operands[0]) if listed else operands
    return (*operands, equation) if isinstance(equation, str) and len(operands) == 2 else None


def _last_axis_chunk(input: Any, chunks: Any, dim: Any = 0) -> _Arguments:
    return (input, chunks) if dim in (-1, example(input).ndim - 1) else None


def _batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> _Arguments:
    return input, running_mean, running_var, weight, bias, training, momentum, eps


def _convolution(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> _Arguments:
    is_plain = groups == 1 and dilation in (1, (1, 1), [1, 1])
    return (input, weight, bias, stride, padding) if is_plain else None


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    scale: Any = None,
) -> _Arguments:
    return query, key, value, attn_mask, dropout_p, is_causal, scale


def _activation_signature(defaults: Mapping[str, Any]) -> Callable[..., _Arguments]:
    """Gives the input, and a dict of the other arguments."""

    def signature(input: Any, *args: Any, **kwargs: Any) -> _Arguments:
        given = dict(zip([*defaults, "inplace"], args, strict=False)) | kwargs
        given.pop("inplace", None)
        return (input, {**defaults, **given}) if given.keys() <= defaults.keys() else None

    return signature


# Each takes torch's parameters and gives the ones that matter, or None for an unsupported variant.
_SIGNATURES: dict[str, Callable[..., _Arguments]] = {
    "linear": lambda input, weight, bias=None: (input, weight, bias),
    "matmul": lambda input, other: (input, other, None),
    **dict.fromkeys(("mm", "bmm"), lambda input, mat2: (input, mat2, None)),
    **dict.fromkeys(("addmm", "baddbmm"), _scaled_product),
    "einsum": _einsum,
    **dict.fromkeys(("add", "sub", "mul", "div", "truediv"), lambda input, other: (input, other)),
    **{name: _activation_signature(defaults) for name, defaults in ACTIVATIONS.items()},
    "layer_norm": lambda input, normalized_shape, weight=None, bias=None, eps=1e-5: (
        input,
        normalized_shape,
        weight,
        bias,
        eps,
    ),
    "rms_norm": lambda input, normalized_shape, weight=None, eps=None: (
        input,
        normalized_shape,
        weight,
        None,
        eps,
    ),
    "batch_norm": _batch_norm,
    "conv2d": _convolution,
    "scaled_dot_product_attention": _attention,
    "glu": lambda input, dim=-1: (input, dim),
    "cat": lambda tensors, dim=0: (tensors, dim),
    "softmax": lambda input, dim, *, _stacklevel=3, dtype=None: None if dtype else (input, dim),
    "masked_fill": lambda input, mask, value: (input, mask, value),
    **dict.fromkeys(
        ("sum", "mean"), lambda input, dim, keepdim=False: None if keepdim else (input, dim)
    ),
    "select": lambda input, dim, index: (input, dim, index),
    "dropout": lambda input, p=0.5, training=True, inplace=False: (input, p, training),
    "chunk": _last_axis_chunk,
    "getitem": lambda input, index: (input, index),
    **dict.fromkeys(("unbind", "stack"), lambda input, dim=0: (input, dim)),
    "where": lambda condition, input, other: (condition, input, other),
}

_IN_PLACE_OPERATORS = {f"i{name}": name for name in ("add", "sub", "mul", "truediv")}


class TorchCall(NamedTuple):
    name: str
    arguments: tuple[Any, ...]
    in_place: bool


def name_of(node: Node) -> str:
    """The name of one of torch's or Python's own functions; empty for any other node."""
    if node.op == "call_method":
        return str(node.target)
    if node.target in (torch.ops.aten.mT, torch.ops.aten.numpy_T):  # x.mT and x.T
        return "transpose"
    name = getattr(node.target, "__name__", "") if node.op == "call_function" else ""
    known = any(getattr(namespace, name, None) is node.target for namespace in _namespaces())
    return name if known else ""


@cache
def _namespaces() -> tuple[Any, ...]:
    private = _torch.graphs()
    return torch, F, Tensor, operator, builtins, private.functorch, private.predispatch


def out_of_place_name(node: Node) -> str:
    name = name_of(node)
    return _IN_PLACE_OPERATORS.get(name) or (
        name if name.endswith("__") else name.removesuffix("_")
    )


def read(node: Any) -> TorchCall | None:
    """None unless the node calls a function of `_SIGNATURES` with no other argument."""
    if not isinstance(node, Node):
        return None
    name, arguments = out_of_place_name(node), _arguments(node)
    in_place = written_by(node) is not None
    if arguments is None or (in_place and name in PRODUCTS):
        return None
    return TorchCall(name, arguments, in_place)


def _arguments(node: Node) -> _Arguments:
    name = out_of_place_name(node)
    # Tensor.where takes its arguments in another order.
    if name not in _SIGNATURES or (name == "where" and node.target is not torch.where):
        return None
    try:
        return _SIGNATURES[name](*node.args, **node.kwargs)
    except TypeError:
        return None


def is_same_call(node: Node, other: Node) -> bool:
    """Whether they differ only in the nodes that they take."""
    forms = [(n.op, n.target, map_arg((n.args, n.kwargs), lambda _: "node")) for n in (node, other)]
    return forms[0] == forms[1]


def written_by(node: Node) -> Node | None:
    """The argument that a node may overwrite.

    However an in-place call is spelt, the result that the graph records for it is that argument.
    """
    name = name_of(node)
    if name == "setitem":
        return node.all_input_nodes[0]
    if name in _ALIASING or is_idle_dropout(node):
        return None
    return next((other for other in node.all_input_nodes if shares_memory(node, other)), None)


def is_idle_dropout(node: Node) -> bool:
    arguments = _arguments(node) if out_of_place_name(node) == "dropout" else None
    return arguments is not None and (arguments[2] is False or constant(arguments[1]) == 0)


def is_harmless(node: Node) -> bool:
    """Whether the node provably changes nothing that another node reads."""
    if node.op in ("placeholder", "get_attr") or node.target in _ops.OPERATORS:
        return True
    name = out_of_place_name(node)
    if written_by(node) is not None:
        call = read(node)
        return call is not None and name in _ALLOCATING and _is_private(call.arguments[0])
    if "out" in node.kwargs or name != name_of(node):
        return False
    if node.target is F.batch_norm:
        return (call := read(node)) is not None and call.arguments[5] is False
    return name in _HARMLESS or name in _ALLOCATING or is_pointwise(name)


@cache
def is_pointwise(name: str) -> bool:
    """Whether ATen calls that function pointwise, and it draws no random numbers."""
    packet = getattr(torch.ops.aten, name, None) if name else None
    overloads = packet.overloads() if packet is not None and hasattr(packet, "overloads") else []
    tags = {tag for overload in overloads for tag in getattr(packet, overload).tags}
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


def _is_private(node: Node) -> bool:
    """Whether its memory is seen by its one user alone."""
    call = read(node)
    if call is None or call.name not in _ALLOCATING or len(node.users) != 1:
        return False
    return _is_private(call.arguments[0]) if call.in_place or call.name == "dropout" else True


def computes_nothing(node: Node) -> bool:
    return node.op in ("placeholder", "get_attr", "output") or name_of(node) in _REARRANGING
