"""Edits a graph without changing its meaning, and keeps a record of what was done."""

import re
from collections.abc import Iterable, Iterator, Sequence, Set
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, Proxy
from torch.fx.node import map_arg
from torch.fx.proxy import GraphAppendingTracer

from marlx import _ops, _torch
from marlx._graphs._calls import is_harmless, written_by
from marlx._graphs._values import (
    example,
    in_memory,
    same_size,
    storage_of,
    traced_size,
    vmap_levels,
)


class Editor:
    """New nodes are written as ordinary tensor code on proxies, inside `graph.inserting_before`."""

    def __init__(self, graph: Graph, keeps_strides: bool = True) -> None:
        """A graph without `view`s and in-place operations need not keep its values' strides."""
        self.graph, self._keeps_strides = graph, keeps_strides
        self.erased: set[Node] = set()
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._findings: list[tuple[int, _ops.LoggedCall]] = []
        self._successors: dict[Node, Node] = {}
        inputs = (in_memory(node) for node in graph.nodes)
        self._fake_mode: Any = next((x.fake_mode for x in inputs if x is not None), None)  # type: ignore[attr-defined]
        self._tracer = GraphAppendingTracer(graph)
        self._last_write = {
            storage_of(written_by(node)): node for node in graph.nodes if not is_harmless(node)
        }
        for node in graph.nodes:
            if node.target in _ops.OPERATORS:
                self.note(*describe_call(node), True, [node], "a call of marlx's own")

    def nodes(self) -> Iterator[Node]:
        """The nodes of this moment, in order, less those that are removed meanwhile."""
        return (node for node in list(self.graph.nodes) if node not in self.erased)

    def note(self, kernel: str, layers: int, fused: bool, nodes: Sequence[Node], text: str) -> None:
        where = " to ".join(dict.fromkeys([place(nodes[0]), place(nodes[-1])]))
        finding = _ops.LoggedCall(kernel, layers, fused, f"{where}: {text}")
        if fused or all(finding != earlier for _, earlier in self._findings):
            self._findings.append((self._positions.get(nodes[0], len(self._positions)), finding))

    def findings(self) -> list[_ops.LoggedCall]:
        """In the order of the program."""
        return [finding for _, finding in sorted(self._findings)]

    def is_overwritten(self, operands: Iterable[Node | None], result: Node) -> bool:
        """Whether a later node writes to an operand, all of which the kernels keep for backward."""
        tensor = in_memory(result)
        if tensor is None or not tensor.requires_grad:
            return False
        writes = (self._last_write.get(storage_of(node)) for node in operands if node is not None)
        return any(write is not None and write > result for write in writes)

    def proxy(self, node: Node) -> Any:
        return Proxy(node, self._tracer)

    def call(self, function: Any, *arguments: Any) -> Any:
        return self._tracer.create_proxy("call_function", function, arguments, {})

    def replace(self, original: Node, value: Any, is_own: bool = False) -> Node:
        """`is_own` promises that no other value shares the memory of this one."""
        if self._keeps_strides:
            value = self._laid_out_like(original, value, is_own)
        for operand in value.node.all_input_nodes:
            self.evaluated(self.proxy(operand))
        value.node.meta.update(original.meta)
        original.replace_all_uses_with(value.node)
        self._successors[original] = value.node
        return value.node

    def _laid_out_like(self, original: Node, value: Any, is_own: bool) -> Any:
        """A tensor of its own with the same strides. Inductor drops a needless copy."""
        tensor, levels = vmap_levels(example(original))
        for level, axis in levels:
            # The size would only serve to expand a value that this level does not map.
            value = self.call(_torch.graphs().remove_batch_dim, value, level, 0, axis)
        strides = [traced_size(stride) for stride in tensor.stride()]
        order = sorted(range(tensor.ndim), key=lambda axis: -strides[axis])
        # An axis of one element has no say in how the others lie.
        spread = [axis for axis in order if not same_size(tensor.shape[axis], 1)]
        if is_own and spread == sorted(spread):
            value = value.contiguous()
        elif order == sorted(order):
            value = value.clone(memory_format=torch.contiguous_format)
        else:
            value = value.permute(order).clone(memory_format=torch.contiguous_format)
            value = value.permute([order.index(axis) for axis in range(tensor.ndim)])
        for level, axis in reversed(levels):
            value = self.call(_torch.graphs().add_batch_dim, value, axis, level)
        return value

    def replace_steps(
        self, steps: Sequence[Node], whole: Any, ignoring: Set[Node] = frozenset()
    ) -> None:
        """Replaces each of the nodes that has a user by its step of `whole`, [*B, T, F]."""
        used = [t for t, step in enumerate(steps) if not ignoring >= {*step.users}]
        parts = whole.unbind(-2) if used else None
        for t in used:
            self.replace(steps[t], parts[t])  # type: ignore[index]

    def successor(self, node: Node) -> Node:
        """What has replaced the node, or else itself."""
        while node in self._successors:
            node = self._successors[node]
        return node

    def evaluated(self, value: Any) -> Node:
        """The proxy's node, with example values for it and its new operands, unless under vmap."""
        node = value.node
        if "example_value" in node.meta or node.op == "placeholder":
            return node
        examples = [example(self.evaluated(self.proxy(other))) for other in node.all_input_nodes]
        tensors = [x for x in examples if isinstance(x, Tensor)]
        is_known = all(x is not None for x in examples)
        if not is_known or any(vmap_levels(tensor)[1] for tensor in tensors):
            return node
        args, kwargs = map_arg((node.args, node.kwargs), example)
        function = getattr(Tensor, node.target) if node.op == "call_method" else node.target
        with self._fake_mode, torch.enable_grad():
            node.meta["example_value"] = function(*args, **kwargs)
        return node

    def move_before(self, start: Node, nodes: Iterable[Node]) -> None:
        """Moves the nodes, and those that they need, unless they stand before `start` already."""
        pending, late = list(nodes), set[Node]()
        while pending:
            node = pending.pop()
            if node > start and node not in late:
                late.add(node)
                pending += node.all_input_nodes
        for node in sorted(late):
            start.prepend(node)

    def erase(self, node: Node) -> None:
        self.graph.erase_node(node)
        self.erased.add(node)

    def remove(self, nodes: Iterable[Node]) -> None:
        """Removes replaced nodes, and whatever else was computed only for them."""
        inputs = []
        for node in sorted(nodes, reverse=True):
            inputs += node.all_input_nodes
            self.erase(node)
        while inputs:
            node = inputs.pop()
            if not (node in self.erased or node.users or node.op == "placeholder") and is_harmless(
                node
            ):
                inputs += node.all_input_nodes
                self.erase(node)


def obstacle(first: Node, last: Node) -> Node | None:
    """A node between the two that may change a tensor or a mode, such as no_grad or a vmap."""
    node = first.next
    while node < last:
        if not is_harmless(node):
            return node
        node = node.next
    return None


def module_path(node: Node) -> str:
    """The name of the innermost module that made the node; empty for the outermost, or none."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return re.sub(r"^\w\['\w+'\]\.?", "", paths[-1]) if paths else ""


def place(node: Node) -> str:
    """Where the node comes from: its module's name, or else its line."""
    if path := module_path(node):
        return path
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    for file, line in frames[-1:]:
        return f"{Path(file).name}:{line}"
    return node.name


def describe_call(node: Node) -> tuple[str, int]:
    tensors: Any = node.args[0]
    settings, *_ = _ops.slots.from_arguments(node.args[1:])
    return _ops.OPERATORS[node.target].describe(tensors, settings)
