"""The backend: rewrites Dynamo's graph, before autograd, and hands the rest on."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any

from torch.fx import Graph, GraphModule

from marlx import _ops, _torch
from marlx._graphs import (
    Editor,
    computes_nothing,
    rewrite_mlps,
    rewrite_networks,
    rewrite_sequences,
)

logger = logging.getLogger("marlx.compiler")


def backend(
    graph_module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Sends the networks and recurrent loops of a graph to the kernels, and the rest to Inductor.

    `mode` and `options` are Inductor's, with two more options: "mode", because torch.compile does
    not take both, and "remainder", which is "inductor" or "eager".
    """
    if _torch.graphs() is None:
        raise RuntimeError(
            'backend="marlx" cannot read the graphs of this version of torch. Upgrade marlx, or '
            "use marlx.accelerate or marlx.stack in its place"
        )
    inductor = _inductor(mode, dict(options or {}))
    editor = Editor(graph_module.graph)
    rewrite_sequences(editor)
    rewrite_networks(editor)
    rewrite_mlps(editor)
    graph_module.graph.lint()
    graph_module.recompile()
    findings = editor.findings()
    for finding in findings:
        state = "fused" if finding.fused else "not fused"
        logger.info("%s, %d layers, %s: %s", finding.kernel, finding.layers, state, finding.reason)
    graph = graph_module.graph
    is_alone = _is_kernels_alone(graph)
    if inductor is None or (is_alone and not inductor.config):
        # Dynamo's module generates its code lazily, and its first `forward` stays a detour.
        compiled = GraphModule(graph_module, _undispatched(graph) if is_alone else graph).forward
    else:
        compiled = inductor(graph_module, example_inputs)

    @wraps(compiled)
    def run(*inputs: Any) -> Any:
        _ops.report(findings)
        return compiled(*inputs)

    return run


def _is_kernels_alone(graph: Graph) -> bool:
    """Then Inductor has nothing to improve, and its wrappers cost more than a small kernel."""
    computing = [node for node in graph.nodes if not computes_nothing(node)]
    return bool(computing) and all(node.target in _ops.OPERATORS for node in computing)


def _undispatched(graph: Graph) -> Graph:
    """A copy that reaches the kernels without torch's dispatcher, which only a vmap needs."""
    copy = Graph()
    copy.output(copy.graph_copy(graph, {}))
    for node in copy.nodes:
        node.target = _ops.UNDISPATCHED.get(node.target, node.target)
    return copy


def _inductor(mode: str | None, options: dict[str, Any]) -> Any:
    """The compiler of the remainder, or None if that is to stay eager."""
    remainder = options.pop("remainder", "inductor")
    mode = options.pop("mode", mode)
    if remainder == "inductor":
        # What backend="inductor" runs, so that modes and options are checked and mean the same.
        return _torch.graphs().Inductor(mode, options, None)
    if remainder != "eager":
        raise ValueError(f'options["remainder"]: expected "inductor" or "eager", got {remainder!r}')
    if mode not in (None, "default") or options:
        unused = {"mode": mode, **options} if mode else options
        raise ValueError(
            f'options: expected none for Inductor with remainder "eager", got {unused}'
        )
    return None
