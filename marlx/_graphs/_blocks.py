"""Joins the nodes that work on rows into blocks, each of which is one kernel call.

Every node gets a level: how many calls must end before it can start. Neighbours of one level can
share a call, since nothing outside it lies between them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from marlx import _ops
from marlx._graphs._attention import read_attention
from marlx._graphs._calls import computes_nothing, name_of
from marlx._graphs._readings import Part, Reading, is_uniform, read_layer
from marlx._graphs._values import needs_gradient, shape

# These may update statistics, so those that share an operand keep their order.
_KEEPING_STATISTICS = ("batch_norm", "instance_norm")


@dataclass(eq=False)
class Block:
    readings: list[Reading]
    level: int

    @property
    def nodes(self) -> list[Node]:
        return [node for reading in self.readings for node in reading.nodes]

    @property
    def results(self) -> list[Node]:
        return [reading.nodes[-1] for reading in self.readings]

    @property
    def stages(self) -> list[_ops.Stage[Any]]:
        return [stage for reading in self.readings for stage in reading.network.stages]

    @property
    def inputs(self) -> list[tuple[Node, Reading | None]]:
        """Each with the reading that has it for itself, if any."""
        results = set(self.results)
        keys = {
            (source, id(reading) if _owns_source(reading) else None): reading
            for reading in self.readings
            for source in reading.sources
            if source not in results
        }
        return [(source, None if key is None else keys[source, key]) for source, key in keys]

    @property
    def masked(self) -> list[Reading]:
        return [reading for reading in self.readings if reading.masks]

    @property
    def entity_rank(self) -> int | None:
        """That of the values which have entities; None if no stage mixes any."""
        ranks = _entity_ranks(self.readings)
        return min(ranks) if ranks else None

    def network(self, outputs: Sequence[Node]) -> _ops.Network[Node | Part]:
        """Its inputs are `inputs`, and then the masks of `masked`."""
        inputs, masked = self.inputs, self.masked
        count = len(inputs) + len(masked)
        values = {result: count + index for index, result in enumerate(self.results)}
        parts = []
        for reading in self.readings:
            owner = reading if _owns_source(reading) else None
            sources = [
                values[source] if source in values else inputs.index((source, owner))
                for source in reading.sources
            ]
            sources += [len(inputs) + i for i, other in enumerate(masked) if other is reading]
            parts.append((reading.network, sources))
        return _ops.joined(count, parts, [values[output] for output in outputs])


# A block, and its results that are used outside it.
type Scheduled = tuple[Block, list[Node]]


def _owns_source(reading: Reading) -> bool:
    return _ops.needs_whole_batch(reading.network.stages[0])


def _entity_ranks(readings: Sequence[Reading]) -> set[int]:
    mixing = [reading for reading in readings if reading.network.layout == _ops.ENTITIES]
    return {len(shape(reading.sources[0])) for reading in mixing}


def read_rows(node: Node) -> Reading | None:
    """The reading that ends at this node."""
    reading = read_attention(node) or read_layer(node)
    return reading if reading is not None and is_uniform(reading) else None


def schedule(
    nodes: Sequence[Node],
    read: Callable[[Node], Reading | None] = read_rows,
    is_worthwhile: Callable[[Block], bool] = lambda block: True,
    may_join: bool = True,
) -> list[Node | Scheduled]:
    """The nodes in an order in which they can run, with blocks in the place of theirs.

    Views that only blocks used are left out. The nodes must be free to move past each other.
    """
    readings: dict[Node, Reading] = {}
    taken: set[Node] = set()
    within = set(nodes)
    for node in reversed(nodes):
        reading = None if node in taken else read(node)
        if reading and within.issuperset(reading.nodes) and taken.isdisjoint(reading.nodes):
            readings[node] = reading
            taken.update(reading.nodes)
    while True:
        levels, blocks = _assign_levels(nodes, readings, may_join)
        idle = [
            block
            for block in blocks
            if not (any(map(_ops.has_product, block.stages)) and is_worthwhile(block))
        ]
        if not idle:
            return _in_order(nodes, levels, blocks)
        for block in idle:
            for result in block.results:
                del readings[result]


def _assign_levels(
    nodes: Sequence[Node], readings: dict[Node, Reading], may_join: bool
) -> tuple[dict[Node, int], list[Block]]:
    """The levels of the nodes outside the blocks, and those."""
    inner = {node for reading in readings.values() for node in reading.nodes}
    levels: dict[Node, int] = {}
    homes: dict[Node, Block] = {}
    last_updates: dict[Node, Node] = {}

    def ready(operands: Sequence[Node]) -> int:
        ends = (homes[n].level + 1 if n in homes else levels.get(n, 0) for n in operands)
        return max(ends, default=0)

    for node in nodes:
        earlier = []
        if name_of(node) in _KEEPING_STATISTICS:
            statistics = node.all_input_nodes[1:]
            earlier = [last_updates[other] for other in statistics if other in last_updates]
            last_updates |= dict.fromkeys(statistics, node)
        if node in readings:
            reading = readings[node]
            joinable = [
                source
                for source in reading.sources
                if may_join and source in homes and _may_follow(reading, source, homes[source])
            ]
            others = [source for source in reading.sources if source not in joinable]
            level = ready([*others, *reading.operands, *earlier])
            block = _joined(reading, [homes[source] for source in joinable], level)
            homes |= dict.fromkeys(block.results, block)
        elif node not in inner:
            levels[node] = ready([*node.all_input_nodes, *earlier])
    return levels, list(dict.fromkeys(homes.values()))


def _may_follow(reading: Reading, source: Node, block: Block) -> bool:
    if _owns_source(reading):
        return False
    # Networks that only share a constant input may each get a backward pass of their own.
    starts_gradient = needs_gradient(reading.nodes[-1]) and not needs_gradient(source)
    return not starts_gradient or all(len(result.users) == 1 for result in block.results)


def _joined(reading: Reading, before: Sequence[Block], level: int) -> Block:
    """The reading with the latest blocks `before` it if they fit one call; else after them."""
    level = max([level, *(block.level for block in before)])
    latest = dict.fromkeys(block for block in before if block.level == level)
    readings = [other for block in latest for other in block.readings]
    block = Block([*sorted(readings, key=lambda other: other.nodes[-1]), reading], level)
    return block if not latest or _fits(block) else Block([reading], level + 1)


def _fits(block: Block) -> bool:
    nodes, inputs = set(block.nodes), [source for source, _ in block.inputs]
    # Whatever still has a user outside may end up as an output.
    outputs = [result for result in block.results if not nodes >= set(result.users)]
    if not _ops.fit_one_call(block.stages, len(inputs) + len(block.masked), len(outputs)):
        return False
    ranks = {len(shape(node)) for node in (*inputs, *block.results)}
    entity_ranks = _entity_ranks(block.readings)
    return len(entity_ranks) <= 1 and all(ranks <= {rank, rank - 1} for rank in entity_ranks)


def _in_order(
    nodes: Sequence[Node], levels: dict[Node, int], blocks: Sequence[Block]
) -> list[Node | Scheduled]:
    units: list[Any] = [*levels, *blocks]
    units.sort(key=lambda u: (u.level, 1) if isinstance(u, Block) else (levels[u], 0))
    within = set(nodes)
    used = {node for node in nodes if not within >= set(node.users)}
    order: list[Any] = []
    for unit in reversed(units):
        if isinstance(unit, Block):
            order.append(
                (unit, [node for node in unit.results if node in used] or unit.results[-1:])
            )
            used.update(source for source, _ in unit.inputs)
            used.update(node for reading in unit.readings for node in reading.operands)
        elif unit in used or not computes_nothing(unit):
            order.append(unit)
            used.update(unit.all_input_nodes)
    return order[::-1]
