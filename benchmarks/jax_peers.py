"""The JAX peers: `jit` of `vmap` over the agents. Imported only where JAX is installed."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

from benchmarks.case import Run, Settings
from benchmarks.networks import Reference, Tensors

Arrays = Sequence[Any]


@dataclass
class JaxNetwork:
    """`function(weights, *inputs)` is one agent's; all tensors here have the agent axis first."""

    function: Callable[..., Any]
    weights: Tensors
    inputs: Tensors
    output_layout: Callable[[Tensor], Tensors]
    weight_layout: Callable[[Tensors], Tensors]

    def run(self, reference: Reference, backward: bool, settings: Settings) -> Run:
        configure(settings)
        team = jax.vmap(self.function)

        def forward(weights: Arrays, inputs: Arrays) -> Arrays:
            return jax.tree.leaves(team(weights, *inputs))

        def forward_backward(weights: Arrays, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
            outputs, pull_back = jax.vjp(partial(forward, inputs=inputs), weights)
            return [*outputs, *pull_back(grad_outputs)[0]]

        groups = [self.weight_layout(self.weights), self.inputs]
        expected = list(self.output_layout(reference.output))
        if backward:
            groups.append(self.output_layout(reference.grad_output))
            expected += self.weight_layout(reference.gradients)
        arguments = [[jnp.from_dlpack(settings.place(t), copy=True) for t in g] for g in groups]
        compiled = jax.jit(forward_backward if backward else forward)

        def call() -> Arrays:
            results = compiled(*arguments)
            if settings.device.type == "cpu":  # On CUDA, calls queue up as torch's do.
                results[-1].block_until_ready()  # One program makes them all.
            return results

        kinked_from = None if reference.smooth or not backward else len(groups[-1])
        return Run(call, expected, kinked_from, caller_computes=False)


def configure(settings: Settings) -> None:
    # XLA reads these two when it starts, at the first array.
    os.environ["PJRT_NPROC"] = str(settings.threads)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # Saves a thread switch per call.
    jax.config.update("jax_enable_x64", settings.dtype == torch.float64)
    jax.config.update("jax_default_matmul_precision", "high" if settings.tf32 else "highest")


def mlp(weights: Arrays, x: Any) -> Any:
    """x [R, I]; weights are bias [1, O] and weight [I, O] of each layer in turn."""
    for index in range(0, len(weights), 2):
        x = (jnp.tanh(x) if index else x) @ weights[index + 1] + weights[index]
    return x


def recurrent(cell: str, weights: Arrays, x: Any, is_init: Any, *state: Any) -> Any:
    """x [T, R, I], is_init [T, R, 1], each state [R, H] -> [T, R, H]."""
    bias_hh, bias_ih, weight_hh, weight_ih = weights

    def step(state: Any, inputs: Arrays) -> tuple[Any, Any]:
        from_x, reset = inputs
        state = [jnp.where(reset, 0, part) for part in state]
        state = CELLS[cell](from_x, state[0] @ weight_hh + bias_hh, *state)
        return state, state[0]

    return jax.lax.scan(step, state, (x @ weight_ih + bias_ih, is_init))[1]


def _lstm(from_x: Any, from_h: Any, _h: Any, c: Any) -> Arrays:
    i, f, g, o = jnp.split(from_x + from_h, 4, -1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(c), c


def _gru(from_x: Any, from_h: Any, h: Any) -> Arrays:
    (x_r, x_z, x_n), (h_r, h_z, h_n) = jnp.split(from_x, 3, -1), jnp.split(from_h, 3, -1)
    n = jnp.tanh(x_n + jax.nn.sigmoid(x_r + h_r) * h_n)
    return (n + jax.nn.sigmoid(x_z + h_z) * (h - n),)


CELLS: dict[str, Callable[..., Arrays]] = {"lstm": _lstm, "gru": _gru}
