"""Who runs a drawn case: marlx through one interface, and the torch peers of that interface."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks import networks
from benchmarks.case import Case, Role, Settings
from benchmarks.networks import Entry, Network
from benchmarks.problems import losses, mlp, recurrent, recurrent_peers
from benchmarks.problems.backends import BACKENDS, Wrap, benchmarl_runs_on, inductor
from benchmarks.problems.cells import CELLS
from benchmarks.problems.programs import Program, ensemble, ensemble_reference
from benchmarks.sweep.drawing import MAX_BYTES, MAX_SECONDS
from benchmarks.sweep.draws import ENSEMBLE_TEAMS, Draw

COMPILED = ("backend", "inductor")
# Up to here the hand-written time loop also runs under Inductor, which compiles every step.
MAX_INDUCTOR_STEPS = 4
# The longest of many episodes, over their mean length.
MAX_PADDING = 8

_LOSSES = {"sac": losses.sac, "ppo": losses.ppo}
_Builds = dict[str, Callable[[Any], Network]]
_MLPS: _Builds = {"nn": mlp.marlx_nn, "drop-in": mlp.drop_in, "stack": mlp.marlx_stack}
_RECURRENT: _Builds = {"nn": recurrent.marlx_nn, "drop-in": recurrent.drop_in}


def is_compiled(draw: Draw) -> bool:
    """Whether any of its contenders is."""
    if isinstance(draw.shape, mlp.Shape):
        return draw.interface not in _LOSSES
    return draw.interface == "compile" or draw.shape.steps <= MAX_INDUCTOR_STEPS


def case_of(draw: Draw, settings: Settings) -> Case:
    if draw.interface in _LOSSES:
        assert isinstance(draw.shape, mlp.Shape) and draw.activation is not None
        problem = losses.Problem(draw.shape, settings, draw.sharing, draw.activation)
        contenders = problem.contenders(_LOSSES[draw.interface], losses.gradients_alone)
        return Case(draw.task, contenders, needs_grad=True)
    entries = _entries(draw, settings)
    return list(networks.both_passes(entries, settings))[draw.backward]


def _entries(draw: Draw, settings: Settings) -> list[Entry]:
    shape, interface = draw.shape, draw.interface
    teams: list[Any] = [
        _problem(draw, settings) for _ in range(ENSEMBLE_TEAMS if interface == "vmap" else 1)
    ]
    problem, is_mlp = teams[0], isinstance(shape, mlp.Shape)
    if interface == "compile":
        code: Any = mlp.torchrl_mlp if is_mlp else _cells
        return [problem.entry(name, role, partial(code, wrap=w)) for name, role, w in BACKENDS]

    def program(build: Callable[[Any], Program]) -> Program:
        return ensemble([build(team) for team in teams]) if interface == "vmap" else build(problem)

    def peer(change: Callable[[Program], Program]) -> Network:
        changed = change(program(mlp.baddbmm if is_mlp else recurrent_peers.baddbmm))
        keyed = interface == "drop-in" and not is_mlp
        return recurrent_peers.on_tensordict(changed) if keyed else changed

    builds: dict[str, Callable[[], Network]] = {}
    if interface in ("functional", "vmap"):
        builds["marlx"] = partial(program, (mlp if is_mlp else recurrent).marlx_functional)
    else:
        builds["marlx"] = partial((_MLPS if is_mlp else _RECURRENT)[interface], problem)
    builds["baddbmm"] = partial(peer, lambda chain: chain)
    builds["transposed"] = partial(peer, Program.transposed)
    if is_compiled(draw):
        builds["inductor"] = partial(peer, lambda chain: chain.transposed().wrapped(inductor))
    if interface == "vmap":
        reference = _reference_of_all(teams)
    else:
        reference = problem.reference
        if is_mlp:
            builds["torchrl"] = partial(mlp.torchrl_mlp, problem)
        elif _padding_may_pay(draw):
            builds["torchrl"] = partial(recurrent_peers.torchrl_padded, problem)
        if not is_mlp and benchmarl_runs_on(settings):
            builds["benchmarl"] = partial(recurrent_peers.benchmarl, problem)
    return [
        Entry(name, Role.OURS if name == "marlx" else Role.PEER, build, reference)
        for name, build in builds.items()
    ]


def _padding_may_pay(draw: Draw) -> bool:
    """Whether torchrl's own recurrent module can do the job within the caps."""
    shape = draw.shape
    assert isinstance(shape, recurrent.Shape)
    if shape.steps == 1 or draw.sharing.sets(shape.agents) > 1 or draw.dtype == "autocast":
        return False
    padding = min(1 + recurrent.RESET_PROBABILITY * shape.steps, MAX_PADDING)
    return (
        padding * draw.product_seconds <= MAX_SECONDS and padding * draw.estimate()[1] <= MAX_BYTES
    )


def _problem(draw: Draw, settings: Settings) -> mlp.Problem | recurrent.Problem:
    if isinstance(draw.shape, mlp.Shape):
        assert draw.activation is not None
        return mlp.Problem(draw.shape, settings, draw.sharing, draw.activation)
    return recurrent.Problem(CELLS[draw.family], draw.shape, settings, draw.sharing)


def _cells(problem: recurrent.Problem, wrap: Wrap) -> Network:
    return recurrent_peers.vmapped_cells(problem).wrapped(wrap)


def _reference_of_all(teams: list[Any]) -> Callable[[bool], networks.Reference]:
    return networks.oracle(
        lambda: ensemble_reference([team.reference(torch.is_grad_enabled()) for team in teams])
    )
