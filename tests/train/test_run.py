"""Metrics, checkpoints and resuming."""

import gc
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from marlx.train import run, storage
from marlx.train.checkpoint import read_checkpoint
from marlx.train.cli import main
from marlx.train.errors import UsageError
from marlx.train.evaluation import episode_returns
from marlx.train.keys import ACTION, OBSERVATION
from marlx.train.learner import Learner
from marlx.train.replay import Replay
from tests.train.tasks import Recall, column, contents, names_in, small

pytestmark = pytest.mark.usefixtures("no_curve")


class Salaried(Recall):
    """Pays the agents 1 and 3 at every step, also after the episode's end."""

    def _step(self, tensordict):
        result = super()._step(tensordict)
        result["agents", "reward"][:] = torch.tensor([[1.0], [3.0]])
        return result


def test_each_episode_counts_once_and_up_to_its_end():
    env = Salaried(2, delay=torch.tensor([[0], [4]]))
    policy = TensorDictModule(torch.zeros_like, [OBSERVATION], [ACTION])
    assert episode_returns(policy, env).tolist() == [[1, 3], [5, 15]]


def interrupt_at(update, monkeypatch):
    calls, original = iter(range(1, update)), Learner._update

    def interrupted(self, minibatch):
        if next(calls, None) is None:
            monkeypatch.undo()
            raise KeyboardInterrupt
        original(self, minibatch)

    monkeypatch.setattr(Learner, "_update", interrupted)


@pytest.mark.parametrize(
    ("name", "model"), [("mappo", "lstm"), ("masac", "mlp"), ("iql", "gru"), ("qmix", "mlp")]
)
def test_a_resumed_run_ends_where_an_unbroken_one_does(name, model, tmp_path, monkeypatch):
    schedule = {"epsilon_frames": 64} if "q" in name else {}
    recipe, make_env, config = small(name, model=model, **schedule)
    recipe.train(make_env, tmp_path / "whole", config)
    interrupt_at(4, monkeypatch)  # half way through the second batch
    with pytest.raises(KeyboardInterrupt):
        recipe.train(make_env, tmp_path / "broken", config)
    assert read_checkpoint(tmp_path / "broken")["frames"] == 16
    recipe.train(make_env, tmp_path / "broken", config, resume=True)

    whole, broken = (read_checkpoint(tmp_path / name) for name in ("whole", "broken"))
    for saved in (whole, broken):
        saved["parts"].get("replay", {}).pop("tag", None)  # each run draws its own
    for entry in ("frames", "parts", "random"):
        torch.testing.assert_close(broken[entry], whole[entry], rtol=0, atol=0)
    for name in ("frames", "eval_return"):
        assert column(tmp_path / "broken", name) == column(tmp_path / "whole", name)
    for clock in ("collect_seconds", "train_seconds", "wall_seconds"):
        seconds = column(tmp_path / "broken", clock)
        assert seconds == sorted(set(seconds))


KILLED_WHILE_SAVING = """
import os, signal, sys, pathlib
from tests.train.tasks import small

def fsync(file):
    partial = pathlib.Path(sys.argv[1], ".checkpoint.pt.marlx-partial")
    if partial.exists() and len(list(partial.parent.glob("replay/*"))) == 2:
        os.truncate(file, partial.stat().st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)

os.fsync = fsync
recipe, make_env, config = small("iql")
recipe.train(make_env, pathlib.Path(sys.argv[1]), config)
"""


def test_a_kill_during_a_checkpoint_leaves_the_previous_one(tmp_path):
    command = [sys.executable, "-c", KILLED_WHILE_SAVING, tmp_path]
    assert subprocess.call(command, cwd=Path(__file__).parents[2]) == -signal.SIGKILL
    assert read_checkpoint(tmp_path)["frames"] == 16
    assert column(tmp_path, "frames") == [0, 16]
    recipe, make_env, config = small("iql")
    recipe.train(make_env, tmp_path, config, resume=True)
    assert column(tmp_path, "frames") == [0, 16, 32, 48]
    files = ["best_policy.pt", "checkpoint.pt", "config.json", "metrics.csv", "policy.pt", "replay"]
    assert names_in(tmp_path) == files


def test_a_loop_of_ones_own_is_evaluated_when_due_and_saved_in_between(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "CHECKPOINT_SECONDS", 0)
    _, make_env, config = small("mappo", frames=50, eval_frames=25)
    with run.Run(make_env, tmp_path, config, resume=False) as mine:
        mine.start(config.make_policy(make_env(1)), columns=["twice"])
        while mine.frames < config.frames:
            mine.advance(10, twice=2 * mine.frames + 20)
            assert read_checkpoint(tmp_path)["frames"] == mine.frames
        with pytest.raises(UsageError, match="another process is still training"):
            run.Run(make_env, tmp_path, config, resume=True).__enter__()
    rows = [line.split(",") for line in (tmp_path / "metrics.csv").read_text().splitlines()]
    expected = [("frames", "twice"), ("0", ""), ("30", "60"), ("50", "100")]
    assert [(row[0], row[-1]) for row in rows] == expected


def test_a_diverged_run_keeps_its_last_good_weights(tmp_path):
    _, make_env, config = small("mappo")
    policy = config.make_policy(make_env(1))
    with run.Run(make_env, tmp_path, config, resume=False) as mine:
        mine.start(policy)
        next(policy.parameters()).data.fill_(torch.nan)
        with pytest.raises(UsageError, match="diverged"):
            mine.advance(1)
    saved = read_checkpoint(tmp_path)["policy"]
    assert all(saved[name].isfinite().all() for name, _ in policy.named_parameters())


def test_the_replay_writes_each_batch_once_and_forgets_old_ones(tmp_path):
    config = small("iql", frames=1000, buffer_frames=8, minibatch_frames=200)[2]

    def held(replay):
        return torch.cat(list(replay.minibatches()))["batch"].unique().tolist()

    replay = Replay(tmp_path, config)
    for number in range(9):
        replay.extend(TensorDict({"batch": torch.full([4], number)}, [4]))
        if number < 6:
            state = replay.state_dict()
        assert len(list(replay.directory.iterdir())) <= 5
    assert held(replay) == [7, 8]
    resumed = Replay(tmp_path, config)
    resumed.load_state_dict(state)
    assert held(resumed) == [4, 5]


def test_the_replay_keeps_to_its_bytes(tmp_path):
    replay = Replay(tmp_path, small("iql", frames=1000, buffer_gigabytes=4.1e-5)[2])
    for _ in range(5):
        replay.extend(TensorDict({"image": torch.zeros(4, 1000)}, [4]))
    assert len(replay.buffer) == 10


@pytest.mark.parametrize("name", ["mappo", "iql"])
def test_memory_is_flat(name, tmp_path, monkeypatch):
    counts, advance = [], run.Run.advance

    def counting(self, frames):
        advance(self, frames)
        if self.frames in (64, 192):
            gc.collect()
            counts.append(sum(type(thing) is torch.Tensor for thing in gc.get_objects()))

    monkeypatch.setattr(run.Run, "advance", counting)
    recipe, make_env, config = small(name, model="lstm", frames=192)
    recipe.train(make_env, tmp_path, config)
    early, late = counts
    assert late <= early


@pytest.fixture
def stored(tmp_path):
    """A run of `small("qmix", model="gru", frames=16)` that marlx 0.1 wrote. Never renew it."""
    shutil.copytree(Path(__file__).with_name("format_1"), tmp_path, dirs_exist_ok=True)
    return tmp_path


def resume(out, **changes):
    recipe, make_env, config = small("qmix", model="gru", frames=32)
    return recipe.train(make_env, out, replace(config, **changes), resume=True)


def test_a_checkpoint_of_format_1_resumes(stored):
    saved, rows = read_checkpoint(stored), (stored / "metrics.csv").read_text()
    weights = dict(resume(stored, frames=16).named_parameters())
    torch.testing.assert_close(weights, {name: saved["policy"][name] for name in weights})
    resume(stored)
    assert column(stored, "frames") == [0, 16, 32]
    assert (stored / "metrics.csv").read_text().startswith(rows)
    assert not list(stored.glob("*edited*"))
    assert read_checkpoint(stored)["parts"]["learner"]["optimizer"]["state"][0]["step"] == 4


def test_a_checkpoint_of_format_2_resumes(tmp_path):
    """The fixture is `marlx train qmix --model gru` on vmas/balance, 16 frames. Never renew it."""
    shutil.copytree(Path(__file__).with_name("format_2"), tmp_path, dirs_exist_ok=True)
    rows = (tmp_path / "metrics.csv").read_text()
    (tmp_path / "metrics.csv").unlink()
    weights = storage.load(tmp_path / "policy.pt")
    command = ["train", "qmix", "--out", str(tmp_path), "--resume"]

    main(command)
    assert (tmp_path / "metrics.csv").read_text() == rows
    for name, weight in storage.load(tmp_path / "policy.pt").items():
        assert not torch.is_tensor(weight) or torch.equal(weight, weights[name])
    main([*command, "--frames", "24"])
    assert column(tmp_path, "frames") == [0, 8, 16, 24]
    assert read_checkpoint(tmp_path)["parts"]["learner"]["optimizer"]["state"][0]["step"] == 6
    assert len(names_in(tmp_path / "replay")) == 3
    assert not list(tmp_path.glob("*edited*"))


@pytest.mark.parametrize(
    ("edit", "frames"),
    [
        (lambda text: text.replace("\n", "\n\n"), [0, 16, 32]),
        (lambda text: text + "32,0.5,1,1,1\n", [0, 16, 32]),  # format 1 wrote the row first
        (lambda text: text.replace("\n", ",a note\n"), [0, 16, 32]),
        (lambda text: text.replace(",", ";"), [16, 32]),
    ],
)
def test_format_1_resumes_with_the_rows_that_its_metrics_file_still_gives(edit, frames, stored):
    edited = edit((stored / "metrics.csv").read_text())
    (stored / "metrics.csv").write_text(edited)
    resume(stored)
    assert column(stored, "frames") == frames
    assert (stored / "metrics.edited-1.csv").read_text() == edited


def test_format_1_deletes_only_the_replay_files_that_its_checkpoint_names(stored):
    (stored / "replay" / "000001.pt").write_text("mine")
    resume(stored, frames=48)
    resume(stored, frames=64)  # reads the batch of format 1 and two tagged ones
    assert (stored / "replay" / "000001.pt").read_text() == "mine"
    assert len(names_in(stored / "replay")) == 5


def test_resuming_with_fewer_frames_keeps_the_whole_replay(tmp_path):
    recipe, make_env, config = small("iql")
    recipe.train(make_env, tmp_path, config)
    recipe.train(make_env, tmp_path, replace(config, frames=1), resume=True)
    replay = read_checkpoint(tmp_path)["parts"]["replay"]
    assert (replay["start"], replay["stop"]) == (0, 3)


def test_numpy_numbers_leave_a_checkpoint_that_loads(tmp_path):
    _, make_env, config = small("mappo", lr=np.float64(0.5), hidden=np.int64(8), frames=1e1)
    with run.Run(make_env, tmp_path, config, resume=False) as mine:
        mine.start(config.make_policy(make_env(1)), columns=["loss"])
        mine.advance(np.int64(10), loss=np.float32(0.25))
    saved = read_checkpoint(tmp_path)
    assert (saved["config"]["lr"], saved["frames"], saved["metrics"][1]["loss"]) == (0.5, 10, 0.25)


def cut(path):
    path.write_bytes(path.read_bytes()[:100])


def flip_a_weight(path):
    weight = next(iter(storage.load(path)["policy"].values())).numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weight, weight[::-1]))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("checkpoint.pt", cut, "checkpoint.pt is damaged"),
        ("checkpoint.pt", flip_a_weight, "checkpoint.pt is damaged"),
        ("checkpoint.pt", partial(torch.save, {"format": 1}), "not a marlx checkpoint"),
        ("checkpoint.pt", partial(torch.save, {"format": 4}), "has format 4.*upgrade marlx"),
        ("checkpoint.pt", partial(torch.save, {"format": 2}), "not a marlx checkpoint"),
        ("checkpoint.pt", partial(torch.save, Path()), "more than tensors and plain data"),
        ("replay/000000.pt", cut, "000000.pt is damaged"),
        ("replay/000000.pt", Path.unlink, "000000.pt is missing"),
        ("checkpoint.pt", Path.unlink, "checkpoint.pt is missing"),
    ],
)
def test_damage_is_named_and_nothing_is_overwritten(name, damage, message, stored):
    damage(stored / name)
    before = contents(stored)
    with pytest.raises(UsageError, match=message):
        resume(stored)
    assert contents(stored) == before


def test_another_experiment_cannot_resume_or_overwrite(stored):
    with pytest.raises(UsageError, match=r"gamma was 0.99 and cannot change on resuming, got 0\.5"):
        resume(stored, gamma=0.5)
    with pytest.raises(UsageError, match="depth was 2"):  # which format 1 does not hold
        resume(stored, depth=3)
    recipe, make_env, config = small("iql", model="gru")
    with pytest.raises(UsageError, match="of other networks"):
        recipe.train(make_env, stored, config, resume=True)
    with pytest.raises(UsageError, match="already holds a run"):
        recipe.train(make_env, stored, config)
    assert column(stored, "frames") == [0, 16]


@pytest.mark.parametrize("name", ["mappo", "masac", "iql"])
def test_ctrl_c_inside_a_loss_stays_an_interrupt(name, tmp_path, monkeypatch):
    def interrupted_update(learner, _):
        layer = torch.nn.Linear(1, 1)
        with TensorDict.from_module(layer).to_module(layer):
            raise KeyboardInterrupt

    monkeypatch.setattr(Learner, "_update", interrupted_update)
    recipe, make_env, config = small(name)
    with pytest.raises(KeyboardInterrupt):
        recipe.train(make_env, tmp_path, config)
