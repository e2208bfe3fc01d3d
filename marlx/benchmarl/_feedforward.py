"""BenchMARL's MLP, CNN and Deepsets models, built as it builds them and then converted."""

from dataclasses import dataclass
from typing import Any

from benchmarl import models

from marlx.benchmarl._conversion import convert_model


class Mlp(models.Mlp):
    """``benchmarl.models.Mlp`` on the kernels."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        convert_model(self)


class Cnn(models.Cnn):
    """``benchmarl.models.Cnn`` on ``marlx.torchrl.MultiAgentConvNet`` and the kernels."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        convert_model(self)


class Deepsets(models.Deepsets):
    """``benchmarl.models.Deepsets`` on the kernels."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        convert_model(self)


@dataclass
class MlpConfig(models.MlpConfig):
    """``benchmarl.models.MlpConfig``, field for field, for ``marlx.benchmarl.Mlp``."""

    @staticmethod
    def associated_class() -> type[Mlp]:
        return Mlp


@dataclass
class CnnConfig(models.CnnConfig):
    """``benchmarl.models.CnnConfig``, field for field, for ``marlx.benchmarl.Cnn``."""

    @staticmethod
    def associated_class() -> type[Cnn]:
        return Cnn


@dataclass
class DeepsetsConfig(models.DeepsetsConfig):
    """``benchmarl.models.DeepsetsConfig``, field for field, for ``marlx.benchmarl.Deepsets``."""

    @staticmethod
    def associated_class() -> type[Deepsets]:
        return Deepsets
