"""torchrl's SAC and PPO losses on MLPs. Only the MultiAgentMLP class differs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
import torchrl.modules
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from tensordict.utils import NestedKey
from torch import nn
from torchrl.modules import ProbabilisticActor, TanhNormal
from torchrl.objectives import ClipPPOLoss, LossModule, SACLoss, SoftUpdate

import marlx.torchrl
from benchmarks import networks
from benchmarks.case import Contender, Role, Run, Settings
from benchmarks.networks import Tensors
from benchmarks.problems.activations import ACTIVATIONS
from benchmarks.problems.layout import Sharing
from benchmarks.problems.mlp import Shape, multi_agent_mlp

OBSERVATION, ACTION, LOG_PROB, VALUE, ADVANTAGE, TARGET = (
    ("agents", name)
    for name in ("observation", "action", "log_prob", "value", "advantage", "target")
)
TAU = 0.005
# In longer float32 sums, the peer's gradients drift from float64's by more than the tolerance.
ACCURATE_TERMS = 50_000
MakeNet = Callable[..., nn.Module]
Algorithm = Callable[[MakeNet, Shape], LossModule]
Step = Callable[[LossModule, TensorDict], Callable[[], Tensors]]


def _actor(make_net: MakeNet, shape: Shape) -> ProbabilisticActor:
    net = nn.Sequential(make_net(shape._replace(outputs=2 * shape.outputs)), NormalParamExtractor())
    keys: list[NestedKey] = [("agents", "loc"), ("agents", "scale")]
    return ProbabilisticActor(
        TensorDictModule(net, [OBSERVATION], keys),
        in_keys=keys,
        out_keys=[ACTION],
        distribution_class=TanhNormal,
        return_log_prob=True,
        log_prob_key=LOG_PROB,
    )


def sac(make_net: MakeNet, shape: Shape) -> LossModule:
    net = make_net(shape._replace(inputs=shape.inputs + shape.outputs, outputs=1), critic=True)
    critic = TensorDictModule(net, [OBSERVATION, ACTION], [VALUE])
    loss = SACLoss(_actor(make_net, shape), critic, target_entropy=-shape.outputs)
    ends = {name: ("agents", name) for name in ("reward", "done", "terminated")}
    loss.set_keys(action=ACTION, log_prob=LOG_PROB, state_action_value=VALUE, **ends)
    SoftUpdate(loss, tau=TAU)  # The loss warns on each call until it has one.
    return loss


def ppo(make_net: MakeNet, shape: Shape) -> LossModule:
    net = make_net(shape._replace(outputs=1), critic=True)
    critic = TensorDictModule(net, [OBSERVATION], [VALUE])
    loss = ClipPPOLoss(_actor(make_net, shape), critic, normalize_advantage=False)
    loss.set_keys(
        action=ACTION,
        sample_log_prob=LOG_PROB,
        value=VALUE,
        advantage=ADVANTAGE,
        value_target=TARGET,
    )
    return loss


def _minibatch(shape: Shape, settings: Settings) -> TensorDict:
    agents, rows, inputs, _, actions = shape

    def draw(*features: int) -> torch.Tensor:
        return settings.place(torch.randn(rows, agents, *features))

    done = draw(1) > 2
    now = {
        "observation": draw(inputs),
        "action": draw(actions).mul(0.5).tanh(),
        "log_prob": draw() - actions,
    }
    now |= {"advantage": draw(1), "target": draw(1)}
    then = {"observation": draw(inputs), "reward": draw(1), "done": done, "terminated": done}
    now_group, next_group = (TensorDict(group, [rows, agents]) for group in (now, then))
    return TensorDict({"agents": now_group, ("next", "agents"): next_group}, [rows])


def backward(loss: LossModule, batch: TensorDict) -> Tensors:
    """Returns the terms of the loss."""
    terms = [term for name, term in loss(batch.copy()).items() if name.startswith("loss_")]
    torch.stack(terms).sum().backward()
    return terms


def take_gradients(parameters: Tensors) -> Tensors:
    gradients = [p.grad for p in parameters if p.grad is not None]
    for parameter in parameters:
        parameter.grad = None
    return gradients


def gradients_alone(loss: LossModule, batch: TensorDict) -> Callable[[], Tensors]:
    parameters = networks.sorted_parameters(loss)
    return lambda: [*backward(loss, batch), *take_gradients(parameters)]


@dataclass
class Problem:
    """The shape's outputs are actions. `sharing` is the critic's; an actor is never centralized."""

    shape: Shape
    settings: Settings
    sharing: Sharing
    activation: str = "tanh"

    def _net(self, cls: type[nn.Module], shape: Shape, critic: bool = False) -> nn.Module:
        actor_sharing = Sharing.SHARED if self.sharing.shared else Sharing.OWN
        return multi_agent_mlp(
            cls, shape, self.sharing if critic else actor_sharing, self.activation
        )

    def contenders(self, algorithm: Algorithm, step: Step) -> list[Contender]:
        batch = _minibatch(self.shape, self.settings)

        def make(cls: type[nn.Module]) -> Callable[[], Tensors]:
            torch.manual_seed(0)  # From one seed, both classes draw the same weights.
            loss = algorithm(partial(self._net, cls), self.shape)
            return step(loss.to(self.settings.device, self.settings.dtype), batch)

        # The losses draw noise, which differs between dtypes: so the peer is the reference here.
        @cache
        def expected() -> Tensors:
            call = make(torchrl.modules.MultiAgentMLP)
            torch.manual_seed(0)
            return [tensor.detach() for tensor in call()]

        def prepare(cls: type[nn.Module]) -> Run:
            kinked_from = None if ACTIVATIONS[self.activation].smooth else 0
            terms = self.shape.rows * (self.shape.agents if self.sharing.shared else 1)
            is_float32 = self.settings.dtype == torch.float32
            leeway = max(1, terms / ACCURATE_TERMS) if is_float32 else 1
            return Run(make(cls), expected(), kinked_from, leeway=leeway)

        return [
            Contender("marlx.torchrl", Role.OURS, partial(prepare, marlx.torchrl.MultiAgentMLP)),
            Contender("torchrl", Role.PEER, partial(prepare, torchrl.modules.MultiAgentMLP)),
        ]
