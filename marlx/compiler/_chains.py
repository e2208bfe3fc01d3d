"""Follows a linear layer through the bias, norm, activation and layers that one kernel can take."""

from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from marlx import _ops
from marlx.compiler._calls import ACTIVATIONS, PRODUCTS, Call, name_of, read
from marlx.compiler._editor import obstacle, place
from marlx.compiler._layers import Layer, is_bias, readings
from marlx.compiler._values import constant, example, same_size, shape, suits_kernels, traced_size

# The widest layer that the kernels are tuned for. Beyond it, torch's matrix products are as good.
MAX_WIDTH = 1024


@dataclass
class Chain:
    """Nodes of which each is used by the next alone, so that only the last one's value matters."""

    nodes: list[Node]
    layers: list[Layer]
    ending: str = ""  # Why it goes no further; empty where the network ends too.

    @property
    def operands(self) -> list[Node | None]:
        return [self.layers[0].x, *(node for layer in self.layers for node in layer.parameters)]


def chain_from(node: Node, taken: set[Node]) -> Chain | str:
    """The longest chain that starts with this product, or the reason that there is none.

    Two chains may meet in a sum or a product; `taken` holds the nodes of the earlier ones.
    """
    call = read(node)
    layers = list(readings(node, call)) if call else []
    if not layers:
        return f"{name_of(node)} is not a linear layer on plain floating-point tensors here"
    chains = [_grown(Chain([node], [layer]), taken) for layer in layers if _fits(layer)]
    if not chains:
        return f"the kernels take layers with 1 to {MAX_WIDTH} outputs"
    return max(chains, key=lambda chain: (len(chain.nodes), chain.layers[0].axes.features))


def _fits(layer: Layer) -> bool:
    outputs, inputs = (traced_size(shape(layer.weight)[axis]) for axis in layer.weight_order[-2:])
    return 0 < outputs <= MAX_WIDTH and inputs > 0


def _grown(chain: Chain, taken: set[Node]) -> Chain:
    while len(chain.nodes[-1].users) == 1:
        value = chain.nodes[-1]
        (node,) = value.users
        if node.op == "output" or name_of(node) in ("_remove_batch_dim", "stack"):
            return chain
        if blocker := obstacle(value, node):
            chain.ending = f"{_label(blocker)} may change a tensor or a mode"
            return chain
        if node in taken or not _absorb(chain, value, node):
            chain.ending = f"{_label(node)} does not fuse there"
            return chain
        chain.nodes.append(node)
    if chain.nodes[-1].users:
        chain.ending = "its result is used more than once"
    return chain


def _label(node: Node) -> str:
    return f"{name_of(node) or getattr(node.target, '__name__', node.name)} at {place(node)}"


def _absorb(chain: Chain, value: Node, node: Node) -> bool:
    """Makes `node`, the only user of `value`, part of the chain's layers if it can be."""
    call, layer = read(node), chain.layers[-1]
    if call is None or sum(argument is value for argument in call.arguments) != 1:
        return False
    if not suits_kernels(node) or example(node).dtype != example(value).dtype:
        return False
    if call.name in PRODUCTS:
        return _absorb_layer(chain, value, node, call)
    first, *others = call.arguments
    if call.name == "add" and layer.is_linear and layer.bias is None:
        bias = others[0] if first is value else first
        if (first is value or not call.in_place) and is_bias(bias, value, layer.axes):
            layer.bias = bias
            return True
    if first is not value:
        return False
    if call.name == "dropout":
        probability, training = others
        return training is False or constant(probability) == 0
    if call.name == "layer_norm":
        return layer.is_linear and _absorb_norm(layer, value, *others)
    if call.name in ACTIVATIONS and layer.activation == _ops.IDENTITY:
        layer.activation = _activation(call.name, *others)
        return layer.activation != _ops.IDENTITY
    return False


def _absorb_layer(chain: Chain, value: Node, node: Node, call: Call) -> bool:
    axes = chain.layers[-1].axes
    for layer in readings(node, call):
        if layer.x is not value or layer.x_axes != axes or not _fits(layer):
            continue
        if axes.stack is None or layer.axes.stack is None:
            same_sets = axes.stack == layer.axes.stack
        else:
            same_sets = same_size(shape(value)[axes.stack], shape(node)[layer.axes.stack])
        if same_sets and len(chain.layers) < _ops.MAX_LAYERS:
            chain.layers.append(layer)
            return True
    return False


def _absorb_norm(layer: Layer, value: Node, sizes: Any, weight: Any, bias: Any, eps: Any) -> bool:
    over_features = isinstance(sizes, tuple | list) and len(sizes) == 1
    if not over_features or layer.axes.features != len(shape(value)) - 1:
        return False
    if not all(vector is None or suits_kernels(vector) for vector in (weight, bias)):
        return False
    if (eps := constant(eps)) is None:
        return False
    layer.norm_eps, layer.norm_weight, layer.norm_bias = eps, weight, bias
    return True


def _activation(name: str, setting: Any = None) -> _ops.Activation:
    """The identity if its slope or alpha is known only at run time."""
    if name == "gelu":
        return _ops.activation_named("gelu_tanh" if setting == "tanh" else "gelu")
    activation = _ops.activation_named(name)
    alpha = activation.alpha if setting is None else constant(setting)
    return _ops.IDENTITY if alpha is None else activation._replace(alpha=alpha)
