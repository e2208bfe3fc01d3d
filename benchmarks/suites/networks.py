"""`marlx.stack` against a loop, vmap, Inductor and JAX, on the networks that people train."""

import copy
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, repeat
from typing import NamedTuple

import torch
from torch import Tensor, nn

import marlx
from benchmarks import networks
from benchmarks.case import Case, Contender, Role, Run, Settings
from benchmarks.networks import Reference, Tensors, TorchNetwork
from benchmarks.problems.backends import jax_runs_on
from benchmarks.problems.members import MEMBERS, Inputs, Member
from benchmarks.suites import log_uniform

ACTING_ROWS = 8
MIN_ROWS = 4  # With fewer, BatchNorm leaves gradients that are mostly rounding noise.
# A stack may change how it runs its members once they have been called often: this is past that.
WARM_MEMBER_CALLS = 300
ELEMENTS_PER_EXTRA_CALL = 4096
_DRAWN_PERCENT = (70, 170), (50, 200), (50, 200)
WIDTH_MULTIPLE = 8  # so that it divides among the heads


class Shape(NamedTuple):
    """Relative to each network's typical size."""

    members_percent: int
    rows_percent: int
    width_percent: int


SHAPES = [Shape(100, 100, 100)]


def random_shape(generator: random.Random) -> Shape:
    return Shape(*(log_uniform(generator, least, most) for least, most in _DRAWN_PERCENT))


def warm_up_calls(members: int, elements: int) -> int:
    """For members whose first input has that many elements each."""
    return math.ceil(WARM_MEMBER_CALLS / (members * (1 + elements // ELEMENTS_PER_EXTRA_CALL)))


def _as_tuple(result: Tensor | Tensors) -> Tensors:
    return (result,) if isinstance(result, Tensor) else result


def _loop(members: Sequence[nn.Module], in_dim: int, *inputs: Tensor) -> Tensors:
    results = [
        _as_tuple(member(*(x.select(in_dim, i) for x in inputs)))
        for i, member in enumerate(members)
    ]
    return [torch.stack(outputs, -2) for outputs in zip(*results, strict=True)]


class Team(NamedTuple):
    call: Callable[..., Tensor | Tensors]
    parameters: Tensors
    weight_layout: Callable[[Tensors], Tensors]


Join = Callable[[Sequence[nn.Module], int], Team]


def _dropouts(members: Sequence[nn.Module]) -> list[nn.Dropout]:
    return [m for member in members for m in member.modules() if isinstance(m, nn.Dropout) and m.p]


def _stack(members: Sequence[nn.Module], in_dim: int) -> Team:
    stack = marlx.stack(members, in_dim=in_dim).train(members[0].training)
    return Team(stack, networks.sorted_parameters(stack), list)


def _looped(members: Sequence[nn.Module], in_dim: int) -> Team:
    parameters = [p for member in members for p in networks.sorted_parameters(member)]
    return Team(partial(_loop, members, in_dim), parameters, networks.per_agent)


def _mapped(members: Sequence[nn.Module], in_dim: int) -> Team:
    weights, buffers = torch.func.stack_module_state(list(members))

    def member(tensors: dict[str, Tensor], inputs: Tensors) -> Tensor:
        return torch.func.functional_call(members[0], tensors, tuple(inputs))

    def team(*inputs: Tensor) -> Tensor:
        mapped = torch.vmap(member, (0, in_dim), -2, randomness="different")
        return mapped(weights | buffers, inputs)

    return Team(team, [weights[name] for name in sorted(weights)], list)


def _compiled(join: Join, members: Sequence[nn.Module], in_dim: int) -> Team:
    team = join(members, in_dim)

    def call(*inputs: Tensor) -> Tensor | Tensors:
        return team.call(*inputs)

    # Dynamo limits the number of graphs for one code object, and all networks come through here.
    call.__code__ = call.__code__.replace()
    return team._replace(call=torch.compile(call, dynamic=False))


@dataclass
class Problem:
    """One task of one network. Its tensors are made when a contender first needs them."""

    name: str
    build: Callable[[], nn.Module]
    n_members: int
    draw_inputs: Callable[[], list[Tensor]]
    training: bool
    settings: Settings

    @property
    def member(self) -> Member:
        return MEMBERS[self.name]

    @cached_property
    def members(self) -> list[nn.Module]:
        members = (self.build().train(self.training) for _ in range(self.n_members))
        return [networks.exact_module(member, self.settings) for member in members]

    @cached_property
    def members_without_dropout(self) -> list[nn.Module]:
        members = copy.deepcopy(self.members)
        for dropout in _dropouts(members):
            dropout.p = 0
        return members

    @cached_property
    def inputs(self) -> list[Tensor]:
        drawn = zip(*(self.draw_inputs() for _ in range(self.n_members)), strict=True)
        return [networks.exact(torch.stack(x, self.member.in_dim), self.settings) for x in drawn]

    @cached_property
    def exact_outputs(self) -> Tensors:
        return self._used(_loop(self.members_without_dropout, self.member.in_dim, *self.inputs))

    @cached_property
    def reference(self) -> Reference:
        """Its output is all of `exact_outputs` in one vector."""
        joined = torch.cat([output.flatten() for output in self.exact_outputs])
        reference = networks.reference_of(joined, self.members_without_dropout, self.settings)
        return reference._replace(smooth=self.member.smooth)

    def _used(self, outputs: Tensors) -> Tensors:
        """Training drops a recurrent network's last state; acting keeps it."""
        return outputs[:1] if self.training else outputs

    def _split(self, joined: Tensor) -> Tensors:
        parts = joined.split([output.numel() for output in self.exact_outputs])
        return [part.view_as(like) for part, like in zip(parts, self.exact_outputs, strict=True)]

    def prepare(self, run: Callable[["Problem", Sequence[nn.Module]], Run]) -> Run:
        checked = run(self, self.members_without_dropout)
        if not _dropouts(self.members):
            return checked
        # No reference can draw the same dropout masks. The harness checks only the first call.
        first = checked.call()
        timed = run(self, self.members).call
        timed()  # which may compile
        calls = chain([lambda: first], repeat(timed))
        return checked._replace(call=lambda: next(calls)())

    def in_torch(self, exact_members: Sequence[nn.Module], join: Join) -> Run:
        settings = self.settings
        members = [copy.deepcopy(m).to(settings.device, settings.dtype) for m in exact_members]
        inputs = [settings.place(x) for x in self.inputs]
        team = join(members, self.member.in_dim)
        network = TorchNetwork(
            lambda: self._used(_as_tuple(team.call(*inputs))),
            team.parameters,
            self._split,
            team.weight_layout,
        )
        run = network.run(self.reference, self.training, settings)
        if join is _stack:
            # BatchNorm's running statistics move, but in training no result depends on them.
            for _ in range(warm_up_calls(len(members), inputs[0].numel() // len(members))):
                run.call()
        return run

    def in_jax(self, members: Sequence[nn.Module]) -> Run:
        from benchmarks.jax_peers import JaxNetwork
        from benchmarks.problems.jax_members import member_function

        names = sorted(name for name, _ in members[0].named_parameters())
        function = member_function(self.name, names, bool(_dropouts(members)), self.training)
        inputs = [x.movedim(self.member.in_dim, 0) for x in self.inputs]
        if self.member.in_dim == -4:
            inputs = [images.movedim(-3, -1) for images in inputs]
        network = JaxNetwork(
            function,
            networks.stacked([networks.sorted_parameters(member) for member in members]),
            [torch.arange(len(members), dtype=torch.float64), *inputs],
            lambda joined: [output.movedim(-2, 0) for output in self._split(joined)],
            list,
        )
        return network.run(self.reference, self.training, self.settings)


def _case(name: str, shape: Shape, inputs: Inputs, training: bool, settings: Settings) -> Case:
    member = MEMBERS[name]
    count = math.ceil(member.members * shape.members_percent / 100)
    rows = max(MIN_ROWS, member.rows * shape.rows_percent // 100) if training else ACTING_ROWS
    width = WIDTH_MULTIPLE * math.ceil(member.width * shape.width_percent / 100 / WIDTH_MULTIPLE)

    def problem_of(build: Callable[[int], nn.Module]) -> Problem:
        draw = partial(inputs, rows, width)
        return Problem(name, partial(build, width), count, draw, training, settings)

    def contender(name: str, role: Role, problem: Problem, join: Join) -> Contender:
        return Contender(name, role, partial(problem.prepare, partial(Problem.in_torch, join=join)))

    problem = problem_of(member.build)
    contenders = [contender("stack", Role.OURS, problem, _stack)]
    if member.build_otherwise is not None:
        contenders.append(
            contender("rewritten", Role.OURS, problem_of(member.build_otherwise), _stack)
        )
    peers: dict[str, Join] = (
        {"loop": _looped, "vmap": _mapped} if member.suits_vmap else {"loop": _looped}
    )
    peers["inductor"] = partial(_compiled, _mapped if member.suits_vmap else _looped)
    contenders += [contender(peer, Role.PEER, problem, join) for peer, join in peers.items()]
    if jax_runs_on(settings):
        contenders.append(Contender("jax", Role.PEER, partial(problem.prepare, Problem.in_jax)))
    return Case("forward+backward" if training else "acting", contenders, training, name=name)


def cases(shape: Shape, settings: Settings) -> Iterator[Case]:
    for name, member in MEMBERS.items():
        yield _case(name, shape, member.inputs, True, settings)
        if member.acting_inputs:
            yield _case(name, shape, member.acting_inputs, False, settings)
