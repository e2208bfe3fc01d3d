"""Rewrites the steps of an unrolled time loop to one call of the recurrent operator.

The layers before and after the cell leave the loop too, and then run once over all the steps.
"""

from typing import Any

import torch
from torch.fx import Node

from marlx import _ops
from marlx._graphs._cell_steps import CellStep, step_ending_at
from marlx._graphs._editor import Editor, obstacle
from marlx._graphs._over_time import OverTime, depends_on
from marlx._graphs._values import example, vmap_levels


def rewrite_sequences(editor: Editor, least_steps: int = 1) -> None:
    steps = [step for node in editor.nodes() if (step := step_ending_at(node))]
    following = {step.state[0]: step.new_state[0] for step in reversed(steps)}
    over_time = OverTime(editor)
    for end in (step.new_state[0] for step in steps):
        # Matched afresh, since an earlier rewrite may have replaced its operands.
        first = None if end in editor.erased else step_ending_at(end)
        if first is None:
            continue
        if obstacle(min(first.nodes), end) or editor.is_overwritten(first.operands, end):
            reason = "a tensor or a mode may change during the step, or before backward"
            editor.note(first.cell.name, 1, False, [end], reason)
        elif len(sequence := _sequence_from(editor, first, following)) >= least_steps:
            _rewrite(editor, sequence, over_time)
    over_time.roll_up_stacks()


def _sequence_from(editor: Editor, first: CellStep, following: dict[Node, Node]) -> list[CellStep]:
    """As many steps as one call can take: no input may depend on an output."""
    steps, nodes = [first], set(first.nodes)
    while (end := following.get(steps[-1].new_state[0])) and end not in editor.erased:
        step, previous = step_ending_at(end), steps[-1]
        if step is None or not _continues(step, previous):
            break
        h, *others = previous.new_state
        inside = previous.nodes | step.nodes
        if (
            not all(inside >= {*part.users} for part in others)
            or not nodes.isdisjoint(step.nodes)
            or depends_on(step.inputs, nodes)
            or obstacle(min(h, *step.nodes), end)
            or editor.is_overwritten(step.inputs, end)
        ):
            break
        steps.append(step)
        nodes |= step.nodes
    return steps


def _continues(step: CellStep, previous: CellStep) -> bool:
    vmaps = [len(vmap_levels(example(s.new_state[0]))[1]) for s in (step, previous)]
    return (
        step.state == previous.new_state
        and vmaps[0] == vmaps[1]
        and step.weights == previous.weights
        and (step.is_init is None) == (previous.is_init is None)
        and (step.factor is None) == (previous.factor is None)
    )


def _rewrite(editor: Editor, steps: list[CellStep], over_time: OverTime) -> None:
    first, last = steps[0], steps[-1]
    nodes = {node for step in steps for node in step.nodes}
    start = min(nodes)
    ends = [step.new_state[0] for step in steps]
    editor.note(first.cell.name, 1, True, ends, f"{len(steps)} steps, rewritten by the backend")
    editor.move_before(start, [node for node in first.operands if node not in first.inputs])
    columns: Any = zip(*((step.x, step.is_init, step.factor) for step in steps), strict=True)
    x, is_init, factor = (column[0] and over_time.whole(column, start) for column in columns)
    with editor.graph.inserting_before(start):
        y, *final_state = _call_recurrent(editor, first, x, is_init, factor)
        final = zip(last.new_state, final_state, strict=False)  # an unused c may have no node
        for node, value in final:
            if not nodes >= {*node.users}:
                editor.replace(node, value)
        editor.replace_steps(ends[:-1], y, ignoring=nodes)
    over_time.remember(map(editor.successor, ends), editor.evaluated(y))
    editor.remove(nodes)
    over_time.serve_other_users()


def _call_recurrent(
    editor: Editor, first: CellStep, x: Node, is_init: Node | None, factor: Node | None
) -> list[Any]:
    """As a team of one agent: y [*B, T, H] and the final state."""
    h, c = [*first.state, None][:2]
    data = [node and editor.proxy(node).unsqueeze(-2) for node in (x, is_init, factor, h, c)]
    if factor is not None:
        data[2] = data[2].to(example(first.x).dtype)  # type: ignore[union-attr]
    weights = [node and editor.proxy(node).unsqueeze(0) for node in first.weights]
    tensors = _ops.slots.RecurrentTensors(data[0], None, *data[1:], *weights)
    arguments = _ops.slots.to_arguments(_ops.slots.encode_recurrent(first.cell))
    results = editor.call(torch.ops.marlx.recurrent.default, list(tensors), *arguments)
    results.node.meta["nn_module_stack"] = first.new_state[0].meta.get("nn_module_stack", {})
    return [results[index].squeeze(-2) for index in range(1 + first.cell.states)]
