"""The other ways to run a recurrent layer."""

from dataclasses import replace
from functools import partial
from importlib import import_module

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

from benchmarks import networks
from benchmarks.networks import Network, Tensors, TorchNetwork
from benchmarks.problems.backends import Wrap, unchanged
from benchmarks.problems.cells import packed
from benchmarks.problems.layout import Sharing, agents_first, right_factors, unstacked
from benchmarks.problems.programs import Program
from benchmarks.problems.recurrent import Problem


def baddbmm(problem: Problem) -> Program:
    return problem.time_loop(problem.is_init, problem.settings.place)


def on_tensordict(program: Program) -> Program:
    """The program as torchrl takes a policy: it reads its inputs and writes its output by key."""
    keys = [str(index) for index in range(len(program.inputs))]
    module = TensorDictModule(partial(program.function, program.weights), list(keys), ["y"])
    data = TensorDict(dict(zip(keys, program.inputs, strict=True)))
    return replace(program, function=lambda _: module(data).get("y"), inputs=[])


def benchmarl(problem: Problem, wrap: Wrap = unchanged) -> Network:
    agents, _, _, inputs, hidden = problem.shape
    name, place, sharing = problem.cell.name, problem.settings.place, problem.sharing
    cls = getattr(import_module(f"benchmarl.models.{name}"), f"MultiAgent{name.upper()}")
    options = {"n_layers": 1, "dropout": 0.0, "bias": True, "compile": False}
    team = (agents, problem.settings.device, sharing.centralized, sharing.shared)
    module = cls(inputs, hidden, *team, **options)
    layout = unstacked if sharing.shared else list
    parameters, model = networks.load(module, layout(problem.weights)), wrap(module)
    # Given a state, it takes and returns no time axis.
    time = 0 if problem.acting else slice(None)
    arguments = [place(problem.x[:, time]), place(problem.is_init[:, time])]
    if problem.acting:
        arguments += [s[:, 0] if sharing is Sharing.BOTH else s for s in problem.layered_state()]
    return TorchNetwork(lambda: model(*arguments)[:1], parameters, lambda y: [y[:, time]], layout)


def torchrl_padded(problem: Problem) -> Network:
    """For one weight set: torchrl's module pads the episodes and runs them through `torch.nn`."""
    agents, rows, steps, _, hidden = problem.shape
    place, sharing = problem.settings.place, problem.sharing
    module = problem.cell.torchrl_module(
        problem.width, hidden, in_key="x", out_key="y", default_recurrent_mode=True
    ).to(problem.settings.device, problem.settings.dtype)
    x = place(sharing.seen(problem.x).transpose(1, 2).flatten(0, 1))
    is_init = place(problem.is_init.repeat_interleave(sharing.distinct(agents), 0))
    data = TensorDict({"x": x, "is_init": is_init}, x.shape[:2])

    def forward() -> Tensors:
        y = module(data.copy()).get("y")
        return (y.reshape(rows, -1, steps, hidden).expand(-1, agents, -1, -1),)

    parameters = networks.load(module, unstacked(problem.weights))
    return TorchNetwork(forward, parameters, lambda y: [y.transpose(1, 2)], unstacked)


class _CellLoop(nn.Module):
    def __init__(self, cell: nn.Module) -> None:
        super().__init__()
        self.cell = cell

    def forward(self, x: Tensor, is_init: Tensor, state: Tensors) -> Tensor:
        outputs = []
        for x_now, reset in zip(x.unbind(1), is_init.unbind(1), strict=True):
            new = self.cell(x_now, packed([torch.where(reset, 0, part) for part in state]))
            state = new if isinstance(new, tuple) else [new]
            outputs.append(state[0])
        return torch.stack(outputs, 1)


def vmapped_cells(problem: Problem) -> Program:
    """A loop over torchrl's cell, vmapped over the agents, as BenchMARL writes it."""
    place, sharing, agents = problem.settings.place, problem.sharing, problem.shape.agents
    loop = _CellLoop(problem.cell.torchrl_cell(problem.width, problem.shape.hidden, device="meta"))
    names = sorted(name for name, _ in loop.named_parameters())

    def member(weights: Tensors, x: Tensor, is_init: Tensor, state: Tensors) -> Tensor:
        named = dict(zip(names, weights, strict=True))
        return torch.func.functional_call(loop, named, (x, is_init, state))

    dims = (None if sharing.shared else 0, None if sharing.centralized else 2, None, 1)

    def team(weights: Tensors, x: Tensor, is_init: Tensor, *state: Tensor) -> Tensor:
        y = torch.vmap(member, dims, 2)(weights, x, is_init, state)
        return y.expand(-1, -1, agents, -1)

    layout = unstacked if sharing.shared else list
    x = problem.x.flatten(-2) if sharing.centralized else problem.x
    inputs = [place(tensor) for tensor in (x, problem.is_init, *problem.state)]
    return Program(team, [place(w) for w in layout(problem.weights)], inputs, weight_layout=layout)


def torch_layers(problem: Problem) -> Network:
    """For own weights, without resets: oneDNN on the CPU, cuDNN on CUDA."""
    _, _, _, inputs, hidden = problem.shape
    device, dtype, place = problem.settings.device, problem.settings.dtype, problem.settings.place
    calls, parameters = [], []
    for agent, x in enumerate(agents_first(problem.x)[0]):
        layer = problem.cell.torch_layer(inputs, hidden, device=device, dtype=dtype)
        parameters += networks.load(layer, [weight[agent] for weight in problem.weights])
        state = packed([place(part[None, :, agent]) for part in problem.state])
        calls.append(partial(layer, place(x), state))
    return TorchNetwork(
        lambda: [call()[0] for call in calls],
        parameters,
        lambda output: agents_first(output)[0].unbind(),
        networks.per_agent,
    )


def jax_scan(problem: Problem) -> Network:
    """For own weights."""
    from benchmarks import jax_peers

    is_init = problem.is_init[:, :, None].expand(-1, -1, problem.shape.agents, -1)
    inputs = [agents_first(tensor)[0] for tensor in (problem.x, is_init, *problem.state)]
    function = partial(jax_peers.recurrent, problem.cell.name)
    return jax_peers.JaxNetwork(function, problem.weights, inputs, agents_first, right_factors)
