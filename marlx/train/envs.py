"""The environments that the recipes train on, by name.

A recipe takes any torchrl environment with a batch dimension, the entries in `keys`, and episodes
that end.
"""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tensordict import TensorDictBase
from torchrl.data import Bounded, Categorical, MultiCategorical
from torchrl.envs import EnvBase, SerialEnv

from marlx.train import user_envs
from marlx.train.errors import UsageError, require
from marlx.train.keys import ACTION, ALIVE, DONE, OBSERVATION, REWARD, TERMINATED, TIMED_OUT

EPISODE_STEPS = 100  # BenchMARL's limit for balance and most other VMAS tasks
_OPPONENTS = {"adversary", "eve"}  # group names in VMAS and MPE


def make_env(
    name: str,
    n_envs: int,
    *,
    n_agents: int | None = None,
    seed: int = 0,
    actions: str | None = None,
    device: str = "cpu",
    options: Mapping[str, Any] | None = None,
) -> EnvBase:
    """`n_envs` copies of an environment, as one environment `[n_envs]`.

    Args:
        name: `vmas/NAME`, `pettingzoo/NAME`, or your own: `FILE.py[:NAME]` or `MODULE:NAME`.
        n_agents: the team's size, or None for the environment's own.
        actions: "continuous" or "discrete", granted where the environment has both.
        device: where VMAS simulates. PettingZoo runs on the CPU.
        options: more arguments for the scenario or game.
    """
    family, _, task = name.partition("/")
    options = dict(options or {})

    def in_vmas(scenario: Any) -> EnvBase:
        from marlx.train.vmas_env import make_scenarios

        settings = n_envs, n_agents, seed, actions, device, options, EPISODE_STEPS
        return make_scenarios(name, scenario, *settings)

    if user_envs.is_users(name):
        factory = user_envs.find_factory(name)
        env = (
            in_vmas(factory())
            if _is_scenario(factory)
            else _users(name, factory, n_envs, seed, options)
        )
    elif family == "vmas":
        require("vmas", "train")
        from marlx.train.vmas_env import SCENARIOS

        if task not in SCENARIOS:
            choices = ", ".join(f"vmas/{known}" for known in SCENARIOS)
            raise UsageError(f"unknown environment {name!r}; choose from {choices}")
        env = in_vmas(task)
    elif family == "pettingzoo":
        for package in ("pettingzoo", "mpe2"):
            require(package, "pettingzoo")
        from marlx.train.games import make_registered

        env = make_registered(task, n_envs, n_agents, seed, actions, options)
    else:
        raise UsageError(
            f"unknown environment {name!r}; choose vmas/NAME or pettingzoo/NAME, "
            "such as vmas/balance or pettingzoo/simple_spread, or FILE.py or MODULE:NAME"
        )
    if n_agents not in (None, team_size(env)):
        raise UsageError(f"{name} has a team of {team_size(env)}, got {n_agents}")
    return env


def _users(
    name: str, factory: Callable[..., Any], n_envs: int, seed: int, options: dict[str, Any]
) -> EnvBase:
    """A PettingZoo or torchrl environment. With a parameter `n_envs`, `factory` makes the batch."""
    signature = inspect.signature(factory)
    options = options | ({"n_envs": n_envs} if "n_envs" in signature.parameters else {})
    try:
        signature.bind(**options)
    except TypeError as error:
        raise UsageError(f"{name} does not take {options or 'an empty call'}: {error}") from error
    make = partial(factory, **options)
    env = make()
    kind = user_envs.kind_of(type(env))
    if kind == "pettingzoo":
        from marlx.train.pettingzoo_env import Games

        env.close()
        return Games(make, n_envs, seed)
    if kind != "torchrl":
        raise UsageError(f"{name} must be {user_envs.CHOICES}, got a {type(env).__name__}")
    if not env.batch_size:
        env.close(raise_if_closed=False)
        env = SerialEnv(n_envs, make)
    if env.batch_size != (n_envs,):
        raise UsageError(f"{name} must have no batch or n_envs, got {list(env.batch_size)}")
    found = [*env.observation_keys, *env.action_keys, *env.reward_keys]
    if missing := [key for key in (OBSERVATION, ACTION, REWARD) if key not in found]:
        raise UsageError(f"{name} must have the entries {missing}, got {found}")
    return env


def is_vectorised(name: str) -> bool:
    """Whether many copies of the environment cost little more than one."""
    if not user_envs.is_users(name):
        return not name.startswith("pettingzoo/")
    factory = user_envs.find_factory(name)
    return _is_scenario(factory) or "n_envs" in inspect.signature(factory).parameters


def _is_scenario(factory: Any) -> bool:
    return isinstance(factory, type) and user_envs.kind_of(factory) == "vmas"


def team_size(env: EnvBase) -> int:
    return env.observation_spec[OBSERVATION].shape[env.ndim]


def action_kind(env: EnvBase) -> str:
    """Whether each agent's action is "continuous" (a bounded vector) or "discrete" (one choice)."""
    spec = env.full_action_spec_unbatched[ACTION]
    if isinstance(spec, Categorical) and not isinstance(spec, MultiCategorical) and spec.ndim == 1:
        return "discrete"
    is_vector = isinstance(spec, Bounded) and spec.dtype.is_floating_point and spec.ndim == 2
    if is_vector and (spec.space.high - spec.space.low).isfinite().all():
        return "continuous"
    raise UsageError(
        "each agent's action must be a bounded vector or one discrete choice, "
        f"got {type(spec).__name__} of shape {list(spec.shape)}"
    )


def groups_of(env: EnvBase) -> dict[str, list[int]]:
    """The agents' indices by kind: `archer_0` and `archer_1` are the group `archer`."""
    groups = defaultdict(list)
    for index, name in enumerate(getattr(env, "agent_names", [])):
        groups[re.sub(r"[_ ]?\d+$", "", str(name))].append(index)
    return dict(groups)


def has_opponents(env: EnvBase) -> bool:
    return getattr(env, "is_competitive", False) or not _OPPONENTS.isdisjoint(groups_of(env))


def with_agent_done(batch: TensorDictBase) -> TensorDictBase:
    """Give each agent done flags shaped like its reward, as torchrl's losses want them.

    They are the team's flags, and are also set once the agent has left the episode. An agent that
    has just timed out is done but not terminated, so the losses bootstrap from its observation.
    """
    after = batch["next"]
    for key in (DONE, TERMINATED):
        flag = after[key[-1]].unsqueeze(-1).expand_as(after[REWARD])
        after[key] = flag | ~after[ALIVE] if ALIVE in after.keys(True) else flag
    if TIMED_OUT in after.keys(True):
        after[TERMINATED] = after[TERMINATED] & ~after[TIMED_OUT]
    return batch
