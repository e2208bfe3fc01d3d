"""Reads attention over a batch of sets [B, entities, features], in the ways that it is spelt."""

import inspect
from math import inf
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.nn import functional as F

from marlx import _ops
from marlx._graphs._calls import is_idle_dropout, name_of, read
from marlx._graphs._readings import Mask, Part, Reading, is_constant_mask, stage_of
from marlx._graphs._values import constant, example, has_shape, same_size, shape, traced_size

_ALL = slice(None)
_MULTI_HEAD = inspect.signature(F.multi_head_attention_forward)
# Of torch._transformer_encoder_layer_fwd, which nn.TransformerEncoderLayer calls in evaluation.
_ENCODER_ARGUMENTS = 20


def read_attention(node: Node) -> Reading | None:
    """The attention whose result, [B, queries, features], is this node."""
    if not isinstance(example(node), torch.Tensor) or len(shape(node)) != 3:
        return None
    if name_of(node) == "_transformer_encoder_layer_fwd":
        reading = _encoder_layer(node)
    else:
        reading = _multi_head(node) or _over_heads(node)
    if reading is None or any(len(shape(source)) != 3 for source in reading.sources):
        return None
    inner, (batch, *_) = set(reading.nodes), shape(node)
    is_whole = all(inner >= set(other.users) for other in reading.nodes[:-1])
    fits = all(
        same_size(shape(x)[0], batch) and 0 < traced_size(shape(x)[1]) <= _ops.MAX_ENTITIES
        for x in reading.sources
    )
    return reading if is_whole and fits else None


class _Trail:
    """Walks from a result to its operands, and keeps the nodes that it passes."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def past(self, node: Any, *names: str) -> tuple[Any, ...] | None:
        """The node's arguments, if it calls a function of one of these names."""
        call = read(node)
        if call is None or call.in_place or call.name not in names:
            return None
        self.nodes.append(node)
        return call.arguments

    def past_copies(self, node: Any) -> Any:
        while isinstance(node, Node) and name_of(node) == "contiguous":
            self.nodes.append(node)
            node = node.args[0]
        return node

    def past_swap(self, node: Any, first: int, second: int) -> Any:
        """The operand of a node that swaps those two axes; else None."""
        node = self.past_copies(node)
        if not isinstance(node, Node) or not isinstance(example(node), torch.Tensor):
            return None
        rank = len(shape(node))
        order = list(range(rank))
        if rank > max(first, second) and node.args and not node.kwargs:
            order[first], order[second] = second, first
            if _permutation(node, rank) == order:
                self.nodes.append(node)
                return node.args[0]
        return None

    def past_reshape(self, node: Any) -> Any:
        node = self.past_copies(node)
        names = ("view", "reshape", "flatten", "unflatten")
        if not isinstance(node, Node) or name_of(node) not in names or not node.args:
            return None
        self.nodes.append(node)
        return node.args[0] if example(node).dtype == example(node.args[0]).dtype else None

    def in_order(self) -> list[Node]:
        return sorted(set(self.nodes))


def _permutation(node: Node, rank: int) -> list[int] | None:
    axes: Any = node.args[1:]
    axes = axes[0] if len(axes) == 1 and isinstance(axes[0], tuple | list) else axes
    if not all(type(axis) is int for axis in axes):
        return None
    if name_of(node) == "permute":
        return [axis % rank for axis in axes]
    if name_of(node) != "transpose" or node.target is torch.ops.aten.numpy_T:
        return None
    first, second = (axis % rank for axis in axes or (-2, -1))
    order = list(range(rank))
    order[first], order[second] = second, first
    return order


class _Core(NamedTuple):
    """Operands [B, heads, entities, features], or without the heads."""

    query: Any
    key: Any
    value: Any
    stage: _ops.AttentionStage
    mask: Mask | None


def _over_heads(node: Node) -> Reading | None:
    """`scaled_dot_product_attention` or its formula, with the views that split and join heads."""
    trail = _Trail()
    has_heads = name_of(node) in ("view", "reshape", "flatten")
    attended = trail.past_swap(trail.past_reshape(node), 1, 2) if has_heads else node
    if attended is None or len(shape(attended)) != 3 + has_heads:
        return None
    core = _product_attention(trail, attended) or _written_out(trail, attended)
    if core is None:
        return None
    sources, heads = list(core[:3]), int(constant(shape(attended)[1]) or 0) if has_heads else 1
    if any(
        not isinstance(example(x), torch.Tensor) or len(shape(x)) != 3 + has_heads for x in sources
    ):
        return None
    if has_heads:
        batch, _, queries, size = shape(attended)
        if not heads or not has_shape(node, (batch, queries, heads * size)):
            return None
        sources = [_before_heads(trail, operand, heads) for operand in sources]
    if any(source is None for source in sources):
        return None
    masks = [] if core.mask is None else [core.mask]
    network = _ops.lone(core.stage._replace(heads=heads), 3 + len(masks))
    return Reading(trail.in_order(), network, sources, masks)


def _before_heads(trail: _Trail, operand: Node, heads: int) -> Node | None:
    source = trail.past_reshape(trail.past_swap(operand, 1, 2))
    batch, own_heads, entities, size = shape(operand)
    fits = source is not None and has_shape(source, (batch, entities, heads * size))
    return source if fits and same_size(own_heads, heads) else None


def _product_attention(trail: _Trail, node: Node) -> _Core | None:
    arguments = trail.past(node, "scaled_dot_product_attention")
    if arguments is None:
        return None
    query, key, value, given_mask, dropout, is_causal, scale = arguments
    size = constant(shape(query)[-1])
    scale = (size and size**-0.5) if scale is None else constant(scale)
    dropout, mask = constant(dropout), None
    if scale is None or dropout is None or dropout >= 1 or type(is_causal) is not bool:
        return None
    scores = (*shape(query)[:-1], shape(key)[-2])
    if is_causal:
        mask = Mask(None, (None,), (0.0, -inf), scores[-2:])
    if given_mask is not None:
        mask = None if is_causal else _mask(given_mask, query, scores, (0.0, -inf))
        if mask is None:
            return None
    return _Core(query, key, value, _ops.AttentionStage(1, False, True, scale, dropout), mask)


def _written_out(trail: _Trail, node: Node) -> _Core | None:
    """dropout(softmax(masked(query @ key.mT * scale))) @ value."""
    if (product := trail.past(node, "matmul", "bmm")) is None:
        return None
    (weights, value, _), dropout = product, 0.0
    if isinstance(stage := stage_of(weights), _ops.DropoutStage):
        dropout = 0.0 if is_idle_dropout(weights) else stage.probability
        weights = (trail.past(weights, "dropout") or [None])[0]
    softmax = trail.past(weights, "softmax")
    if softmax is None or softmax[1] not in (-1, len(shape(node)) - 1):
        return None
    scores, mask, replaces = softmax[0], None, False
    if (masked := trail.past(scores, "masked_fill", "add")) is not None:
        replaces = len(masked) == 3
        fill = constant(masked[2]) if replaces else 1.0
        mask = _mask(masked[1], weights, shape(weights), (fill, 0.0)) if fill else None
        if mask is None or not has_shape(masked[0], shape(weights)):
            return None
        scores = masked[0]
    scores, scale = _unscaled(trail, scores)
    if (product := trail.past(scores, "matmul", "bmm")) is None:
        return None
    query, query_scale = _unscaled(trail, product[0])
    rank = len(shape(node))
    key = trail.past_swap(product[1], rank - 2, rank - 1)
    stage = _ops.AttentionStage(1, replaces, False, scale * query_scale, dropout)
    return None if key is None else _Core(query, key, value, stage, mask)


def _unscaled(trail: _Trail, node: Any) -> tuple[Any, float]:
    """The operand of a product or a quotient with a number, and that factor."""
    call = read(node)
    if call is None or call.name not in ("mul", "truediv", "div") or call.in_place:
        return node, 1.0
    x, number = call.arguments
    if call.name == "mul" and constant(x) is not None:
        x, number = number, x
    factor = constant(number)
    if not factor:
        return node, 1.0
    trail.nodes.append(node)
    return x, factor if call.name == "mul" else 1 / factor


def _mask(node: Any, like: Node, scores: Any, for_bool: tuple[float, float]) -> Mask | None:
    """For one that broadcasts against scores of that shape. None if it differs between heads."""
    if not is_constant_mask(node, like):
        return None
    sizes, values = shape(node), for_bool if example(node).dtype == torch.bool else None
    if not 0 < len(sizes) <= len(scores) or not same_size(sizes[-1], scores[-1]):
        return None
    if len(scores) == 3 or len(sizes) < 3:
        return Mask(node, (None,) * (3 - len(sizes)), values)
    if not same_size(sizes[-3], 1):
        return None
    return Mask(node, (_ALL, 0) if len(sizes) == 4 else (), values)


def _multi_head(node: Node) -> Reading | None:
    """nn.MultiheadAttention with batch_first, whose weights of attention nothing uses."""
    trail = _Trail()
    item = trail.past(trail.past_swap(node, 0, 1), "getitem")
    if item is None or item[1] != 0 or item[0].target is not F.multi_head_attention_forward:
        return None
    call = item[0]
    trail.nodes += [call, *(user for user in call.users if not user.users)]
    bound = _MULTI_HEAD.bind(*call.args, **call.kwargs)
    bound.apply_defaults()
    given = bound.arguments
    unsupported = ("bias_k", "bias_v", "add_zero_attn", "static_k", "static_v", "is_causal")
    dropout = constant(given["dropout_p"]) if given["training"] else 0.0
    sources = [trail.past_swap(given[name], 0, 1) for name in ("query", "key", "value")]
    if (
        any(given[name] for name in unsupported)
        or None in sources
        or dropout is None
        or dropout >= 1
    ):
        return None
    masks = []
    for name, axes in (("attn_mask", (None,)), ("key_padding_mask", (_ALL, None))):
        if (mask := given[name]) is not None:
            if not is_constant_mask(mask, node) or len(shape(mask)) != 2:
                return None
            masks.append(
                Mask(mask, axes, (-inf, 0.0) if example(mask).dtype == torch.bool else None)
            )
    weights = _parts(given["in_proj_weight"])
    if given["use_separate_proj_weight"]:
        weights = [given[f"{name}_proj_weight"] for name in "qkv"]
    heads = int(given["num_heads"] if type(given["num_heads"]) is int else 0)
    if not heads:
        return None
    # With need_weights torch takes a plain softmax, and else scaled_dot_product_attention.
    scale = (int(shape(node)[-1]) // heads) ** -0.5
    stage = _ops.AttentionStage(heads, False, not given["need_weights"], scale, dropout)
    output = _ops.LinearStage(given["out_proj_weight"], given["out_proj_bias"])
    network = _projected(stage, weights, _parts(given["in_proj_bias"]), output, bool(masks))
    nodes = [other for other in trail.in_order() if other is not node]
    return Reading([*nodes, node], network, sources, masks)


def _parts(packed: Node | None) -> list[Any]:
    return [None if packed is None else Part(packed, index, 3) for index in range(3)]


def _projected(
    stage: _ops.AttentionStage, weights: Any, biases: Any, output: Any, has_mask: bool
) -> _ops.Network[Any]:
    """Its inputs are those of the queries, keys and values, and perhaps a mask."""
    inputs = 3 + has_mask
    parts = [(_ops.lone(_ops.LinearStage(weights[i], biases[i])), [i]) for i in range(3)]
    parts.append((_ops.lone(stage, inputs), [inputs, inputs + 1, inputs + 2, 3][:inputs]))
    return _ops.joined(inputs, [*parts, (_ops.lone(output), [inputs + 3])], [inputs + 4])


def _encoder_layer(node: Node) -> Reading | None:
    if len(node.args) != _ENCODER_ARGUMENTS or node.kwargs:
        return None
    arguments: Any = node.args
    x, _, heads, weight, bias, out_weight, out_bias, uses_gelu, norm_first, eps = arguments[:10]
    *parameters, mask, mask_type = arguments[10:]
    if type(heads) is not int or type(eps) is not float or (mask is not None and mask_type != 1):
        return None
    masks = [] if mask is None else [Mask(mask, (_ALL, None), (-inf, 0.0))]
    stage = _ops.AttentionStage(heads, True, False, (int(shape(x)[-1]) // heads) ** -0.5, 0.0)
    output = _ops.LinearStage(out_weight, out_bias)
    attention = _projected(stage, _parts(weight), _parts(bias), output, bool(masks))
    norms = [
        _ops.lone(_ops.NormStage(parameters[i], parameters[i + 1], 0, True, eps)) for i in (0, 2)
    ]
    up, down = (_ops.lone(_ops.LinearStage(*parameters[i : i + 2])) for i in (4, 6))
    activation = _ops.lone(_ops.activation_named("gelu" if uses_gelu else "relu"))
    inputs, stream = 1 + len(masks), 0
    parts: list[tuple[_ops.Network[Any], list[int]]] = []

    def apply(part: _ops.Network[Any], *sources: int) -> int:
        parts.append((part, list(sources)))
        return inputs + len(parts) - 1

    for norm, branch in zip(
        norms, (attention, _ops.in_sequence([up, activation, down])), strict=True
    ):
        seen = apply(norm, stream) if norm_first else stream
        result = apply(branch, *[seen, seen, seen, 1][: branch.inputs])
        stream = apply(_ops.lone(_ops.AddStage(), 2), stream, result)
        stream = stream if norm_first else apply(norm, stream)
    return Reading([node], _ops.joined(inputs, parts, [stream]), [x], masks)
