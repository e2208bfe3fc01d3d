"""Describes the nodes that follow a linear layer as stages, for as long as one call takes them."""

from dataclasses import dataclass
from math import inf

from torch.fx import Node

from marlx import _ops
from marlx._graphs._calls import PRODUCTS, TorchCall, name_of, read
from marlx._graphs._editor import obstacle, place
from marlx._graphs._products import Axes, Product, is_bias, readings
from marlx._graphs._readings import stage_of
from marlx._graphs._values import (
    example,
    same_size,
    shape,
    suits_kernels,
    traced_size,
)


@dataclass
class Chain:
    """Nodes of which each is used by the next alone, so that only the last one's value matters."""

    nodes: list[Node]
    network: _ops.LayerChain[Node]
    products: list[Product]  # One for each of the network's layers.
    ending: str = ""  # Why it goes no further; empty where the network ends too.

    @property
    def operands(self) -> list[Node | None]:
        parameters = (node for layer in self.network.layers for node in layer.parameters)
        return [self.products[0].x, *parameters]

    @property
    def axes(self) -> Axes:
        """Of its result so far."""
        return self.products[-1].axes


def chain_from(node: Node, taken: set[Node], max_width: float = inf) -> Chain | str:
    """The longest chain that starts with this product, or the reason that there is none.

    Two chains may meet in a sum or a product; `taken` holds the nodes of the earlier ones.
    """
    call = read(node)
    products = list(readings(node, call)) if call else []
    if not products:
        return f"{name_of(node)} is not a linear layer on plain floating-point tensors here"
    chains = [
        _grown(Chain([node], _ops.LayerChain(product.stage), [product]), taken, max_width)
        for product in products
        if _fits(product, max_width)
    ]
    if not chains:
        return f"the kernels take layers with 1 to {max_width} outputs"
    return max(chains, key=lambda chain: (len(chain.nodes), chain.products[0].axes.features))


def _fits(product: Product, max_width: float) -> bool:
    sizes = shape(product.weight)
    outputs, inputs = (traced_size(sizes[axis]) for axis in product.weight_order[-2:])
    return 0 < outputs <= max_width and inputs > 0


def _grown(chain: Chain, taken: set[Node], max_width: float) -> Chain:
    while len(chain.nodes[-1].users) == 1:
        value = chain.nodes[-1]
        (node,) = value.users
        if node.op == "output" or name_of(node) in ("_remove_batch_dim", "stack"):
            return chain
        if blocker := obstacle(value, node):
            chain.ending = f"{_label(blocker)} may change a tensor or a mode"
            return chain
        if node in taken or not _extend(chain, value, node, max_width):
            chain.ending = f"{_label(node)} does not fuse there"
            return chain
        chain.nodes.append(node)
    if chain.nodes[-1].users:
        chain.ending = "its result is used more than once"
    return chain


def _label(node: Node) -> str:
    return f"{name_of(node) or getattr(node.target, '__name__', node.name)} at {place(node)}"


def _extend(chain: Chain, value: Node, node: Node, max_width: float) -> bool:
    """Offers `node`, the only user of `value`, to the chain's network."""
    call, axes = read(node), chain.axes
    if call is None or sum(argument is value for argument in call.arguments) != 1:
        return False
    if not suits_kernels(node) or example(node).dtype != example(value).dtype:
        return False
    if call.name in PRODUCTS:
        return _extend_by_product(chain, value, node, call, max_width)
    first, *others = call.arguments
    if call.name == "add":
        bias = others[0] if first is value else first
        is_added = (first is value or not call.in_place) and is_bias(bias, value, axes)
        return is_added and chain.network.add_bias(bias)
    stage = stage_of(node) if first is value else None
    if isinstance(stage, _ops.NormStage) and axes.features != len(shape(value)) - 1:
        return False
    return stage is not None and chain.network.extend(stage)


def _extend_by_product(
    chain: Chain, value: Node, node: Node, call: TorchCall, max_width: float
) -> bool:
    axes = chain.axes
    for product in readings(node, call):
        if product.x is not value or product.x_axes != axes or not _fits(product, max_width):
            continue
        if axes.stack is None or product.axes.stack is None:
            same_sets = axes.stack == product.axes.stack
        else:
            same_sets = same_size(shape(value)[axes.stack], shape(node)[product.axes.stack])
        if same_sets and chain.network.extend(product.stage):
            chain.products.append(product)
            return True
    return False
