"""Cuts a tape in two, so that a replay writes only once nothing can go wrong.

The first phase changes nothing outside. It runs up to the first write, and at least to the last
check and the last operation that can fail; before those, it writes to copies. The second phase
stores the copies and does the rest in place, which is usually the optimizer's step.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from marlx._capture._tape import Value, leaves_of, map_leaves

aten = torch.ops.aten


class Phase(NamedTuple):
    """``module`` maps a tensor for each of ``inputs`` to one for each of ``outputs``.

    No input is a view of another.
    """

    module: GraphModule
    inputs: list[Value]
    outputs: list[Value]


class Phases(NamedTuple):
    compute: Phase  # its outputs start with the checks
    write: Phase
    results: Phase  # only views


def split(tape: Sequence[Value], checks: list[Value], results: list[Value]) -> Phases:
    """``checks`` are computed in the first phase, whether or not anything uses them."""
    writers = (i for i, value in enumerate(tape) if _written_inputs([value]))
    failers = [i + 1 for i, value in enumerate(tape) if value.can_fail]
    cut = max([next(writers, len(tape)), *failers])
    while cut < len(tape) and tape[cut].operation is operator.getitem:
        cut += 1
    early, late = list(tape[:cut]), list(tape[cut:])
    copies = {x: Value(aten.clone.default, (x,)) for x in _written_inputs(early)}
    stores = [Value(aten.copy_.default, (x, copy), writes=[x]) for x, copy in copies.items()]

    views = _phase([], results)
    write = _phase(stores + late, [value for value in views.inputs if value in set(late)])
    made_early = {*early, *copies.values()}
    wanted = [value for value in (*write.inputs, *views.inputs) if value in made_early]
    compute = _phase(early, list(dict.fromkeys(checks + wanted)), copies)
    return Phases(compute, write, views)


def _written_inputs(tape: Sequence[Value]) -> list[Value]:
    bases = (target.base for value in tape for target in value.writes)
    return list(dict.fromkeys(base for base in bases if base.operation is None))


def _phase(
    tape: list[Value], outputs: list[Value], copies: dict[Value, Value] | None = None
) -> Phase:
    graph = Graph()
    inputs: list[Value] = []
    nodes: dict[Value, Node] = {}
    start = graph.output(None)  # marks the end of the placeholders, for now

    def emit(value: Value) -> Node:
        args, kwargs = map_leaves(node_of, Value, (value.args, value.kwargs))
        operation: Any = value.operation
        nodes[value] = graph.call_function(operation, args, kwargs)
        return nodes[value]

    def node_of(value: Value) -> Node:
        if value in nodes:
            return nodes[value]
        if value.viewed is not None:
            return emit(value)
        with graph.inserting_before(start):
            nodes[value] = graph.placeholder(f"input_{len(inputs)}")
        inputs.append(value)
        return nodes[value]

    for original, copy in (copies or {}).items():
        nodes[original] = emit(copy)
    for value in _needed(tape, outputs):
        emit(value)
    graph.output([node_of(value) for value in outputs])
    graph.erase_node(start)
    return Phase(GraphModule({}, graph), inputs, outputs)


def _needed(tape: list[Value], outputs: list[Value]) -> list[Value]:
    """The operations that lead to ``outputs``, or to a write outside."""
    own, needed, kept = set(tape), {value.base for value in outputs}, []
    for value in reversed(tape):
        targets = [target.base for target in value.writes]
        if value in needed or any(target in needed or target not in own for target in targets):
            kept.append(value)
            needed.update(x.base for x in leaves_of(Value, (value.args, value.kwargs)))
    return kept[::-1]
