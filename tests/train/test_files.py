"""A run among other people's files, with edited files, and on a full disk."""

import errno
import itertools
import json
import os
import resource
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from marlx.train import mappo, storage
from marlx.train.checkpoint import read_checkpoint
from marlx.train.cli import main
from marlx.train.errors import RunError
from marlx.train.metrics import draw_curve, read_metrics
from marlx.train.run import Run
from tests.train.command_line import error_line, train_command
from tests.train.tasks import column, contents, names_in, small

pytestmark = pytest.mark.usefixtures("short_episodes_in_an_empty_directory")

HERE = Path()
RESUME = "train qmix --out . --resume"
RUN_FILES = ["checkpoint.pt", "config.json", "curve.png", "metrics.csv", "policy.pt", "replay"]


@pytest.fixture
def stored(tmp_path):
    """The working directory holds a qmix run of 16 frames on vmas/balance."""
    shutil.copytree(Path(__file__).with_name("format_2"), tmp_path, dirs_exist_ok=True)


def edit_config(**changes):
    path = Path("config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_other_files_stay_as_they_are(tmp_path):
    (tmp_path / "replay").mkdir()
    names = ["config.json", "curve.png", "checkpoint.pt.partial", "replay/000000.pt", "replay/7.pt"]
    names += ["replay/000001-0123abcd.pt", "replay/000000 copy.pt", "replay/000009"]
    for name in names:
        (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    recipe, make_env, config = small("iql", buffer_frames=16)
    recipe.train(make_env, tmp_path, config)
    recipe.train(make_env, tmp_path, small("iql", buffer_frames=16, frames=96)[2], resume=True)

    after = contents(tmp_path)
    assert before.items() <= after.items()
    own = sorted(path.name[:6] for path in after.keys() - before if path.parent.name == "replay")
    assert own == ["000004", "000005"]


def test_a_policy_or_a_curve_that_someone_replaced_is_kept(stored):
    for name in ("policy.pt", "curve.png"):
        Path(name).write_text("mine")
    for frames in (24, 32):
        main(f"{RESUME} --frames {frames}".split())
    kept = ["curve.edited-1.png", "policy.edited-1.pt"]
    assert names_in(HERE) == sorted([*RUN_FILES, "best_policy.pt", *kept])
    assert [Path(name).read_text() for name in kept] == ["mine", "mine"]


def reordered(text):
    return "".join(",".join(line.split(",")[::-1]) + "\n" for line in text.splitlines())


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("\n", "\n\n", 1).encode(),
        lambda text: f"my run\n{text}".encode(),
        lambda text: reordered(text).encode(),
        lambda text: text.replace(",", ";").replace(".", ",").encode(),
        lambda text: text.replace("\n8,", "\n9,").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    ],
)
def test_edited_metrics_are_kept_and_change_nothing(edit, stored, no_curve, capsys):
    original = Path("metrics.csv").read_text()
    Path("metrics.csv").write_bytes(edit(original))
    Path("metrics.edited-1.csv").write_text("an earlier edit")
    main(f"{RESUME} --frames 24".split())

    assert Path("metrics.csv").read_text().startswith(original)
    assert column(HERE, "frames") == [0, 8, 16, 24]
    assert Path("metrics.edited-2.csv").read_bytes() == edit(original)
    assert Path("metrics.edited-1.csv").read_text() == "an earlier edit"
    assert "keeps it as metrics.edited-2.csv" in capsys.readouterr().err


def test_metrics_saved_by_a_spreadsheet_during_the_run_are_kept(tmp_path):
    _, make_env, config = small("mappo")
    with Run(make_env, tmp_path, config, resume=False) as run:
        run.start(config.make_policy(make_env(1)))
        Path("saved").write_text("mine")
        Path("saved").replace("metrics.csv")
        assert read_metrics(tmp_path)["frames"] == [0]
        run.advance(10)
    assert column(tmp_path, "frames") == [0, 10]
    assert Path("metrics.edited-1.csv").read_text() == "mine"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lr": 0.5}, "lr was 0.001 and is now 0.5"),
        ({"frames": 99}, "frames was 16 and is now 99"),
        ({"env": "vmas/wheel"}, 'env was "vmas/balance" and is now "vmas/wheel"'),
        ({"env_args": {}}, 'env_args was {"package_mass": 3, "max_steps": 3} and is now {}'),
        ({"recipe": "iql"}, 'recipe was "qmix"'),
        ({"note": "día"}, 'note was absent and is now "día"'),
    ],
)
@pytest.mark.parametrize("command", [RESUME, "eval ."])
def test_an_edited_config_is_refused_by_field(changes, message, command, stored, capsys):
    edit_config(**changes)
    before = contents(HERE)
    assert f"config.json was edited: {message}" in error_line(command, capsys)
    assert contents(HERE) == before


def test_a_config_that_is_only_formatted_differently_resumes(stored, no_curve):
    record = json.loads(Path("config.json").read_text()) | {"max_grad_norm": 5}
    text = json.dumps(record, indent="\t", sort_keys=True)
    Path("config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    main(f"{RESUME} --frames 24".split())
    assert json.loads(Path("config.json").read_bytes()) == record | {"frames": 24}


def test_the_checkpoint_and_the_replay_are_enough_to_resume(stored):
    before = {name: Path(name).read_bytes() for name in ("config.json", "metrics.csv")}
    for name in (*before, "policy.pt"):
        Path(name).unlink()
    main(RESUME.split())
    assert names_in(HERE) == RUN_FILES
    assert {name: Path(name).read_bytes() for name in before} == before


def test_a_checkpoint_without_a_record_takes_only_the_task_from_the_file(stored, no_curve, capsys):
    storage.save(read_checkpoint(HERE) | {"format": 1}, Path("checkpoint.pt"))
    for changes, message in [({"lr": 0.5}, "lr was 0.001"), ({"agents": "2"}, "agents cannot be")]:
        edit_config(**changes)
        assert message in error_line(RESUME, capsys)
    edit_config(lr=0.001, agents=2, frames=99)  # as after a format-1 resume that saved nothing
    main(f"{RESUME} --frames 24".split())
    assert column(HERE, "frames") == [0, 8, 16, 24]
    edit_config(env_args={})
    assert "env_args was" in error_line(RESUME, capsys)


def fill_disk_at(count, patch):
    """Lets `count` files reach the disk. Delayed allocation reports a full disk this late."""
    calls = itertools.count()

    def fsync(_):
        if next(calls) >= count:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    patch.setattr(os, "fsync", fsync)


def full_disk_line(command, count, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        fill_disk_at(count, patch)
        main(command.split())
    assert stop.value.code == 2
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "marlx" in line]
    return line


@pytest.mark.parametrize(
    ("count", "name"),
    [
        (0, "checkpoint.pt"),
        (1, "config.json"),
        (2, "metrics.csv"),
        (3, "policy.pt"),
        (5, "metrics.csv"),  # a row that is appended
        (7, "best_policy.pt"),
        (8, "replay/000000-"),
        (9, "checkpoint.pt"),
        (13, "curve.png"),
    ],
)
def test_a_full_disk_names_the_file_and_the_run_goes_on_later(count, name, monkeypatch, capsys):
    out, command = Path("run"), train_command("iql --out run")
    line = full_disk_line(command, count, monkeypatch, capsys)
    assert line.startswith(f"marlx: error: cannot write run/{name}")
    assert "No space left on device" in line
    assert not list(HERE.rglob(".*"))
    assert out.exists() == (count > 0)
    if count == 5:
        assert column(out, "frames") == []

    main(command.split() + ["--resume"] * out.exists())
    assert column(out, "frames") == [0, 8]
    assert names_in(out) == ["best_policy.pt", *RUN_FILES]


@pytest.mark.parametrize("count", [0, 1])
def test_a_full_disk_while_new_flags_are_recorded(count, stored, no_curve, monkeypatch, capsys):
    assert "No space" in full_disk_line(f"{RESUME} --frames 24", count, monkeypatch, capsys)
    main(f"{RESUME} --frames 32".split())
    assert column(HERE, "frames") == [0, 8, 16, 24, 32]


@pytest.mark.parametrize("write", [storage.write, storage.append])
def test_a_write_that_stops_half_way_changes_nothing(write):
    Path("file").write_text("before")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(RunError, match="cannot write file: File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            write(Path("file"), bytes(200))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(HERE) == {Path("file"): b"before"}


def test_names_are_written_as_text(monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    out = "my  run's $HOME"
    monkeypatch.setattr(mappo, "with_advantages", interrupt)
    with pytest.raises(SystemExit):
        main([*train_command("mappo").split(), "--out", out])
    assert shlex.split(capsys.readouterr().out.split("To continue: ")[1])[4] == out

    saved = read_checkpoint(Path(out))
    saved["metrics"][0] |= {r"eval_return_$\no_formula$": 1.0}
    torch.save(saved, Path(out, "checkpoint.pt"))
    Path(out, "curve.png").unlink()
    draw_curve(Path(out), r"$\no_formula$")
    assert Path(out, "curve.png").read_bytes().startswith(b"\x89PNG")
