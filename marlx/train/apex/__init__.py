"""Ape-X on Ray. `recipe.py` is the place to start; only `cluster.py` imports Ray."""

from marlx.train.apex.config import Config
from marlx.train.apex.recipe import train

__all__ = ["Config", "train"]
