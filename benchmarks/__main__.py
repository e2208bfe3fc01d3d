"""The command line."""

import argparse
import json
import random
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from benchmarks import machine, options, picture, suites
from benchmarks.case import DTYPES, Case, Settings, settings_of
from benchmarks.harness import Result, WrongResult, measure
from benchmarks.options import positive
from benchmarks.plot import save_plot
from benchmarks.report import result_table, summary_table
from benchmarks.summary import summarize
from benchmarks.sweep import command as sweep
from benchmarks.timing import fma_peak

DEFAULT_SUITES = ["mlp", "lstm", "gru"]
COMMANDS = {"sweep": sweep.main, "picture": picture.main}


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] in COMMANDS:
        COMMANDS[argv[0]](argv[1:])
    else:
        _run_suites(argv)


def _run_suites(argv: Sequence[str]) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        shapes = {name: _shapes(name, args) for name in args.suites}
    except ValueError as error:
        parser.error(str(error))
    if args.tf32 and (args.device.type, args.dtype) != ("cuda", "float32"):
        parser.error("--tf32 needs --device cuda and --dtype float32")
    machine.prepare(args.cpu_target, argv)
    settings = settings_of(args.device, args.dtype, args.threads, args.tf32)
    torch.set_num_threads(settings.threads)
    _check_names(parser, args, _cases(shapes, settings, args.seed))
    options.make_out(parser, args.out)

    peak = fma_peak(settings)
    machine.allow_tf32(settings.tf32)
    precision = "TF32" if args.tf32 else args.dtype
    title = f"{machine.describe(settings.device)}, {settings.threads} threads, {precision}"
    print(title, flush=True)
    results = []
    for result in _results(shapes, settings, args):
        if settings.device.type == "cpu":  # Another process may hold a core for seconds.
            peak = max(peak, fma_peak(settings))
        print("\n" + result_table(result, peak), flush=True)
        results.append(result)
    summaries = summarize(results)
    source = "a large matmul" if settings.device.type == "cuda" else "a bare FMA loop"
    title += f"; float32 peak {peak / 1e9:,.0f} GFLOP/s, from {source}"
    print(f"\n{summary_table(summaries)}\n\n{title}")

    record = {
        "machine": title,
        "arguments": vars(args),
        "fma_peak": peak,
        "results": [asdict(result) for result in results],
        "summaries": [asdict(summary) for summary in summaries],
    }
    stem = args.out / "-".join(args.suites)
    Path(f"{stem}.json").write_text(json.dumps(record, indent=1, default=str))
    save_plot(results, title.replace("; ", "\n"), Path(f"{stem}.png"))
    print(f"\nWrote {stem}.json and {stem}.png")


def _parser() -> argparse.ArgumentParser:
    parser = options.parser("", f"marlx beside its peers. Other commands: {', '.join(COMMANDS)}.")
    add = parser.add_argument
    add(
        "suites", nargs="*", default=DEFAULT_SUITES, metavar="SUITE", help=", ".join(suites.names())
    )
    shapes = parser.add_mutually_exclusive_group()
    shapes.add_argument("--shapes", nargs="+", metavar="AxBx...", help="replace the suite's own")
    shapes.add_argument("--random", type=positive, metavar="N", help="draw N shapes instead")
    add("--peers", nargs="*", metavar="NAME", help="only these, as the tables name them")
    add("--tasks", nargs="+", metavar="NAME", help="only these, such as forward")
    add("--networks", nargs="+", metavar="NAME", help="only these, of the suite of that name")
    add("--dtype", choices=DTYPES, default="float32")
    add("--tf32", action="store_true", help="let every contender multiply in TF32")
    add("--threads", type=positive, default=torch.get_num_threads())
    return parser


def _shapes(name: str, args: argparse.Namespace) -> list[Any]:
    suite = suites.load(name)
    if args.shapes:
        return [suites.parse_shape(text, type(suite.SHAPES[0])) for text in args.shapes]
    if args.random:
        generator = random.Random(args.seed)
        return [suite.random_shape(generator) for _ in range(args.random)]
    return suite.SHAPES


def _cases(
    shapes: dict[str, list[Any]], settings: Settings, seed: int
) -> Iterator[tuple[str, str, Case]]:
    """Each with its suite and its shape."""
    for name in shapes:
        for shape in shapes[name]:
            torch.compiler.reset()  # Or each shape would first fail the guards of those before.
            torch.manual_seed(seed)
            for case in suites.load(name).cases(shape, settings):
                yield name, f"{case.name} {'x'.join(map(str, shape))}".strip(), case


def _check_names(
    parser: argparse.ArgumentParser,
    args: argparse.Namespace,
    cases: Iterator[tuple[str, str, Case]],
) -> None:
    """Goes through all cases, so a suite that refuses its shapes or settings also says so now."""
    known: dict[str, set[str]] = {"peers": set(), "tasks": set(), "networks": set()}
    for _, _, case in cases:
        known["peers"].update(contender.name for contender in case.contenders)
        known["tasks"].add(case.task)
        known["networks"].add(case.name)
    for option, names in known.items():
        if unknown := set(getattr(args, option) or ()) - names:
            parser.error(f"--{option}: expected some of {sorted(names)}, got {sorted(unknown)}")


def _results(
    shapes: dict[str, list[Any]], settings: Settings, args: argparse.Namespace
) -> Iterator[Result]:
    for suite, shape, case in _cases(shapes, settings, args.seed):
        if case.task in (args.tasks or [case.task]) and case.name in (args.networks or [case.name]):
            try:
                measured = measure(case, settings, args.rounds, args.peers)
            except WrongResult as error:
                raise SystemExit(f"Wrong result in {suite} {shape} {case.task}: {error}") from None
            yield Result(suite, shape, case.task, case.flops, measured)


if __name__ == "__main__":
    main()
