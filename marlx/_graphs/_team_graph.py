"""Turns the pure graph of one member into a function that computes all members at once.

Blocks and recurrent layers become kernel calls on the stacked weights. The nodes between them
form regions. Every value that differs between the members has them on one axis.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from marlx import _ops
from marlx._graphs._block_calls import block_call
from marlx._graphs._blocks import Block, read_rows, schedule
from marlx._graphs._calls import computes_nothing, is_pointwise, name_of
from marlx._graphs._editor import Editor, describe_call, module_path
from marlx._graphs._purity import NeedsLoop
from marlx._graphs._readings import Reading, batch_norm_stage, read_layer, stage_of
from marlx._graphs._regions import for_all_members, is_deterministic, team_axis
from marlx._graphs._sequences import rewrite_sequences
from marlx._graphs._values import example, has_tensors, known_size, shape, suits_kernels


def team_function(
    graph: Graph, axes: Mapping[Node, int | None], member: nn.Module
) -> tuple[Callable[..., Sequence[Tensor]], list[bool]]:
    """A function of the number of members and of the inputs in `axes`, which have them there.

    Its results have the members on `team_axis`. Returned beside it is whether each result is a
    tensor of its own, which may be changed in place. `member` gives `explain` the layers.
    """
    is_cast = any(_is_autocast(node) for node in axes)
    if not is_cast:
        rewrite_sequences(Editor(graph, keeps_strides=False), least_steps=2)
    builder = _Builder(graph, axes, member)
    *nodes, output = (node for node in graph.nodes if node.op != "placeholder")
    owned: set[Node] = set()
    # Under autocast the loop rounds each layer's result, and so must the graph.
    for unit in schedule(nodes, _read_product if is_cast else read_rows, may_join=not is_cast):
        if isinstance(unit, Node):
            builder.add(unit)
        else:
            owned.update(builder.add_block(*unit))
    results = output.args[0]
    return builder.finish(results), [node in owned for node in results]


def _read_product(node: Node) -> Reading | None:
    return read_layer(node) if name_of(node) in ("linear", "conv2d") else None


def read_sizes_from_tensors(graph: Graph, tensors: Sequence[Node]) -> None:
    """Replaces the inputs that Dynamo makes of symbolic sizes by calls of `size` on `tensors`."""
    axes = {known_size(size): (node, i) for node in tensors for i, size in enumerate(shape(node))}
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for symbol in graph.find_nodes(op="placeholder"):
        if symbol in tensors:
            continue
        if symbol.users:
            if known_size(example(symbol)) not in axes:
                raise NeedsLoop("it reads a size or a stride that no tensor in its graph has")
            with graph.inserting_before(first):
                size = graph.call_method("size", axes[known_size(example(symbol))])
            size.meta.update(symbol.meta)
            symbol.replace_all_uses_with(size)
        graph.erase_node(symbol)


class _Builder:
    def __init__(self, graph: Graph, axes: Mapping[Node, int | None], member: nn.Module) -> None:
        self._graph = Graph()
        self._member = member
        self._count = self._graph.placeholder("count")
        self._values = {node: self._graph.placeholder(node.name) for node in axes}
        self._axes = dict(axes)
        self._region: list[Node] = []
        _put_items_beside_their_tuples(graph)

    def add(self, node: Node) -> None:
        if node in self._values:  # an item of a kernel's results
            return
        stage = stage_of(node)
        recurrent = _ops.read_recurrent(node.target, node.args, node.kwargs)
        if recurrent is not None and _suits_recurrent_kernel(node):
            self._add_recurrent(node, recurrent)
        elif isinstance(stage, _ops.NormStage) and not self._region and _is_norm_of_argument(node):
            self._add_norm(node, stage)
        elif (batch_norm := batch_norm_stage(node)) is not None:
            self._add_batch_norm(node, batch_norm)
        elif not self._region and self._needs_no_vmap(node, stage):
            self._axes[node] = self._axis_of_result(node)
            self._remark([node], fused=False)
            self._values[node] = self._graph.node_copy(node, self._values.__getitem__)
        else:
            self._axes[node] = self._axis_of_result(node)
            self._region.append(node)

    def add_block(self, block: Block, outputs: Sequence[Node]) -> Sequence[Node]:
        """Returns the outputs that are contiguous on `team_axis`, in memory of their own."""
        self._end_region()
        tracer = GraphAppendingTracer(self._graph)
        found = block_call(
            block,
            outputs,
            lambda node, axis: Proxy(self._data(node, axis), tracer),
            lambda node: Proxy(self._parameter(node), tracer),
        )
        self._remark(block.nodes, fused=True)
        operands = found.inputs, found.parameters
        results = tracer.create_proxy("call_function", _function_of(found.call), operands, {})
        for node, result in zip(outputs, found.results(results), strict=True):
            self._values[node], self._axes[node] = result.node, len(shape(node)) + 1 + found.axis
        return outputs if found.axis == -2 and found.call.has_own_outputs else ()

    def finish(self, results: Sequence[Node]) -> Callable[..., Sequence[Tensor]]:
        self._end_region()
        self._graph.output([self._on_axis(node, _team_axis_of(node)) for node in results])
        return GraphModule(nn.Module(), self._graph).forward

    def _add_recurrent(self, node: Node, call: _ops.RecurrentCall) -> None:
        self._end_region()
        options = call._replace(x=None, state=(), weights=())  # which keeps no graph alive

        def recurrent(x: Tensor, state: list[Tensor], weights: list[Tensor | None]) -> Any:
            return options.run(x, state, weights, unstacked=False)

        state = [self._data(part) for part in call.state]
        weights = [weight and self._parameter(weight) for weight in call.weights]
        self._remark([node], fused=True)
        self._call(node, recurrent, self._data(call.x), state, weights)
        if not isinstance(example(node), Tensor):
            for item in node.users:
                self._call(item, operator.getitem, self._values[node], item.args[1])

    def _add_norm(self, node: Node, norm: _ops.NormStage[Node]) -> None:
        x: Any = node.args[0]
        data = self._data(x) if norm.weight or norm.bias else self._on_axis(x, _team_axis_of(x))
        self._remark([node], fused=False)
        self._call_stage(node, _ops.normalize, data, norm)

    def _add_batch_norm(self, node: Node, norm: _ops.BatchNormStage[Node]) -> None:
        """`make_pure` has shown that no two members share its statistics."""
        self._end_region()
        x: Any = node.args[0]
        self._remark([node], fused=False)
        self._call_stage(node, _ops.team_batch_norm, self._on_axis(x, 1), norm)

    def _call_stage(
        self, node: Node, function: Callable[..., Tensor], data: Node, stage: _ops.Stage[Node]
    ) -> None:
        stacks = [self._parameter(tensor) for tensor in _ops.tensors_of(stage)]
        positions = iter(range(len(stacks)))
        numbered = _ops.with_tensors(stage, lambda _: next(positions))

        def apply(x: Tensor, *parameters: Tensor) -> Tensor:
            return function(x, _ops.with_tensors(numbered, parameters.__getitem__))

        self._call(node, apply, data, *stacks)

    def _needs_no_vmap(self, node: Node, stage: Any) -> bool:
        """Whether the node, run once on the team's values, gives each member's result."""
        tensors = [other for other in node.all_input_nodes if isinstance(example(other), Tensor)]
        mapped = [other for other in tensors if self._axes[other] is not None]
        if not mapped:
            return is_deterministic(node) and not isinstance(example(node), tuple | list)
        if isinstance(stage, _ops.DropoutStage | _ops.Activation) or is_pointwise(name_of(node)):
            # Broadcasting lines up the last axes, and so the members' axes too.
            return isinstance(example(node), Tensor) and all(
                len(shape(other)) > 0 and self._axes[other] == _team_axis_of(other)
                if other in mapped
                else len(shape(other)) <= 1
                for other in tensors
            )
        return False

    def _axis_of_result(self, node: Node) -> int | None:
        """None if it is equal for all members. A tuple of their tensors gets any axis."""
        if not has_tensors(node):
            return None
        if is_deterministic(node) and all(self._axes[n] is None for n in node.all_input_nodes):
            return None
        return _team_axis_of(node) if isinstance(example(node), Tensor) else 0

    def _end_region(self) -> None:
        nodes, self._region = self._region, []
        if not nodes:
            return
        inside = set(nodes)
        inputs = [*{n: None for node in nodes for n in node.all_input_nodes if n not in inside}]
        # An item stands right beside its tuple, or is not needed.
        outputs = [n for n in nodes if not all(u in inside or _is_item(u) for u in n.users)]
        body = Graph()
        copies = {node: body.placeholder(node.name) for node in inputs}
        for node in nodes:
            copies[node] = body.node_copy(node, copies.__getitem__)
            copies[node].meta.clear()
        body.output([copies[node] for node in outputs])
        function = GraphModule(nn.Module(), body).forward
        run = for_all_members(function, nodes, inputs, outputs, self._axes)
        for node in nodes:
            self._remark([node], fused=False)
            if node.target in _ops.OPERATORS:  # which cannot tell `observe` of itself
                logged = _ops.LoggedCall(*describe_call(node), True, "batched by vmap")
                self._graph.call_function(_reporter(logged))
        results = self._graph.call_function(run, (self._count, *map(self._values.get, inputs)))
        for index, node in enumerate(outputs):
            self._values[node] = self._graph.call_function(operator.getitem, (results, index))

    def _call(self, node: Node, function: Callable[..., Any], *args: Any) -> None:
        self._values[node] = self._graph.call_function(function, args)
        self._axes[node] = _team_axis_of(node) if isinstance(example(node), Tensor) else 0

    def _data(self, node: Node, axis: int = -2) -> Node:
        """As a kernel's input, with the members on that axis. A size of 1 serves them all."""
        if self._axes[node] is None:
            return self._graph.call_method("unsqueeze", (self._values[node], axis))
        return self._on_axis(node, len(shape(node)) + 1 + axis)

    def _parameter(self, node: Node) -> Node:
        return self._on_axis(node, 0)

    def _on_axis(self, node: Node, axis: int) -> Node:
        value, current = self._values[node], self._axes[node]
        if current is None:
            sizes = [-1] * len(shape(node))
            repeated = self._graph.call_method("unsqueeze", (value, axis))
            expanded: Any = [*sizes[:axis], self._count, *sizes[axis:]]
            return self._graph.call_method("expand", (repeated, expanded))
        return (
            value if current == axis else self._graph.call_method("movedim", (value, current, axis))
        )

    def _remark(self, nodes: Sequence[Node], fused: bool) -> None:
        """Only a graph that was built for `explain` tells it what runs."""
        if not _ops.is_explaining():
            return
        found = [self._layer_of(node) for node in nodes if not (fused and computes_nothing(node))]
        layers = [m for i, m in enumerate(found) if isinstance(m, str) or m not in found[:i]]
        reason = ""
        if not fused:
            reading, layer = read_layer(nodes[0]), layers[0]
            if stage_of(nodes[0]) is None and _is_glue(nodes[0], layer):
                return
            if nodes[0].target in _ops.OPERATORS:
                self._graph.call_function(lambda: _ops.remark(layers))
                return
            reason = _ops.why_unfused(
                reading and reading.network,
                layer if isinstance(layer, str) else type(layer).__name__,
            )
        self._graph.call_function(lambda: _ops.remark(layers, reason))

    def _layer_of(self, node: Node) -> nn.Module | str:
        """The layer that the node is part of, or else the name of its function."""
        layer = dict(self._member.named_modules(remove_duplicate=False)).get(module_path(node))
        is_whole = isinstance(layer, nn.MultiheadAttention) or hasattr(layer, "weight_sets")
        if layer is not None and (is_whole or not layer._modules):
            return layer
        return name_of(node) or node.name


def _reporter(call: _ops.LoggedCall) -> Callable[[], None]:
    return lambda: _ops.report([call])


def _is_glue(node: Node, layer: nn.Module | str) -> bool:
    """Such as a reshape, or a recurrent layer's first state. `explain` does not list it."""
    if node.target in _ops.OPERATORS:
        return False
    if isinstance(layer, nn.RNNBase | nn.RNNCellBase | nn.Linear):
        return not any(kind in name_of(node) for kind in ("linear", "lstm", "gru", "rnn"))
    return isinstance(layer, str) and (is_deterministic(node) or not has_tensors(node))


def _team_axis_of(node: Node) -> int:
    return team_axis(len(shape(node)))


def _put_items_beside_their_tuples(graph: Graph) -> None:
    """So that only single tensors pass from one region to the next."""
    for node in list(graph.nodes):
        for item in filter(_is_item, reversed(list(node.users))):
            node.append(item)


def _is_item(node: Node) -> bool:
    if node.target is not operator.getitem or not isinstance(node.args[1], int):
        return False
    whole: Any = node.args[0]
    return isinstance(example(whole), tuple | list)


def _is_norm_of_argument(node: Node) -> bool:
    return bool(node.args) and suits_kernels(node) and not _is_autocast(node)


def _is_autocast(node: Node) -> bool:
    return torch.is_autocast_enabled(example(node).device.type)


def _suits_recurrent_kernel(node: Node) -> bool:
    inputs = node.all_input_nodes
    if not all(map(suits_kernels, inputs)) or len({example(n).dtype for n in inputs}) > 1:
        return False
    return not _is_autocast(inputs[0])


def _function_of(call: _ops.NetworkCall) -> Callable[..., Sequence[Tensor]]:
    """It prepares a call that has one input and one output, while its Parameters stay the same."""
    prepared: list[tuple[Sequence[Tensor], _ops.PreparedCall]] = []
    can_be_prepared = call.network.inputs == len(call.network.outputs) == 1

    def network(inputs: Sequence[Tensor], parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        for earlier, ready in prepared:
            if all(map(operator.is_, earlier, parameters)):
                return [ready(inputs[0])]
        if can_be_prepared and all(type(parameter) is nn.Parameter for parameter in parameters):
            prepared[:] = [(parameters, _ops.prepare(call.network.with_tensors(parameters)))]
        return call(inputs, parameters)

    return network
