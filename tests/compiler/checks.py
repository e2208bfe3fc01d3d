"""Runs a program eagerly and through the backend, and compares everything that a caller sees."""

from typing import NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

from marlx import _ops
from marlx.compiler import backend

EAGER = {"remainder": "eager"}


class Compiled(NamedTuple):
    graphs: list
    findings: list

    @property
    def nodes(self):
        return [node for graph in self.graphs for node in graph.nodes]

    @property
    def mlps(self):
        """The number of layers in each call of the MLP operator."""
        return [len(n.args[1]) // 2 for n in self.nodes if n.target is torch.ops.marlx.mlp.default]

    @property
    def networks(self):
        return sum(node.target is torch.ops.marlx.network.default for node in self.nodes)

    @property
    def recurrents(self):
        return sum(node.target is torch.ops.marlx.recurrent.default for node in self.nodes)

    @property
    def reasons(self):
        return "\n".join(finding.reason for finding in self.findings)


def recording(program, graphs, **settings):
    """`torch.compile` with the backend; each rewritten graph is appended to `graphs`."""

    def record(graph_module, inputs):
        graphs.append(graph_module.graph)
        return backend(graph_module, inputs, options=EAGER)

    return torch.compile(program, backend=record, **settings)


def observed(program, inputs, parameters):
    """Outputs, their strides, gradients, and the inputs afterwards; from fresh copies of those."""

    def copy(value):
        if not isinstance(value, torch.Tensor):
            return value
        return value.detach().clone().requires_grad_(value.requires_grad)

    inputs = tree_map(copy, inputs)
    tensors = [value for value in tree_leaves(inputs) if isinstance(value, torch.Tensor)]
    torch.manual_seed(1)
    outputs = tree_leaves(program(*inputs))
    strides = [[s for s, n in zip(y.stride(), y.shape, strict=True) if n > 1] for y in outputs]
    torch.manual_seed(2)
    terms = [(y * torch.randn(y.shape).to(y)).sum() for y in outputs if y.requires_grad]
    leaves = [tensor for tensor in (*tensors, *parameters) if tensor.requires_grad]
    grads = torch.autograd.grad(sum(terms), leaves, materialize_grads=True) if terms else ()
    flags = [y.requires_grad for y in outputs]
    return {"outputs": outputs, "strides": strides, "flags": flags, "grads": grads, "in": tensors}


def compare(compiled, program, inputs, parameters=(), tolerance=None):
    if isinstance(program, nn.Module):
        parameters = list(program.parameters())
    expected = observed(program, inputs, parameters)
    with _ops.observe() as findings:
        got = observed(compiled, inputs, parameters)
    if tolerance is None:
        tolerance = 1e-9 if expected["outputs"][0].dtype == torch.float64 else 1e-4
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    return findings


def check(program, *inputs, parameters=(), tolerance=None, fullgraph=True, **settings):
    """Asserts that the compiled program behaves like the eager one; tells what it was made of."""
    graphs = []
    compiled = recording(program, graphs, fullgraph=fullgraph, **settings)
    return Compiled(graphs, compare(compiled, program, inputs, parameters, tolerance))


def tensors(device, *shapes, dtype=torch.float64):
    return [torch.randn(s, device=device, dtype=dtype).mul(0.5).requires_grad_() for s in shapes]
