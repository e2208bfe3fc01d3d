"""One recurrent layer with resets for the whole team, its reference, and marlx's ways to run it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from benchmarks import networks
from benchmarks.case import Role, Settings
from benchmarks.networks import Entry, Network, Tensors, TorchNetwork
from benchmarks.problems.cells import Cell, packed
from benchmarks.problems.layout import Sharing, right_factors, side_by_side
from benchmarks.problems.programs import Program

RESET_PROBABILITY = 0.02


class Shape(NamedTuple):
    agents: int
    rows: int
    steps: int
    inputs: int
    hidden: int

    def flops(self, cell: Cell, sharing: Sharing) -> tuple[int, int]:
        """Of the forward and of the backward pass."""
        agents, rows, steps, inputs, hidden = self
        per_column = 2 * sharing.distinct(agents) * rows * cell.gates * hidden
        forward = per_column * steps * (sharing.width(agents, inputs) + hidden)
        # Neither the observations nor the first state get a gradient.
        return forward, forward + per_column * (steps - 1) * hidden


class Problem:
    """Input [R, T, A, I]. One step is acting, from a given state; more is training, from zeros.

    The weights are bias_hh, bias_ih, weight_hh and weight_ih. Centralized and shared, the states
    are [R, 1, H], else [R, A, H].
    """

    def __init__(
        self, cell: Cell, shape: Shape, settings: Settings, sharing: Sharing = Sharing.OWN
    ) -> None:
        agents, rows, steps, inputs, hidden = shape
        self.cell, self.shape, self.settings, self.sharing = cell, shape, settings, sharing
        self.width, self.sets = sharing.width(agents, inputs), sharing.sets(agents)
        members = [cell.torch_cell(self.width, hidden) for _ in range(self.sets)]
        weights = networks.stacked([networks.sorted_parameters(m) for m in members])
        self.weights = [networks.exact(weight, settings) for weight in weights]
        self.x = networks.exact(torch.randn(rows, steps, agents, inputs), settings)
        self.is_init = torch.rand(rows, steps, 1) < RESET_PROBABILITY
        self.acting = steps == 1
        start = torch.randn if self.acting else torch.zeros
        state = start(cell.states, rows, sharing.distinct(agents), hidden)
        self.state: Tensors = networks.exact(state, settings).unbind()
        self.reference = networks.oracle(partial(self._reference, self.is_init))
        self.reference_without_resets = networks.oracle(
            partial(self._reference, self.is_init & False)
        )
        self.flops = shape.flops(cell, sharing)

    def _reference(self, is_init: Tensor) -> networks.Reference:
        """The time loop in float64: a torch cell per agent and step would take minutes."""
        loop = self.time_loop(is_init, Tensor.contiguous)
        weights = [weight.detach().requires_grad_() for weight in self.weights]
        y = loop.function(loop.weight_layout(weights), *loop.inputs)
        output = y.transpose(0, 1) if self.sets == 1 else y.permute(2, 0, 1, 3)
        return networks.differentiated(output, weights, self.settings)

    def time_loop(self, is_init: Tensor, place: Callable[[Tensor], Tensor]) -> Program:
        """Projects all inputs at once. Products are plain for one weight set or one input."""
        agents, rows, steps, _, hidden = self.shape
        input_bias, run_steps, one_set = self.cell.input_bias, self.cell.steps, self.sets == 1
        fans_out = self.sharing.centralized and not one_set
        product = torch.addmm if one_set else torch.baddbmm

        def loop(weights: Tensors, x: Tensor, is_init: Tensor, *state: Tensor) -> Tensor:
            bias_hh, bias_ih, weight_hh, weight_ih = weights
            bias = input_bias(bias_hh, bias_ih)
            if fans_out:
                projected = torch.addmm(bias, x, weight_ih).view(steps, rows, agents, -1)
                inputs = projected.transpose(1, 2).unbind()
            else:
                inputs = product(bias, x, weight_ih).chunk(steps, -2)
            y = torch.stack(list(run_steps(product, inputs, is_init, state, bias_hh, weight_hh)))
            return y.view(steps, rows, -1, hidden).expand(-1, -1, agents, -1) if one_set else y

        def weight_layout(weights: Tensors) -> Tensors:
            bias_hh, weight_hh = (side_by_side if one_set else right_factors)(weights[::2])
            inward = side_by_side if one_set or fans_out else right_factors
            bias_ih, weight_ih = inward(weights[1::2])
            return bias_hh, bias_ih, weight_hh, weight_ih

        def output_layout(y: Tensor) -> Tensors:
            return [y.transpose(0, 1) if one_set else y.permute(1, 2, 0, 3)]

        x, is_init = self.sharing.seen(self.x).transpose(0, 1), is_init.transpose(0, 1)
        x = x.flatten(0, 2) if one_set or fans_out else x.movedim(2, 0).flatten(1, 2)
        state = [part.flatten(0, 1) if one_set else part.transpose(0, 1) for part in self.state]
        if one_set:
            is_init = is_init.repeat_interleave(self.sharing.distinct(agents), 1)
        weights = [place(weight) for weight in weight_layout(self.weights)]
        inputs = [place(tensor) for tensor in (x, is_init, *state)]
        return Program(loop, weights, inputs, output_layout, weight_layout)

    def entry(self, name: str, role: Role, build: Callable[["Problem"], Network]) -> Entry:
        return Entry(name, role, partial(build, self), self.reference, self.settings)

    def layered_state(self) -> Tensors:
        """Each [R, A, 1, H]."""
        place, agents = self.settings.place, self.shape.agents
        return [place(part[:, :, None]).expand(-1, agents, -1, -1) for part in self.state]

    def module_options(self) -> dict[str, Any]:
        return {"device": self.settings.device, "dtype": self.settings.dtype} | self.sharing.options


def marlx_functional(problem: Problem) -> Program:
    place, run, agents = problem.settings.place, problem.cell.marlx_function, problem.shape.agents
    repeats = problem.sharing is Sharing.BOTH

    def function(weights: Tensors, x: Tensor, is_init: Tensor, *state: Tensor) -> Tensor:
        bias_hh, bias_ih, weight_hh, weight_ih = weights
        start = packed(state) if state else None
        y = run(x, start, weight_ih, weight_hh, bias_ih, bias_hh, is_init=is_init)[0]
        return y.expand(-1, -1, agents, -1) if repeats else y

    inputs = [problem.sharing.seen(problem.x), problem.is_init]
    inputs += problem.state if problem.acting else ()
    return Program(function, [place(w) for w in problem.weights], [place(t) for t in inputs])


def marlx_nn(problem: Problem) -> Network:
    agents, _, _, inputs, hidden = problem.shape
    module = problem.cell.marlx_layer(agents, inputs, hidden, **problem.module_options())
    x, is_init = problem.settings.place(problem.x), problem.settings.place(problem.is_init)
    state = packed(problem.layered_state()) if problem.acting else None
    return TorchNetwork(
        lambda: module(x, state, is_init)[:1], networks.load(module, problem.weights)
    )


def drop_in(problem: Problem) -> Network:
    agents, _, _, inputs, hidden = problem.shape
    module = problem.cell.marlx_module(
        *(inputs, hidden),
        n_agents=agents,
        in_key="x",
        out_key="y",
        default_recurrent_mode=not problem.acting,
        **problem.module_options(),
    )
    time = 0 if problem.acting else slice(None)
    x, is_init = (problem.settings.place(t[:, time]) for t in (problem.x, problem.is_init))
    data = TensorDict({"x": x, "is_init": is_init}, x.shape[:-2])
    if problem.acting:
        data.update(dict(zip(module.in_keys[1:-1], problem.layered_state(), strict=True)))
    return TorchNetwork(
        lambda: (module(data).get("y"),),
        networks.load(module, problem.weights),
        lambda output: [output[:, time]],
    )
