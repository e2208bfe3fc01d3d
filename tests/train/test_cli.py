import json
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import marlx
from marlx.train import envs, errors, mappo, memory, networks
from marlx.train.cli import main
from marlx.train.errors import UsageError
from marlx.train.run import Run
from tests.train.command_line import error_line, skip_without_pettingzoo, train
from tests.train.tasks import column

pytestmark = pytest.mark.usefixtures("short_episodes_in_an_empty_directory")


def test_info_needs_neither_torchrl_nor_the_extra():
    program = (
        "import runpy, sys;"
        "sys.modules.update(torchrl=None, vmas=None, tqdm=None);"
        "runpy.run_module('marlx', run_name='__main__')"
    )
    lines = subprocess.check_output([sys.executable, "-c", program, "info"], text=True).splitlines()
    assert [line.split(":")[0] for line in lines] == list(marlx.info())
    assert f"version: {marlx.info()['version']}" in lines


@pytest.mark.filterwarnings("error::UserWarning", "error::FutureWarning")
@pytest.mark.parametrize(
    "flags",
    [
        "mappo --model lstm",
        "ippo --actions discrete --nets torchrl",
        "masac --env pettingzoo/simple_spread --env-arg max_cycles=3",
        "masac --model gru",
        "iql --model gru",
        "qmix --env pettingzoo/pistonball --env-arg max_cycles=2",
    ],
)
def test_a_run_can_be_resumed_and_evaluated(flags, capsys):
    skip_without_pettingzoo(flags)
    recipe, out = flags.split()[0], Path("deep/run")
    train(f"{flags} --agents 2 --out {out}")
    main(f"train {recipe} --out {out} --resume --frames 9".split())
    assert column(out, "frames") == [0, 8, 16]
    assert torch.tensor(column(out, "eval_return")).isfinite().all()
    assert (out / "curve.png").read_bytes().startswith(b"\x89PNG")
    run = json.loads((out / "config.json").read_text())
    assert (run["recipe"], run["agents"], run["frames"], run["hidden"]) == (recipe, 2, 9, 8)

    capsys.readouterr()
    main(f"eval {out} --episodes 3".split())
    title, figures = capsys.readouterr().out.splitlines()
    assert title == f"{recipe} on {run['env']} after 16 frames, 3 episodes"
    assert re.match(r"return: mean -?\d+\.\d+, ", figures)


def test_eval_plays_the_checkpoints_weights(capsys):
    pytest.importorskip("mpe2")
    train("mappo --out . --env pettingzoo/simple_tag --env-arg max_cycles=20")
    main(["eval", ".", "--seed", "4", "--episodes", "1"])
    means = re.findall(r"^return ?(.*): mean (\S+),", capsys.readouterr().out, re.MULTILINE)

    env = envs.make_env("pettingzoo/simple_tag", 1, seed=4, options={"max_cycles": 20})
    policy = networks.make_policy(env, hidden=8)
    policy.load_state_dict(torch.load("policy.pt", weights_only=True))
    with torch.no_grad():  # torchrl's default interaction is the deterministic one
        returns = env.rollout(20, policy)["next", "agents", "reward"][0].sum(0)
    assert returns.any()
    expected = {"": returns, "of adversary": returns[:3], "of agent": returns[3:]}
    assert means == [(name, f"{part.mean():.3f}") for name, part in expected.items()]


def test_a_policy_file_keeps_its_keys():
    policy = networks.make_policy(envs.make_env("vmas/balance", 1), model="gru")
    shapes = {name: list(weight.shape) for name, weight in policy.named_parameters()}
    assert shapes["module.0.module.0.gru.weight_ih_l0"] == [3, 384, 16]
    assert shapes["module.0.module.1.module.0.params.2.weight"] == [3, 4, 128]
    assert len(shapes) == 8


def test_each_run_gets_a_directory_and_the_seed_decides_it():
    for seed in (0, 0, 1):
        train(f"mappo --seed {seed}")
    first, again, other = (
        column(Path(f"runs/mappo-balance-{number}"), "eval_return") for number in (1, 2, 3)
    )
    assert first == again != other


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "{info,train,eval,plot}"),
        ("info --all", "unrecognized arguments: --all"),
        ("train", "{mappo,ippo,masac,maddpg,iql,qmix,vdn,apex}"),
        ("train dqn", "masac"),
        ("train mappo --model cnn", "one of mlp, lstm, gru, got 'cnn'"),
        ("train masac --epochs 2", "unrecognized arguments: --epochs"),
        ("train mappo --model gru --nets torchrl", "torchrl has no multi-agent gru"),
        ("train mappo --model gru --chunk-steps 7", "chunk_steps must divide steps (60), got 7"),
        ("train mappo --frames 0", "frames must be above 0, got 0"),
        ("train mappo --frames many", "--frames: invalid int value: 'many'"),
        ("train mappo --lr nan", "lr must be above 0, got nan"),
        ("train mappo --seed -1", "seed must be at least 0 and at most 4294967295, got -1"),
        ("train mappo --device tpu", "device must be one of cpu"),
        ("train mappo --seeds 3 --lr 0.1,0.2", "one for each seed (seeds is 3), got 2"),
        ("train mappo --logger mlflow", "one of none, tensorboard, wandb"),
        ("train mappo --env missing.py", "there is no file missing.py"),
        ("train mappo --workers 3 --n-envs 4", "workers must divide n_envs (4), got 3"),
        ("train iql --epsilon-end 0.9", "at most epsilon_start (0.8), got 0.9"),
        ("train mappo --resume", "add --out DIR"),
        ("train mappo --resume --out nowhere", "nowhere holds no run"),
        ("eval nowhere", "nowhere holds no run"),
        ("train mappo --env balance", "choose vmas/NAME or pettingzoo/NAME"),
        ("train mappo --env vmas/nope", "vmas/balance, vmas/ball_passage"),
        ("train mappo --agents 0", "agents must be above 0 and at most 10000, got 0"),
        ("train mappo --agents 1000000000", "at most 10000, got 1000000000"),
        ("train mappo --hidden 100000000", "hidden must be above 0 and at most 65536"),
        ("train mappo --steps 1000000000", "steps must be above 0 and at most 1000000"),
        ("train mappo --n-envs 1000000000", "n_envs must be above 0 and at most 1000000"),
        ("train mappo --workers 100000", "workers must be at least 0 and at most 1000"),
        ("train mappo --epochs 1000000000", "epochs must be above 0 and at most 1000000"),
        ("train iql --eval-episodes 1000000000", "eval_episodes must be above 0 and at most"),
        (f"train iql --frames {10**400}", "frames must be above 0 and at most 9223372036854775807"),
        (
            "train iql --buffer-gigabytes 1e308",
            "buffer_gigabytes must be above 0 and at most 1e+38",
        ),
        ("train mappo --env-arg max_steps=0", "max_steps must be a whole number above 0, got 0"),
        ("train mappo --agents 1", "vmas/balance refuses a team of 1"),
        ("train mappo --env-arg mass", "expected NAME=JSON"),
        ("train mappo --env-arg weight=3", "vmas/balance does not take {'weight': 3}"),
        ("train mappo --env vmas/give_way --agents 3", "vmas/give_way has a team of 2, got 3"),
        ("train vdn --env vmas/simple_tag", "these are opponents"),
        ("train iql --env-arg multidiscrete_actions=true", "or one discrete choice"),
        ("train mappo --env pettingzoo/nope", "pettingzoo/pistonball, "),
        ("train mappo --env pettingzoo/chess_v6", "is turn-based"),
        ("train mappo --env pettingzoo/simple --env-arg size=1", "refuses {'size': 1}"),
        ("train mappo --env pettingzoo/simple_tag --agents 2", "has a team of 4, got 2"),
        ("train mappo --env pettingzoo/simple_tag --share-params", "opponents the same weights"),
        ("train qmix --env pettingzoo/rps", "these are opponents"),
        ("train qmix --env pettingzoo/simple_tag", "opponents; choose from mappo, ippo, iql"),
        ("train masac --env pettingzoo/cooperative_pong", "discrete; choose from mappo, ippo, iql"),
        ("train ippo --env pettingzoo/cooperative_pong --actions continuous", "only discrete"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(command, message, capsys, monkeypatch):
    skip_without_pettingzoo(command)
    monkeypatch.setattr(Run, "__enter__", lambda _: pytest.fail("training began"))
    assert message in error_line(command, capsys)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("package", "flags", "extra"),
    [
        ("vmas", "mappo", "train"),
        ("tqdm", "mappo", "train"),
        ("matplotlib", "mappo", "train"),
        ("pettingzoo", "mappo --env pettingzoo/simple", "pettingzoo"),
        ("ray", "apex", "ray"),
    ],
)
def test_a_missing_extra_names_the_install_command(package, flags, extra, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, package, None)
    assert f'pip install ".[{extra}]"' in error_line(f"train {flags}", capsys)


@pytest.mark.parametrize(
    ("package", "flags"), [("ray", "apex"), ("pettingzoo", "mappo --env pettingzoo/simple")]
)
@pytest.mark.parametrize("minor", [14, 15])
def test_a_package_with_no_build_names_the_python_that_has_one(
    package, flags, minor, monkeypatch, capsys
):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.setattr(errors, "sys", SimpleNamespace(version_info=(3, minor, 0)))
    line = error_line(f"train {flags}", capsys)
    assert ("no build for Python 3.15: with Python 3.14, run pip" in line) == (minor == 15)


@pytest.mark.parametrize(
    ("flags", "part"),
    [
        ("mappo --hidden 20000", "the weights (hidden 20000, 3 agents)"),
        ("mappo --steps 1000000", "a batch (n_envs 200, steps 1000000)"),
        ("iql --minibatch-frames 100000000", "an update (minibatch_frames 100000000, hidden 128)"),
        ("mappo --eval-episodes 1000000 --hidden 2000", "the evaluation (eval_episodes 1000000)"),
        ("mappo --workers 200", "the processes (workers 200)"),
        (
            "masac --frames 100000000 --buffer-frames 100000000 --buffer-gigabytes 100",
            "the replay (buffer_frames 100000000, buffer_gigabytes 100)",
        ),
    ],
)
def test_sizes_that_cannot_fit_in_memory_are_refused(flags, part, monkeypatch, capsys):
    monkeypatch.setattr(memory, "available_bytes", lambda _: 16 * 10**9)
    monkeypatch.setattr(Run, "__enter__", lambda _: pytest.fail("training began"))
    line = error_line(f"train {flags}", capsys)
    assert line.endswith(f"this machine has 16.0 GB; the largest part is {part}")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden": 8.5}, "hidden must be a whole number, got 8.5"),
        ({"lr": "1"}, "a number, got '1'"),
    ],
)
def test_a_setting_of_the_wrong_type_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        mappo.Config(**settings)


def test_a_game_that_lacks_a_package_names_the_install_command(monkeypatch, capsys):
    pytest.importorskip("mpe2")
    monkeypatch.setitem(sys.modules, "Box2D", None)
    line = error_line("train mappo --env pettingzoo/multiwalker", capsys)
    assert 'pip install "pettingzoo[sisl]"' in line


@pytest.mark.parametrize(
    "name", ["config.json", "metrics.csv", "policy.pt", "checkpoint.pt", "curve.png"]
)
def test_an_existing_run_is_left_alone(name, capsys):
    Path(name).write_text("earlier")
    assert "already holds a run" in error_line("train mappo --out .", capsys)
    assert [path.read_text() for path in Path().iterdir()] == ["earlier"]


def test_out_must_be_a_directory(capsys):
    Path("file").touch()
    assert "cannot write file: " in error_line("train mappo --out file", capsys)


def test_a_run_that_never_began_leaves_nothing(monkeypatch, capsys):
    def refuse(*_):
        raise UsageError("not today")

    monkeypatch.setattr(mappo, "make_loss", refuse)
    assert "not today" in error_line("train mappo --n-envs 2 --out run", capsys)
    assert not list(Path().iterdir())


def test_an_interrupted_run_resumes_only_as_it_was(monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(mappo, "with_advantages", interrupt)
        train("mappo --out .")
    assert stop.value.code == 130
    printed = capsys.readouterr()
    assert "marlx: interrupted" in printed.err
    assert Path("curve.png").exists()

    settings = Path("config.json").read_text()
    for flags, message in {
        "ippo": "recipe was mappo",
        "mappo --env vmas/wheel": "env was vmas/balance",
        "mappo --hidden 9": "hidden was 8 and cannot change on resuming, got 9",
    }.items():
        assert message in error_line(f"train {flags} --out . --resume", capsys)
    assert Path("config.json").read_text() == settings

    main(printed.out.split("To continue: marlx ")[1].split())
    assert column(Path(), "frames") == [0, 8]
    for name in ("config.json", "checkpoint.pt"):
        Path(name).write_text("{")
        assert f"{name} is damaged" in error_line("eval .", capsys)


@pytest.mark.parametrize("flags", ["mappo --actions discrete --epochs 5", "masac --frames 80"])
def test_a_diverging_run_ends_in_one_line(flags, capsys):
    with pytest.raises(SystemExit):
        train(f"{flags} --lr 1e38 --eval-frames 1000")
    assert "marlx: error: training diverged" in capsys.readouterr().err
