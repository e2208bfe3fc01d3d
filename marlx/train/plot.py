"""`marlx plot`: the mean over seeds and its 95% interval, against frames and against time."""

import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from marlx.train import storage
from marlx.train.checkpoint import CHECKPOINT_FILE, read_checkpoint
from marlx.train.errors import Parser, UsageError
from marlx.train.metrics_file import MetricsRow

Runs = list[list[MetricsRow]]  # the rows of each seed
# Runs that differ only in these belong to one curve.
_INCIDENTAL = {"seed", "seeds", "frames", "device", "workers", "logger", "capture"}


def main(argv: Sequence[str]) -> None:
    parser = Parser(prog="marlx plot", description=__doc__)
    flag = parser.add_argument
    flag("runs", type=Path, nargs="+", metavar="DIR", help="a run's directory")
    flag("--metric", default="eval_return", metavar="COLUMN", help="default: eval_return")
    flag("--out", type=Path, default=Path("plot.png"), metavar="FILE", help="default: plot.png")
    args = parser.parse_args(argv)
    curves = grouped(args.runs)
    columns = dict.fromkeys(k for runs in curves.values() for rows in runs for r in rows for k in r)
    if args.metric not in columns:
        raise UsageError(f"--metric must be one of {', '.join(columns)}, got {args.metric!r}")
    figure = draw(curves, args.metric)
    kind, picture = args.out.suffix.lower().removeprefix("."), io.BytesIO()
    if kind not in ("png", "pdf", "svg"):
        raise UsageError(f"--out must end in one of .png, .pdf, .svg, got {args.out}")
    figure.savefig(picture, format=kind, dpi=110)
    storage.write(args.out, picture.getvalue())
    print(f"Wrote {args.out}")


def grouped(directories: Sequence[Path]) -> dict[str, Runs]:
    """The seeds of each experiment, under a label with the settings that set it apart."""
    groups: dict[str, tuple[dict[str, Any], Runs]] = {}
    for out in dict.fromkeys(directories):
        if not (out / CHECKPOINT_FILE).is_file():
            raise UsageError(f"{out} holds no run: {CHECKPOINT_FILE} is missing")
        saved = read_checkpoint(out)
        settings = (saved["config_files"] or [{"recipe": out.name}])[-1] | saved["config"]
        histories = saved["seeds"] or [saved]
        rates = np.broadcast_to(settings["lr"], len(histories)).tolist()
        for history, rate in zip(histories, rates, strict=True):
            own = {k: v for k, v in (settings | {"lr": rate}).items() if k not in _INCIDENTAL}
            groups.setdefault(json.dumps(own, sort_keys=True), (own, []))[1].append(
                history["metrics"]
            )
    everyones = [settings for settings, _ in groups.values()]

    def label(own: dict[str, Any]) -> str:
        differing = [k for k in own if any(other.get(k, own[k]) != own[k] for other in everyones)]
        return ", ".join([own["recipe"], *(f"{k} {own[k]}" for k in differing if k != "recipe")])

    curves: dict[str, Runs] = {}
    for settings, runs in groups.values():
        curves.setdefault(label(settings), []).extend(runs)
    return curves


def draw(curves: dict[str, Runs], metric: str) -> Figure:
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    figure.suptitle("Mean over the seeds, and its 95% confidence interval")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, along in zip(panels, ("frames", "wall_seconds"), strict=True):
        axes.set_xlabel(along.replace("_", " "))
        axes.locator_params("x", nbins=5)  # more counts of frames would touch each other
        axes.grid(alpha=0.3)
        for runs in curves.values():
            x, mean, half_width = summary(runs, along, metric)
            (line,) = axes.plot(x, mean)
            band = mean - half_width, mean + half_width
            axes.fill_between(x, *band, color=line.get_color(), alpha=0.2, linewidth=0)
    # A name with two dollar signs is not a formula.
    panels[0].set_ylabel(metric, parse_math=False)
    labels = [f"{name} ({len(runs)} seed{'s' * (len(runs) > 1)})" for name, runs in curves.items()]
    for text in panels[0].legend(panels[0].lines, labels).get_texts():
        text.set_parse_math(False)
    return figure


def summary(runs: Runs, along: str, metric: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where all seeds have values: the positions, the means and their intervals' half widths."""
    points = [np.array([(r[along], r[metric]) for r in rows if metric in r]) for rows in runs]
    points = [pairs for pairs in points if len(pairs)]
    if not points:
        return np.empty(0), np.empty(0), np.empty(0)
    x = np.unique(np.concatenate(points)[:, 0])
    x = x[(x >= max(p[0, 0] for p in points)) & (x <= min(p[-1, 0] for p in points))]
    values = np.array([np.interp(x, *pairs.T) for pairs in points])
    if len(values) == 1:
        return x, values[0], np.zeros_like(x)
    error = values.std(0, ddof=1) / np.sqrt(len(values))
    return x, values.mean(0), student_quantile(len(values) - 1) * error


def student_quantile(degrees: int) -> float:
    """The 97.5% point of Student's t. With t = sqrt(degrees) tan(a), its density is simple."""
    edges = np.linspace(0, np.pi / 2, 20_001)
    shares = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1))
    return float(np.sqrt(degrees) * np.tan(np.interp(0.95 * shares[-1], shares, edges[1:])))
