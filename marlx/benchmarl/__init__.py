"""BenchMARL's models on the kernels. Importing this registers them as ``marlx_mlp`` and so on."""

try:
    from benchmarl.models import model_config_registry
except ImportError as error:
    error.add_note(
        "marlx.benchmarl needs BenchMARL 1.5.2 and torchrl 0.11, which has no build for Python "
        "3.15. On Python 3.14, install marlx[benchmarl], then: pip install --no-deps benchmarl"
    )
    raise

from marlx.benchmarl._capture import Capture
from marlx.benchmarl._conversion import convert  # noqa: F401  (for marlx.accelerate)
from marlx.benchmarl._feedforward import Cnn, CnnConfig, Deepsets, DeepsetsConfig, Mlp, MlpConfig
from marlx.benchmarl._recurrent import Gru, GruConfig, Lstm, LstmConfig

__all__ = [
    "Capture",
    "Cnn",
    "CnnConfig",
    "Deepsets",
    "DeepsetsConfig",
    "Gru",
    "GruConfig",
    "Lstm",
    "LstmConfig",
    "Mlp",
    "MlpConfig",
]

model_config_registry.update(
    marlx_mlp=MlpConfig,
    marlx_cnn=CnnConfig,
    marlx_deepsets=DeepsetsConfig,
    marlx_lstm=LstmConfig,
    marlx_gru=GruConfig,
)
