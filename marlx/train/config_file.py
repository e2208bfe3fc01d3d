"""`config.json`: a run's task and settings. Resuming checks it against the checkpoint."""

import dataclasses
import json
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from torchrl.envs import EnvBase

from marlx.train import envs, storage
from marlx.train.checkpoint import RETIRED_SETTING, Checkpoint
from marlx.train.config import BaseConfig, settings_of
from marlx.train.errors import UsageError
from marlx.train.recipes import RECIPES, load_recipe, recipe_of
from marlx.train.workers import MakeEnv

CONFIG_FILE = "config.json"
FROM_PYTHON = "python:make_env"  # stands for an environment that has no name


@dataclasses.dataclass(frozen=True)
class Task:
    """What `config.json` holds beside the recipe's config."""

    recipe: str
    env: str = "vmas/balance"
    agents: int | None = None
    actions: str | None = None
    env_args: dict[str, Any] = dataclasses.field(default_factory=dict)

    def make_env(self, config: BaseConfig) -> MakeEnv:
        return partial(
            envs.make_env,
            self.env,
            n_agents=self.agents,
            seed=config.seed,
            actions=self.actions,
            device=config.env_device,
            options=self.env_args,
        )


def task_of(make_env: MakeEnv, config: BaseConfig) -> Task:
    """With the environment's name and arguments if `make_env` is `envs.make_env` with those."""
    recipe = recipe_of(type(config))
    if isinstance(make_env, partial) and make_env.func is envs.make_env and make_env.args:
        options = dict(make_env.keywords.get("options") or {})
        with suppress(TypeError, ValueError):  # which json raises for what it cannot hold
            return Task(recipe, make_env.args[0], env_args=json.loads(json.dumps(options)))
    return Task(recipe, FROM_PYTHON)


def record_of(task: Task, config: BaseConfig, env: EnvBase) -> dict[str, Any]:
    """The content of `config.json`."""
    found = {"agents": envs.team_size(env), "actions": envs.action_kind(env)}
    settings = dataclasses.asdict(config)
    settings["lr"] = list(config.lr) if isinstance(config.lr, tuple) else config.lr
    return dataclasses.asdict(task) | found | settings


def write_record(out: Path, record: dict[str, Any]) -> None:
    storage.write(out / CONFIG_FILE, f"{json.dumps(record, indent=2)}\n".encode())


def read_record(out: Path) -> dict[str, Any] | None:
    """The content of `config.json`, or None if there is no such file."""
    path = out / CONFIG_FILE
    if not path.is_file():
        return None
    content = storage.read(path)
    try:
        record = json.loads(content)
    except ValueError as error:
        raise UsageError(f"{path} is damaged: {error}; undo the edit") from error
    if not isinstance(record, dict):
        raise UsageError(f"{path} is damaged: it must hold a JSON object; undo the edit")
    return record


def read_task(out: Path, saved: Checkpoint) -> Task:
    """The task of the run in `out`. Raises if `config.json` was edited."""
    found = read_record(out)
    written = _records_of(out, saved)
    if found is not None and all(_changed_fields(record, found) for record in written):
        before, name = written[-1], _changed_fields(written[-1], found)[0]
        was, now = (
            json.dumps(record[name], ensure_ascii=False) if name in record else "absent"
            for record in (before, found)
        )
        raise UsageError(
            f"{out / CONFIG_FILE} was edited: {name} was {was} and is now {now}. Undo the edit: "
            "only flags change settings, as in --resume --frames N"
        )
    return Task(**{field.name: written[-1][field.name] for field in dataclasses.fields(Task)})


def continued_record(out: Path, saved: Checkpoint, record: dict[str, Any]) -> dict[str, Any]:
    """`record` in the form of the run's: a setting that is newer stays out while at its default."""
    before = _records_of(out, saved)[-1]
    defaults = {field.name: field.default for field in dataclasses.fields(BaseConfig)}
    return before | {k: v for k, v in record.items() if k in before or v != defaults.get(k)}


def _records_of(out: Path, saved: Checkpoint) -> list[dict[str, Any]]:
    return saved["config_files"] or [_reconstructed(out, read_record(out), saved)]


def _changed_fields(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    def is_same(name: str) -> bool:
        # As values, 1 equals 1.0. As text, NaN equals NaN.
        return before[name] == after[name] or json.dumps(before[name]) == json.dumps(after[name])

    return [n for n in before | after if n not in before or n not in after or not is_same(n)]


def _reconstructed(out: Path, found: dict[str, Any] | None, saved: Checkpoint) -> dict[str, Any]:
    """The record of a checkpoint that holds none, as in format 1. Only the file has the task."""
    if found is None:
        raise UsageError(f"{out} holds no run of marlx train: {CONFIG_FILE} is missing")
    kinds = {"recipe": str, "env": str, "agents": int, "actions": str, "env_args": dict}
    for name, kind in kinds.items():
        value = found.get(name)
        if not isinstance(value, kind) or (name == "recipe" and value not in RECIPES):
            raise UsageError(f"{out / CONFIG_FILE} was edited: {name} cannot be {value!r}")
    # Format 1 wrote the file before the checkpoint, so these may differ without any edit.
    settings = settings_of(load_recipe(found["recipe"]).Config)
    changeable = [name for name in settings if settings[name].may_change and name != "lr"]
    own = [*kinds, *changeable, RETIRED_SETTING]
    return saved["config"] | {name: found[name] for name in own if name in found}


def title_of(record: dict[str, Any]) -> str:
    return "{recipe} on {env} with {agents} agents".format_map(record)
