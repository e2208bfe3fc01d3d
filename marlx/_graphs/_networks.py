"""Rewrites the blocks that are more than a plain chain of layers to the network operator."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch.fx import Node

from marlx import _ops
from marlx._graphs._block_calls import block_call
from marlx._graphs._blocks import Block, schedule
from marlx._graphs._calls import computes_nothing, is_harmless
from marlx._graphs._editor import Editor
from marlx._graphs._mlps import MAX_WIDTH
from marlx._graphs._values import example, shape, traced_size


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
        end = nodes[-1].next
        for unit in units:
            if isinstance(unit, Node):
                end.prepend(unit)
            else:
                with editor.graph.inserting_before(end):
                    _rewrite(editor, *unit)
        kept = {unit for unit in units if isinstance(unit, Node)}
        editor.remove(node for node in nodes if node not in kept)


def _rewrite(editor: Editor, block: Block, outputs: Sequence[Node]) -> None:
    """As a team of one agent. Under vmap, the operator makes an ensemble of that."""
    found = block_call(
        block,
        outputs,
        lambda node, axis: editor.proxy(editor.successor(node)).unsqueeze(axis),
        lambda node: editor.proxy(editor.successor(node)).unsqueeze(0),
    )
    call, inputs, settings, keys = found.call, found.inputs, found.call.settings, None
    first = block.inputs[0][0]
    if call.layout == _ops.IMAGES:
        height, width = map(int, shape(first)[-2:])
        image = _ops.network_slots.ImageFormat(height, width, True, True)
        inputs, settings = [inputs[0].flatten(-3)], _ops.network_slots.with_image(settings, image)
    elif call.is_random:
        rank = block.entity_rank
        batch = [
            inputs[0].size(axis) for axis in range(rank - 2 if rank else len(shape(first)) - 1)
        ]
        keys = editor.call(torch.randint, _ops.KEY_LIMIT, [*batch, *[1] * (3 if rank else 2)])
    tensors = _ops.network_slots.encode_tensors(
        inputs, keys, call.flat_parameters(found.parameters)
    )
    operator = torch.ops.marlx.network.default
    results = found.results(editor.call(operator, tensors, *_ops.slots.to_arguments(settings)))
    for node, result in zip(outputs, results, strict=True):
        value: Any = result.squeeze(-2)
        if call.layout == _ops.IMAGES:
            value = value.unflatten(-1, [int(size) for size in shape(node)[-3:]])
        editor.replace(node, value, is_own=True)
    kernel = "conv2d" if call.layout == _ops.IMAGES else "network"
    products = sum(map(_ops.has_product, block.stages))
    nodes = sorted(node for node in block.nodes if not computes_nothing(node))
    editor.note(kernel, products, True, nodes, "rewritten by the backend")
