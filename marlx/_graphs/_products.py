"""Reads a matrix product, in any spelling, as a linear layer on one weight or on a stack."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch.fx import Node

from marlx import _ops
from marlx._graphs._calls import TorchCall
from marlx._graphs._values import same_size, shape, suits_kernels

# One name per axis, as in einsum. Broadcast batch axes are numbered from the right.
Labels = Sequence[str | int]


class Axes(NamedTuple):
    """Where a tensor has the weight sets, if at all, and its features. The rest are rows."""

    stack: int | None
    features: int

    @property
    def present(self) -> list[int]:
        return [axis for axis in self if axis is not None]


class Product(NamedTuple):
    """A matrix product as a linear layer, with the axes that its operands have in the graph."""

    x: Node
    x_axes: Axes
    weight: Node
    weight_order: list[int]  # Permutes it to [sets, out, in] or [out, in].
    axes: Axes  # Of the result, like the rank.
    rank: int
    bias: Node | None = None  # Broadcasts against the result.

    @property
    def stage(self) -> _ops.LinearStage[Node]:
        return _ops.LinearStage(self.weight, self.bias)


def readings(node: Node, call: TorchCall) -> Iterator[Product]:
    """The ways to see a product as a layer: either factor may be the weight."""
    left, right, third = call.arguments
    if not all(map(suits_kernels, (node, left, right))):
        return
    ranks = len(shape(left)), len(shape(right))
    if call.name == "einsum":
        labels, bias = _einsum_labels(third, *ranks), None
    else:
        labels, bias = _matmul_labels(*ranks), third
    if labels is None or (call.name == "linear" and ranks[1] != 2):
        return
    left_labels, right_labels, result_labels = labels
    if call.name == "linear":
        factors = [((left, left_labels), (right, right_labels[::-1]))]
    else:
        pair = ((left, left_labels), (right, right_labels))
        factors = [pair, (pair[1], pair[0])]
    for x, weight in factors:
        product = _product(*x, *weight, node, result_labels)
        if product is not None and (bias is None or is_bias(bias, node, product.axes)):
            yield product._replace(bias=bias)


def is_bias(bias: Node, result: Node, axes: Axes) -> bool:
    """Whether it has a value per feature, and is the same for every row."""
    if not suits_kernels(bias):
        return False
    missing = len(shape(result)) - len(shape(bias))
    if not 0 <= missing <= axes.features:
        return False
    sizes = (1,) * missing + shape(bias)
    return all(
        (axis in axes and same_size(size, full)) or (axis != axes.features and same_size(size, 1))
        for axis, (size, full) in enumerate(zip(sizes, shape(result), strict=True))
    )


def _batch(rank: int) -> list[str | int]:
    return list(range(-rank, 0))


def _matmul_labels(left: int, right: int) -> tuple[Labels, Labels, Labels]:
    rows, columns = ["m"] * (left > 1), ["n"] * (right > 1)
    return (
        [*_batch(left - 2), *rows, "k"],
        [*_batch(right - 2), "k", *columns],
        [*_batch(max(left, right) - 2), *rows, *columns],
    )


def _einsum_labels(equation: str, *ranks: int) -> tuple[Labels, Labels, Labels] | None:
    factors, arrow, result = equation.replace(" ", "").replace("...", ".").partition("->")
    if not arrow:
        return None
    left, right = factors.split(",")
    spans = [
        r - len(term) + 1 if "." in term else 0
        for term, r in zip((left, right), ranks, strict=True)
    ]

    def labels(term: str, span: int) -> Labels:
        return [label for name in term for label in (_batch(span) if name == "." else [name])]

    return labels(left, spans[0]), labels(right, spans[1]), labels(result, max(spans))


def _product(
    x: Node, x_labels: Labels, weight: Node, weight_labels: Labels, result: Node, labels: Labels
) -> Product | None:
    if any(len(set(names)) != len(names) for names in (x_labels, weight_labels)):
        return None
    summed = {*x_labels, *weight_labels} - {*labels}
    own = [label for label in labels if label not in x_labels]
    if len(summed) != 1 or not own or len(weight_labels) > 3:
        return None
    (inner,), features = summed, own[-1]
    if inner not in x_labels or inner not in weight_labels:
        return None
    stack = [label for label in weight_labels if label not in (inner, features)]
    rows = [label for label in x_labels if label not in weight_labels]
    if rows != [label for label in labels if label in rows]:
        return None
    order = [weight_labels.index(label) for label in (*stack, features, inner)]
    x_stack = x_labels.index(stack[0]) if stack and stack[0] in x_labels else None
    x_axes = Axes(x_stack, x_labels.index(inner))
    axes = Axes(labels.index(stack[0]) if stack else None, labels.index(features))
    # Products also broadcast the weight's axes, and einsum even the summed one.
    if not same_size(shape(weight)[order[-1]], shape(x)[x_axes.features]):
        return None
    if axes.stack is not None and not same_size(shape(weight)[order[0]], shape(result)[axes.stack]):
        return None
    return Product(x, x_axes, weight, order, axes, len(labels))
