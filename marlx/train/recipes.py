"""The recipes by name. Each module has a `Config` and a `train`."""

import importlib
from types import ModuleType

from marlx.train.errors import require

RECIPES = {
    "mappo": "on-policy: PPO with centralized critics",
    "ippo": "on-policy: PPO with independent critics",
    "masac": "off-policy, continuous actions: SAC with centralized critics",
    "iql": "off-policy, discrete actions: independent Q-learning",
    "qmix": "off-policy, discrete actions: Q-learning of the team's value",
    "apex": "off-policy, discrete actions: Ape-X, with actors on Ray",
}
_EXTRAS = {"apex": "ray"}  # an extra is named after the package that it brings


def load_recipe(name: str) -> ModuleType:
    if name in _EXTRAS:
        require(_EXTRAS[name], _EXTRAS[name])
    return importlib.import_module(f"marlx.train.{name}")
