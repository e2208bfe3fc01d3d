"""Reads nodes as stages that work on rows: small networks, which blocks then join."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from marlx import _ops
from marlx._graphs._calls import ACTIVATIONS, is_idle_dropout, name_of, read
from marlx._graphs._values import (
    Size,
    constant,
    example,
    has_shape,
    needs_gradient,
    same_size,
    shape,
    suits_kernels,
    traced_size,
)


class Part(NamedTuple):
    """One of some equal parts of a parameter's outputs, as attention packs its projections."""

    node: Node
    number: int
    parts: int


class Mask(NamedTuple):
    """A mask as a stage takes it, [*B, queries or 1, keys] or [*B, 1], from one in the graph."""

    node: Node | None  # None for a causal one, which has those `sizes`
    axes: tuple[Any, ...] = ()  # an index that adds or drops leading axes
    # What stands for its nonzero and its zero values. None keeps the values.
    values: tuple[float, float] | None = None
    sizes: tuple[Size, ...] = ()


class Reading(NamedTuple):
    nodes: list[Node]  # The last is the result, and nothing else uses the others.
    network: _ops.Network[Node | Part]
    sources: Sequence[Node]
    masks: Sequence[Mask] = ()  # Their sum is one more input of the network.

    @property
    def operands(self) -> list[Node]:
        """Besides the sources: what must be there before a call starts."""
        parameters = [p.node if isinstance(p, Part) else p for p in self.network.parameters()]
        return [*parameters, *(mask.node for mask in self.masks if mask.node is not None)]


def is_uniform(reading: Reading) -> bool:
    """Whether its tensors are plain, with features, and of one dtype."""
    result = reading.nodes[-1]
    masks = {mask.node for mask in reading.masks}
    tensors = [result, *reading.sources, *(n for n in reading.operands if n not in masks)]
    return all(
        suits_kernels(node)
        and example(node).dtype == example(result).dtype
        and len(shape(node)) > 0
        and traced_size(shape(node)[-1]) > 0
        for node in tensors
    )


def read_layer(node: Node) -> Reading | None:
    call = read(node)
    if call is None or not (suits_kernels(node) and shape(node)):
        return None
    if call.name in ("cat", "getitem"):
        return _READERS[call.name](node, *call.arguments)
    if not any(suits_kernels(argument) for argument in call.arguments[:2]):
        return None
    if call.name in _READERS:
        return _READERS[call.name](node, *call.arguments)
    stage = stage_of(node)
    return None if stage is None else _lone(node, stage, call.arguments[0])


def stage_of(node: Node) -> _ops.Stage[Node] | None:
    """The stage that a dropout, a norm or an activation applies to its first argument."""
    call = read(node)
    if call is None:
        return None
    x, *others = call.arguments
    if call.name == "dropout":
        probability = 0 if is_idle_dropout(node) else constant(others[0])
        return None if probability is None or probability >= 1 else _ops.DropoutStage(probability)
    if call.name in ("layer_norm", "rms_norm"):
        return _norm(call.name == "layer_norm", x, *others)
    if call.name in ACTIVATIONS:
        # A slope that is known only at run time becomes None, which no activation takes.
        arguments = {k: constant(v) if isinstance(v, Node) else v for k, v in others[0].items()}
        return _ops.activation_called(call.name, arguments)
    return None


def _norm(
    centers: bool, x: Node, sizes: Any, weight: Any, bias: Any, given_eps: Any
) -> _ops.NormStage[Node] | None:
    if not (isinstance(sizes, tuple | list) and len(sizes) == 1 and suits_kernels(x)):
        return None
    if not all(vector is None or suits_kernels(vector) for vector in (weight, bias)):
        return None
    if given_eps is None:
        return _ops.NormStage(weight, bias, 0, centers, -1.0)
    eps = constant(given_eps)
    return None if eps is None or eps < 0 else _ops.NormStage(weight, bias, 0, centers, eps)


def _lone(node: Node, stage: _ops.Stage[Any], *sources: Node) -> Reading:
    return Reading([node], _ops.lone(stage, len(sources)), sources)


def _has_parameters(weight: Any, rank: int, bias: Any) -> bool:
    if not suits_kernels(weight) or len(shape(weight)) != rank:
        return False
    if not all(traced_size(size) > 0 for size in shape(weight)):
        return False
    return bias is None or (suits_kernels(bias) and has_shape(bias, shape(weight)[:1]))


def _linear(node: Node, x: Node, weight: Node, bias: Node | None) -> Reading | None:
    is_layer = _has_parameters(weight, 2, bias)
    return _lone(node, _ops.LinearStage(weight, bias), x) if is_layer else None


def _convolution(
    node: Node, x: Node, weight: Node, bias: Node | None, stride: Any, padding: Any
) -> Reading | None:
    if not _has_parameters(weight, 4, bias):
        return None
    kernel = [int(size) for size in shape(weight)[-2:]]
    stage = _ops.convolution_stage(weight, bias, kernel, stride, padding)
    return None if stage is None else _lone(node, stage, x)


def _batch_norm(
    node: Node, x: Node, mean: Any, variance: Any, weight: Any, bias: Any, *options: Any
) -> Reading | None:
    stage = batch_norm_stage(node)
    if stage is None or mean is None or needs_gradient(mean) or needs_gradient(variance):
        return None
    return _lone(node, stage, x)


def batch_norm_stage(node: Node) -> _ops.BatchNormStage[Any] | None:
    """For rows of features, with options that are plain numbers."""
    call = read(node)
    if call is None or call.name != "batch_norm" or len(shape(node)) != 2:
        return None
    _, mean, variance, weight, bias, is_training, momentum, eps = call.arguments
    if node.target is not torch.nn.functional.batch_norm or type(is_training) is not bool:
        return None
    momentum, eps = constant(momentum), constant(eps)
    if momentum is None or eps is None:
        return None
    return _ops.BatchNormStage(weight, bias, mean, variance, is_training, eps, momentum)


def _is_like(node: Any, result: Node) -> bool:
    return suits_kernels(node) and has_shape(node, shape(result))


def _add(node: Node, first: Any, second: Any) -> Reading | None:
    are_alike = _is_like(first, node) and _is_like(second, node)
    return _lone(node, _ops.AddStage(), first, second) if are_alike else None


def _multiply(node: Node, first: Any, second: Any) -> Reading | None:
    if _is_like(first, node) and _is_like(second, node):
        return _lone(node, _ops.MultiplyStage(), first, second)
    x, mask = (first, second) if _is_like(first, node) else (second, first)
    if not (_is_like(x, node) and is_constant_mask(mask, x)):
        return None
    if not has_shape(mask, (*shape(x)[:-1], 1)):
        return None
    values = (1.0, 0.0) if example(mask).dtype == torch.bool else None
    return Reading([node], _ops.lone(_ops.MultiplyStage(), 2), [x], [Mask(mask, (), values)])


def is_constant_mask(mask: Any, x: Node) -> bool:
    """Whether it is bool or of x's dtype, and needs no gradient."""
    tensor = example(mask)
    is_tensor = isinstance(tensor, torch.Tensor) and tensor.device == example(x).device
    return is_tensor and tensor.dtype in (torch.bool, example(x).dtype) and not needs_gradient(mask)


def _concat(node: Node, tensors: Any, dim: Any) -> Reading | None:
    if dim not in (-1, len(shape(node)) - 1) or not isinstance(tensors, tuple | list):
        return None
    fit = all(suits_kernels(x) and len(shape(x)) == len(shape(node)) for x in tensors)
    return (
        _lone(node, _ops.ConcatStage(), *tensors)
        if fit and len(tensors) <= _ops.MAX_SOURCES
        else None
    )


def _slice(node: Node, pieces: Any, index: Any) -> Reading | None:
    """One of the equal pieces that `chunk` or `split` cuts the features into."""
    if not isinstance(pieces, Node) or name_of(pieces) not in ("chunk", "split"):
        return None
    x: Any = pieces.args[0] if pieces.args else None
    if type(index) is not int or not suits_kernels(x):
        return None
    parts, (*rows, width) = len(example(pieces)), shape(node)
    are_equal = all(same_size(piece.shape[-1], width) for piece in example(pieces))
    if not (are_equal and has_shape(x, (*rows, parts * width))):
        return None
    return _lone(node, _ops.SliceStage(index % parts, parts), x)


def _glu(node: Node, x: Node, dim: Any) -> Reading | None:
    return Reading([node], _ops.GLU, [x]) if dim in (-1, len(shape(x)) - 1) else None


def _pool(node: Node, x: Node, dim: Any) -> Reading | None:
    rank = len(shape(x))
    if rank < 3 or dim not in (-2, rank - 2) or traced_size(shape(x)[-2]) > _ops.MAX_ENTITIES:
        return None
    return _lone(node, _ops.PoolStage(name_of(node) == "mean"), x)


_READERS: dict[str, Callable[..., Reading | None]] = {
    "linear": _linear,
    "conv2d": _convolution,
    "batch_norm": _batch_norm,
    "add": _add,
    "mul": _multiply,
    "cat": _concat,
    "getitem": _slice,
    "glu": _glu,
    **dict.fromkeys(("sum", "mean"), _pool),
}
