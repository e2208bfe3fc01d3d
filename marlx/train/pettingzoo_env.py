"""PettingZoo's parallel environments as one torchrl environment, with equal shapes for all agents.

torchrl's own wrapper gives each group its own shapes and done flags; the recipes take one stack of
agents, and episodes that end for the whole team.
"""

import math
from collections.abc import Callable
from contextlib import closing
from numbers import Real
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Bounded, Categorical, Composite, TensorSpec, Unbounded
from torchrl.envs import EnvBase

from marlx.train.errors import UsageError
from marlx.train.keys import ACTION, REWARD
from marlx.train.team_specs import flags, padded_action_spec

MAX_IMAGE_SIDE = 84  # the usual size for Atari; larger pictures are scaled down to it


class Games(EnvBase):
    """`n_envs` copies of `make_game()`, a PettingZoo `ParallelEnv`, stepped one after another.

    Observations are flattened and padded with zeros; images become `[C, H, W]`. Actions that an
    agent lacks are masked if discrete, and dropped if continuous. An agent that is not in the game
    is not `alive`: it sees zeros, earns nothing and its action is dropped. A finished game stands
    still until it is reset.
    """

    def __init__(self, make_game: Callable[[], ParallelEnv], n_envs: int, seed: int = 0) -> None:
        super().__init__(batch_size=torch.Size([n_envs]), device="cpu")
        self.games = [make_game() for _ in range(n_envs)]
        game = self.games[0]
        self.agent_names = list(game.possible_agents)
        self.is_competitive = _is_competitive(game)
        self._observation_spaces = [game.observation_space(name) for name in self.agent_names]
        self._action_spaces = [game.action_space(name) for name in self.agent_names]

        team = (n_envs, len(self.agent_names))
        action = _action_spec(self._action_spaces)
        observed = {
            "observation": _observation_spec(self._observation_spaces, team),
            "alive": flags(*team, 1),
            "timed_out": flags(*team, 1),
        }
        if isinstance(action, Categorical):
            observed["action_mask"] = flags(*team, action.space.n)

        def for_agents(**specs: TensorSpec) -> Composite:
            return Composite(agents=Composite(specs, shape=team), shape=[n_envs])

        self._infos = {
            name: np.full((*team, 1), np.nan, np.float32) for name in _info_names(make_game)
        }
        info = Composite({name: Unbounded((*team, 1)) for name in self._infos}, shape=team)
        self.observation_spec = for_agents(**observed, **({"info": info} if self._infos else {}))
        self.action_spec = for_agents(action=action.expand(n_envs, *action.shape))
        self.reward_spec = for_agents(reward=Unbounded((*team, 1)))
        done_flags = {name: flags(n_envs, 1) for name in ("done", "terminated", "truncated")}
        self.done_spec = Composite(done_flags, shape=[n_envs])

        self._observed = {name: spec.zero().numpy() for name, spec in observed.items()}
        self._done_flags = {name: spec.zero().numpy() for name, spec in done_flags.items()}
        self.set_seed(seed)

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        """Gives each game the next seed in torchrl's chain, which the next worker continues."""
        self._seeds: list[int | None] = []
        for _ in self.games:
            seed = super().set_seed(seed, static_seed)
        return seed

    def _set_seed(self, seed: int | None) -> None:
        self._seeds.append(seed)

    def _reset(self, tensordict: TensorDictBase | None, **_: Any) -> TensorDictBase:
        chosen = None if tensordict is None else tensordict.get("_reset", None)
        for index, game in enumerate(self.games):
            if chosen is None or chosen[index]:
                observations, infos = game.reset(seed=self._seeds[index])
                self._seeds[index] = None  # from here on the game's own generator runs
                self._observe(index, game.agents, [], observations, infos)
                for ends in self._done_flags.values():
                    ends[index] = False
        return self._result()

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        actions = tensordict[ACTION].detach().numpy()
        rewards = np.zeros((*actions.shape[:2], 1), np.float32)
        for index, game in enumerate(self.games):
            if self._done_flags["done"][index, 0]:
                continue
            moves = {
                name: _decode(space, action)
                for name, space, action in zip(
                    self.agent_names, self._action_spaces, actions[index], strict=True
                )
                if name in game.agents
            }
            observations, earned, terminated, truncated, infos = game.step(moves)
            rewards[index, :, 0] = [earned.get(name, 0.0) for name in self.agent_names]
            playing = [n for n in game.agents if not (terminated.get(n) or truncated.get(n))]
            # Truncated agents keep their last observation: the losses bootstrap from it.
            stopped = [n for n in moves if truncated.get(n) and not terminated.get(n)]
            alive, timed_out = (playing, stopped) if playing else (stopped, [])
            self._observe(index, alive, timed_out, observations, infos)
            self._done_flags["done"][index] = not playing
            self._done_flags["truncated"][index] = bool(stopped) and not playing
            self._done_flags["terminated"][index] = not (playing or stopped)
        return self._result().set(REWARD, torch.from_numpy(rewards))

    def _observe(
        self,
        index: int,
        alive: list[str],
        timed_out: list[str],
        observations: dict[str, Any],
        infos: dict[str, Any],
    ) -> None:
        observed = {name: array[index] for name, array in self._observed.items()}
        for array in observed.values():
            array.fill(0)
        for agent, name in enumerate(self.agent_names):
            for key, values in self._infos.items():
                value = infos.get(name, {}).get(key)
                values[index, agent] = value if _is_scalar(value) else np.nan
            mask = None
            if name in alive or name in timed_out:
                space, observation = self._observation_spaces[agent], observations[name]
                mask = infos.get(name, {}).get("action_mask")
                if _holds_mask(space):
                    mask, observation = observation["action_mask"], observation["observation"]
                encoded = _encode(_without_mask(space), observation)
                observed["observation"][agent, : len(encoded)] = encoded
                observed["alive" if name in alive else "timed_out"][agent] = True
            if "action_mask" in observed:
                # With no legal action, as at a game's end, a distribution would hold NaN.
                legal = True if mask is None or not np.any(mask) else mask
                observed["action_mask"][agent, : self._action_spaces[agent].n] = legal

    def _result(self) -> TensorDictBase:
        observed, done_flags, infos = (
            {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}
            for arrays in (self._observed, self._done_flags, self._infos)
        )
        agents = TensorDict(
            observed | ({"info": infos} if infos else {}), (len(self.games), len(self.agent_names))
        )
        return TensorDict({"agents": agents, **done_flags}, self.batch_size, device="cpu")

    def render(self) -> Any:
        """The first game's picture, if it was made with `render_mode="rgb_array"`."""
        return self.games[0].render()

    def close(self, *, raise_if_closed: bool = True) -> None:
        for game in self.games:
            game.close()
        super().close(raise_if_closed=raise_if_closed)


def _info_names(make_game: Callable[[], ParallelEnv]) -> list[str]:
    """Of the numbers that a game reports at its start or first step, tried on a spare one."""
    with closing(make_game()) as game:
        seen, first = game.reset(seed=0)
        moves = {n: _legal_move(game, n, seen[n], first.get(n, {})) for n in game.agents}
        *_, second = game.step(moves)
    infos = (info for by_agent in (first, second) for info in by_agent.values())
    items = (item for info in infos if isinstance(info, dict) for item in info.items())
    return list(dict.fromkeys(k for k, value in items if isinstance(k, str) and _is_scalar(value)))


def _legal_move(game: ParallelEnv, agent: str, observation: Any, info: dict[str, Any]) -> Any:
    space: Any = game.action_space(agent)
    if not isinstance(space, spaces.Discrete):
        return ((space.low + space.high) / 2).astype(space.dtype)
    mask = observation["action_mask"] if _holds_mask(game.observation_space(agent)) else [True]
    return int(space.start + np.argmax(info.get("action_mask", mask)))


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Real | np.bool_)


def _is_competitive(game: ParallelEnv) -> bool:
    """PettingZoo's classic games are, and all but one of its Atari games."""
    family = type(game.unwrapped).__module__.split(".")[:2]
    if family not in (["pettingzoo", "atari"], ["pettingzoo", "classic"]):
        return False
    return "cooperative" not in game.metadata["name"]


def _holds_mask(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict) and set(space.spaces) == {"observation", "action_mask"}


def _without_mask(space: Any) -> Any:
    return space["observation"] if _holds_mask(space) else space


def _is_image(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) == 3


def _encode(space: spaces.Space, observation: Any) -> np.ndarray:
    if not _is_image(space):
        return np.asarray(spaces.flatten(space, observation), np.float32)
    dtype = np.uint8 if space.dtype == np.uint8 else np.float32
    image = torch.from_numpy(np.array(observation, dtype, order="C"))[None].permute(0, 3, 1, 2)
    scale = MAX_IMAGE_SIDE / max(image.shape[2:])
    if scale < 1:
        size = [max(1, round(side * scale)) for side in image.shape[2:]]
        image = torch.nn.functional.interpolate(image, size, mode="bilinear", antialias=True)
    return image[0].numpy()


def _decode(space: Any, action: np.ndarray) -> Any:
    if isinstance(space, spaces.Discrete):
        return int(action + space.start)
    action = action[: math.prod(space.shape)].reshape(space.shape)
    return action.clip(space.low, space.high).astype(space.dtype)


def _observation_spec(observation_spaces: list[spaces.Space], team: tuple[int, int]) -> Unbounded:
    observation_spaces = [_without_mask(space) for space in observation_spaces]
    first: Any = observation_spaces[0]
    if all(space.is_np_flattenable and not _is_image(space) for space in observation_spaces):
        return Unbounded((*team, max(map(spaces.flatdim, observation_spaces))))
    if all(
        _is_image(s) and (s.shape, s.dtype) == (first.shape, first.dtype)
        for s in observation_spaces
    ):
        image = torch.from_numpy(_encode(first, np.zeros(first.shape)))
        return Unbounded((*team, *image.shape), dtype=image.dtype)
    raise UsageError(
        "the agents' observations must all be of fixed size, or all be images of one shape, "
        f"got {_listed(observation_spaces)}"
    )


def _action_spec(action_spaces: list[Any]) -> Categorical | Bounded:
    if all(isinstance(space, spaces.Discrete) for space in action_spaces) or all(
        isinstance(s, spaces.Box) and s.is_bounded() and s.dtype.kind == "f" for s in action_spaces
    ):
        return padded_action_spec(action_spaces)
    raise UsageError(
        "the agents' actions must all be Discrete, or all a bounded Box, "
        f"got {_listed(action_spaces)}"
    )


def _listed(options: list[spaces.Space]) -> str:
    return ", ".join(sorted({" ".join(str(space).split()) for space in options}))
