"""A task that takes both n-step returns and bootstrapping to learn."""

import os

import torch
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

AGENTS, DIGITS = 2, 5


class Combination(EnvBase):
    """Each agent is shown `DIGITS` bits in turn, and earns 1 at the end if it repeated them all.

    The second agent must invert its bits. Chance gives 1/32. With `log`, a directory, each process
    appends a byte per frame to a file of its own there.
    """

    def __init__(self, n_envs, log=None):
        super().__init__(batch_size=[n_envs])
        self.log, team = log, (n_envs, AGENTS)

        def per_agent(**specs):
            return Composite(agents=Composite(specs, shape=team), shape=[n_envs])

        self.observation_spec = per_agent(observation=Unbounded((*team, 3)))
        self.action_spec = per_agent(action=Categorical(2, team))
        self.reward_spec = per_agent(reward=Unbounded((*team, 1)))
        self.bit, self.clock = torch.randint(2, team), torch.zeros(team)
        self.right = torch.ones(team, dtype=torch.bool)

    def _reset(self, tensordict):
        everyone = torch.ones(*self.batch_size, 1, dtype=torch.bool)
        fresh = everyone if tensordict is None else tensordict.get("_reset", everyone)
        self.clock, self.right = self.clock.masked_fill(fresh, 0), self.right | fresh
        return self._result(~everyone)

    def _step(self, tensordict):
        if self.log:
            with open(self.log / str(os.getpid()), "ab") as file:
                file.write(bytes(len(self.bit)))
        self.right = self.right & (
            tensordict["agents", "action"] == self.bit ^ torch.arange(AGENTS)
        )
        self.bit, self.clock = torch.randint_like(self.bit, 2), self.clock + 1
        last = self.clock == DIGITS
        return self._result(last[:, :1], reward=(self.right & last).float()[..., None])

    def _result(self, done, **more):
        seen = torch.stack([2.0 * self.bit - 1, self.right.float(), self.clock / DIGITS], -1)
        agents = TensorDict({"observation": seen, **more}, self.bit.shape)
        return TensorDict(agents=agents, done=done, terminated=done, batch_size=self.batch_size)

    def _set_seed(self, seed):
        torch.manual_seed(seed)
