"""torchrl's SAC and PPO losses on MLPs. Only the MultiAgentMLP class differs."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import torch
import torchrl.modules
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from tensordict.utils import NestedKey
from torch import nn
from torch.overrides import TorchFunctionMode
from torchrl.modules import ProbabilisticActor, QMixer, QValueModule, TanhNormal
from torchrl.objectives import ClipPPOLoss, LossModule, QMixerLoss, SACLoss, SoftUpdate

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
TAU, LEARNING_RATE, MAX_NORM = 0.005, 5e-5, 5.0
MIXER_WIDTH = 32
# Times the tolerance, for torchrl alone: its float32 gradients drift in sums of very many rows.
PEER_LEEWAY = 10
OURS, PEER = marlx.torchrl.MultiAgentMLP, torchrl.modules.MultiAgentMLP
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


def qmix(make_net: MakeNet, shape: Shape) -> LossModule:
    keys: list[NestedKey] = [("agents", "choice"), ("agents", "action_value"), VALUE]
    team = TensorDictSequential(
        TensorDictModule(make_net(shape), [OBSERVATION], keys[1:2]),
        QValueModule("categorical", action_value_key=keys[1], out_keys=keys),
    )
    mixer = QMixer((shape.agents, shape.inputs), MIXER_WIDTH, shape.agents, "cpu")
    mixing = TensorDictModule(mixer, [VALUE, OBSERVATION], ["chosen_action_value"])
    loss = QMixerLoss(team, mixing, action_space="categorical")
    loss.set_keys(action=keys[0], local_value=VALUE)
    SoftUpdate(loss, tau=TAU)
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
    now["choice"] = torch.randint(actions, (rows, agents), device=settings.device)
    team = {name: then[name][:, 0].clone() for name in ("reward", "done", "terminated")}
    now_group, next_group = (TensorDict(group, [rows, agents]) for group in (now, then))
    return TensorDict({"agents": now_group, "next": {"agents": next_group, **team}}, [rows])


def backward(loss: LossModule, batch: TensorDict) -> Tensors:
    """Returns the terms of the loss."""
    terms = [term for name, term in loss(batch.copy()).items() if name.startswith("loss")]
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


class _Float32Noise(TorchFunctionMode):
    """Fills float64 tensors with the normal noise that float32 ones get from the same seed."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.normal_:
            return args[0].copy_(func(args[0].float(), *args[1:], **kwargs or {}))
        return func(*args, **kwargs or {})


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

    @cached_property
    def batch(self) -> TensorDict:
        return _minibatch(self.shape, self.settings)

    def loss(self, algorithm: Algorithm, cls: type[nn.Module], dtype: torch.dtype) -> LossModule:
        torch.manual_seed(0)  # From one seed, both classes draw the same weights.
        return algorithm(partial(self._net, cls), self.shape).to(self.settings.device, dtype)

    def _make(
        self, algorithm: Algorithm, step: Step, cls: type[nn.Module], dtype: torch.dtype
    ) -> Callable[[], Tensors]:
        data: Any = self.batch.apply(lambda t: t.to(dtype) if t.is_floating_point() else t)
        return step(self.loss(algorithm, cls, dtype), data)

    def expected(self, algorithm: Algorithm, step: Step) -> Tensors:
        # In half precision the loss's own rounding outweighs the networks', and all contenders
        # share it. So there the reference stays in that dtype.
        is_float32 = self.settings.dtype == torch.float32
        dtype = torch.float64 if is_float32 else self.settings.dtype
        call = self._make(algorithm, step, PEER, dtype)
        torch.manual_seed(0)
        with _Float32Noise() if is_float32 else nullcontext():
            return [tensor.detach() for tensor in call()]

    def run(
        self,
        algorithm: Algorithm,
        step: Step,
        cls: type[nn.Module],
        expected: Callable[[], Tensors],
    ) -> Run:
        kinked_from = None if ACTIVATIONS[self.activation].smooth else 0
        leeway = PEER_LEEWAY if cls is PEER and self.settings.dtype == torch.float32 else 1
        call = self._make(algorithm, step, cls, self.settings.dtype)
        return Run(call, expected(), kinked_from, leeway=leeway)

    def contenders(self, algorithm: Algorithm, step: Step) -> list[Contender]:
        expected = cache(partial(self.expected, algorithm, step))
        run = partial(self.run, algorithm, step, expected=expected)
        return [
            Contender("marlx.torchrl", Role.OURS, partial(run, OURS)),
            Contender("torchrl", Role.PEER, partial(run, PEER)),
        ]
