"""Writes the call of a block into a graph. The values here are proxies."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from marlx import _ops
from marlx._graphs._blocks import Block
from marlx._graphs._readings import Mask, Part
from marlx._graphs._values import Size, same_size, shape


class BlockCall(NamedTuple):
    call: _ops.NetworkCall
    inputs: list[Any]
    parameters: list[Any]
    axis: int  # of the agents, in the inputs and the results
    lack_entities: list[bool]  # for each result: whether it has an axis of 1 for them

    def results(self, outputs: Any) -> list[Any]:
        return [
            outputs[index].squeeze(-3) if lacks else outputs[index]
            for index, lacks in enumerate(self.lack_entities)
        ]


def block_call(
    block: Block,
    outputs: Sequence[Node],
    data_of: Callable[[Node, int], Any],
    stack_of: Callable[[Node], Any],
) -> BlockCall:
    """`data_of(node, axis)` has the agents, or 1, on that axis. `stack_of(node)` has them first."""
    network, parameters = block.network(outputs).numbered()
    axis, rank = -4 if network.layout == _ops.IMAGES else -2, block.entity_rank

    def lacks_entities(node: Node) -> bool:
        return rank is not None and len(shape(node)) < rank

    def with_entities(data: Any, node: Node) -> Any:
        return data.unsqueeze(-3) if lacks_entities(node) else data

    def parameter(given: Node | Part) -> Any:
        if isinstance(given, Node):
            return stack_of(given)
        if given.node not in chunks:  # once, so that backward joins their gradients in one step
            chunks[given.node] = stack_of(given.node).chunk(given.parts, 1)
        return chunks[given.node][given.number]

    def count_of(entities: Size) -> Any:
        """At run time, since the graph may serve any number of entities."""
        sets = zip(inputs, (node for node, _ in block.inputs), strict=False)
        return next(
            x.size(-3)
            for x, n in sets
            if len(shape(n)) == rank and same_size(shape(n)[-2], entities)
        )

    chunks: dict[Node, Any] = {}
    inputs = [with_entities(data_of(node, axis), node) for node, _ in block.inputs]
    for reading in block.masked:
        first, *others = (_mask_data(mask, data_of, count_of, inputs[0]) for mask in reading.masks)
        mask = with_entities(sum(others, first), reading.sources[0])
        # Attention's may be one for the whole batch.
        is_attentions = reading.network.layout == _ops.ENTITIES
        inputs.append(mask.expand(inputs[0].size(0), -1, -1, -1) if is_attentions else mask)
    stacks = list(map(parameter, parameters))
    call = _ops.NetworkCall(network)
    return BlockCall(call, inputs, stacks, axis, list(map(lacks_entities, outputs)))


def _mask_data(
    mask: Mask, data_of: Callable[[Node, int], Any], count_of: Callable[[Size], Any], like: Any
) -> Any:
    if mask.node is None:
        data = like.new_ones([count_of(size) for size in mask.sizes]).tril().unsqueeze(-2)
    else:
        data = data_of(mask.node, -2)
    data = data[mask.axes] if mask.axes else data
    if mask.values is None:
        return data
    return like.new_full((), mask.values[0]).where(data.bool(), mask.values[1])
