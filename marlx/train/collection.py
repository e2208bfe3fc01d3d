"""torchrl's collector, set up for a team, and its batches cut into rows for training."""

from collections.abc import Iterable

from tensordict import NestedKey, TensorDictBase
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import EnvBase
from torchrl.objectives import LossModule

from marlx.train.config import BaseConfig
from marlx.train.envs import with_agent_done
from marlx.train.keys import ALIVE, HISTORY, REWARD, TEAM_REWARD
from marlx.train.networks import prepared_for


def make_collector(env: EnvBase, policy: nn.Module, *, steps: int) -> Collector:
    """Collects batches `[*envs, steps]` without end."""
    return Collector(
        prepared_for(policy, env),
        policy,
        frames_per_batch=env.batch_size.numel() * steps,
        postproc=_completed,
    )


def _completed(batch: TensorDictBase) -> TensorDictBase:
    batch["next", TEAM_REWARD] = batch["next", REWARD].mean(-2)
    return with_agent_done(batch)


def rows_of(batch: TensorDictBase, keys: Iterable[NestedKey], config: BaseConfig) -> TensorDictBase:
    """`keys` of a batch `[*envs, steps]`, as `[frames]`, or `[chunks, chunk_steps]` for an RNN.

    A recurrent policy's inputs include the state it acted from, so a chunk may start anywhere.
    Several seeds are on a second axis.
    """
    rows = batch.select(*keys, ALIVE, strict=False)
    row = () if config.model == "mlp" else (config.chunk_steps,)
    if config.seeds == 1:
        return rows.reshape(-1, *row)
    return rows.reshape(config.seeds, -1, *row).transpose(0, 1).contiguous()


def transitions(batch: TensorDictBase, loss: LossModule, config: BaseConfig) -> TensorDictBase:
    """The rows that an off-policy `loss` reads."""
    rows = rows_of(batch, [*loss.in_keys, ("next", HISTORY)], config)
    if config.model != "mlp":
        # The loss also runs the policy along the next observations. Where an episode begins, that
        # pass must take up the stored state; the collector marks no beginnings under "next".
        rows["next", "is_init"] = rows["is_init"]
    return rows
