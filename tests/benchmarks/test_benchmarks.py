import json
import os
import random
import subprocess
import sys
import threading
from itertools import product
from unittest.mock import Mock

import pytest
import torch

from benchmarks import suites
from benchmarks.__main__ import main
from benchmarks.case import Case, Contender, Role, Run, Settings, settings_of
from benchmarks.cores import own_core
from benchmarks.harness import Measurement, Result, WrongResult, check, measure
from benchmarks.memory import peak_bytes
from benchmarks.summary import summarize
from benchmarks.sweep.contenders import COMPILED


@pytest.fixture
def settings(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return Settings(device, torch.float32, torch.get_num_threads())


@pytest.fixture
def avx2_processor(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})


@pytest.mark.parametrize(
    ("suite", "shape"),
    [
        ("mlp", "3x5x7x9x2"),
        ("lstm", "3x5x1x7x9"),
        ("lstm", "2x20x6x7x9"),
        ("gru", "3x5x1x7x9"),
        ("gru", "2x20x6x7x9"),
        ("update", "3x5x7x9x2"),
        ("convnet", "3x5x2x9x4x3x1"),
        ("stack", "3x5x7x9x2"),
        ("compile", "3x5x7x9x2"),
        ("teams", "3x5x4x7x9"),
        *product(["threads", "scaling", "bfloat16", "denormals"], ["3x5x1x7x9", "2x5x3x7x9"]),
    ],
)
def test_every_contender_agrees_with_the_reference(suite, shape, settings, compilations):
    module = suites.load(suite)
    for case in module.cases(suites.parse_shape(shape, type(module.SHAPES[0])), settings):
        for name, _, prepare in case.contenders:
            # JAX starts threads, which later tests would fork: it runs in the slow test.
            if name not in {*COMPILED, "torchrl+compile", "jax"}:
                with torch.set_grad_enabled(case.needs_grad):
                    error, _ = check(name, prepare(), settings)
                assert error < (0.1 if suite == "bfloat16" else 1e-4)


@pytest.mark.parametrize("suite", ["mlp", "gru"])
def test_half_precision_meets_torch_in_both_layouts(suite, device):
    module, half = suites.load(suite), settings_of(device, "bfloat16", 1)
    _, case = module.cases(type(module.SHAPES[0])(3, 5, 4, 7, 9), half)
    prepares = {name: prepare for name, role, prepare in case.contenders if role is Role.PEER}
    for name in ("baddbmm", "transposed"):
        assert check(name, prepares[name](), half)[0] < 0.1


@pytest.mark.parametrize("suite", suites.names())
def test_random_shapes_follow_the_seed(suite):
    def draw(seed):
        generator = random.Random(seed)
        return [suites.load(suite).random_shape(generator) for _ in range(200)]

    assert draw(1) == draw(1) != draw(2)
    assert min(map(min, draw(1))) >= 1


def test_a_run_writes_its_figures_and_a_plot(tmp_path, capsys):
    main(f"mlp --shapes 2x3x4x8x2 --peers baddbmm --rounds 2 --out {tmp_path}".split())
    record = json.loads((tmp_path / "mlp.json").read_text())
    assert [result["task"] for result in record["results"]] == ["forward", "forward+backward"]
    forward = record["results"][0]
    assert forward["flops"] == 2 * 2 * 3 * (4 * 8 + 8 * 8 + 8 * 2)
    assert [m["name"] for m in forward["measurements"]] == ["marlx.nn", "marlx.torchrl", "baddbmm"]
    assert all(len(m["samples"]) == 2 and m["peak_bytes"] for m in forward["measurements"])
    assert (tmp_path / "mlp.png").read_bytes().startswith(b"\x89PNG")
    assert "geometric mean" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("conv", "expected a suite from"),
        ("mlp --shapes 4x1", "agents x rows x inputs x hidden x outputs"),
        ("mlp --shapes 4x0x1x1x1", "positive sizes"),
        ("mlp --rounds 0", "expected a positive number"),
        ("sweep --random 5 --only 5", "expected cases from 0 to 4"),
        ("sweep --interface compile --eager", "passes the filters"),
        ("mlp --tf32", "--tf32 needs --device cuda"),
        ("mlp --device gpu", "--device: expected one of"),
        ("sweep --device cuda:99", "--device: expected one of"),
        (f"sweep --seed {2**64}", "--seed: expected a number that fits"),
        ("sweep --cpu-target avx512", "expected a target that this processor has"),
        ("mlp --shapes 2x3x4x8x2 --peers forward", "--peers: expected some of"),
        ("mlp --shapes 2x3x4x8x2 --tasks baddbmm", "--tasks: expected some of"),
        (f"mlp --shapes 2x3x4x8x2 --out {os.devnull}", "--out: expected a directory"),
        (f"sweep --random 1 --out {os.devnull}", "--out: expected a directory"),
        ("mlp update --shapes 2x3x4x8x2 --dtype autocast", "does not run under autocast"),
        ("convnet --shapes 2x1x3x28x4x5x2", "a side of at least 29"),
        ("picture missing.json", "expected the JSON file"),
        (f"picture {os.devnull}", "expected the JSON file"),
    ],
)
@pytest.mark.usefixtures("avx2_processor")
def test_bad_arguments_are_named_before_anything_runs(arguments, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(arguments.split())
    printed = capsys.readouterr()
    assert message in f"{printed.err} {stop.value}"
    assert not printed.out


@pytest.mark.parametrize(
    "wrong",
    [torch.full((3,), 1.001), torch.full((3,), torch.nan), torch.ones(1), torch.ones(3).half()],
)
def test_a_wrong_result_stops_the_run(wrong, settings):
    run = Run(lambda: [wrong], [torch.ones(3, dtype=torch.float64)])
    case = Case("forward", [Contender("sloppy", Role.PEER, lambda: run)], needs_grad=False)
    with pytest.raises(WrongResult, match="sloppy: result 0"):
        measure(case, settings, rounds=1)


def test_the_command_names_the_case_with_a_wrong_result(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.harness.TOLERANCES", {torch.float32: 0})
    with pytest.raises(SystemExit, match=r"mlp 2x3x4x8x2 forward: marlx\.nn: result 0"):
        main(f"mlp --shapes 2x3x4x8x2 --peers --out {tmp_path}".split())


def test_a_contender_runs_on_its_own_thread_count(settings):
    seen = {1: set(), 3: set()}

    def contender(threads):
        def call():
            seen[threads].add(torch.get_num_threads())
            return []

        run = Run(call, [], settings=settings._replace(threads=threads))
        return Contender(str(threads), Role.OURS, lambda: run)

    measure(Case("forward", [contender(1), contender(3)], needs_grad=False), settings, rounds=2)
    assert seen == {1: {1}, 3: {3}}
    assert torch.get_num_threads() == settings.threads


@pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs Linux, 2 cores"
)
def test_the_caller_has_its_own_core_for_a_while():
    cores, done = os.sched_getaffinity(0), threading.Event()
    other = threading.Thread(target=done.wait, daemon=True)
    other.start()
    with own_core(Settings(torch.device("cpu"), torch.float32, threads=2)):
        ours, theirs = os.sched_getaffinity(0), os.sched_getaffinity(other.native_id)
    assert (len(ours), ours & theirs, ours | theirs) == (1, set(), cores)
    assert os.sched_getaffinity(0) == os.sched_getaffinity(other.native_id) == cores
    done.set()


def test_a_gradient_through_a_kink_may_be_off_in_a_few_places_only(settings):
    expected = torch.ones(10_000, dtype=torch.float64)
    few = expected.float().index_fill(0, torch.tensor([0]), 1.5)
    check("few", Run(lambda: [few], [expected], kinked_from=0), settings)
    for wrong, kinked_from in ((few, 1), (1.02 * expected.float(), 0)):
        with pytest.raises(WrongResult):
            check("wrong", Run(lambda wrong=wrong: [wrong], [expected], kinked_from), settings)


@pytest.mark.usefixtures("avx2_processor")
def test_a_forced_target_reaches_both_sides_of_a_fresh_process(monkeypatch):
    monkeypatch.delenv("MARLX_CPU_TARGET", raising=False)
    run = Mock(return_value=Mock(returncode=3))
    monkeypatch.setattr(subprocess, "run", run)
    with pytest.raises(SystemExit, match="3"):
        main(["sweep", "--cpu-target", "avx2"])
    assert run.call_args.args[0][1:] == ["-m", "benchmarks", "sweep", "--cpu-target", "avx2"]
    env = run.call_args.kwargs["env"]
    assert env["MARLX_CPU_TARGET"] == env["ATEN_CPU_CAPABILITY"] == "avx2"
    assert env["MKL_ENABLE_INSTRUCTIONS"] == env["ONEDNN_MAX_CPU_ISA"] == "AVX2"
    assert env["TORCHINDUCTOR_CACHE_DIR"].endswith("avx2")


def test_the_picture_needs_both_suites(tmp_path, capsys):
    for suite in ("mlp", "lstm"):
        times = [{"name": "marlx.nn", "seconds": 1}, {"name": "baddbmm", "seconds": 2}]
        result = {"suite": suite, "shape": "4x60x1x18x128", "task": "forward+backward"}
        record = {"results": [result | {"measurements": times}]}
        (tmp_path / f"{suite}.json").write_text(json.dumps(record))
    main(f"picture {tmp_path}/mlp.json {tmp_path}/lstm.json --to {tmp_path}/speed.svg".split())
    assert "4 x 60 x 1, 128" in (tmp_path / "speed.svg").read_text()
    with pytest.raises(SystemExit):
        main(f"picture {tmp_path}/mlp.json --to {tmp_path}/speed.svg".split())
    assert "results of the lstm suite" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(f"picture {tmp_path}/mlp.json {tmp_path}/lstm.json --to {tmp_path}/a.doc".split())
    assert "--to: expected" in capsys.readouterr().err


def test_peak_memory_counts_what_is_alive_at_once(device):
    def call():
        for _ in range(3):
            torch.empty(1024, device=device).neg()

    assert peak_bytes(call, device) == 2 * 4096


def test_the_fastest_peer_is_chosen_per_shape_among_equals():
    def result(shape, *seconds):
        roles = {"ours": Role.OURS, "a": Role.PEER, "b": Role.PEER, "easy": Role.OTHER}
        measured = [
            Measurement(*c, s, [s], 0, 0, 0) for c, s in zip(roles.items(), seconds, strict=True)
        ]
        return Result("suite", shape, "forward", None, measured)

    summaries = summarize([result("small", 1, 2, 5, 0.5), result("large", 2, 50, 16, 1)])
    fastest = next(s for s in summaries if (s.task, s.peer) == ("forward", "fastest peer"))
    assert fastest.geometric_mean == pytest.approx(4)
    assert (fastest.worst, fastest.worst_case) == (2, "small forward")


@pytest.mark.slow
def test_the_command_runs_with_every_peer(tmp_path):
    arguments = f"-m benchmarks mlp lstm gru compile --shapes 2x3x4x8x2 --rounds 1 --out {tmp_path}"
    done = subprocess.run([sys.executable, *arguments.split()], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "fastest peer" in done.stdout
