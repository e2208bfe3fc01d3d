"""Rewrites the blocks that are more than a plain chain of layers to the network operator."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch.fx import Node

from marlx import _ops
from marlx._graphs._block_calls import block_call
from marlx._graphs._blocks import Block, Scheduled, schedule
from marlx._graphs._calls import computes_nothing, is_harmless, name_of
from marlx._graphs._editor import Editor
from marlx._graphs._mlps import MAX_WIDTH
from marlx._graphs._values import example, has_shape, shape, traced_size


def rewrite_networks(editor: Editor) -> None:
    def is_worthwhile(block: Block) -> bool:
        last = max(block.results)
        operands = [node for r in block.readings for node in (*r.sources, *r.operands)]
        widths = [traced_size(shape(node)[-1]) for node in block.results]
        return (
            example(last).is_cpu  # on CUDA, Inductor fuses what lies between the chains
            and (_ops.layout_of(block.stages) == _ops.IMAGES or max(widths) <= MAX_WIDTH)
            and block.network([last]).as_layers() is None
            and not editor.is_overwritten(operands, last)
        )

    def can_move(node: Node) -> bool:
        return node.op not in ("placeholder", "output") and is_harmless(node)

    spans = [list(span) for is_free, span in groupby(editor.nodes(), can_move) if is_free]
    for nodes in spans:
        units = schedule(nodes, is_worthwhile=is_worthwhile)
        if all(isinstance(unit, Node) for unit in units):
            continue
        end, teams = nodes[-1].next, _teams_of([u for u in units if not isinstance(u, Node)])
        for unit in units:
            if isinstance(unit, Node):
                end.prepend(unit)
            elif unit[0] in teams:
                with editor.graph.inserting_before(end):
                    _rewrite(editor, teams[unit[0]])
        kept = {unit for unit in units if isinstance(unit, Node)}
        editor.remove(node for node in nodes if node not in kept)


def _teams_of(blocks: Sequence[Scheduled]) -> dict[Block, list[Scheduled]]:
    """By their first blocks. Those of `torch.stack([net(x) for net, x in ...])` are one team."""
    teams: dict[Block, list[Scheduled]] = {}
    for block, outputs in blocks:
        alike = (team for team in teams.values() if _are_teammates(*team[0], block, outputs))
        team = next(alike, None) or teams.setdefault(block, [])
        team.append((block, outputs))
    return teams


def _are_teammates(
    block: Block, outputs: Sequence[Node], other: Block, other_outputs: Sequence[Node]
) -> bool:
    users = [[*node.users] for node in (*outputs, *other_outputs)]
    if len(users) != 2 or users[0] != users[1] or [*map(name_of, users[0])] != ["stack"]:
        return False
    if block.level != other.level or block.masked or other.masked:
        return False
    forms, operands = [], []
    for each, ends in ((block, outputs), (other, other_outputs)):
        network, parameters = each.network(ends).numbered()
        forms.append(_ops.NetworkCall(network).settings)
        packed = (p if isinstance(p, Node) else p.node for p in parameters)
        operands.append([*(node for node, _ in each.inputs), *packed])
    return forms[0] == forms[1] and all(
        has_shape(ours, shape(theirs)) and example(ours).dtype == example(theirs).dtype
        for ours, theirs in zip(*operands, strict=True)
    )


def _rewrite(editor: Editor, team: Sequence[Scheduled]) -> None:
    """Most teams have one agent. Under vmap, the operator makes an ensemble of that."""
    members = [
        block_call(
            block,
            outputs,
            lambda node, axis: editor.proxy(editor.successor(node)).unsqueeze(axis),
            lambda node: editor.proxy(editor.successor(node)).unsqueeze(0),
        )
        for block, outputs in team
    ]
    first, (block, _) = members[0], team[0]
    inputs = _side_by_side([member.inputs for member in members], first.axis)
    parameters = _side_by_side([member.parameters for member in members], 0)
    results = first.results(_call_network(editor, block, first.call, inputs, parameters, len(team)))
    for agent, (_, outputs) in enumerate(team):
        for node, result in zip(outputs, results, strict=True):
            value = result.select(-2, agent) if len(team) > 1 else result.squeeze(-2)
            if first.call.layout == _ops.IMAGES:
                value = value.unflatten(-1, [int(size) for size in shape(node)[-3:]])
            editor.replace(node, value, is_own=len(team) == 1)
    kernel = "conv2d" if first.call.layout == _ops.IMAGES else "network"
    nodes = sorted(node for each, _ in team for node in each.nodes if not computes_nothing(node))
    reason = f"a loop over {len(team)} networks, " * (len(team) > 1) + "rewritten by the backend"
    editor.note(kernel, sum(map(_ops.has_product, block.stages)), True, nodes, reason)


def _side_by_side(by_member: Sequence[list[Any]], axis: int) -> list[Any]:
    if len(by_member) == 1:
        return by_member[0]
    return [torch.cat(list(values), axis) for values in zip(*by_member, strict=True)]


def _call_network(
    editor: Editor,
    block: Block,
    call: _ops.NetworkCall,
    inputs: list[Any],
    parameters: list[Any],
    agents: int,
) -> Any:
    x, settings, keys = block.inputs[0][0], call.settings, None
    if call.layout == _ops.IMAGES:
        height, width = map(int, shape(x)[-2:])
        image = _ops.network_slots.ImageFormat(height, width, True, True)
        inputs, settings = [inputs[0].flatten(-3)], _ops.network_slots.with_image(settings, image)
    elif call.is_random:
        rank = block.entity_rank
        batch = [inputs[0].size(axis) for axis in range(rank - 2 if rank else len(shape(x)) - 1)]
        rows = [*batch, 1] if rank else batch
        keys = editor.call(torch.randint, _ops.KEY_LIMIT, [*rows, agents, 1])
    tensors = _ops.network_slots.encode_tensors(inputs, keys, call.flat_parameters(parameters))
    return editor.call(torch.ops.marlx.network.default, tensors, *_ops.slots.to_arguments(settings))
