"""The settings that all recipes share. Every field of a recipe's `Config` is also a flag."""

import dataclasses
import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, get_type_hints

import torch
from torch import nn
from torchrl.envs import EnvBase

from marlx.train import envs, memory, networks
from marlx.train.errors import UsageError
from marlx.train.loggers import LOGGERS, require_logger
from marlx.train.population import for_each_seed

# What torch can hold: an int64, and about the largest float32.
_LARGEST = {int: 2**63 - 1, float: 1e38}
MAX_WORKERS = 1_000
MAX_SEEDS = 1_000
_MAX_WIDTH = 65_536
MAX_COUNT = 1_000_000  # of environments, steps or passes
_TRAINING_BYTES = 16  # for each weight: itself, its gradient and Adam's two moments, in float32


@dataclass(frozen=True)
class Setting:
    """A field's meaning and range. Without `low`, a number must be above zero."""

    help: str = ""
    low: float | None = None
    high: float | None = None
    may_change: bool = False  # when a run is resumed

    def checked(self, name: str, value: Any, kind: type) -> Any:
        """`value` as a plain `kind`, int or float: a checkpoint could not load NumPy's numbers."""
        if not isinstance(value, Real):
            raise UsageError(f"{name} must be a number, got {value!r}")
        number: Any = value
        high = _LARGEST[kind] if self.high is None else self.high
        is_above = number > 0 if self.low is None else number >= self.low
        if not (is_above and number <= high):
            expected = "above 0" if self.low is None else f"at least {self.low}"
            limit = "" if self.high is None and not is_above else f" and at most {high}"
            raise UsageError(f"{name} must be {expected}{limit}, got {number}")
        if kind is int and number != int(number):
            raise UsageError(f"{name} must be a whole number, got {number}")
        return kind(number)


def setting(default: Any, help: str, **rules: Any) -> Any:
    """A dataclass field with a `Setting`. A subclass that only changes the default keeps it."""
    return dataclasses.field(default=default, metadata={"setting": Setting(help, **rules)})


def settings_of(config: type["BaseConfig"]) -> dict[str, Setting]:
    found = {field.name: Setting() for field in dataclasses.fields(config)}
    for base in filter(dataclasses.is_dataclass, reversed(config.__mro__)):
        found |= {f.name: f.metadata["setting"] for f in dataclasses.fields(base) if f.metadata}
    return found


@dataclass(frozen=True, kw_only=True)
class BaseConfig:
    """A frame is one step of one environment, for the whole team."""

    actions: ClassVar[tuple[str, ...]] = ("continuous", "discrete")  # kinds that it can learn
    unvectorised: ClassVar[dict[str, Any]] = {}  # the command line's defaults for PettingZoo
    trained_networks: ClassVar[int] = 1  # of each agent: its policy and its critics

    frames: int = setting(200_000, "length of the run, rounded up to batches", may_change=True)
    seed: int = setting(0, "for weights, exploration and simulator", low=0, high=2**32 - 1)
    seeds: int = setting(1, "independent teams that train side by side", high=MAX_SEEDS)
    nets: str = setting("marlx", "whose MLP and CNN to use: marlx or torchrl")
    model: str = setting("mlp", "the policy: mlp, lstm or gru")
    share_params: bool = setting(False, "one set of weights for all agents")
    hidden: int = setting(128, "width of the hidden layers", high=_MAX_WIDTH)
    critic_hidden: int = setting(0, "their width in a critic; 0: the same", low=0, high=_MAX_WIDTH)
    depth: int = setting(2, "number of hidden layers", high=100)
    activation: str = setting("tanh", f"after each of them: {', '.join(networks.ACTIVATIONS)}")
    norm: str = setting("none", f"before each activation: {', '.join(networks.NORMS)}")
    device: str = setting("cpu", "cpu, cuda or cuda:N", may_change=True)
    capture: bool = setting(True, "replay the updates, where that repays", may_change=True)
    logger: str = setting("none", "none, tensorboard or wandb", may_change=True)
    workers: int = setting(
        0, "processes that step the environments", low=0, high=MAX_WORKERS, may_change=True
    )
    n_envs: int = setting(100, "environments that collect side by side", high=MAX_COUNT)
    steps: int = setting(100, "steps of each environment in a batch", high=MAX_COUNT)
    chunk_steps: int = setting(10, "how far gradients flow back through a recurrent policy")
    minibatch_frames: int = setting(256, "frames in one update")
    lr: float | tuple[float, ...] = setting(
        1e-3, "Adam's step size, or one for each seed", may_change=True
    )
    lr_schedule: str = setting("constant", "constant, or linear: down to 0 at the end")
    max_grad_norm: float = setting(5.0, "the clip on the whole gradient")
    gamma: float = setting(0.99, "discount", low=0, high=1)
    eval_episodes: int = setting(100, "episodes in one evaluation", high=MAX_COUNT, may_change=True)
    eval_frames: int = setting(0, "least frames between evaluations", low=0, may_change=True)
    eval_process: bool = setting(False, "evaluate in a second process", may_change=True)

    def __post_init__(self) -> None:
        kinds = get_type_hints(type(self))
        for name, rules in settings_of(type(self)).items():
            if kinds[name] in (int, float):
                value = rules.checked(name, getattr(self, name), kinds[name])
                object.__setattr__(self, name, value)  # the class is frozen
        self._check_learning_rates()
        networks.check_networks(self.model, self.nets)
        for name, choices in (
            ("activation", networks.ACTIVATIONS),
            ("norm", networks.NORMS),
            ("lr_schedule", ("constant", "linear")),
            ("logger", LOGGERS),
        ):
            if (value := getattr(self, name)) not in list(choices):
                raise UsageError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
        if self.steps % self.row_frames:
            raise UsageError(
                f"chunk_steps must divide steps ({self.steps}), got {self.chunk_steps}"
            )
        if self.workers and self.n_envs % self.workers:
            raise UsageError(f"workers must divide n_envs ({self.n_envs}), got {self.workers}")
        gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        devices = ["cpu", *(["cuda", *gpus] if gpus else [])]
        if self.device not in devices:
            raise UsageError(
                f"device must be one of {', '.join(devices)} here, got {self.device!r}"
            )

    def _check_learning_rates(self) -> None:
        given = self.lr if isinstance(self.lr, tuple | list) else [self.lr]
        if len(given) not in (1, self.seeds):
            raise UsageError(
                f"lr must be one number, or one for each seed (seeds is {self.seeds}), "
                f"got {len(given)}"
            )
        rates = tuple(Setting().checked("lr", rate, float) for rate in given)
        object.__setattr__(self, "lr", rates if len(rates) > 1 else rates[0])

    @property
    def learning_rates(self) -> tuple[float, ...]:
        """Each seed's."""
        return self.lr if isinstance(self.lr, tuple) else (self.lr,) * self.seeds

    @property
    def planned_updates(self) -> float:
        """About how many the whole run takes."""
        return 0

    @property
    def evaluates_aside(self) -> bool:
        """Whether `eval_process` takes effect. Workers already keep the other cores busy."""
        return self.eval_process and self.device == "cpu" and not self.workers

    @property
    def env_device(self) -> str:
        """Where a simulator that has the choice runs."""
        return "cpu" if self.workers else self.device

    @property
    def row_frames(self) -> int:
        """Frames in one row of training data: a recurrent policy trains on chunks."""
        return 1 if self.model == "mlp" else self.chunk_steps

    @property
    def batch_frames(self) -> int:
        return self.n_envs * self.steps

    def batches_for(self, frames: int) -> int:
        return math.ceil(frames / self.batch_frames)

    @property
    def minibatch_rows(self) -> int:
        return math.ceil(self.minibatch_frames / self.row_frames)

    @property
    def team(self) -> dict[str, Any]:
        """The arguments that everything in `networks` takes."""
        names = ("nets", "hidden", "depth", "activation", "norm", "share_params")
        return {name: getattr(self, name) for name in names}

    @property
    def critic(self) -> dict[str, Any]:
        """As `team`, for the critics."""
        return self.team | {"hidden": self.critic_hidden or self.hidden}

    def make_policy(self, env: EnvBase) -> nn.Module:
        """For all seeds."""
        return for_each_seed(lambda: self.make_team(env), self.seeds)

    def make_team(self, env: EnvBase) -> nn.Module:
        """The policy of one seed."""
        return networks.make_policy(env, model=self.model, **self.team)

    def check(self, env: EnvBase) -> None:
        """Refuse an environment that these settings cannot learn."""
        kind = envs.action_kind(env)
        if kind not in self.actions:
            others = "masac, maddpg" if kind == "continuous" else "iql, qmix, vdn, apex"
            raise UsageError(
                f"this recipe needs {self.actions[0]} actions, and the environment's are {kind}; "
                f"choose from mappo, ippo, {others}"
            )
        if self.share_params and envs.has_opponents(env):
            raise UsageError("share_params would give opponents the same weights: leave it out")
        require_logger(self.logger)
        needs = self.training_memory(env)
        if self.seeds > 1:
            needs = {
                f"{part} for {self.seeds} seeds": size * (1 if "processes" in part else self.seeds)
                for part, size in needs.items()
            }
        memory.check_fits(needs, self.device)

    def evaluation_memory(self, env: EnvBase) -> dict[str, int]:
        """Lower bounds in bytes, for `memory.check_fits`. `env` has a batch of one."""
        episode = memory.frame_bytes(env) + self._activation_bytes(env)
        return {
            f"the evaluation (eval_episodes {self.eval_episodes})": self.eval_episodes * episode,
            f"the processes (workers {self.workers})": self.workers * memory.PROCESS_BYTES,
        }

    def training_memory(self, env: EnvBase) -> dict[str, int]:
        """As `evaluation_memory`, for a whole run."""
        agents = envs.team_size(env)
        layer = self.hidden**2 + (self.trained_networks - 1) * self.critic["hidden"] ** 2
        weights = (1 if self.share_params else agents) * (self.depth - 1) * layer * _TRAINING_BYTES
        batch = self.batch_frames * memory.frame_bytes(env)
        update = self.update_frames * (
            memory.observation_bytes(env) + 2 * self._activation_bytes(env)
        )
        return self.evaluation_memory(env) | {
            f"the weights (hidden {self.hidden}, {agents} agents)": weights,
            f"a batch (n_envs {self.n_envs}, steps {self.steps})": batch,
            f"an update (minibatch_frames {self.minibatch_frames}, hidden {self.hidden})": update,
        }

    @property
    def update_frames(self) -> int:
        """Frames in one update. Without a replay, a minibatch is at most a batch."""
        return min(self.minibatch_frames, self.batch_frames)

    def _activation_bytes(self, env: EnvBase) -> int:
        """Of one hidden layer, for one frame."""
        return envs.team_size(env) * self.hidden * 4


@dataclass(frozen=True, kw_only=True)
class QConfig(BaseConfig):
    """For teams of Q-networks."""

    actions: ClassVar[tuple[str, ...]] = ("discrete",)

    def make_team(self, env: EnvBase) -> nn.Module:
        return networks.make_q_policy(env, model=self.model, **self.team)


@dataclass(frozen=True, kw_only=True)
class ReplayConfig(BaseConfig):
    """For recipes that learn from a `Replay`, with target networks."""

    unvectorised: ClassVar[dict[str, Any]] = {
        "n_envs": 8,
        "steps": 250,
        "eval_episodes": 16,
        "eval_frames": 10_000,
    }

    updates: int = setting(500, "updates after each batch", high=MAX_COUNT)
    buffer_frames: int = setting(1_000_000, "replay capacity")
    buffer_gigabytes: float = setting(2.0, "a second limit on the replay, in memory and on disk")
    tau: float = setting(0.02, "the target networks' step", high=1)

    @property
    def update_frames(self) -> int:
        return self.minibatch_frames

    @property
    def planned_updates(self) -> float:
        return self.frames / self.batch_frames * self.updates

    def training_memory(self, env: EnvBase) -> dict[str, int]:
        replay = memory.replay_needs(env, self.frames, self.buffer_frames, self.buffer_gigabytes)
        return super().training_memory(env) | replay
