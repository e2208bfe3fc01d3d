import json
from collections import Counter

import pytest
import torch
from torch._inductor.exc import InductorError

from benchmarks import networks
from benchmarks.__main__ import main
from benchmarks.case import Role, settings_of
from benchmarks.harness import Measurement, check
from benchmarks.problems import mlp, recurrent
from benchmarks.problems.activations import ACTIVATIONS
from benchmarks.problems.cells import CELLS, packed
from benchmarks.problems.layout import Sharing
from benchmarks.sweep import drawing, report
from benchmarks.sweep.contenders import COMPILED, case_of
from benchmarks.sweep.draws import Draw
from benchmarks.timing import race

INTERFACES = [("mlp", name) for name in drawing.MLP_INTERFACES]
INTERFACES += [(cell, name) for cell in CELLS for name in drawing.RECURRENT_INTERFACES]


def small(family, interface, sharing=Sharing.OWN, dtype="float32", activation="tanh", **changes):
    if family == "mlp":
        shape = mlp.Shape(3, 5, 7, 9, 2)
    else:
        shape, activation = recurrent.Shape(3, 20, 4, 7, 9), None
    shape = shape._replace(**changes)
    return Draw(0, family, interface, sharing, activation, dtype, 1, True, shape)


def assert_all_agree(draw, device):
    settings = settings_of(device, draw.dtype, draw.threads)
    case = case_of(draw, settings)
    assert [c.role for c in case.contenders].count(Role.OURS) == 1 < len(case.contenders)
    for name, _, prepare in case.contenders:
        if name not in COMPILED:
            with torch.set_grad_enabled(case.needs_grad):
                check(name, prepare(), settings)


@pytest.mark.parametrize(("family", "interface"), INTERFACES)
def test_every_sharing_mode_agrees_with_the_reference(family, interface, device):
    for sharing in Sharing:
        if not (interface == "stack" and sharing.shared):
            assert_all_agree(small(family, interface, sharing), device)
            acting = {} if family == "mlp" else {"steps": 1}
            draw = small(family, interface, sharing, **acting)._replace(backward=False)
            assert_all_agree(draw, device)
    assert_all_agree(small(family, interface, Sharing.CENTRALIZED, agents=1), device)


@pytest.mark.parametrize(("family", "interface"), INTERFACES)
def test_every_dtype_agrees_with_the_reference(family, interface, device):
    for dtype in drawing.LOSS_DTYPES if interface in ("sac", "ppo") else drawing.DTYPES:
        for sharing in Sharing if dtype == "autocast" else [Sharing.OWN]:
            if not (interface == "stack" and sharing.shared):
                assert_all_agree(small(family, interface, sharing, dtype), device)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation_agrees_with_the_reference(activation, device):
    for interface in ("drop-in", "vmap"):
        draw = small("mlp", interface, activation=activation)
        assert_all_agree(draw, device)
        assert_all_agree(draw._replace(backward=False), device)


@pytest.mark.parametrize("sharing", Sharing)
@pytest.mark.parametrize("cell", CELLS.values(), ids=CELLS)
def test_the_recurrent_reference_is_what_torchs_cells_give(cell, sharing):
    settings = settings_of(torch.device("cpu"), "float64", 1)
    problem = recurrent.Problem(cell, recurrent.Shape(3, 30, 6, 4, 5), settings, sharing)
    assert problem.is_init[:, 1:].any()
    members = [cell.torch_cell(problem.width, 5).double() for _ in range(problem.sets)]
    for index, member in enumerate(members):
        networks.load(member, [weight[index] for weight in problem.weights])
    output = torch.empty(30, 6, 3, 5, dtype=torch.float64)
    for agent in range(3):
        x = problem.x.flatten(2) if sharing.centralized else problem.x[:, :, agent]
        state = [x.new_zeros(30, 5)] * cell.states
        for step in range(6):
            state = [part.masked_fill(problem.is_init[:, step], 0) for part in state]
            state = members[agent % problem.sets](x[:, step], packed(state))
            state = state if cell.states > 1 else [state]
            output[:, step, agent] = state[0]
    reference = problem.reference(True)
    output.backward(reference.grad_output)
    gradients = networks.stacked([[p.grad for p in networks.sorted_parameters(m)] for m in members])
    torch.testing.assert_close([reference.output, *reference.gradients], [output, *gradients])


def test_the_draws_follow_the_seed_and_cover_the_ranges():
    draws = drawing.draw_cases(3000, 1)
    assert draws[:50] == drawing.draw_cases(50, 1) != drawing.draw_cases(50, 2)
    assert {(d.family, d.interface) for d in draws} == set(INTERFACES)
    assert {d.activation for d in draws} == {*ACTIVATIONS, None}
    assert Counter(d.dtype for d in draws).most_common()[0][0] == "float32"
    ranges = {"agents": (1, 512), "rows": (1, 65_536), "hidden": (8, 1024), "steps": (1, 1000)}
    for size, (low, high) in ranges.items():
        sizes = [getattr(d.shape, size, low) for d in draws]
        assert min(sizes) == low and 0.9 * high < max(sizes) <= high


def test_a_race_drops_only_the_plainly_slower_peers(monkeypatch):
    monkeypatch.setattr("benchmarks.timing._seconds_per_call", lambda call, *_: call())
    peers = {"fast": [1] * 3, "close": [1.9] * 3, "slow": [2.1] * 3, "disturbed": [5, 0.8, 0.8]}
    seconds = {"ours": [9] * 3} | peers
    calls = {name: iter(rounds).__next__ for name, rounds in seconds.items()}
    samples = race(calls, peers, 3, settings_of(torch.device("cpu"), "float32", 1))
    assert samples == seconds | {"slow": [2.1] * 2}


def test_the_report_takes_the_fastest_peer_and_puts_the_worst_first():
    def outcome(number, family, *seconds):
        roles = (Role.OURS, Role.PEER, Role.PEER)
        times = [Measurement("", r, s, [s], 0, 0, 0) for r, s in zip(roles, seconds, strict=True)]
        return report.Outcome(small(family, "nn")._replace(number=number), times)

    outcomes = [outcome(0, "mlp", 1, 8, 9), outcome(1, "mlp", 2, 3, 1), outcome(2, "gru", 1, 2, 2)]
    everything, mlps, rnns = report.groups(outcomes)[:3]
    assert everything == report.Group("all", 3, pytest.approx(2), 2 / 3, 1, 0.5, 1)
    assert (mlps.name, mlps.cases, rnns.name, rnns.cases) == ("MLP", 2, "RNN", 1)
    ratios = [line.split()[0] for line in report.cases_table(outcomes).splitlines()[1:]]
    assert ratios == ["0.50x", "2.00x", "8.00x"]


def test_a_sweep_reruns_chosen_cases_and_writes_them(tmp_path, capsys):
    eager = [draw for draw in drawing.draw_cases(100, 3) if draw.interface == "nn"]
    first, second = sorted(d.number for d in sorted(eager, key=Draw.estimate)[:2])
    main(f"sweep --seed 3 --only {first} {second} --eager --rounds 1 --out {tmp_path}".split())
    record = json.loads((tmp_path / "sweep-3.json").read_text())
    assert [case["number"] for case in record["cases"]] == [first, second]
    assert record["groups"][0]["worst"] == min(case["ratio"] for case in record["cases"])
    assert "geometric mean" in capsys.readouterr().out


def test_a_sweep_goes_on_where_inductor_fails_to_compile(tmp_path, monkeypatch, capsys):
    def broken(function):
        raise InductorError(RuntimeError("no code"), None)

    monkeypatch.setattr("benchmarks.sweep.contenders.inductor", broken)
    monkeypatch.setattr("benchmarks.sweep.command.draw_cases", lambda *_: [small("mlp", "nn")])
    main(f"sweep --rounds 1 --out {tmp_path}".split())
    (case,) = json.loads((tmp_path / "sweep-0.json").read_text())["cases"]
    names = [measurement["name"] for measurement in case["measurements"]]
    assert names == ["marlx", "baddbmm", "transposed", "torchrl"]
    assert "runs without Inductor: RuntimeError: no code" in capsys.readouterr().out
