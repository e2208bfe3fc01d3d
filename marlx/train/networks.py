"""Policies, critics and the mixer, built to fit an environment and on its device.

All take `nets` ("marlx" or "torchrl": whose MLP and CNN), `hidden`, `depth`, `activation`, `norm`
and `share_params`.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torchrl.modules
from tensordict import NestedKey
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.envs import EnvBase, InitTracker
from torchrl.modules import (
    EGreedyModule,
    MaskedCategorical,
    ProbabilisticActor,
    QMixer,
    QValueModule,
    TanhModule,
    TanhNormal,
    VDNMixer,
)

import marlx.torchrl
from marlx.torchrl import MultiAgentGRUModule, MultiAgentLSTMModule
from marlx.train.envs import action_kind, team_size
from marlx.train.errors import UsageError
from marlx.train.keys import (
    ACTION,
    ACTION_MASK,
    ACTION_VALUE,
    ALIVE,
    OBSERVATION,
    TEAM_VALUE,
    UNBOUNDED_ACTION,
    VALUE,
)
from marlx.train.population import SeedStack

LIBRARIES = {"marlx": marlx.torchrl, "torchrl": torchrl.modules}
_RNNS = {"lstm": MultiAgentLSTMModule, "gru": MultiAgentGRUModule}
MODELS = ("mlp", *_RNNS)
ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "gelu": nn.GELU, "silu": nn.SiLU}
NORMS = {"none": None, "layer": nn.LayerNorm, "rms": nn.RMSNorm}
_FEATURES = ("agents", "features")
_LAST_IMAGE_SIDE = 8  # convolutions halve an image until it is no larger
_MIXER_WIDTH = 32  # as in the QMIX paper


def make_policy(env: EnvBase, *, model: str = "mlp", **team: Any) -> ProbabilisticActor:
    """Each agent draws an action given its own observation: a squashed normal, or a choice."""
    build = _NetworkBuilder(env, **team)
    spec = env.full_action_spec_unbatched[ACTION]
    keys: dict[str, NestedKey]
    distribution: type[torch.distributions.Distribution]
    if action_kind(env) == "continuous":
        keys = {"loc": ("agents", "loc"), "scale": ("agents", "scale")}
        stages = build.agents(model, 2 * spec.shape[-1], [*keys.values()], NormalParamExtractor())
        distribution, options = TanhNormal, {"low": spec.space.low, "high": spec.space.high}
    else:
        keys = {"logits": ("agents", "logits")}
        stages = build.agents(model, spec.space.n, [*keys.values()])
        distribution, options = torch.distributions.Categorical, {}
        if _has(env, ACTION_MASK):
            distribution, keys["mask"] = MaskedCategorical, ACTION_MASK
            options = {"use_cross_entropy": False}  # which warns under torchrl 0.11
    return ProbabilisticActor(
        TensorDictSequential(*stages),
        in_keys=keys,
        out_keys=[ACTION],
        spec=env.full_action_spec_unbatched,
        distribution_class=distribution,
        distribution_kwargs=options,
        return_log_prob=True,
    )


def make_q_policy(env: EnvBase, *, model: str = "mlp", **team: Any) -> TensorDictSequential:
    """Each agent values its actions given its own observation, and takes the best legal one."""
    n_actions = env.full_action_spec_unbatched[ACTION].space.n
    greedy = QValueModule(
        "categorical",
        action_value_key=ACTION_VALUE,
        action_mask_key=ACTION_MASK if _has(env, ACTION_MASK) else None,
        out_keys=[ACTION, ACTION_VALUE, VALUE],
    )
    stages = _NetworkBuilder(env, **team).agents(model, n_actions, [ACTION_VALUE])
    return TensorDictSequential(*stages, greedy)


def make_deterministic_policy(
    env: EnvBase, *, model: str = "mlp", **team: Any
) -> TensorDictSequential:
    """Each agent maps its own observation to a continuous action."""
    spec = env.full_action_spec_unbatched[ACTION]
    stages = _NetworkBuilder(env, **team).agents(model, spec.shape[-1], [UNBOUNDED_ACTION])
    bounds = {"low": spec.space.low, "high": spec.space.high}
    return TensorDictSequential(*stages, TanhModule([UNBOUNDED_ACTION], [ACTION], **bounds))


def writing_only(keys: list[NestedKey], policy: Any) -> TensorDictSequential:
    """`policy` as a loss calls it: it must not overwrite the next recurrent state in the batch.

    The target network starts from that stored state.
    """
    # Without inplace, every key that the input has is written back too.
    return TensorDictSequential(*policy.module, selected_out_keys=keys, inplace=True)


def epsilon_greedy(
    env: EnvBase, start: float, end: float | None = None, steps: int = 1
) -> EGreedyModule:
    """Exploration for a Q policy. Epsilon falls from `start` to `end` over `steps` calls."""
    return EGreedyModule(
        env.full_action_spec_unbatched,
        float(start),
        float(start if end is None else end),
        steps,
        action_key=ACTION,
        action_mask_key=ACTION_MASK if _has(env, ACTION_MASK) else None,
        device=env.device,
    )


def make_critic(
    env: EnvBase, in_keys: list[NestedKey], *, centralized: bool = True, **team: Any
) -> TensorDictModule:
    """Each agent's value, from `in_keys`: observations, and actions for a Q.

    A centralized critic reads those of the whole team.
    """
    build = _NetworkBuilder(env, **team)
    stages, encoded, n_inputs = build.encoder(("agents", "critic_encoding"))
    sample = env.fake_tensordict()
    n_inputs += sum(sample[key].shape[-1] for key in in_keys if key != OBSERVATION)
    mlp = build.mlp(n_inputs, 1, depth=build.depth, centralized=centralized)
    head = TensorDictModule(
        mlp, [encoded if key == OBSERVATION else key for key in in_keys], [VALUE]
    )
    return TensorDictSequential(*stages, head) if stages else head


def make_mixer(env: EnvBase, **team: Any) -> TensorDictSequential:
    """QMIX's team value: monotonic in the living agents' values, given every observation."""
    stages, encoded, n_inputs = _NetworkBuilder(env, **team).encoder(("agents", "mixer_encoding"))
    masking, values = _living_values(env)
    mixer = QMixer((team_size(env), n_inputs), _MIXER_WIDTH, team_size(env), env.device)
    mixing = TensorDictModule(mixer, [values, encoded], [TEAM_VALUE])
    return TensorDictSequential(*stages, *masking, mixing)


def make_sum(env: EnvBase, **_: Any) -> TensorDictSequential:
    """VDN's team value: the sum of the living agents' values."""
    masking, values = _living_values(env)
    mixer = VDNMixer(team_size(env), env.device)
    return TensorDictSequential(*masking, TensorDictModule(mixer, [values], [TEAM_VALUE]))


def _living_values(env: EnvBase) -> tuple[list[Any], NestedKey]:
    if not _has(env, ALIVE):
        return [], VALUE
    key = ("agents", "living_value")
    return [TensorDictModule(torch.mul, [VALUE, ALIVE], [key])], key


def prepared_for(policy: nn.Module, env: EnvBase) -> EnvBase:
    """`env`, marking episode starts and carrying the policy's recurrent state, if it has any."""
    env = env.append_transform(InitTracker())
    for module in policy.modules():
        network = module.template if isinstance(module, SeedStack) else module
        if isinstance(network, (MultiAgentLSTMModule, MultiAgentGRUModule)):
            env = env.append_transform(network.make_tensordict_primer())
    return env


def check_networks(model: str, nets: str) -> None:
    """Refuse unless the library `nets` has the architecture `model`."""
    if nets not in LIBRARIES:
        raise UsageError(f"nets must be one of {', '.join(LIBRARIES)}, got {nets!r}")
    if model not in MODELS:
        raise UsageError(f"model must be one of {', '.join(MODELS)}, got {model!r}")
    if model != "mlp" and nets == "torchrl":
        raise UsageError(f"torchrl has no multi-agent {model}: choose nets marlx or model mlp")


def _has(env: EnvBase, key: NestedKey) -> bool:
    return key in env.observation_spec.keys(True)


class _ScaledPixels(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images / 255 if images.dtype == torch.uint8 else images


@dataclass
class _NetworkBuilder:
    env: EnvBase
    nets: str = "marlx"
    hidden: int = 128
    depth: int = 2
    activation: str = "tanh"
    norm: str = "none"
    share_params: bool = False

    def agents(
        self, model: str, n_outputs: int, out_keys: list[NestedKey], *after: nn.Module
    ) -> list[Any]:
        """The hidden layers on each agent's observation. An LSTM or GRU replaces the first."""
        check_networks(model, self.nets)
        stages, key, n_inputs = self.encoder(("agents", "encoding"))
        if model != "mlp":
            keys: dict[str, Any] = {"in_key": key, "out_key": _FEATURES}
            stages.append(_RNNS[model](n_inputs, self.hidden, **keys, **self._team()))
            key, n_inputs = _FEATURES, self.hidden
        mlp = self.mlp(n_inputs, n_outputs, depth=self.depth - (model != "mlp"))
        return [*stages, TensorDictModule(nn.Sequential(mlp, *after), [key], out_keys)]

    def encoder(self, out_key: NestedKey) -> tuple[list[Any], NestedKey, int]:
        """The modules that turn an observation into a vector, the vector's key and its size."""
        shape = self.env.observation_spec[OBSERVATION].shape[self.env.ndim + 1 :]
        if len(shape) == 1:
            return [], OBSERVATION, shape[0]
        if len(shape) != 3:
            raise UsageError(
                f"each agent's observation must be [features] or [C, H, W], got {list(shape)}"
            )
        channels, height, width = shape
        strides = []
        while max(height, width) > _LAST_IMAGE_SIDE:
            height, width = (height + 1) // 2, (width + 1) // 2
            strides.append(2)
        strides = strides or [1]
        widths = [16] + [32] * (len(strides) - 1)
        convolutions = LIBRARIES[self.nets].MultiAgentConvNet(
            in_features=channels,
            num_cells=widths,
            kernel_sizes=3,
            strides=strides,
            paddings=1,
            activation_class=nn.ReLU,
            centralized=False,
            **self._team(),
        )
        linear = self.mlp(widths[-1] * height * width, self.hidden, depth=0)
        layers = nn.Sequential(
            _ScaledPixels(), convolutions, linear, ACTIVATIONS[self.activation]()
        )
        return [TensorDictModule(layers, [OBSERVATION], [out_key])], out_key, self.hidden

    def mlp(
        self, n_inputs: int, n_outputs: int, depth: int, centralized: bool = False
    ) -> nn.Module:
        return LIBRARIES[self.nets].MultiAgentMLP(
            n_inputs,
            n_outputs,
            centralized=centralized,
            depth=depth,
            num_cells=[self.hidden] * depth,
            activation_class=ACTIVATIONS[self.activation],
            norm_class=NORMS[self.norm],
            norm_kwargs={"normalized_shape": self.hidden},
            **self._team(),
        )

    def _team(self) -> dict[str, Any]:
        n_agents = team_size(self.env)
        return {"n_agents": n_agents, "share_params": self.share_params, "device": self.env.device}
