"""A run's metrics, and the picture of them."""

import io
import math
from pathlib import Path

from marlx.train import metrics_file, storage
from marlx.train.checkpoint import CHECKPOINT_FILE, read_checkpoint

CURVE_FILE = "curve.png"
_SIGNATURE = b"Software\0marlx"  # as PNG stores the metadata that `draw_curve` gives


def read_metrics(out: Path) -> dict[str, list[float]]:
    """A run's metrics by column, from its checkpoint, or from `metrics.csv` if that is gone."""
    has_checkpoint = (out / CHECKPOINT_FILE).exists()
    rows = read_checkpoint(out)["metrics"] if has_checkpoint else metrics_file.read_rows(out)
    columns = dict.fromkeys(name for row in rows for name in row)
    return {name: [float(row.get(name, math.nan)) for row in rows] for name in columns}


def draw_curve(out: Path, title: str) -> None:
    """Write `curve.png`: the evaluation return against frames and against wall time."""
    from matplotlib.figure import Figure  # slow to import

    columns = read_metrics(out)
    returns = {
        name.removeprefix("eval_return_") if name != "eval_return" else "all agents": values
        for name, values in columns.items()
        if name.startswith("eval_return")
    }
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)  # a name with two dollar signs is not a formula
    for index, x in enumerate(("frames", "wall_seconds"), 1):
        axes = figure.add_subplot(1, 2, index, xlabel=x.replace("_", " "), ylabel="return")
        axes.locator_params("x", nbins=5)  # more counts of frames would touch each other
        axes.grid(alpha=0.3)
        for values in returns.values() if x in columns else ():
            axes.plot(columns[x], values, marker=".")
        if len(axes.lines) > 1:
            for label in axes.legend(axes.lines, list(returns)).get_texts():
                label.set_parse_math(False)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110, metadata={"Software": "marlx"})

    path = out / CURVE_FILE
    if path.exists() and _SIGNATURE not in storage.read(path):
        storage.set_aside(path)
    storage.write(path, picture.getvalue())
