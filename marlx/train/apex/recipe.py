"""Ape-X: double Q-learning from a prioritised replay that many actors fill at the same time."""

from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import nn

from marlx.train import iql
from marlx.train.apex.actor import Actor
from marlx.train.apex.config import Config
from marlx.train.apex.pipeline import Pipeline
from marlx.train.apex.shard import Shard, priorities
from marlx.train.errors import require
from marlx.train.learner import Learner
from marlx.train.loggers import Callback
from marlx.train.run import Run
from marlx.train.workers import MakeEnv, start_envs


class _Counts(Counter[str]):
    """Figures that go on from where they were when a run is resumed."""

    def state_dict(self) -> dict[str, int]:
        return dict(self)

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.update(state)


def _cpu_state(policy: nn.Module) -> dict[str, Any]:
    # torchrl's networks also keep a batch size and a device in their state_dict.
    return {k: v.cpu() if torch.is_tensor(v) else v for k, v in policy.state_dict().items()}


def train(
    make_env: MakeEnv,
    out: Path | str,
    config: Config,
    resume: bool = False,
    callback: Callback | None = None,
) -> nn.Module:
    """Train on `make_env(n_envs)` in each actor, write the run to `out`, and return the policy."""
    require("ray", "ray")
    from marlx.train.apex import cluster

    with Run(
        make_env, out, config, resume, callback
    ) as run:  # first, so that bad settings start no Ray
        start = run.enter_context(cluster.connected(config.ray_address, cpus=config.actors))
        actors = [
            start(Actor, make_env, config, config.epsilon_of(index), run.seed + index, cpus=1)
            for index in range(config.actors)
        ]
        shards = [start(Shard, config, run.seed + index, cpus=0) for index in range(config.shards)]
        batches = config.batches_for(config.frames - run.frames)
        pipeline = Pipeline(actors, shards, cluster.answers, batches, config.in_flight)
        if not config.ray_address:  # leave the actors their cores
            run.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(max(torch.get_num_threads() - config.actors, 1))

        env = start_envs(make_env, 1, seed=run.seed, device=config.device)  # for its specs
        run.callback(env.close)
        policy = config.make_policy(env)
        learner = Learner(iql.make_loss(env, policy, config), config, config.tau)
        counts = _Counts(stored_frames=0, trained_frames=0)
        run.start(policy, list(counts), learner=learner, counts=counts)

        while run.frames < config.frames:
            with run.timed("collect"):  # the time that the learner waits for the actors
                collected, stored = pipeline.next_batch(_cpu_state(policy))
            counts["stored_frames"] += stored
            allowed = config.training_intensity * (run.frames + collected)
            with run.timed("train"):
                while counts["trained_frames"] + config.minibatch_frames <= allowed:
                    if (drawn := pipeline.sample()) is None:
                        break  # made up for once the replay has filled
                    shard, minibatch = drawn
                    scored = minibatch.to(config.device)
                    learner.update(scored)
                    pipeline.write_back(shard, minibatch, priorities(scored))
                    counts["trained_frames"] += config.minibatch_frames
            run.advance(collected, **counts)
    return policy
