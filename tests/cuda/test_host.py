"""The CUDA kernels' own source, run on the host under AddressSanitizer and UBSan."""

import random
import re
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from functools import partial

import pytest
import torch

from marlx._ops.extension import native
from tests.cuda import checks
from tests.cuda.cases import PRECISIONS, SHARING, Mlp, Rnn, random_case
from tests.cuda.host_build import ROOT
from tests.cuda.host_worker import SCHEDULES, Machine
from tests.cuda.plan_cases import (
    A100,
    EACH_LAUNCH,
    GPU_CASES,
    H100,
    NOT_ON_AN_H100,
    PLANNED,
    TINY,
    TINY_CLUSTER,
)

MLP = Mlp(rows=13, sizes=(6, 37, 12, 5), norms=(1,))
LSTM = Rnn(cell="lstm", rows=4, steps=6, hidden=18)
GRU = replace(LSTM, cell="gru")
each_family = pytest.mark.parametrize("case", [MLP, LSTM, GRU], ids=["mlp", "lstm", "gru"])


@pytest.mark.parametrize("name", PLANNED)
def test_each_plan_in_each_order(host, name):
    case, machine, plans = PLANNED[name]
    for schedule in SCHEDULES[:2]:
        assert plans <= host.run(case, machine, schedule)


def plans_and_precisions():
    """All of them, but CI takes each plan with one precision, in turn."""
    others = list(PRECISIONS)[1:]
    for i, name in enumerate(PLANNED):
        for j, precision in enumerate(others):
            marks = [] if i % len(others) == j else [pytest.mark.slow]
            yield pytest.param(name, precision, marks=marks)


@pytest.mark.parametrize(("name", "precision"), list(plans_and_precisions()))
def test_each_plan_in_each_precision(host, name, precision):
    case, machine, _ = PLANNED[name]
    case = replace(case, **PRECISIONS[precision])
    host.run(case, machine, "shuffled", tf32=case.tf32)


@pytest.mark.parametrize(
    ("machine", "plans"),
    [
        (H100, {"chain cluster", "on chip alone", "on chip cluster", "wide grid"}),
        (A100, {"chain grid", "on chip alone", "wide grid"}),
    ],
    ids=["H100", "A100"],
)
def test_the_device_check_meets_each_barrier(host, machine, plans):
    check = partial(checks.passes_the_device_check, torch.bfloat16)
    assert plans <= host.run(check, machine, "shuffled")


@pytest.mark.parametrize("kind", ["sync_block", "wait_for_cluster", "sync_grid"])
def test_the_device_check_finds_a_barrier_that_does_not_hold(host, kind):
    barrier = barriers(kind)[0]
    check = partial(checks.passes_the_device_check, torch.bfloat16)
    with pytest.raises(AssertionError, match="its kernels got"):
        host.run(check, H100, "descending", removed_barrier=barrier)


def test_the_cases_for_a_gpu_reach_each_plan_on_an_h100(host):
    reached = {
        name: host.run(partial(checks.results, case), H100, "never")
        for name, case in GPU_CASES.items()
    }
    for name, plans in EACH_LAUNCH.items():
        assert plans <= reached[name]
    wanted = set().union(*(planned.plans for planned in PLANNED.values())) - NOT_ON_AN_H100
    assert wanted <= set().union(*reached.values())


@each_family
@pytest.mark.parametrize("sharing", SHARING)
@pytest.mark.parametrize(
    "options",
    [{}, {"masked": True}, {"strided": True, "bias": False}, {"ensembles": 2, "masked": True}],
    ids=["plain", "masked", "strided", "ensemble"],
)
def test_teams(host, case, sharing, options):
    host.run(replace(case, sharing=sharing, **options), TINY_CLUSTER, "shuffled")


@pytest.mark.parametrize("name", native.ACTIVATIONS)
def test_activations(host, name):
    host.run(replace(MLP, activations=(name,)), TINY, "shuffled")


def test_deepest_chain_with_every_parameter(host):
    host.run(replace(MLP, sizes=(9, 12, 20) * 3, norms=tuple(range(8))), TINY_CLUSTER, "shuffled")


@pytest.mark.parametrize("case", [LSTM, GRU], ids=["lstm", "gru"])
@pytest.mark.parametrize("state", ["none", "first", "stored"])
@pytest.mark.parametrize(("steps", "resets"), [(1, 0.5), (4, 0), (9, 0.3), (5, 1)])
def test_states_and_resets(host, case, state, steps, resets):
    case = replace(case, state=state, steps=steps, resets=resets, masked=steps == 9)
    host.run(case, TINY_CLUSTER, "shuffled")


@each_family
def test_each_gradient_alone(host, case):
    tensors = case.build()[1]
    for wanted in (index for index, tensor in enumerate(tensors) if tensor is not None):
        frozen = tuple(set(range(len(tensors))) - {wanted})
        host.run(replace(case, frozen=frozen), TINY, "shuffled")


@pytest.mark.parametrize("name", ["mlp, sliced gradients", "mlp, cluster", "lstm, cluster"])
def test_bits_do_not_depend_on_the_order(host, tmp_path, name):
    case, machine, _ = PLANNED[name]
    for schedule in SCHEDULES:
        host.run(partial(checks.repeats_bits, case, tmp_path / "first.pt"), machine, schedule)


@each_family
def test_offsets_beyond_32_bits(host, tmp_path, case):
    host.run(partial(checks.reads_far_apart, case, tmp_path / "sparse"), TINY, "shuffled")


def test_the_largest_width(host):
    host.run(checks.refuses_a_huge_width, TINY, "shuffled")


def barriers(kind="sync_block|wait_for_cluster|sync_grid"):
    """Every such barrier in the kernels, as "file:line"."""
    return [
        f"{path.name}:{number}"
        for path in sorted((ROOT / "csrc/cuda").iterdir())
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if re.search(rf"({kind})\(\);", line)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("barrier", barriers())
def test_removing_any_barrier_fails_a_case(host, barrier):
    kernel = {"scan_wide.h": "wide", "scan_on_chip.h": "on chip"}.get(barrier.split(":")[0])
    names = [
        name
        for name, (_, _, plans) in PLANNED.items()
        if (any(kernel in plan for plan in plans) if kernel else name.startswith("mlp"))
    ]
    with pytest.raises((AssertionError, BrokenProcessPool)):
        for case, machine, _ in map(PLANNED.get, names):
            for schedule in SCHEDULES[:2]:
                host.run(case, machine, schedule, removed_barrier=barrier)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(300))
def test_random_cases(host, seed):
    generator = random.Random(seed)
    case = random_case(generator)
    machine = generator.choice([H100, A100, TINY, TINY_CLUSTER, Machine(4, 99, 4)])
    host.run(case, machine, generator.choice(SCHEDULES), tf32=case.tf32)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mlp", "recurrent"])
def test_what_the_cpu_kernels_are_held_to(host, family):
    """Their oracle is torch's own modules, and they cover NaN, infinity and saturation."""
    path = str(ROOT / f"tests/ops/test_{family}_kernels.py")
    large = "2000_steps"
    cpu_only = "thread_count or cancellation or only_a_norm or norms_on_the_input"
    chosen = f"not ({large} or {cpu_only})"
    host.run(partial(checks.passes, path, "-k", chosen), TINY_CLUSTER, "shuffled")
