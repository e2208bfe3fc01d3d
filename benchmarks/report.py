"""The printed tables."""

from collections.abc import Sequence

from benchmarks.case import Role
from benchmarks.harness import Result
from benchmarks.summary import Summary


def result_table(result: Result, fma_peak: float) -> str:
    """A row per contender; the last columns give its time as a multiple of each of ours."""
    ours = [m for m in result.measurements if m.role is Role.OURS]
    title = f"{result.suite} {result.shape} {result.task}"
    rows = [
        [
            title,
            "µs",
            "GFLOP/s",
            "of peak",
            "KiB",
            "error",
            "first s",
            *(f"/ {m.name}" for m in ours),
        ]
    ]
    for m in result.measurements:
        rate = result.flops and result.flops / m.seconds
        rows.append(
            [
                f"  {m.name}",
                f"{m.seconds * 1e6:,.1f}",
                f"{rate / 1e9:,.1f}" if rate else "-",
                f"{rate / fma_peak:.0%}" if rate else "-",
                f"{m.peak_bytes / 1024:,.1f}" if m.peak_bytes else "-",
                f"{m.error:.0e}",
                f"{m.first_call_seconds:.1f}",
                *(f"{m.seconds / our.seconds:.2f}" for our in ours),
            ]
        )
    return table(rows, left={0})


def summary_table(summaries: Sequence[Summary]) -> str:
    rows = [
        ["suite", "ours", "task", "against", "geometric mean", "lowest", "at", "highest", "memory"]
    ]
    rows += [
        [
            s.suite,
            s.ours,
            s.task,
            s.peer,
            f"{s.geometric_mean:.2f}x",
            f"{s.worst:.2f}x",
            s.worst_case,
            f"{s.best:.2f}x",
            "{:.2f} to {:.2f}x".format(*s.memory) if s.memory else "-",
        ]
        for s in summaries
    ]
    return table(rows, left={0, 1, 2, 3, 6})


def table(rows: list[list[str]], left: set[int]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(widths[i]) if i in left else cell.rjust(widths[i])
            for i, cell in enumerate(row)
        ).rstrip()
        for row in rows
    )
