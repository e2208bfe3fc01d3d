"""IPPO: MAPPO, but each agent's critic sees only that agent's observation."""

from dataclasses import dataclass
from typing import ClassVar

from marlx.train import mappo


@dataclass(frozen=True, kw_only=True)
class Config(mappo.Config):
    centralized: ClassVar[bool] = False


train = mappo.train
