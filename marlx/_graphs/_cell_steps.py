"""Recognises one step of an LSTM or GRU cell: torch's own, or one written out."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from marlx import _ops
from marlx._graphs._calls import is_pointwise, is_same_call, name_of, read
from marlx._graphs._editor import obstacle
from marlx._graphs._readings import is_constant_mask
from marlx._graphs._values import example, has_shape, in_memory, shape, suits_kernels

# A pattern is (function, *patterns), a constant, or a name. A name stands for the same node
# wherever it occurs, and that node also fits the name's own pattern if it has one.
Patterns = dict[str, tuple[Any, ...]]
Match = dict[Any, Any]  # Names to what they stand for, and each node that was matched to itself.

_PRODUCTS: Patterns = {
    "from_x": ("linear", "x", "weight_ih", "bias_ih"),
    "from_h": ("linear", "h", "weight_hh", "bias_hh"),
}
_LSTM: Patterns = {
    **_PRODUCTS,
    "gates": ("chunk", ("add", "from_x", "from_h"), 4),
    "i": ("sigmoid", ("getitem", "gates", 0)),
    "f": ("sigmoid", ("getitem", "gates", 1)),
    "g": ("tanh", ("getitem", "gates", 2)),
    "o": ("sigmoid", ("getitem", "gates", 3)),
    "new_c": ("add", ("mul", "f", "c"), ("mul", "i", "g")),
    "new_h": ("mul", "o", ("tanh", "new_c")),
}
_GRU: Patterns = {
    **_PRODUCTS,
    "x_gates": ("chunk", "from_x", 3),
    "h_gates": ("chunk", "from_h", 3),
    "r": ("sigmoid", ("add", ("getitem", "x_gates", 0), ("getitem", "h_gates", 0))),
    "z": ("sigmoid", ("add", ("getitem", "x_gates", 1), ("getitem", "h_gates", 1))),
    "n": ("tanh", ("add", ("getitem", "x_gates", 2), ("mul", "r", ("getitem", "h_gates", 2)))),
    "new_h": ("add", "n", ("mul", "z", ("sub", "h", "n"))),
}
_CELLS = ((_ops.LSTM, _LSTM), (_ops.GRU, _GRU))


class CellStep(NamedTuple):
    cell: _ops.Cell
    nodes: set[Node]  # Nothing else uses them, but for the new state.
    x: Node  # [*B, I]
    is_init: Node | None  # [*B, 1]
    state: list[Node]  # Each [*B, H], before the reset.
    new_state: list[Node]
    weights: list[Node | None]
    factor: Node | None = None  # [*B, 1]. It multiplies the state, as a mask does.

    @property
    def inputs(self) -> list[Node]:
        """The operands that each step has for itself."""
        return [node for node in (self.x, self.is_init, self.factor) if node is not None]

    @property
    def operands(self) -> list[Node]:
        return [*self.inputs, *self.state, *(node for node in self.weights if node is not None)]


def step_ending_at(node: Node) -> CellStep | None:
    """The step whose output is this node."""
    if (step := _torch_step(node)) is not None:
        return _with_factor(_with_reset(step))
    for cell, patterns in _CELLS:
        for match in _matches("new_h", node, patterns, {}):
            names = ("h", "c")[: cell.states]
            step = CellStep(
                cell,
                {key for key in match if isinstance(key, Node)},
                match["x"],
                None,
                [match[name] for name in names],
                [match[f"new_{name}"] for name in names],
                [match[name] for name in _ops.weight_names(bias=True)],
            )
            if _is_whole(step) and _has_cell_shapes(step):
                return _with_factor(_with_reset(_with_input_view(step)))
    return None


def _torch_step(node: Node) -> CellStep | None:
    """Of nn.GRUCell, or of nn.LSTMCell, whose h is the first item of its result."""
    item = read(node)
    is_item = item is not None and item.name == "getitem" and item.arguments[1] == 0
    source: Any = node.args[0] if is_item else node
    if name_of(source) != ("lstm_cell" if is_item else "gru_cell"):
        return None
    call = _ops.read_recurrent(source.target, source.args, source.kwargs)
    items = sorted(source.users, key=lambda user: user.args[1:]) if is_item else [node]
    if call is None or (
        is_item and [user.args[1:] for user in items] not in ([(0,)], [(0,), (1,)])
    ):
        return None
    if not isinstance(call.state, list | tuple):
        return None
    weights = [*call.weights, None, None][:4]
    step = CellStep(call.cell, {source, *items}, call.x, None, list(call.state), items, weights)
    return step if all(map(suits_kernels, step.operands)) and _has_cell_shapes(step) else None


def _matches(pattern: Any, value: Any, patterns: Patterns, match: Match) -> Iterator[Match]:
    if isinstance(pattern, int):
        if type(value) is int and value == pattern:
            yield match
    elif isinstance(pattern, tuple):
        call = read(value)
        if call is not None and call.name == pattern[0] and not call.in_place:
            match = {**match, value: value}
            yield from _all_match(pattern[1:], call.arguments, patterns, match)
            if call.name in ("add", "mul"):
                yield from _all_match(pattern[1:], call.arguments[::-1], patterns, match)
    elif pattern in match:
        if match[pattern] is value:
            yield match
    elif pattern in patterns:
        yield from _matches(patterns[pattern], value, patterns, {**match, pattern: value})
    elif value is None or suits_kernels(value):
        yield {**match, pattern: value}


def _all_match(
    wanted: Sequence[Any], values: Sequence[Any], patterns: Patterns, match: Match
) -> Iterator[Match]:
    if not wanted:  # An activation's further arguments are none for tanh and sigmoid.
        yield match
        return
    for partial_match in _matches(wanted[0], values[0], patterns, match):
        yield from _all_match(wanted[1:], values[1:], patterns, partial_match)


def _is_whole(step: CellStep) -> bool:
    inner = step.nodes.difference(step.new_state)
    return step.nodes.isdisjoint(step.operands) and all(step.nodes >= {*n.users} for n in inner)


def _has_cell_shapes(step: CellStep) -> bool:
    """Rules out broadcasting, type promotion, and a state that has another width than the gates."""
    *rows, hidden = shape(step.new_state[0])
    gates, inputs = step.cell.gates * hidden, shape(step.x)[-1]
    shapes = [(*rows, inputs), *[(*rows, hidden)] * step.cell.states]
    shapes += [(gates, inputs), (gates, hidden), (gates,), (gates,)]
    dtype = example(step.new_state[0]).dtype
    return all(
        node is None or (has_shape(node, sizes) and example(node).dtype == dtype)
        for node, sizes in zip((step.x, *step.state, *step.weights), shapes, strict=True)
    )


def _with_input_view(step: CellStep) -> CellStep:
    """Takes in the `x.view(-1, x.size(1))` of torchrl's cells, which changes nothing."""
    x = step.x
    source: Any = x.args[0] if name_of(x) == "view" else None
    if source is None or x in (*step.state, *step.weights) or not step.nodes >= {*x.users}:
        return step
    if not has_shape(source, shape(x)) or example(source).dtype != example(x).dtype:
        return step
    return step if source in step.nodes else step._replace(x=source, nodes=step.nodes | {x})


def _with_reset(step: CellStep) -> CellStep:
    """Takes in `where(is_init, 0, state)`, if every part of the state has it."""
    flags, before = set(), []
    for part in step.state:
        call = read(part)
        if call is None or call.name != "where" or not step.nodes >= {*part.users}:
            return step
        flag, fill, kept = call.arguments
        if type(fill) not in (int, float) or fill != 0 or not suits_kernels(kept):
            return step
        if not has_shape(kept, shape(part)) or example(kept).dtype != example(part).dtype:
            return step
        flags.add(flag)
        before.append(kept)
    is_init, *others = flags
    if others or in_memory(is_init) is None or not has_shape(is_init, (*shape(step.x)[:-1], 1)):
        return step
    reset = step._replace(nodes=step.nodes | {*step.state}, is_init=is_init, state=before)
    return reset if example(is_init).dtype == torch.bool and _is_whole(reset) else step


def _with_factor(step: CellStep) -> CellStep:
    """Takes in `state * mask`, if every part of the state has it and there is no other reset."""
    masks, before = set(), []
    for part in step.state:
        call = read(part)
        if call is None or call.name != "mul" or call.in_place or not step.nodes >= {*part.users}:
            return step
        kept, mask = call.arguments
        if not (suits_kernels(kept) and has_shape(kept, shape(part))):
            kept, mask = mask, kept
        if not (
            suits_kernels(kept) and has_shape(kept, shape(part)) and is_constant_mask(mask, part)
        ):
            return step
        if example(kept).dtype != example(part).dtype or not has_shape(
            mask, (*shape(part)[:-1], 1)
        ):
            return step
        masks.add(mask)
        before.append(kept)
    factor, *others = masks
    if step.is_init is not None or not all(_is_same_value(other, factor) for other in others):
        return step
    masked = step._replace(nodes=step.nodes | {*step.state}, factor=factor, state=before)
    return masked if _is_whole(masked) else step


def _is_same_value(node: Any, other: Any) -> bool:
    """Also for two evaluations of one expression, as in `h * masks[t], c * masks[t]`."""
    if node is other:
        return True
    operands = node.all_input_nodes, other.all_input_nodes
    is_repeatable = name_of(node) in ("getitem", "select", "unsqueeze", "invert") or is_pointwise(
        name_of(node)
    )
    return (
        is_repeatable
        and is_same_call(node, other)
        and len(operands[0]) == len(operands[1]) == 1
        and not obstacle(min(node, other), max(node, other))
        and _is_same_value(operands[0][0], operands[1][0])
    )
