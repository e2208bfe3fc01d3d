"""`marlx train RECIPE` and `marlx eval`: from flags to a config, an environment and a directory."""

import argparse
import dataclasses
import itertools
import json
import math
import os
import shlex
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, get_type_hints

import torch

from marlx.train import envs, memory, storage, video
from marlx.train.checkpoint import (
    CHECKPOINT_FILE,
    Checkpoint,
    check_continues,
    load_policy,
    read_checkpoint,
)
from marlx.train.config import BaseConfig, Setting, settings_of
from marlx.train.config_file import CONFIG_FILE, FROM_PYTHON, Task, read_task, record_of, title_of
from marlx.train.errors import Parser, UsageError
from marlx.train.evaluation import episode_returns
from marlx.train.metrics import CURVE_FILE
from marlx.train.metrics_file import METRICS_FILE
from marlx.train.networks import prepared_for
from marlx.train.recipes import RECIPES, load_recipe
from marlx.train.run_directory import POLICY_FILE, check_unused, seed_directory
from marlx.train.user_envs import is_users
from marlx.train.workers import leaving_cores_to, start_envs

_FILMED_EPISODES = 3
_EVALUATIONS_FOR_A_PROCESS = 10  # which takes some seconds to start
_AGENTS = Setting(high=10_000)


def train(name: str, argv: Sequence[str]) -> None:
    recipe = load_recipe(name)
    flags = vars(_train_parser(name, recipe.Config).parse_args(argv))
    out, resume = flags.pop("out", None), flags.pop("resume", False)
    if "env_args" in flags:
        flags["env_args"] = dict(flags["env_args"])
    about = {f.name: flags.pop(f.name) for f in dataclasses.fields(Task) if f.name in flags}

    # Whatever can be refused is refused here, before anything is written.
    if resume:
        if out is None:
            raise UsageError("--resume needs the run's directory: add --out DIR")
        task, config = _continued(out, recipe.Config, {"recipe": name} | about, flags)
    else:
        task, config = _new(Task(name, **about), recipe.Config, flags)
    make_env = task.make_env(config)
    with closing(make_env(1)) as env:
        config.check(env)
        record = record_of(task, config, env)
    if task.actions not in (None, record["actions"]):
        raise UsageError(f"{task.env} has only {record['actions']} actions, got {task.actions}")

    is_new_directory = out is None or not os.path.lexists(out)
    if not resume:
        out = out or _new_directory(f"{name}-{Path(task.env.rpartition(':')[2]).stem}")
        check_unused(out, CONFIG_FILE, CURVE_FILE)
    title = title_of(record)
    try:
        print(f"{'Resuming' if resume else 'Training'} {title}, into {out}", flush=True)
        recipe.train(make_env, out, config, resume)
    except KeyboardInterrupt:
        if (out / CHECKPOINT_FILE).exists():
            named = ["--env", task.env] if is_users(task.env) else []
            again = shlex.join(["marlx", "train", name, "--out", str(out), "--resume", *named])
            print(f"To continue: {again}", flush=True)
        raise
    finally:
        if is_new_directory:
            with suppress(OSError):
                out.rmdir()  # works only if it is empty, as when the run never began
    print(f"Wrote {METRICS_FILE}, {CURVE_FILE}, {POLICY_FILE} and {CHECKPOINT_FILE} to {out}")


def _new(task: Task, config: type[BaseConfig], flags: dict[str, Any]) -> tuple[Task, BaseConfig]:
    if task.agents is not None:
        _AGENTS.checked("agents", task.agents, int)
    if len(config.actions) == 1:
        task = dataclasses.replace(task, actions=config.actions[0])
    defaults = {} if envs.is_vectorised(task.env) else dict(config.unvectorised)
    if flags.get("workers", 0) > 0:
        n_envs = defaults.get("n_envs", config.n_envs)
        defaults["n_envs"] = math.ceil(n_envs / flags["workers"]) * flags["workers"]
    chosen = config(**(defaults | flags))
    if "eval_process" not in flags and _repays_eval_process(task, chosen):
        chosen = dataclasses.replace(chosen, eval_process=True)
    return task, chosen


def _repays_eval_process(task: Task, config: BaseConfig) -> bool:
    """Users' own simulators may not allow a second process, so they must ask for it."""
    evaluations = config.frames / max(config.batch_frames, config.eval_frames)
    has_spare_core = torch.get_num_threads() > 1 and task.recipe != "apex"
    return not is_users(task.env) and evaluations >= _EVALUATIONS_FOR_A_PROCESS and has_spare_core


def _continued(
    out: Path, config_class: type[BaseConfig], about: dict[str, Any], flags: dict[str, Any]
) -> tuple[Task, BaseConfig]:
    task, saved = _read_run(out, about.pop("env", None))
    for name, value in about.items():
        if value != (before := getattr(task, name)):
            raise UsageError(f"{name} was {before} and cannot change on resuming, got {value}")
    config = _config_of(config_class, saved["config"] | flags)
    check_continues(saved, config)
    if saved["metrics"] and saved["frames"] >= config.frames:
        print(f"The run has its {saved['frames']} frames: give a larger --frames to go on")
    return task, config


def evaluate(argv: Sequence[str]) -> None:
    parser = Parser(prog="marlx eval", description="Play a run's checkpoint, without exploration.")
    flag = parser.add_argument
    flag("out", type=Path, metavar="DIR", help="the run's directory")
    flag("--episodes", type=int, metavar="N", help="default: as in the run's evaluations")
    flag("--seed", type=int, default=0, metavar="N", help="for the simulator; default: 0")
    flag("--workers", type=int, default=0, metavar="N", help="processes that step the episodes")
    flag("--device", default="cpu", help="default: cpu")
    flag("--env", metavar="NAME", help="your own environment's file or module, once more")
    flag("--best", action="store_true", help="the policy with the best evaluation, not the last")
    flag(
        "--video",
        type=Path,
        metavar="FILE",
        help=f"record {_FILMED_EPISODES} episodes: .gif or .mp4",
    )
    args = parser.parse_args(argv)

    task, saved = _read_run(args.out, args.env)
    if saved["seeds"]:
        first = seed_directory(args.out, 0)
        raise UsageError(f"{args.out} has {len(saved['seeds'])} seeds: name one, such as {first}")
    played: Any = saved["best"] if args.best else saved
    if played is None:
        raise UsageError(
            f"{args.out} has no best policy yet: it is kept from the next evaluation on"
        )
    if args.video:
        video.check_video(args.video)
    episodes = saved["config"]["eval_episodes"] if args.episodes is None else args.episodes
    now = {"seed": args.seed, "device": args.device, "eval_episodes": episodes}
    now |= {"workers": args.workers, "n_envs": max(args.workers, 1)}
    config = _config_of(load_recipe(task.recipe).Config, saved["config"] | now)
    make_env = task.make_env(config)
    with closing(make_env(1)) as env:
        groups, is_game = envs.groups_of(env), hasattr(env, "games")
        memory.check_fits(config.evaluation_memory(env), config.device)
    place = {"seed": args.seed, "workers": args.workers, "device": args.device}
    with closing(start_envs(make_env, episodes, **place)) as env, leaving_cores_to(args.workers):
        policy = config.make_policy(env)
        load_policy(policy, played["policy"])
        returns = episode_returns(policy, prepared_for(policy, env))[:episodes]

    print(f"{task.recipe} on {task.env} after {played['frames']} frames, {episodes} episodes")
    parts = {f"return of {name}": returns[:, agents] for name, agents in groups.items()}
    for name, part in ({"return": returns} | (parts if len(parts) > 1 else {})).items():
        each = part.mean(1)
        print(
            f"{name}: mean {each.mean():.3f}, standard deviation {each.std(correction=0):.3f}, "
            f"from {each.min():.3f} to {each.max():.3f}"
        )
    if args.video:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # PettingZoo draws with pygame
        drawing = {"render_mode": "rgb_array"} if is_game else {}
        filmed = dataclasses.replace(task, env_args=task.env_args | drawing).make_env(config)
        with closing(start_envs(filmed, 1, seed=args.seed, device=args.device)) as env:
            count = min(episodes, _FILMED_EPISODES)
            frames = video.record(policy, prepared_for(policy, env), count, args.video)
        print(f"Wrote {frames} frames to {args.video}")


def _read_run(out: Path, env: str | None) -> tuple[Task, Checkpoint]:
    """`env` is from the command line: a run's files alone must never get code imported."""
    if not os.path.exists(out / CHECKPOINT_FILE):
        raise UsageError(f"{out} holds no run: {CHECKPOINT_FILE} is missing")
    saved = read_checkpoint(out)
    task = read_task(out, saved)
    if task.recipe not in RECIPES:
        raise UsageError(f"{out} is of a recipe of your own: load its {POLICY_FILE} from Python")
    if is_users(task.env) and env is None:
        example = "FILE.py" if task.env == FROM_PYTHON else shlex.quote(task.env)
        raise UsageError(f"{out} trained on your own code: name it again, as in --env {example}")
    if not is_users(task.env) and env not in (None, task.env):
        raise UsageError(f"env was {task.env} and cannot change on resuming, got {env}")
    return dataclasses.replace(task, env=env or task.env), saved


def _config_of(config: type[BaseConfig], values: dict[str, Any]) -> BaseConfig:
    if unknown := values.keys() - settings_of(config).keys():
        raise UsageError(f"the checkpoint has settings that its recipe lacks: {sorted(unknown)}")
    return config(**values)


def _new_directory(name: str) -> Path:
    """Create `runs/NAME-N` for the first free N; runs started together get one each."""
    numbers = itertools.count(1)
    while True:
        path = Path("runs", f"{name}-{next(numbers)}")
        with storage.writing(path):
            path.parent.mkdir(exist_ok=True)
            with suppress(FileExistsError):
                path.mkdir()
                return path


def _env_arg(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected NAME=JSON, such as max_cycles=50 or mode='\"easy\"', got {text!r}"
        ) from None


def _numbers(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected X or X,Y,..., got {text!r}") from None


_FLAG_TYPES: dict[Any, tuple[Any, str]] = {
    int: (int, "N"),
    float: (float, "X"),
    float | tuple[float, ...]: (_numbers, "X[,Y...]"),
}


def _train_parser(name: str, config: type[BaseConfig]) -> Parser:
    # Flags that are not given stay out of the result: a resumed run has its own defaults.
    parser = Parser(
        prog=f"marlx train {name}",
        description=RECIPES[name],
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    flag = parser.add_argument
    kinds = "vmas/NAME, pettingzoo/NAME, FILE.py or MODULE:NAME"
    flag("--env", metavar="NAME", help=f"{kinds}; default: {Task.env}")
    flag("--agents", type=int, metavar="N", help="default: the environment's own")
    if len(config.actions) > 1:
        flag("--actions", choices=config.actions, help="default: the environment's own")
    each: dict[str, Any] = {"dest": "env_args", "action": "append", "type": _env_arg}
    flag("--env-arg", **each, metavar="NAME=JSON", help="for the environment; may be repeated")
    flag("--out", type=Path, metavar="DIR", help="default: a new directory under runs/")
    flag("--resume", action="store_true", help="continue the run in --out, with its settings")

    types = get_type_hints(config)
    for field, setting in settings_of(config).items():
        option, text = f"--{field.replace('_', '-')}", setting.help.replace("%", "%%")
        if types[field] is bool:
            may_go_off = getattr(config, field) or setting.may_change
            action: Any = argparse.BooleanOptionalAction if may_go_off else "store_true"
            flag(option, action=action, help=text)
            continue
        text += f"; default: {getattr(config, field)!r}"
        if field in config.unvectorised:
            text += f", on PettingZoo {config.unvectorised[field]}"
        if setting.high is not None:
            text += f"; at most {setting.high}"
        kind, example = _FLAG_TYPES.get(types[field], (str, "NAME"))
        flag(option, type=kind, metavar=example, help=text)
    return parser
