"""PettingZoo's parallel games as one team with equal shapes.

torchrl's own wrapper gives each group its own shapes and done flags; the recipes take one stack of
agents, and episodes that end for the whole team.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import mpe2  # noqa: F401 (registers its games)
import numpy as np
import pettingzoo
import torch
from gymnasium import spaces
from pettingzoo.env_registry.exceptions import FailedToImport
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Bounded, Categorical, Composite, TensorSpec, Unbounded
from torchrl.envs import EnvBase

from marlx.train.errors import Refusal
from marlx.train.keys import ACTION, REWARD

MAX_IMAGE_SIDE = 84  # the usual size for Atari; larger pictures are scaled down to it
# What the games call these two arguments.
_CONTINUOUS = ("continuous_actions", "continuous")
_TEAM_SIZE = ("N", "n_agents", "n_pistons", "n_pursuers", "n_walkers")

Game: TypeAlias = pettingzoo.ParallelEnv


def game_named(
    name: str, n_agents: int | None, actions: str | None, options: dict[str, Any]
) -> Callable[[], Game]:
    """A function that makes the registered game, named as `simple_spread` or `simple_spread_v4`."""
    games = _by_name(pettingzoo.parallel_registry)
    if name not in games:
        choices = ", ".join(sorted({f"pettingzoo/{spec.name}" for spec in games.values()}))
        if name in _by_name(pettingzoo.aec_registry):
            raise Refusal(
                f"pettingzoo/{name} is turn-based, and the recipes need agents that act at the "
                f"same time; choose from {choices}"
            )
        raise Refusal(f"unknown environment 'pettingzoo/{name}'; choose from {choices}")

    spec = games[name]
    make = partial(pettingzoo.make, "parallel", spec)
    try:
        probe = make()
        accepted = inspect.signature(type(probe.unwrapped)).parameters
        probe.close()
        wanted: dict[str, Any] = {}
        if actions is not None:
            wanted |= {key: actions == "continuous" for key in _CONTINUOUS if key in accepted}
        if n_agents is not None:
            # The argument may count one group only, as simple_adversary's does.
            more = n_agents - len(probe.possible_agents)
            wanted |= {key: accepted[key].default + more for key in _TEAM_SIZE if key in accepted}
        options = wanted | options
        make(**options).close()
    except (FailedToImport, ImportError) as error:
        raise Refusal(
            f"pettingzoo/{name} lacks a package ({error.__cause__ or error}): "
            f'run pip install "pettingzoo[{spec.namespace}]"'
        ) from error
    except (AssertionError, OSError, TypeError, ValueError) as error:
        raise Refusal(f"pettingzoo/{name} refuses {options or 'to start'}: {error}") from error
    return partial(make, **options)


def _by_name(registry: Mapping[str, pettingzoo.EnvSpec]) -> dict[str, pettingzoo.EnvSpec]:
    oldest_first = sorted(registry.values(), key=lambda spec: spec.version or 0)
    return {
        name: spec for spec in oldest_first for name in (spec.name, f"{spec.name}_v{spec.version}")
    }


class Games(EnvBase):
    """`n_envs` copies of `make_game()`, a PettingZoo `ParallelEnv`, stepped one after another.

    Observations are flattened and padded with zeros; images become `[C, H, W]`. Actions that an
    agent lacks are masked if discrete, and dropped if continuous. An agent that is not in the game
    is not `alive`: it sees zeros, earns nothing and its action is dropped. A finished game stands
    still until it is reset.
    """

    def __init__(self, make_game: Callable[[], Game], n_envs: int, seed: int = 0) -> None:
        super().__init__(batch_size=torch.Size([n_envs]), device="cpu")
        self.games = [make_game() for _ in range(n_envs)]
        game = self.games[0]
        self.agent_names = list(game.possible_agents)
        self._sights = [game.observation_space(name) for name in self.agent_names]
        self._controls = [game.action_space(name) for name in self.agent_names]

        team = (n_envs, len(self.agent_names))
        action = _action_spec(self._controls)
        seen = {"observation": _observation_spec(self._sights, team), "alive": _flags(*team, 1)}
        if isinstance(action, Categorical):
            seen["action_mask"] = _flags(*team, action.space.n)

        def for_agents(**specs: TensorSpec) -> Composite:
            return Composite(agents=Composite(specs, shape=team), shape=[n_envs])

        self.observation_spec = for_agents(**seen)
        self.action_spec = for_agents(action=action.expand(n_envs, *action.shape))
        self.reward_spec = for_agents(reward=Unbounded((*team, 1)))
        ends = {name: _flags(n_envs, 1) for name in ("done", "terminated", "truncated")}
        self.done_spec = Composite(ends, shape=[n_envs])

        self._seen = {name: spec.zero().numpy() for name, spec in seen.items()}
        self._ends = {name: spec.zero().numpy() for name, spec in ends.items()}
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
                self._observe(index, game.agents, observations, infos)
                for flags in self._ends.values():
                    flags[index] = False
        return self._result()

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        actions = tensordict[ACTION].detach().numpy()
        rewards = np.zeros((*actions.shape[:2], 1), np.float32)
        for index, game in enumerate(self.games):
            if self._ends["done"][index, 0]:
                continue
            moves = {
                name: _decode(space, action)
                for name, space, action in zip(
                    self.agent_names, self._controls, actions[index], strict=True
                )
                if name in game.agents
            }
            observations, earned, terminated, truncated, infos = game.step(moves)
            rewards[index, :, 0] = [earned.get(name, 0.0) for name in self.agent_names]
            playing = [n for n in game.agents if not (terminated.get(n) or truncated.get(n))]
            # Those whom the time limit stops have a future, whose value the losses estimate.
            stopped = [] if playing else [n for n in moves if truncated[n] and not terminated[n]]
            self._observe(index, playing or stopped, observations, infos)
            self._ends["done"][index] = not playing
            self._ends["truncated"][index] = bool(stopped)
            self._ends["terminated"][index] = not (playing or stopped)
        return self._result().set(REWARD, torch.from_numpy(rewards))

    def _observe(
        self, index: int, alive: list[str], observations: dict[str, Any], infos: dict[str, Any]
    ) -> None:
        seen = {name: array[index] for name, array in self._seen.items()}
        for array in seen.values():
            array.fill(0)
        for agent, name in enumerate(self.agent_names):
            mask = None
            if name in alive:
                space, observation = self._sights[agent], observations[name]
                mask = infos.get(name, {}).get("action_mask")
                if _holds_mask(space):
                    mask, observation = observation["action_mask"], observation["observation"]
                encoded = _encode(_without_mask(space), observation)
                seen["observation"][agent, : len(encoded)] = encoded
                seen["alive"][agent] = True
            if "action_mask" in seen:
                # With no legal action, as at a game's end, a distribution would hold NaN.
                legal = True if mask is None or not np.any(mask) else mask
                seen["action_mask"][agent, : self._controls[agent].n] = legal

    def _result(self) -> TensorDictBase:
        seen, ends = (
            {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}
            for arrays in (self._seen, self._ends)
        )
        agents = TensorDict(seen, (len(self.games), len(self.agent_names)))
        return TensorDict({"agents": agents, **ends}, self.batch_size, device="cpu")

    def close(self, *, raise_if_closed: bool = True) -> None:
        for game in self.games:
            game.close()
        super().close(raise_if_closed=raise_if_closed)


def _flags(*shape: int) -> Categorical:
    return Categorical(2, torch.Size(shape), dtype=torch.bool)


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


def _observation_spec(sights: list[spaces.Space], team: tuple[int, int]) -> Unbounded:
    sights = [_without_mask(space) for space in sights]
    first: Any = sights[0]
    if all(space.is_np_flattenable and not _is_image(space) for space in sights):
        return Unbounded((*team, max(map(spaces.flatdim, sights))))
    if all(_is_image(s) and (s.shape, s.dtype) == (first.shape, first.dtype) for s in sights):
        image = torch.from_numpy(_encode(first, np.zeros(first.shape)))
        return Unbounded((*team, *image.shape), dtype=image.dtype)
    raise Refusal(
        "the agents' observations must all be of fixed size, or all be images of one shape, "
        f"got {_listed(sights)}"
    )


def _action_spec(controls: list[Any]) -> Categorical | Bounded:
    """For one game: as wide as the widest agent's."""
    if all(isinstance(space, spaces.Discrete) for space in controls):
        return Categorical(max(int(space.n) for space in controls), torch.Size([len(controls)]))
    if all(isinstance(s, spaces.Box) and s.is_bounded() and s.dtype.kind == "f" for s in controls):
        high = torch.ones(len(controls), max(space.low.size for space in controls))
        low = -high
        for agent, space in enumerate(controls):
            low[agent, : space.low.size] = torch.from_numpy(space.low.flatten())
            high[agent, : space.low.size] = torch.from_numpy(space.high.flatten())
        return Bounded(low, high)
    raise Refusal(
        f"the agents' actions must all be Discrete, or all a bounded Box, got {_listed(controls)}"
    )


def _listed(options: list[spaces.Space]) -> str:
    return ", ".join(sorted({" ".join(str(space).split()) for space in options}))
