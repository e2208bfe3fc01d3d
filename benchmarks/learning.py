"""Whole training runs on VMAS balance: with marlx's networks and capture, and with neither.

`python -m benchmarks.learning` continues whatever its directory holds, so it can be stopped and
started again. It needs the `train` extra.
"""

import argparse
import dataclasses
import json
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure

import marlx
from benchmarks.options import make_out, positive
from marlx.train import envs, mappo, masac
from marlx.train.checkpoint import CHECKPOINT_FILE, check_continues, read_checkpoint
from marlx.train.errors import UsageError
from marlx.train.metrics import read_metrics

NETS = ("marlx", "torchrl")


class Experiment(NamedTuple):
    recipe: Any
    n_agents: int
    config: Any


# BenchMARL's defaults: the networks, 6000 frames a batch, the minibatches and the updates on them.
# The environment count, the step sizes and PPO's clip are chosen so that a few batches
# show learning.
_SHARED: dict[str, Any] = {"hidden": 256, "n_envs": 120, "steps": 50, "eval_episodes": 100}
EXPERIMENTS = {
    "mappo": Experiment(
        mappo,
        3,
        mappo.Config(
            **_SHARED,
            frames=48_000,
            epochs=45,
            minibatch_frames=400,
            entropy_coeff=0.0,
            max_grad_norm=5.0,
            lr=1e-4,
            clip_epsilon=0.5,
        ),
    ),
    "masac": Experiment(
        masac,
        4,
        masac.Config(**_SHARED, frames=30_000, updates=1000, minibatch_frames=128, lr=1e-3),
    ),
}

Curves = dict[str, list[list[float]]]  # each column of the metrics, as [seeds][rows]


def run_once(name: str, nets: str, seed: int, out: Path, frames: int) -> dict[str, list[float]]:
    """The metrics of one run, after training what is left of it."""
    recipe, n_agents, config = EXPERIMENTS[name]
    config = dataclasses.replace(
        config, nets=nets, capture=nets == "marlx", seed=seed, frames=frames
    )
    directory = out / f"{name}-{nets}-{seed}"
    saved = read_checkpoint(directory) if (directory / CHECKPOINT_FILE).exists() else None
    if saved:
        check_continues(saved, config)
    if not saved or saved["frames"] < config.frames:
        print(f"{name}, {nets}, seed {seed}", flush=True)
        make_env = partial(envs.make_env, "vmas/balance", n_agents=n_agents)
        recipe.train(make_env, directory, config, resume=bool(saved))
    columns = read_metrics(directory)
    rows = sum(count <= frames for count in columns["frames"])
    return {column: values[:rows] for column, values in columns.items()}


def measure(name: str, seeds: int, out: Path, frames: int) -> dict[str, Curves]:
    """The two libraries take turns, and each seed starts with the one that went last."""
    runs: dict[str, list[dict[str, list[float]]]] = {nets: [] for nets in NETS}
    for seed in range(seeds):
        for nets in NETS[:: -1 if seed % 2 else 1]:
            runs[nets].append(run_once(name, nets, seed, out, frames))
    return {
        nets: {column: [run[column] for run in done] for column in done[0]}
        for nets, done in runs.items()
    }


def summarise(curves: dict[str, Curves]) -> dict[str, Any]:
    def last(nets: str, column: str) -> np.ndarray:
        return np.array(curves[nets][column])[:, -1]

    ours, theirs = (np.array(curves[nets]["eval_return"]) for nets in NETS)
    overlap = (ours.min(0) <= theirs.max(0)) & (theirs.min(0) <= ours.max(0))
    summary: dict[str, Any] = {"evaluations": len(overlap), "overlapping": int(overlap.sum())}
    summary["first_return"] = {n: np.array(curves[n]["eval_return"])[:, 0].tolist() for n in NETS}
    summary["last_return"] = {nets: last(nets, "eval_return").tolist() for nets in NETS}
    for clock in ("train_seconds", "wall_seconds"):
        seconds = {nets: last(nets, clock).mean() for nets in NETS}
        summary[clock] = seconds | {
            "ratio": seconds["torchrl"] / seconds["marlx"],
            "ratios": (last("torchrl", clock) / last("marlx", clock)).tolist(),
        }
    return summary


def describe(name: str, summary: dict[str, Any]) -> str:
    def listed(figures: list[float]) -> str:
        return ", ".join(f"{figure:.2f}" for figure in figures)

    lines = [f"{name}, {EXPERIMENTS[name].n_agents} agents"]
    for clock, title in (("train_seconds", "training time"), ("wall_seconds", "whole run")):
        times = summary[clock]
        lines.append(
            f"{title}: marlx {times['marlx']:.1f} s, torchrl {times['torchrl']:.1f} s, "
            f"{times['ratio']:.2f}x (by seed: {listed(times['ratios'])})"
        )
    for nets in NETS:
        first, last = (listed(summary[f"{end}_return"][nets]) for end in ("first", "last"))
        lines.append(f"returns with {nets}: from {first} to {last}")
    lines.append(
        f"the seeds' ranges overlap at {summary['overlapping']} of {summary['evaluations']} "
        "evaluations"
    )
    return "\n  ".join(lines)


def draw(results: dict[str, dict[str, Curves]], path: Path) -> None:
    figure = Figure(figsize=(11, 0.5 + 3.5 * len(results)), layout="constrained")
    figure.suptitle("VMAS balance, own weights: the seeds' mean, and their lowest to highest")
    panels = figure.subplots(len(results), 2, sharey="row", squeeze=False)
    for row, (name, curves) in zip(panels, results.items(), strict=True):
        for axes, x in zip(row, ("frames", "wall_seconds"), strict=True):
            for nets, columns in curves.items():
                along, returns = np.mean(columns[x], 0), np.array(columns["eval_return"])
                axes.plot(along, returns.mean(0), marker=".", label=nets)
                axes.fill_between(along, returns.min(0), returns.max(0), alpha=0.2)
            title = f"{name.upper()}, {EXPERIMENTS[name].n_agents} agents"
            axes.set(title=title, xlabel=x.replace("_", " "), ylabel="return")
            axes.grid(alpha=0.3)
            axes.legend()
    figure.savefig(path, dpi=110)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/learning"), metavar="DIR")
    parser.add_argument("--recipes", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    parser.add_argument("--seeds", type=positive, default=3, metavar="N", help="default: 3")
    parser.add_argument("--batches", type=positive, metavar="N", help="default: each recipe's own")
    args = parser.parse_args(argv)
    make_out(parser, args.out)
    logging.getLogger("torchrl").setLevel(logging.WARNING)

    results = {}
    for name in args.recipes:
        config = EXPERIMENTS[name].config
        frames = args.batches * config.batch_frames if args.batches else config.frames
        try:
            results[name] = measure(name, args.seeds, args.out, frames)
        except UsageError as error:
            parser.error(str(error))
    report: dict[str, Any] = {"marlx": marlx.info(), "torch": torch.__version__}
    for name, curves in results.items():
        summary = summarise(curves)
        print(describe(name, summary))
        settings = dataclasses.asdict(EXPERIMENTS[name].config)
        del settings["nets"], settings["capture"], settings["seed"], settings["frames"]
        report[name] = {"config": settings, "summary": summary, "curves": curves}
    (args.out / "learning.json").write_text(json.dumps(report, indent=1))
    draw(results, args.out / "learning.png")
    print(f"Wrote learning.json and learning.png to {args.out}")


if __name__ == "__main__":
    main()
