"""What a run shows and leaves behind: evaluations, a progress bar, metrics and checkpoints."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.envs import EnvBase
from tqdm import tqdm

from marlx.train.checkpoint import (
    CHECKPOINT_FILE,
    Checkpoint,
    History,
    Progress,
    check_continues,
    load_policy,
    read_checkpoint,
)
from marlx.train.config import BaseConfig
from marlx.train.config_file import (
    CONFIG_FILE,
    FROM_PYTHON,
    continued_record,
    read_task,
    record_of,
    task_of,
    title_of,
)
from marlx.train.envs import groups_of
from marlx.train.errors import RunError, UsageError
from marlx.train.evaluators import Evaluator, EvaluatorProcess
from marlx.train.figures import Figures
from marlx.train.history import SeedRuns, add_row, has_overflowed, new_history
from marlx.train.loggers import Callback, logging_to
from marlx.train.metrics import draw_curve
from marlx.train.random_streams import RandomStream
from marlx.train.run_directory import RunDirectory, check_unused, seed_directory
from marlx.train.workers import MakeEnv, check_workers, leaving_cores_to, start_envs

CHECKPOINT_SECONDS = 30  # a batch that ends this long after the last checkpoint gets a new one


class Run(ExitStack):
    """The context of one run in the directory `out`. Leaving it closes its environments.

    A recipe with a collector iterates over `monitored`. Any other loop calls `start` once, and
    then `advance` until `frames` reaches the config's.

    Attributes:
        frames: the frames collected so far, including those before resuming.
        seed: the environments' seed. It differs after resuming, so that no episodes repeat.
        figures: takes values for the columns that were given to `monitored`.
    """

    def __init__(
        self,
        make_env: MakeEnv,
        out: Path | str,
        config: BaseConfig,
        resume: bool,
        callback: Callback | None = None,
    ) -> None:
        """`callback` gets each new row of the metrics."""
        super().__init__()
        if callback is not None and not callable(callback):
            raise UsageError(f"callback must be a function of a row, got {callback!r}")
        self._make_env, self.out, self.config, self._resume = make_env, Path(out), config, resume
        self._listeners = [] if callback is None else [callback]
        self.figures = Figures(config.seeds)
        self._figure_names: list[str] = []
        self._has_saved = self._evaluates_aside = False
        self._begun_row: tuple[dict[str, float], dict[str, Tensor]] | None = None
        self._seed_runs: SeedRuns | None = None
        self._device = torch.device(config.device)
        self._envs: list[EnvBase] = []

    def __exit__(self, *exception: Any) -> bool:
        # tensordict turns a Ctrl-C inside `with params.to_module(...)`, as in any loss, into a
        # RuntimeError.
        error = cause = exception[1]
        while type(cause) is RuntimeError:
            cause = cause.__context__
        if isinstance(cause, KeyboardInterrupt) and cause is not error:
            self.__exit__(type(cause), cause, cause.__traceback__)
            raise cause from None
        if self._has_saved and self._record and isinstance(error, KeyboardInterrupt | None):
            self.callback(draw_curve, self.out, title_of(self._record))
        is_handled = bool(super().__exit__(*exception))
        # A distribution or a simulator may meet a NaN before the next checkpoint looks for it.
        is_foreign = isinstance(error, Exception) and not isinstance(error, UsageError | RunError)
        if is_foreign and hasattr(self, "_policy"):
            self._check_finite()
        return is_handled

    def __enter__(self) -> Self:
        with closing(self._make_env(1)) as env:
            self.config.check(env)
            groups = groups_of(env)
            self._record = self._record_for(env)
        self._groups = {"eval_return": slice(None)} | {
            f"eval_return_{name}": agents for name, agents in groups.items() if len(groups) > 1
        }
        if not self._resume and self.config.seeds > 1:
            for seed in range(self.config.seeds):
                check_unused(seed_directory(self.out, seed), CONFIG_FILE)
        with ExitStack() as stack:
            self._directory = stack.enter_context(
                closing(RunDirectory(self.out, self._resume, self._record))
            )
            self._saved = self._directory.take_checkpoint()
            if self._saved:
                check_continues(self._saved, self.config)
            self.push(stack.pop_all())
        self.frames = self._saved["frames"] if self._saved else 0
        seeds = np.random.SeedSequence([self.config.seed, self.frames]).generate_state(2)
        self.seed, self._eval_seed = map(int, seeds // 2)
        torch.manual_seed(self.config.seed)
        return self

    def _record_for(self, env: EnvBase) -> dict[str, Any] | None:
        """What to write to `config.json`, or None if a file of that name is not the run's."""
        task, has_file = task_of(self._make_env, self.config), (self.out / CONFIG_FILE).exists()
        if self._resume and (self.out / CHECKPOINT_FILE).exists():
            saved = read_checkpoint(self.out)
            if saved["config_files"] or (
                has_file and saved["format"] == 1 and task.env != FROM_PYTHON
            ):
                before = read_task(self.out, saved)
                record = record_of(before if task.env == FROM_PYTHON else task, self.config, env)
                return continued_record(self.out, saved, record)
        return None if has_file else record_of(task, self.config, env)

    def make_env(self, n_envs: int, seed: int | None = None) -> EnvBase:
        """So many environments for each seed, in the config's workers, with data on its device."""
        return self._watched(self._starter(n_envs, self.seed if seed is None else seed))

    def _starter(self, n_envs: int, seed: int) -> Callable[[], EnvBase]:
        config = self.config
        place: dict[str, Any] = {"workers": config.workers, "device": config.device}
        return partial(start_envs, self._make_env, n_envs * config.seeds, seed=seed, **place)

    def _watched(self, start: Callable[[], EnvBase]) -> EnvBase:
        env = start()
        self.callback(env.close, raise_if_closed=False)
        self._envs.append(env)
        return env

    def monitored(
        self,
        batches: Iterable[TensorDictBase],
        policy: nn.Module,
        columns: Sequence[str] = (),
        **parts: Any,
    ) -> Iterator[TensorDictBase]:
        """Call `start` and yield batches until the run ends. The loop is timed as training."""
        self._figure_names = [*Figures.names(self._envs[0], policy), *columns]
        self._evaluates_aside = self.config.evaluates_aside
        self.start(policy, **parts)
        batches = iter(batches)
        while self.frames < self.config.frames:
            others = 1 if self._evaluates_aside else self.config.workers
            with self.timed("collect"), leaving_cores_to(others):
                batch = next(batches)
                self.figures.add_batch(batch, policy)
            self._finish_report()
            with self.timed("train"):
                yield batch
            self.advance(batch.numel() // self.config.seeds)
        self._finish_report()

    def start(self, policy: nn.Module, columns: Sequence[str] = (), **parts: Any) -> None:
        """Restore the policy and the parts, or on a new run save and evaluate them as they are.

        Args:
            columns: more columns for the metrics, which `advance` fills.
            parts: whatever else a checkpoint holds: each has `state_dict` and `load_state_dict`.
                The one called `learner` also gives its figures, and follows the rate's schedule.
        """
        self._policy, self._parts, config = policy, parts, self.config
        self._learner = parts.get("learner")
        # For draws that must change no weight.
        self._side_stream = RandomStream(self._eval_seed, self._device)
        self._evaluator = self._make_evaluator(policy)
        if config.seeds > 1:
            with self._side_stream.active(), closing(self._make_env(1)) as env:
                single = config.make_team(env)
            self._seed_runs = self.enter_context(SeedRuns(self.out, config, self._record, single))
        self._evaluated, self._seconds = 0, {"collect": 0.0, "train": 0.0, "wall": 0.0}
        history = new_history()
        saved, self._saved = self._saved, None
        if saved:
            history = self._restore(saved)
        first, *groups = self._groups
        clocks = [f"{name}_seconds" for name in self._seconds]
        self._columns = ["frames", first, *clocks, *groups, *columns]
        self._writes_figures = saved["writes_figures"] if saved else True
        if self._writes_figures:
            self._columns += [*self._figure_names, *getattr(self._learner, "figure_names", ())]
        if self._learner is not None:
            self._learner.set_progress(self.frames)
        logging = logging_to(config.logger, self.out, dataclasses.asdict(config))
        self._log = self.enter_context(logging)
        total = max(self.frames, self.config.frames)
        self._bar = self.enter_context(
            tqdm(total=total, initial=self.frames, unit="frame", unit_scale=True)
        )
        self._tick = self._saved_at = perf_counter()
        self._history = history
        self._check_finite()
        self._save()  # before the first evaluation, which may be long, and with any new flags
        if not history["metrics"]:
            self._begin_report({})

    def _make_evaluator(self, policy: nn.Module) -> Evaluator | EvaluatorProcess:
        workers = max(self.config.workers, 1)
        n_envs = math.ceil(self.config.eval_episodes / workers) * workers
        start = self._starter(n_envs, self._eval_seed)
        stream = RandomStream(self._eval_seed, self._device)
        if self._evaluates_aside:
            return self.enter_context(closing(EvaluatorProcess(policy, start, stream)))
        return Evaluator(policy, partial(self._watched, start), stream)

    @contextmanager
    def timed(self, clock: str) -> Iterator[None]:
        """Add the time inside to the column of `clock`: "collect" or "train"."""
        start = perf_counter()
        yield
        torch.get_device_module(self._device).synchronize(self._device)
        self._seconds[clock] += perf_counter() - start

    def advance(self, frames: int, **figures: float) -> None:
        """Count `frames` more, and evaluate and save when that is due."""
        self.frames += int(frames)
        self._bar.total = max(self._bar.total, self.frames)
        self._bar.update(frames)
        waited = self.frames - self._evaluated
        report = waited > 0 and (
            waited >= self.config.eval_frames or self.frames >= self.config.frames
        )
        if report or perf_counter() - self._saved_at >= CHECKPOINT_SECONDS:
            self._check_finite()
            if report:
                self._begin_report(figures)
            else:
                self._save()
        if self._learner is not None:
            self._learner.set_progress(self.frames)
        for env in self._envs:  # the evaluation's workers may not be used again for hours
            check_workers(env)

    def _check_finite(self) -> None:
        if self._seed_runs is not None:
            self._seed_runs.find_diverged(self._policy, self.frames)
        seeds = self._seed_runs
        if (
            has_overflowed(self._policy)
            if seeds is None
            else len(seeds.diverged) == self.config.seeds
        ):
            raise UsageError(
                f"training diverged near frame {self.frames}: the weights have overflowed. "
                f"{self.out / CHECKPOINT_FILE} has the last good ones; start again with a lower lr"
            )

    def _begin_report(self, figures: dict[str, float]) -> None:
        """Starts an evaluation. In a process of its own, it goes on during the next collection."""
        if unknown := figures.keys() - set(self._columns):
            raise ValueError(f"figures: expected the columns given to start, got {sorted(unknown)}")
        self._evaluator.begin()
        clocks = {f"{name}_seconds": value for name, value in self._clocks().items()}
        by_seed = self.figures.take() | (self._learner.take_figures() if self._learner else {})
        self._begun_row = {"frames": self.frames, **clocks, **figures}, by_seed
        if not self._evaluates_aside:
            self._finish_report()

    def _finish_report(self) -> None:
        """Adds the evaluation's row to the metrics, saves, and tells the logger and callback."""
        if self._begun_row is None:
            return
        (common, figures), self._begun_row = self._begun_row, None
        config, seed_runs = self.config, self._seed_runs
        with leaving_cores_to(config.workers):
            returns = self._evaluator.returns()
        returns = returns.unflatten(0, (config.seeds, -1))[:, : config.eval_episodes]
        own = {name: returns[..., agents].mean((1, 2)) for name, agents in self._groups.items()}
        own |= figures
        seed_rows = seed_runs.add_rows(self._policy, common, own) if seed_runs else {}
        means = {name: x[list(seed_rows) or [0]].nanmean().item() for name, x in own.items()}
        row = add_row(self._history, common | means, None if seed_runs else self._policy)
        self._evaluated = self.frames
        self._bar.set_postfix_str(f"return {row['eval_return']:.1f}")
        self._save()
        by_seed = {
            f"seed-{k}/{name}": r[name] for k, r in seed_rows.items() for name in own if name in r
        }
        with self._side_stream.active():
            for listener in (self._log, *self._listeners):
                listener(row | by_seed)

    def _clocks(self) -> dict[str, float]:
        before, self._tick = self._tick, perf_counter()
        self._seconds["wall"] += self._tick - before
        return self._seconds

    def _save(self) -> None:
        random = {"cpu": torch.get_rng_state()}
        if self._device.type == "cuda":
            random["cuda"] = torch.cuda.get_rng_state(self._device)
        progress = Progress(
            config=dataclasses.asdict(self.config),
            frames=self.frames,
            evaluated=self._evaluated,
            **self._history,
            seeds=self._seed_runs.histories if self._seed_runs else [],
            writes_figures=self._writes_figures,
            seconds=self._clocks(),
            policy=self._policy.state_dict(),
            parts={name: part.state_dict() for name, part in self._parts.items()},
            random=random,
        )
        self._directory.save(progress, self._columns)
        if self._seed_runs is not None:
            self._seed_runs.save(self._policy, progress, self._columns)
        self._saved_at, self._has_saved = perf_counter(), True

    def _restore(self, saved: Checkpoint) -> History:
        if self._parts and not saved["parts"]:
            raise UsageError(f"{self.out} is one seed of a run: resume {self.out.parent} instead")
        if saved["parts"].keys() != self._parts.keys():
            raise UsageError(
                f"the checkpoint is of another recipe: it holds {list(saved['parts'])}"
            )
        load_policy(self._policy, saved["policy"])
        for name, part in self._parts.items():
            part.load_state_dict(saved["parts"][name])
        self._evaluated, self._seconds = saved["evaluated"], saved["seconds"]
        if self._seed_runs is not None:
            self._seed_runs.histories = saved["seeds"]
        torch.set_rng_state(saved["random"]["cpu"])
        if self._device.type == "cuda" and "cuda" in saved["random"]:
            torch.cuda.set_rng_state(saved["random"]["cuda"], self._device)
        return {"metrics": saved["metrics"], "best": saved["best"]}
