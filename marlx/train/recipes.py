"""The recipes by name. Each module has a `Config` and a `train`."""

import importlib
from types import ModuleType

from marlx.train.errors import require

RECIPES = {
    "mappo": "on-policy: PPO with centralized critics",
    "ippo": "on-policy: PPO with independent critics",
    "masac": "off-policy, continuous actions: SAC with centralized critics",
    "maddpg": "off-policy, continuous actions: DDPG with centralized critics",
    "iql": "off-policy, discrete actions: independent Q-learning",
    "qmix": "off-policy, discrete actions: Q-learning of the team's value",
    "vdn": "off-policy, discrete actions: Q-learning of the agents' summed values",
    "apex": "off-policy, discrete actions: Ape-X, with actors on Ray",
}
_EXTRAS = {"apex": "ray"}  # an extra is named after the package that it brings


def load_recipe(name: str) -> ModuleType:
    if name in _EXTRAS:
        require(_EXTRAS[name], _EXTRAS[name])
    return importlib.import_module(f"marlx.train.{name}")


def recipe_of(config: type) -> str:
    """The name of the recipe that a `Config` belongs to or derives from, or else "custom"."""
    paths = (base.__module__.split(".") for base in config.__mro__)
    names = (path[2] for path in paths if path[:2] == ["marlx", "train"])
    return next((name for name in names if name in RECIPES), "custom")
