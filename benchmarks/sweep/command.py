"""`python -m benchmarks sweep`."""

import argparse
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any

import torch
from torch._inductor.exc import InductorError

from benchmarks import machine, options
from benchmarks.case import DTYPES, Case, Settings, settings_of
from benchmarks.cores import threads_of
from benchmarks.harness import WrongResult, measure_briefly
from benchmarks.sweep import report
from benchmarks.sweep.contenders import COMPILED, case_of, is_compiled
from benchmarks.sweep.drawing import FAMILIES, MLP_INTERFACES, draw_cases
from benchmarks.sweep.draws import Draw

FILTERS = {"family": list(FAMILIES), "interface": list(MLP_INTERFACES), "dtype": list(DTYPES)}


def main(argv: Sequence[str]) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    if unknown := [number for number in args.only or () if not 0 <= number < args.random]:
        parser.error(f"--only: expected cases from 0 to {args.random - 1}, got {unknown}")
    draws = [draw for draw in draw_cases(args.random, args.seed) if _is_chosen(draw, args)]
    if not draws:
        parser.error(f"none of the {args.random} cases passes the filters")
    machine.prepare(args.cpu_target, ["sweep", *argv])
    if args.fill_cache:
        _fill_cache(draws, args)
    else:
        options.make_out(parser, args.out)
        _sweep(draws, args)


def _parser() -> argparse.ArgumentParser:
    parser = options.parser("sweep", "Random cases, each against its fastest torch peer.")
    add = parser.add_argument
    add("--random", type=options.positive, default=200, metavar="N", help="cases to draw")
    add("--only", type=int, nargs="+", metavar="CASE", help="run only the cases of these numbers")
    for name, choices in FILTERS.items():
        add(f"--{name}", nargs="+", choices=choices, help="run only these")
    compiling = parser.add_mutually_exclusive_group().add_argument
    compiling("--eager", action="store_true", help="leave out Inductor and the compile backend")
    compiling("--fill-cache", action="store_true", help="only compile, for a later run")
    return parser


def _is_chosen(draw: Draw, args: argparse.Namespace) -> bool:
    wanted = {name: getattr(args, name) for name in FILTERS} | {"number": args.only}
    if args.eager and draw.interface == "compile":
        return False
    return all(values is None or getattr(draw, name) in values for name, values in wanted.items())


@contextmanager
def _set_up(
    draw: Draw, args: argparse.Namespace, left_out: Sequence[str] = ()
) -> Iterator[tuple[Case, Settings]]:
    settings = settings_of(args.device, draw.dtype, draw.threads)
    torch.compiler.reset()  # Or each case would first fail the guards of those before.
    torch.manual_seed(args.seed + draw.number)
    with threads_of(settings):
        case = case_of(draw, settings)
        contenders = [c for c in case.contenders if c.name not in left_out]
        yield replace(case, contenders=contenders), settings


def _fill_cache(draws: Sequence[Draw], args: argparse.Namespace) -> None:
    for draw in filter(is_compiled, draws):
        with _set_up(draw, args) as (case, _), torch.set_grad_enabled(case.needs_grad):
            for contender in case.contenders:
                if contender.name in COMPILED:
                    with suppress(InductorError):  # which the sweep reports
                        contender.prepare().call()
        print(f"Compiled case {draw.number}", flush=True)


def _measure(draw: Draw, args: argparse.Namespace) -> report.Outcome:
    def without(left_out: Sequence[str]) -> report.Outcome:
        with _set_up(draw, args, left_out) as (case, settings):
            return report.Outcome(draw, measure_briefly(case, settings, args.rounds))

    try:
        return without(COMPILED if args.eager else ())
    except InductorError as error:
        print(f"Case {draw.number} runs without Inductor: {str(error).splitlines()[0]}")
    return without(["inductor"])


def _sweep(draws: Sequence[Draw], args: argparse.Namespace) -> None:
    title, start = machine.describe(args.device), time.perf_counter()
    print(title, flush=True)
    path = args.out / f"sweep-{args.seed}.json"
    outcomes: list[report.Outcome] = []
    wrong: list[str] = []
    for draw in draws:
        line = " ".join(report.describe(draw))
        try:
            outcomes.append(_measure(draw, args))
            line += f": {outcomes[-1].ratio:.2f}x {outcomes[-1].peer.name}"
        except WrongResult as error:
            line += f": {error}"
            wrong.append(line)
        print(f"{time.perf_counter() - start:4.0f} s  {line}", flush=True)
        record = {"machine": title, "arguments": vars(args), "wrong": wrong} | _figures(outcomes)
        path.write_text(json.dumps(record, default=str))
    print("\n" + report.cases_table(outcomes))
    print("\n" + report.groups_table(report.groups(outcomes)))
    print(f"\nWrote {path}")
    if wrong:
        raise SystemExit("\n".join(["Wrong results, which were not timed:", *wrong]))


def _figures(outcomes: Sequence[report.Outcome]) -> dict[str, Any]:
    cases = [
        outcome.draw._asdict()
        | {"ratio": outcome.ratio, "measurements": [vars(m) for m in outcome.measurements]}
        for outcome in outcomes
    ]
    return {"cases": cases, "groups": [asdict(group) for group in report.groups(outcomes)]}
