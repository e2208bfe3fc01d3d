"""`python -m benchmarks picture`: the README's picture, from the mlp and lstm suites' JSON."""

import argparse
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

TASK, OURS = "forward+backward", "marlx.nn"
# Each peer's label, marker and colour. The colours stay apart for colour-blind readers.
PEERS = {
    "torchrl": ("torchrl, BenchMARL", "o", "#0072B2"),
    "benchmarl": ("torchrl, BenchMARL", "o", "#0072B2"),
    "baddbmm": ("hand-written baddbmm", "s", "#E69F00"),
    "inductor": ("baddbmm, compiled", "D", "#009E73"),
    "jax": ("JAX", "^", "#CC79A7"),
}
# Each suite's title, and a shape's label from its sizes.
PANELS = {
    "mlp": ("MLP (agents x rows, width)", "{0} x {1}, {3}"),
    "lstm": ("LSTM with resets (agents x rows x steps, width)", "{0} x {1} x {2}, {4}"),
}


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks picture", description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", metavar="JSON")
    parser.add_argument("--to", type=Path, default="docs/speed.png", help="a .png or an .svg")
    args = parser.parse_args(argv)
    results = []
    for path in args.runs:
        try:
            results += json.loads(path.read_text())["results"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"expected the JSON file of a run of suites, got {path} ({error!r})")
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, suite in zip(figure.subplots(1, len(PANELS)), PANELS, strict=True):
        chosen = [r for r in results if (r["suite"], r["task"]) == (suite, TASK)]
        if not chosen:
            parser.error(f"expected {TASK} results of the {suite} suite, got none")
        _draw(axes, chosen, *PANELS[suite])
    markers = {str(dots.get_label()): dots for axes in figure.axes for dots in axes.collections}
    if not markers:
        parser.error(f"expected results of some of the peers {list(PEERS)}, got none")
    figure.legend(
        markers.values(), markers, loc="outside upper center", ncols=len(markers), frameon=False
    )
    figure.supxlabel(
        "The peer's time over marlx's, forward and backward. Right of the line, marlx is faster.",
        fontsize=10,
    )
    try:
        figure.savefig(args.to, dpi=150)
    except (OSError, ValueError) as error:
        parser.error(f"--to: expected a picture's path, got {args.to} ({error})")
    print(f"Wrote {args.to}")


def _draw(axes: Axes, results: Sequence[dict[str, Any]], title: str, label: str) -> None:
    seconds = [{m["name"]: m["seconds"] for m in result["measurements"]} for result in results]
    for times in seconds:
        if "transposed" in times:  # The same code on another layout: the faster one counts.
            times["baddbmm"] = min(times["transposed"], times.get("baddbmm", math.inf))
    peers = [peer for peer in PEERS if any(peer in times for times in seconds)]
    for index, peer in enumerate(peers):
        name, marker, colour = PEERS[peer]
        offset = 0.13 * (index - (len(peers) - 1) / 2)  # Or equal ratios would hide each other.
        ratios = [times.get(peer, math.nan) / times[OURS] for times in seconds]
        rows = [row + offset for row in range(len(ratios))]
        axes.scatter(ratios, rows, s=30, color=colour, marker=marker, label=name, zorder=3)
    for row in range(0, len(results), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="0.95", zorder=0)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.grid(axis="x", color="0.85", linewidth=0.6)
    labels = [label.format(*result["shape"].split("x")) for result in results]
    axes.set_yticks(range(len(results)), labels)
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.set_title(title, fontsize=10, fontweight="bold", loc="right")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
