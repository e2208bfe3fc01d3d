"""The sweep's ratios: case by case, and summed up."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

from benchmarks.case import Role
from benchmarks.harness import Measurement
from benchmarks.report import table
from benchmarks.sweep.draws import Draw
from benchmarks.timing import spread

CLEAR_WIN, PAR = 1.3, 0.95
FACETS = ("interface", "dtype", "sharing", "threads", "task", "activation")


@dataclass
class Outcome:
    draw: Draw
    measurements: list[Measurement]  # Ours first.

    @property
    def peer(self) -> Measurement:
        return min((m for m in self.measurements if m.role is Role.PEER), key=lambda m: m.seconds)

    @property
    def ratio(self) -> float:
        return self.peer.seconds / self.measurements[0].seconds

    @property
    def spread(self) -> float:
        return spread(self.measurements[0].samples, self.peer.samples)


@dataclass
class Group:
    name: str
    cases: int
    geometric_mean: float
    share_of_clear_wins: float
    below_par: int
    worst: float
    worst_case: int


def groups(outcomes: Sequence[Outcome]) -> list[Group]:
    """All cases, then the MLPs and the RNNs, then each of those by every facet."""
    members: dict[tuple[Any, ...], list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        kind = "MLP" if outcome.draw.family == "mlp" else "RNN"
        members[-2, "all"].append(outcome)
        members[-1, kind].append(outcome)
        for order, facet in enumerate(FACETS):
            if (value := getattr(outcome.draw, facet)) is not None:
                members[order, f"{kind}, {facet} {value}"].append(outcome)
    return [_group(name, members[order, name]) for order, name in sorted(members)]


def _group(name: str, outcomes: Sequence[Outcome]) -> Group:
    ratios = [outcome.ratio for outcome in outcomes]
    worst = min(outcomes, key=lambda outcome: outcome.ratio)
    wins = sum(ratio > CLEAR_WIN for ratio in ratios) / len(ratios)
    losses = sum(ratio < PAR for ratio in ratios)
    return Group(
        name, len(ratios), geometric_mean(ratios), wins, losses, worst.ratio, worst.draw.number
    )


def describe(draw: Draw) -> list[str]:
    facts = [draw.number, draw.family, draw.interface, "x".join(map(str, draw.shape)), draw.sharing]
    return [str(f) for f in (*facts, draw.activation or "-", draw.dtype, draw.threads, draw.task)]


def cases_table(outcomes: Sequence[Outcome]) -> str:
    """The worst ratio first."""
    facts = ["case", "family", "interface", "shape", "sharing", "activation", "dtype", "threads"]
    rows = [["ratio", *facts, "task", "µs", "GFLOP/s", "fastest peer", "its µs", "spread"]]
    for outcome in sorted(outcomes, key=lambda outcome: outcome.ratio):
        draw, seconds, peer = outcome.draw, outcome.measurements[0].seconds, outcome.peer
        rate = f"{draw.total_flops / seconds / 1e9:,.1f}" if draw.total_flops else "-"
        ours = [f"{outcome.ratio:.2f}x", *describe(draw), f"{seconds * 1e6:,.1f}", rate]
        rows.append([*ours, peer.name, f"{peer.seconds * 1e6:,.1f}", f"{outcome.spread:.0%}"])
    return table(rows, left={2, 3, 4, 5, 6, 7, 9, 12})


def groups_table(groups: Sequence[Group]) -> str:
    rows = [
        ["", "cases", "geometric mean", f"above {CLEAR_WIN}x", f"below {PAR}x", "worst", "case"]
    ]
    for g in groups:
        shares = [f"{g.geometric_mean:.2f}x", f"{g.share_of_clear_wins:.0%}", str(g.below_par)]
        rows.append([g.name, str(g.cases), *shares, f"{g.worst:.2f}x", str(g.worst_case)])
    return table(rows, left={0})
