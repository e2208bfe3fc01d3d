"""Tiny vectorised tasks with known best returns."""

import csv
from functools import partial

import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from marlx.train import ippo, iql, maddpg, mappo, masac, qmix, vdn

N_AGENTS = 2


class Recall(EnvBase):
    """Each agent sees a sign of its own once, and `delay` steps later earns sign x action.

    The best return is 1. Without memory the expected return is 0, unless `delay` is 0. The two
    discrete actions stand for -1 and 1. With `fixed`, every episode has the same signs, so that
    a restarted environment is like a running one. With `side`, a sign is a black or white picture.
    """

    def __init__(self, n_envs, delay=3, discrete=False, fixed=False, side=None):
        super().__init__(batch_size=[n_envs])
        self.delay, self.discrete, self.fixed, self.side = delay, discrete, fixed, side
        team = (n_envs, N_AGENTS)

        def per_agent(**specs):
            return Composite(agents=Composite(specs, shape=team), shape=[n_envs])

        seen = (*team, 1) if side is None else (*team, 3, side, side)
        dtype = torch.float32 if side is None else torch.uint8
        self.observation_spec = per_agent(observation=Unbounded(seen, dtype=dtype))
        action = Categorical(2, team) if discrete else Bounded(-1.0, 1.0, (*team, 1))
        self.action_spec = per_agent(action=action)
        self.reward_spec = per_agent(reward=Unbounded((*team, 1)))
        self.sign = torch.zeros(*team, 1)
        self.clock = torch.zeros(n_envs, 1, dtype=torch.long)

    def _reset(self, tensordict):
        everyone = torch.ones_like(self.clock, dtype=torch.bool)
        fresh = everyone if tensordict is None else tensordict.get("_reset", everyone)
        if self.fixed:
            drawn = torch.arange(1, 1 + self.sign.numel()).view_as(self.sign).sin()
        else:
            drawn = torch.randn_like(self.sign)
        self.sign = torch.where(fresh[..., None], drawn.sign(), self.sign)
        self.clock = self.clock.masked_fill(fresh, 0)
        return self._result(~everyone, self.sign.clone())

    def _step(self, tensordict):
        last = self.clock == self.delay
        self.clock = self.clock + 1
        action = tensordict["agents", "action"]
        answer = 2 * action[..., None] - 1 if self.discrete else action
        reward = self.sign * answer * last[..., None]
        return self._result(last, torch.zeros_like(self.sign), reward=reward)

    def _result(self, done, seen, **more):
        if self.side is not None:
            seen = (127 + 127 * seen).byte()[..., None, None].repeat(1, 1, 3, self.side, self.side)
        agents = TensorDict({"observation": seen, **more}, self.sign.shape[:2])
        return TensorDict(agents=agents, done=done, terminated=done, batch_size=self.batch_size)

    def _set_seed(self, seed):
        torch.manual_seed(seed)


def column(out, name):
    """One column of a run's metrics, without its empty cells."""
    with open(out / "metrics.csv", encoding="utf-8-sig") as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


def names_in(directory):
    return sorted(path.name for path in directory.iterdir())


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


RECIPES = {"mappo": mappo, "ippo": ippo, "masac": masac, "iql": iql, "qmix": qmix}
RECIPES |= {"maddpg": maddpg, "vdn": vdn}


def small(name, **settings):
    """A recipe, a `Recall` that fits it, and a config for three batches of 16 frames."""
    recipe = RECIPES[name]
    sizes = {"frames": 48, "hidden": 8, "n_envs": 4, "steps": 4, "chunk_steps": 2}
    sizes |= {"minibatch_frames": 8, "eval_episodes": 4}
    sizes |= {"epochs": 1} if "ppo" in name else {"updates": 2}
    make_env = partial(Recall, fixed=True, discrete="continuous" not in recipe.Config.actions)
    return recipe, make_env, recipe.Config(**(sizes | settings))
