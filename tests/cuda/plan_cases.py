"""For each plan, a small case and a machine on which the planner chooses it."""

from typing import NamedTuple

from tests.cuda.cases import Case, Mlp, Rnn
from tests.cuda.host_worker import Machine

H100 = Machine(132, 227, 8)
A100 = Machine(108, 163, 1)
# On these, small shapes are planned as large ones are on a real GPU.
TINY = Machine(1, 48, 1)
TINY_CLUSTER = Machine(2, 48, 2)


class Planned(NamedTuple):
    case: Case
    machine: Machine
    plans: set[str]  # as host/plans.cpp names them; reached in float32


def _for_each_cell(name, machine, plans, **shape):
    return {
        f"{cell}, {name}": Planned(Rnn(cell=cell, **shape), machine, plans)
        for cell in ("lstm", "gru")
    }


PLANNED = {
    "mlp, small tiles": Planned(
        Mlp(rows=35, sizes=(18, 33, 40, 5)), TINY, {"chain alone", "chain 32x32", "gradient 32x32"}
    ),
    "mlp, large tiles": Planned(
        Mlp(rows=123, sizes=(19, 120, 232, 4)), TINY, {"chain 64x128", "gradient 64x128"}
    ),
    "mlp, cluster": Planned(
        Mlp(rows=7, sizes=(18, 70, 40, 5), norms=(0, 2), masked=True),
        H100,
        {"chain cluster", "chain gather"},
    ),
    "mlp, stepwise": Planned(
        Mlp(rows=2, sizes=(520, 200, 5), norms=(0,)),
        A100._replace(cooperative=False),
        {"chain stepwise"},
    ),
    "mlp, grid": Planned(Mlp(rows=16, sizes=(90, 130, 5), sharing="groups"), A100, {"chain grid"}),
    "mlp, sliced gradients": Planned(
        Mlp(rows=450, sizes=(8, 9, 3), sharing="groups"), A100, {"gradient slices"}
    ),
    **_for_each_cell(
        "one block", TINY, {"scan alone", "scan resident"}, rows=11, steps=6, hidden=20
    ),
    **_for_each_cell(
        "widest panel",
        Machine(1, 64, 1),
        {"scan 64 units"},
        rows=2,
        steps=5,
        hidden=40,
        state="stored",
    ),
    **_for_each_cell(
        "cluster",
        H100,
        {"scan cluster", "scan resident"},
        rows=3,
        steps=9,
        hidden=37,
        state="stored",
        masked=True,
    ),
    **_for_each_cell(
        "resident panels",
        Machine(1, 227, 1),
        {"scan resident", "scan several panels"},
        rows=1,
        steps=5,
        hidden=40,
    ),
    **_for_each_cell(
        "streamed",
        TINY_CLUSTER,
        {"scan streamed", "scan cluster", "scan several panels"},
        rows=2,
        steps=3,
        hidden=136,
        sharing="shared",
    ),
    **_for_each_cell(
        "stepwise",
        Machine(108, 48, 1, cooperative=False),
        {"scan stepwise", "scan split depth"},
        rows=1,
        steps=3,
        hidden=203,
        sharing="shared",
    ),
    **_for_each_cell(
        "grid",
        Machine(108, 64, 1),
        {"scan grid", "scan resident"},
        rows=4,
        steps=5,
        hidden=80,
        sharing="groups",
    ),
    **_for_each_cell("acting", TINY, {"scan several tiles"}, rows=90, steps=1, hidden=9),
}

# A real device plans most of those otherwise, and needs larger ones to reach every plan.
GPU_CASES = {name: planned.case for name, planned in PLANNED.items()} | {
    "mlp, many rows": Mlp(rows=3001, sizes=(18, 256, 256, 4)),
    "mlp, wide": Mlp(rows=2, sizes=(64, 2000, 1500, 4)),
    "lstm, many rows": Rnn(cell="lstm", rows=170, steps=5, hidden=140),
    "lstm, wide": Rnn(cell="lstm", rows=20, steps=3, hidden=700),
    "gru, many rows": Rnn(cell="gru", rows=3001, steps=2, hidden=128),
}
# For streams, threads and graphs: the kinds of launch that each makes on an H100.
EACH_LAUNCH = {
    "mlp, cluster": {"chain cluster"},
    "mlp, wide": {"chain grid"},
    "mlp, sliced gradients": {"chain alone", "gradient slices"},
    "gru, cluster": {"scan cluster"},
    "lstm, wide": {"scan grid", "scan stepwise"},
}
