"""VDN: QMIX with the plain sum of the agents' values as the team's."""

from dataclasses import dataclass
from functools import partial

from marlx.train import iql, qmix
from marlx.train.networks import make_sum


@dataclass(frozen=True, kw_only=True)
class Config(qmix.Config):
    pass


make_loss = partial(qmix.make_loss, make_mixer=make_sum)
train = partial(iql.train, make_loss=make_loss)
