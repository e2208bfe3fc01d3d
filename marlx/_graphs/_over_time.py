"""Turns what a time loop computes at every step into one computation over all the steps."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from marlx._graphs._calls import ACTIVATIONS, is_pointwise, is_same_call, name_of, read, written_by
from marlx._graphs._editor import Editor, obstacle
from marlx._graphs._values import example, has_shape, in_memory, same_size, shape, vmap_levels

type Steps = tuple[Node, ...]  # One value [*B, F] for each step.

# They take each row of their first argument by itself.
_ON_ROWS = ("linear", "layer_norm", "rms_norm")


class OverTime:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._wholes: dict[Steps, Node] = {}
        self._rolled_up: list[Steps] = []

    def remember(self, steps: Iterable[Node], whole: Node) -> None:
        self._wholes[tuple(steps)] = whole

    def whole(self, steps: Steps, start: Node) -> Node:
        """[*B, T, F], before `start`. The nodes that it needs must be free to move there."""
        editor, known = self._editor, self._wholes.get(steps)
        if known is not None and known not in editor.erased and not obstacle(known, start):
            editor.move_before(start, [known])
            return known
        if (cut := _cut_from(steps)) is not None and not obstacle(min(steps), start):
            source, dim, first = cut
            editor.move_before(start, [source])
            with editor.graph.inserting_before(start):
                value = editor.proxy(source)
                if not same_size(shape(source)[dim], len(steps)):
                    value = value.narrow(dim, first, len(steps))
                return editor.evaluated(value.movedim(dim, -2))
        if (columns := _columns_of(steps)) is not None and not obstacle(min(steps), start):
            return self._roll_up(steps, columns, start)
        editor.move_before(start, steps)
        with editor.graph.inserting_before(start):
            return editor.evaluated(torch.stack([editor.proxy(step) for step in steps], -2))

    def serve_other_users(self) -> None:
        """Gives them the values of what was rolled up, since a dropout must not draw twice."""
        editor = self._editor
        while self._rolled_up:
            steps = self._rolled_up.pop()
            whole, left = self._wholes[steps], [s for s in steps if s not in editor.erased]
            with editor.graph.inserting_before(whole.next):
                editor.replace_steps(steps, editor.proxy(whole))
            editor.remove(left)
            self.remember(map(editor.successor, steps), whole)

    def roll_up_stacks(self) -> None:
        """Replaces each `torch.stack` of values that follow alike from a whole that is known."""
        editor = self._editor
        for node in editor.nodes():
            call = read(node)
            if call is None or call.name != "stack" or not isinstance(call.arguments[1], int):
                continue
            steps = tuple(call.arguments[0])
            if self._follows_from_known(steps) and not obstacle(min(steps), node):
                whole = self.whole(steps, node)
                with editor.graph.inserting_before(node):
                    editor.replace(node, editor.proxy(whole).movedim(-2, call.arguments[1]))
                editor.remove([node])
                self.serve_other_users()

    def _follows_from_known(self, steps: Steps) -> bool:
        columns = _columns_of(steps) or {}
        return steps in self._wholes or any(map(self._follows_from_known, columns.values()))

    def _roll_up(self, steps: Steps, columns: dict[Node, Steps], start: Node) -> Node:
        editor, first, start = self._editor, steps[0], min(start, *steps)
        wholes = {node: self.whole(column, start) for node, column in columns.items()}
        editor.move_before(start, [node for node in first.all_input_nodes if node not in columns])
        with editor.graph.inserting_before(start):
            if name_of(first) == "cat":
                parts: Any = map_arg(first.args[0], lambda node: editor.proxy(wholes[node]))
                whole = torch.cat(list(parts), -1).node  # type: ignore[attr-defined]
            else:
                whole = editor.graph.node_copy(first, lambda node: wholes.get(node, node))
            whole.meta = {key: value for key, value in first.meta.items() if key != "example_value"}
            self._wholes[steps] = editor.evaluated(editor.proxy(whole))
        self._rolled_up.append(steps)
        return whole


def _cut_from(steps: Steps) -> tuple[Node, int, int] | None:
    """The tensor of which they are neighbouring slices, that axis, and the first one's index."""
    found = [_slice_of(step) for step in steps]
    if found[0] is None:
        return None
    source, dim, first = found[0]
    in_order = all(other == (source, dim, first + t) for t, other in enumerate(found))
    return found[0] if in_order and first >= 0 and dim < len(shape(source)) - 1 else None


def _slice_of(node: Node) -> tuple[Node, int, int] | None:
    call = read(node)
    if call is None or call.name not in ("getitem", "select"):
        return None
    source, *where = call.arguments
    if (cut := read(source)) is not None and cut.name == "unbind":
        source, where = cut.arguments[0], [cut.arguments[1], *where]
    elif call.name == "getitem":
        # x[:, t], and the like.
        index = list(where[0]) if isinstance(where[0], tuple) else where
        chosen = [axis for axis, item in enumerate(index) if item not in (slice(None), ...)]
        if len(chosen) != 1:
            return None
        from_end = ... in index[: chosen[0]]
        where = [chosen[0] - len(index) * from_end, index[chosen[0]]]
    if in_memory(source) is None or not all(type(number) is int for number in where):
        return None
    return source, where[0] % len(shape(source)), where[1]


def _columns_of(steps: Steps) -> dict[Node, Steps] | None:
    """If each step makes the same call on rows: by the first one's data operands, those of all."""
    first = steps[0]
    if len(steps) < 2 or len(set(steps)) < len(steps) or not all(map(_can_be_copied, steps)):
        return None
    operands = [_operands_of(step) for step in steps]
    if not all(is_same_call(s, first) and has_shape(s, shape(first)) for s in steps):
        return None
    name, columns = name_of(first), dict[Node, Steps]()
    for position, column in enumerate(zip(*operands, strict=True)):
        is_fixed = len(set(column)) == 1
        rank = len(shape(column[0])) if in_memory(column[0]) is not None else 0
        is_data = position == 0 if name in _ON_ROWS else rank == len(shape(first)) or name == "cat"
        if not is_data and not (is_fixed and (name in _ON_ROWS or rank <= 1)):
            return None
        if is_data and not (_are_alike(column) and columns.setdefault(column[0], column) == column):
            return None
    needed = {node for row in operands for node in row}
    return columns if columns and not depends_on(needed, steps) else None


def _can_be_copied(node: Node) -> bool:
    """Whether it works on rows, outside any vmap, where new nodes can be given example values."""
    if in_memory(node) is None or vmap_levels(example(node))[1] or not shape(node):
        return False
    name, call = name_of(node), read(node)
    if name == "cat":
        return (
            call is not None and bool(node.args) and call.arguments[1] in (-1, len(shape(node)) - 1)
        )
    if name in _ON_ROWS:
        is_last_axis = call is not None and (name == "linear" or len(call.arguments[1]) == 1)
        return is_last_axis and bool(node.args) and len(shape(node.args[0])) == len(shape(node))  # type: ignore[arg-type]
    is_elementwise = name in ("dropout", "truediv", *ACTIVATIONS) or is_pointwise(name)
    return is_elementwise and written_by(node) is None and "out" not in node.kwargs


def _operands_of(node: Node) -> list[Node]:
    operands: list[Node] = []
    map_arg((node.args, node.kwargs), operands.append)
    return operands


def _are_alike(nodes: Sequence[Node]) -> bool:
    return all(
        in_memory(node) is not None
        and has_shape(node, shape(nodes[0]))
        and example(node).dtype == example(nodes[0]).dtype
        for node in nodes
    )


def depends_on(nodes: Iterable[Node], causes: Collection[Node]) -> bool:
    """Whether any of the nodes is, or is computed from, any of the causes."""
    earliest, wanted = min(causes), set(causes)
    pending, seen = list(nodes), set[Node]()
    while pending:
        node = pending.pop()
        if node in wanted:
            return True
        if node > earliest and node not in seen:
            seen.add(node)
            pending += node.all_input_nodes
    return False
