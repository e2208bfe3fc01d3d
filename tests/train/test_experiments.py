"""Your own environments, the metrics, loggers, plots and videos."""

import json
import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

from marlx.train import envs, mappo, plot
from marlx.train.checkpoint import read_checkpoint
from marlx.train.cli import main
from marlx.train.figures import Figures
from marlx.train.networks import make_policy
from tests.train.command_line import error_line, train
from tests.train.tasks import column, small

pytestmark = pytest.mark.usefixtures("short_episodes_in_an_empty_directory")
MANUAL = (Path(__file__).parents[2] / "docs" / "experiments.md").read_text()
SCENARIO, COMMANDS = (re.search(f"```{kind}\n(.*?)```", MANUAL, re.S)[1] for kind in ("py", "sh"))
RECALL = "from tests.train.tasks import Recall\ndef make_env(n_envs): return Recall(n_envs)\n"


def frames_of(path):
    with Image.open(path) as gif:
        return [np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]


def test_the_manuals_walk_through():
    Path("meet.py").write_text(SCENARIO)
    for command in COMMANDS.replace("\\\n", "").splitlines():
        main(shlex.split(command)[1:])
    for seed in range(4):
        first, *_, last = column(Path(f"runs/meet/seed-{seed}"), "eval_return")
        assert last > 0.7 * first
    with Image.open("meet.png") as picture:
        assert picture.width > 1000
    frames = frames_of("meet.gif")
    assert len(frames) > 30 and (frames[0] != frames[10]).any()


def test_a_stored_name_gets_no_code_imported(capsys):
    Path("first.py").write_text(RECALL)
    train("mappo --env first.py --out run")
    Path("first.py").rename("moved.py")
    for command in ("eval run", "train mappo --out run --resume"):
        assert "name it again, as in --env first.py" in error_line(command, capsys)
    main(
        [
            "train",
            "mappo",
            "--out",
            "run",
            "--resume",
            "--frames",
            "16",
            "--lr",
            "0.5",
            "--env",
            "moved.py",
        ]
    )
    main(["eval", "run", "--env", "moved.py:make_env"])
    assert "after 16 frames" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("source", "name", "words"),
    [
        ("x = 1", "", "no environment in it: it needs a VMAS scenario"),
        (SCENARIO + "class Other(Meet): pass", "", "choose from own.py:Meet, own.py:Other"),
        (SCENARIO, ":Greet", "no class or function Greet; choose from Meet"),
        ("def make_env(): return 3", "", "must be a VMAS scenario"),
        ("def make_env(size): pass", "", "missing a required argument: 'size'"),
        ("from torchrl.envs import PendulumEnv as P", ":P", "must have the entries"),
    ],
    ids=range(6),
)
def test_a_file_that_does_not_fit_gets_one_line(source, name, words, capsys, monkeypatch):
    envs.user_envs.find_factory.cache_clear()
    Path("own.py").write_text(source)
    assert words in error_line(f"train mappo --n-envs 2 --env own.py{name}", capsys)


def test_a_pettingzoo_game_of_ones_own_with_info_and_video():
    pytest.importorskip("mpe2")
    Path("game.py").write_text(
        "from mpe2 import simple_spread_v4\n"
        "def parallel_env(**options):\n"
        "    game = simple_spread_v4.parallel_env(max_cycles=3, **options)\n"
        "    step = game.step\n"
        "    game.step = lambda a: (*step(a)[:4], {n: {'$a,b$': 2, 'c': 'text'} for n in a})\n"
        "    return game\n"
    )
    train("iql --env game.py --out run")
    assert column(Path("run"), "info_$a,b$") == [2]
    main(["plot", "run", "--metric", "info_$a,b$", "--out", "info.svg"])
    assert "<!-- info_$a,b$ -->" in Path("info.svg").read_text()
    main(["eval", "run", "--env", "game.py", "--video", "game.gif"])
    assert frames_of("game.gif")[0].std() > 0


@pytest.mark.parametrize("actions", ["continuous", "discrete"])
@pytest.mark.parametrize("task", ["simple_tag", "simple_speaker_listener", "balance"])
def test_vmas_teams_are_padded(task, actions):
    import vmas

    env = envs.make_env(f"vmas/{task}", 2, seed=3, actions=actions)
    policy = make_policy(env, hidden=4)
    env.set_seed(5)
    steps = env.rollout(3, policy)
    assert env.observation_spec.is_in(steps[:, 0].select(*env.observation_keys))
    plain = vmas.make_env(task, 2, continuous_actions=actions == "continuous")
    plain.reset(seed=5)
    for step in steps.unbind(1):
        sizes = [plain.get_agent_action_size(agent) for agent in plain.agents]
        moves = step["agents", "action"].reshape(2, len(sizes), -1)
        seen, rewards, *_ = plain.step([moves[:, i, :size] for i, size in enumerate(sizes)])
        for agent, observation in enumerate(seen):
            padded = step["next", "agents", "observation"][:, agent]
            assert torch.equal(padded[:, : observation.shape[1]], observation)
            assert not padded[:, observation.shape[1] :].any()
            assert torch.equal(step["next", "agents", "reward"][:, agent, 0], rewards[agent])
    assert steps["next", "truncated"][:, -1].all() and not steps["next", "truncated"][:, 0].any()


def test_vmas_groups_get_their_own_returns():
    train("mappo --env vmas/simple_tag --out run --seeds 2")
    assert len(column(Path("run/seed-1"), "eval_return_adversary")) == 2


def test_a_run_from_python_works_with_the_commands(capsys):
    rows = []
    config = mappo.Config(frames=8, hidden=8, n_envs=2, steps=4, epochs=1, eval_episodes=2)
    mappo.train(
        partial(envs.make_env, "vmas/balance", n_agents=4), "run", config, callback=rows.append
    )
    assert rows == read_checkpoint(Path("run"))["metrics"] and Path("run/curve.png").exists()
    names = {"loss_objective", "loss_critic", "grad_norm", "approx_kl", "entropy", "train_return"}
    assert {*names, "info_pos_rew"} <= rows[1].keys()
    main(["train", "mappo", "--out", "run", "--resume", "--frames", "16"])
    main(["eval", "run"])
    assert json.loads(Path("run/config.json").read_text())["agents"] == 4

    recipe, make_env, config = small("masac")
    recipe.train(make_env, "other", config)
    assert "--env FILE.py" in error_line("eval other", capsys)
    Path("recall.py").write_text(RECALL)
    main(["eval", "other", "--env", "recall.py"])


def test_the_best_policy_is_kept():
    recipe, make_env, config = small("mappo", frames=160, lr=0.3)
    policies = []

    def keep(row):
        policies.append((row["eval_return"], Path("run/policy.pt").read_bytes()))

    recipe.train(make_env, "run", config, callback=keep)
    Path("best.pt").write_bytes(max(policies, key=lambda pair: pair[0])[1])
    found, expected = (torch.load(f, weights_only=True) for f in ("run/best_policy.pt", "best.pt"))
    assert all(torch.equal(found[k], v) for k, v in expected.items() if torch.is_tensor(v))


def test_training_returns_span_batches():
    _, make_env, _ = small("mappo")
    steps, figures = make_env(2).rollout(8, break_when_any_done=False), Figures(2)
    steps["next", "agents", "reward"] = torch.arange(32.0).view(2, 8, 2, 1)
    figures.add_batch(steps[:, :3], None)
    assert figures.take()["train_return"].isnan().all()
    figures.add_batch(steps[:, 3:], None)
    assert figures.take()["train_return"].tolist() == [30, 94]


def test_the_interval_is_students():
    quantiles = [plot.student_quantile(degrees) for degrees in (1, 2, 9, 100)]
    assert quantiles == pytest.approx([12.706, 4.303, 2.262, 1.984], abs=2e-3)
    runs = [[{"x": 0, "y": y}, {"x": 2, "y": 3 * y}] for y in (1, 2, 3)]
    _, mean, half_width = plot.summary(runs, "x", "y")
    assert [*mean, *half_width] == pytest.approx([2, 6, 2.484, 7.452], abs=2e-3)


def test_runs_with_equal_settings_share_a_curve(capsys):
    train("mappo --out a --seeds 3 --lr 0.1,0.1,0.2")
    train("mappo --out b --seed 7 --lr 0.2")
    curves = plot.grouped([Path("a"), Path("b")])
    assert {name: len(runs) for name, runs in curves.items()} == {
        "mappo, lr 0.1": 2,
        "mappo, lr 0.2": 2,
    }
    assert "one of frames," in error_line("plot a --metric nothing", capsys)
    assert "name one, such as a/seed-0" in error_line("eval a", capsys)


def test_a_film_needs_ffmpeg(capsys, monkeypatch):
    train("mappo --out run")
    if shutil.which("ffmpeg"):
        main(["eval", "run", "--video", "run.mp4"])
        assert Path("run.mp4").read_bytes()[4:8] == b"ftyp"
    monkeypatch.setenv("PATH", "")
    assert "needs ffmpeg on PATH" in error_line("eval run --video run.mp4", capsys)


def test_tensorboard_gets_the_metrics():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train("mappo --out run --seeds 2 --logger tensorboard")
    logged = events.EventAccumulator("run/tensorboard").Reload().Scalars("seed-1/eval_return")
    assert [event.step for event in logged] == [0, 8]
    assert [e.value for e in logged] == pytest.approx(column(Path("run/seed-1"), "eval_return"))


@pytest.mark.slow
def test_wandb_gets_the_metrics_offline(monkeypatch, tmp_path):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "CONFIG_DIR": "w", "CACHE_DIR": "w"}
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    wandb = pytest.importorskip("wandb")
    train("mappo --out run --logger wandb")
    wandb.teardown()
    (log,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert b"loss_objective" in log.read_bytes()
