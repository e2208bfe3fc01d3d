"""Ape-X's settings. Each is also a flag of `marlx train apex`."""

import re
from dataclasses import dataclass
from typing import Any, ClassVar

from torchrl.envs import EnvBase

from marlx.train import memory
from marlx.train.config import MAX_COUNT, MAX_WORKERS, QConfig, ReplayConfig, setting
from marlx.train.errors import UsageError

_ADDRESS = re.compile(r"(?:[\w-]{1,63}(?:\.[\w-]{1,63})*|\[[\da-fA-F:.]+\]):(\d{1,5})")


@dataclass(frozen=True, kw_only=True)
class Config(QConfig):
    """A batch is what one actor collects for one request: `n_envs` x `steps` frames."""

    unvectorised: ClassVar[dict[str, Any]] = {"n_envs": 8, "steps": 50, "eval_episodes": 16}

    workers: int = setting(
        0, "processes that step the evaluation", low=0, high=MAX_WORKERS, may_change=True
    )
    n_envs: int = setting(50, "environments of each actor", high=MAX_COUNT)
    steps: int = 20
    minibatch_frames: int = 512
    gamma: float = setting(0.99, "discount", high=1)
    eval_frames: int = 10_000

    ray_address: str = setting("", "HOST:PORT of a cluster; else a local Ray", may_change=True)
    actors: int = setting(4, "Ray actors that collect", high=10_000, may_change=True)
    shards: int = setting(2, "Ray actors that hold the replay", high=1_000, may_change=True)
    in_flight: int = setting(
        2, "most open requests to one actor or shard", high=1_000, may_change=True
    )
    training_intensity: float = setting(
        8.0, "frames trained on for each frame collected", high=MAX_COUNT
    )
    epsilon: float = setting(0.4, "the first actor's chance of a random action", low=0, high=1)
    epsilon_power: float = setting(8.0, "the last actor's is epsilon to this power", low=1)
    n_steps: int = setting(3, "rewards in a return before it bootstraps")
    buffer_frames: int = setting(ReplayConfig.buffer_frames, "replay capacity, over all shards")
    buffer_gigabytes: float = setting(ReplayConfig.buffer_gigabytes, "a second limit on the replay")
    warmup_frames: int = setting(2_000, "frames in the replay before training starts", low=0)
    alpha: float = setting(0.6, "how much priorities count; 0 samples uniformly", low=0, high=1)
    beta: float = setting(0.4, "how much of their bias the loss undoes", low=0, high=1)
    tau: float = setting(ReplayConfig.tau, "the target networks' step", high=1)

    def __post_init__(self) -> None:
        if self.model in ("lstm", "gru"):
            raise UsageError(
                f"apex replays single transitions, which cannot train model {self.model}: "
                "choose mlp, or the recipe iql"
            )
        if self.seeds != 1:
            raise UsageError(f"apex trains one team at a time: seeds must be 1, got {self.seeds}")
        if self.eval_process:
            raise UsageError("apex already evaluates while its actors collect: drop eval_process")
        super().__post_init__()
        if self.n_steps > self.steps:
            raise UsageError(f"n_steps must be at most steps ({self.steps}), got {self.n_steps}")
        address = _ADDRESS.fullmatch(self.ray_address)
        if self.ray_address and not (address and int(address[1]) < 2**16):
            raise UsageError(f"ray_address must be HOST:PORT, got {self.ray_address!r}")

    @property
    def env_device(self) -> str:
        return "cpu"  # the actors have no GPU

    @property
    def update_frames(self) -> int:
        return self.minibatch_frames

    @property
    def planned_updates(self) -> float:
        return self.frames * self.training_intensity / self.minibatch_frames

    def training_memory(self, env: EnvBase) -> dict[str, int]:
        needs = super().training_memory(env)
        if self.ray_address:  # the actors and the replay may be on other machines
            return needs
        processes = (self.actors + self.shards) * memory.PROCESS_BYTES
        needs[f"Ray's processes (actors {self.actors}, shards {self.shards})"] = processes
        replay = memory.replay_needs(env, self.frames, self.buffer_frames, self.buffer_gigabytes)
        return needs | replay

    def epsilon_of(self, actor: int) -> float:
        """Evenly spaced on a log scale, as in the Ape-X paper."""
        return self.epsilon ** (1 + (self.epsilon_power - 1) * actor / max(self.actors - 1, 1))
