"""Evaluating in a second process changes nothing but the time that a run takes."""

import dataclasses
import multiprocessing
from functools import partial

import pytest
from torch.testing import assert_close

from marlx.train import cli, envs, mappo
from marlx.train.checkpoint import read_checkpoint
from marlx.train.errors import RunError
from marlx.train.metrics import read_metrics
from tests.train.tasks import RECIPES, small

pytestmark = pytest.mark.usefixtures("no_curve")


@pytest.fixture
def new_children():
    before = set(multiprocessing.active_children())
    return lambda: set(multiprocessing.active_children()) - before


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mappo", {"seeds": 2, "model": "gru"}),
        *(pytest.param(name, {"norm": "layer"}, marks=pytest.mark.slow) for name in RECIPES),
    ],
)
def test_the_run_is_the_same(name, settings, tmp_path, new_children):
    recipe, _, config = small(name, **settings)
    make_env = partial(
        envs.make_env, "vmas/balance", actions=config.actions[0], options={"max_steps": 6}
    )
    runs = []
    for is_aside in (False, True):
        out = tmp_path / str(is_aside)
        recipe.train(make_env, out, dataclasses.replace(config, eval_process=is_aside))
        metrics = {key: x for key, x in read_metrics(out).items() if not key.endswith("_seconds")}
        saved = read_checkpoint(out)
        runs.append([metrics, saved["policy"], saved["frames"]])
    assert runs[0][0]["frames"] == [0, 16, 32, 48]
    assert_close(*runs, rtol=0, atol=0, equal_nan=True)
    assert not new_children()


def test_its_death_ends_the_run_with_the_cause(tmp_path, new_children):
    recipe, make_env, config = small("mappo", eval_process=True)

    def kill_it(row):
        for process in new_children():
            process.kill()

    with pytest.raises(RunError, match="the evaluation's process has died with signal 9"):
        recipe.train(make_env, tmp_path, config, callback=kill_it)
    assert read_checkpoint(tmp_path)["frames"] == 0


@pytest.mark.parametrize(
    ("flags", "threads", "expected"),
    [
        ("", 2, True),
        ("", 1, False),
        ("--no-eval-process", 2, False),
        ("--frames 24000", 2, False),
        ("--frames 24000 --eval-process", 2, True),
    ],
)
def test_the_command_chooses_it_for_long_runs(flags, threads, expected, tmp_path, monkeypatch):
    configs = []
    monkeypatch.setattr(mappo, "train", lambda _, out, config, resume: configs.append(config))
    monkeypatch.setattr("torch.get_num_threads", lambda: threads)
    cli.main(["train", "mappo", "--out", str(tmp_path / "run"), *flags.split()])
    assert [config.eval_process for config in configs] == [expected]
