"""A PettingZoo game with all that the well-known ones bring, which worker processes can import."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Skirmish(ParallelEnv):
    """Two archers and a knight, with observations and actions of two sizes.

    Each earns its action's number plus one. Action 2, the knight's alone, is legal on even steps
    only. `archer_1` falls at step 2. The others play 3 to 6 steps, as the seed decides, and are
    then truncated, or terminated if `fatal`.
    """

    metadata: ClassVar = {"name": "skirmish"}
    possible_agents: ClassVar = ["archer_0", "archer_1", "knight_0"]

    def __init__(self, fatal=False):
        self.fatal = fatal

    def action_space(self, agent):
        return spaces.Discrete(3 if agent == "knight_0" else 2)

    def observation_space(self, agent):
        n = self.action_space(agent).n
        seen = spaces.Box(-np.inf, np.inf, (n,), np.float64)
        return spaces.Dict(observation=seen, action_mask=spaces.MultiBinary(int(n)))

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.agents, self.clock = list(self.possible_agents), 0
        self.length = self.random.integers(3, 7)
        return self._observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(self._legal(agent)[action] for agent, action in actions.items())
        self.clock += 1
        over = self.clock == self.length
        fallen = {a: (a, self.clock) == ("archer_1", 2) or (over and self.fatal) for a in actions}
        stopped = {agent: over and not fallen[agent] for agent in actions}
        rewards = {agent: action + 1 for agent, action in actions.items()}
        observations = self._observe()
        self.agents = [agent for agent in actions if not (fallen[agent] or stopped[agent])]
        return observations, rewards, fallen, stopped, {agent: {} for agent in actions}

    def _legal(self, agent):
        return np.array([1, 1, self.clock % 2 == 0][: self.action_space(agent).n], np.int8)

    def _observe(self):
        return {
            agent: {
                "observation": self.random.uniform(1, 2, self.action_space(agent).n),
                "action_mask": self._legal(agent),
            }
            for agent in self.agents
        }
