"""Lays out a chain's operands as the MLP operator takes them.

That is x [*B, A or 1, I], then each layer's weight [A, O, I] and its three vectors, [A, O] or None.
The values are proxies. Each view costs microseconds at run time, so none is made for nothing.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from marlx import _ops
from marlx._graphs._chains import Chain
from marlx._graphs._editor import Editor
from marlx._graphs._products import Product
from marlx._graphs._values import example, same_size, shape
from marlx._graphs._vmaps import LoneVmap

type Operands = tuple[Any, list[_ops.Layer[Any]]]


def of_chain(editor: Editor, chain: Chain) -> Operands:
    """A chain on stacked weights is a team; one on single weights is a team of one."""
    x, layers = _sorted_axes(editor, chain)
    first = chain.products[0]
    if first.x_axes.stack is None:
        x = x.unsqueeze(-2)
    if first.axes.stack is None:
        layers = [layer.with_parameters(lambda value: value.unsqueeze(0)) for layer in layers]
    return x, layers


def of_loop(editor: Editor, chains: Sequence[Chain]) -> Operands:
    """One chain on single weights per agent. An input that they all share is not copied."""
    xs, networks = zip(*(_sorted_axes(editor, chain) for chain in chains), strict=True)
    shared = all(x.node is xs[0].node for x in xs)
    x = xs[0].unsqueeze(-2) if shared else torch.stack(xs, -2)
    return x, [_stacked(layers) for layers in zip(*networks, strict=True)]


def _stacked(layers: Sequence[_ops.Layer[Any]]) -> _ops.Layer[Any]:
    by_field = zip(*(layer.parameters for layer in layers), strict=True)
    stacks = (torch.stack(values) for values in by_field if values[0] is not None)
    return layers[0].with_parameters(lambda _: next(stacks))


def of_vmap(editor: Editor, chain: Chain, vmap: LoneVmap) -> Operands:
    """From the tensors outside the vmap, whose mapped axis becomes the agents'."""

    def mapped_at(node: Node, axis: int) -> Any:
        source, in_dim = vmap.inputs[node]
        return moved(editor.proxy(source), [in_dim], [axis], source)

    def parameter(node: Node) -> Any:
        if node in vmap.inputs:
            return mapped_at(node, 0)
        weight, in_dim = vmap.inputs[chain.products[0].weight]
        return editor.proxy(node).expand(
            editor.proxy(weight).size(in_dim), *[-1] * len(shape(node))
        )

    x = chain.products[0].x
    data = mapped_at(x, -2) if x in vmap.inputs else editor.proxy(x).unsqueeze(-2)
    return data, [layer.with_parameters(parameter) for layer in chain.network.layers]


def moved(value: Any, sources: Sequence[int], targets: Sequence[int], like: Node) -> Any:
    """`movedim` on a value with as many axes as `like`."""
    rank = len(shape(like))
    order = [axis for axis in range(rank) if axis not in {source % rank for source in sources}]
    for target, source in sorted(
        (t % rank, s % rank) for s, t in zip(sources, targets, strict=True)
    ):
        order.insert(target, source)
    return value if order == sorted(order) else value.permute(order)


def _sorted_axes(editor: Editor, chain: Chain) -> Operands:
    """With an agent axis only where the chain has one."""
    dtype = example(chain.nodes[-1]).dtype

    def operand(node: Node) -> Any:
        # Only autocast, or the promotion of a bias, lets the dtypes differ: both cast like this.
        return editor.proxy(node) if example(node).dtype == dtype else editor.proxy(node).to(dtype)

    def sorted_layer(layer: _ops.Layer[Node], product: Product) -> _ops.Layer[Any]:
        order = product.weight_order
        vectors = (node for node in layer.parameters[1:] if node is not None)
        values = [_vector(editor, operand(node), node, product) for node in vectors]
        values.insert(0, moved(operand(layer.weight), order, range(len(order)), layer.weight))
        return layer.with_parameters(lambda _: values.pop(0))

    x, x_axes = chain.products[0].x, chain.products[0].x_axes
    data = moved(operand(x), x_axes.present, [-2, -1][-len(x_axes.present) :], x)
    return data, list(map(sorted_layer, chain.network.layers, chain.products))


def _vector(editor: Editor, vector: Any, node: Node, product: Product) -> Any:
    """[A, O] or [O], from a tensor that broadcasts against the layer's result along the rows."""
    rank, (stack, features) = len(shape(node)), product.axes
    # It lines up with the result on the right.
    offset = product.rank - rank
    vector = moved(vector, [features - offset], [-1], node)
    if stack is None:
        return vector if rank == 1 else vector.flatten()
    if rank > 2:
        vector = vector.flatten(0, -2)
    sets = shape(product.weight)[product.weight_order[0]]
    if stack >= offset and same_size(shape(node)[stack - offset], sets):
        return vector
    return vector.expand(editor.proxy(product.weight).size(product.weight_order[0]), -1)
