"""torchrl's `ParallelEnv`, made to sleep while it waits and to notice dead and hung workers."""

import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing import connection
from typing import Any

import torch
import torchrl._utils
from tensordict import TensorDictBase
from torchrl.envs import EnvBase, ParallelEnv

from marlx.train.child_process import EXIT_SECONDS, cause_of_death, live_as_long_as_parent
from marlx.train.errors import RunError


def time_limit() -> float:
    """Seconds that another process may take to answer: torchrl's `BATCHED_PIPE_TIMEOUT`."""
    return torchrl._utils.BATCHED_PIPE_TIMEOUT


def hang_error(who: str, seconds: float) -> RunError:
    return RunError(
        f"{who} gave no answer in {seconds:g} s; if it is only slow, raise that limit with the "
        "environment variable BATCHED_PIPE_TIMEOUT"
    )


class _PipeEvent:
    """A `multiprocessing.Event` without a lock, which a process could hold when it is killed."""

    def __init__(self) -> None:
        self.reader, self._writer = multiprocessing.Pipe(duplex=False)

    def set(self) -> None:
        self._writer.send_bytes(b"")

    def wait(self, timeout: float | None = None) -> bool:
        return self.reader.poll(timeout)

    def clear(self) -> None:
        while self.reader.poll():
            self.reader.recv_bytes()


class WatchedParallelEnv(ParallelEnv):
    """`workers` processes, each with `make_env()`. If one dies or hangs, all are ended.

    torchrl 0.15 spins on shared flags while it waits, which takes a core from the workers. Given
    no flags, its workers set events, as those of 0.11 do. These events are pipes here, so that one
    system call waits for a worker's answer or for any worker's death.
    """

    _workers: list[Any]
    _events: Any
    parent_channels: list[connection.Connection]

    def __init__(self, workers: int, make_env: Callable[[], EnvBase]) -> None:
        super().__init__(
            workers,
            partial(_made_in_worker, make_env, os.getpid()),
            mp_start_method="spawn",
            daemon=True,
            # torchrl would take threads away for good, but the workers rest during training.
            num_threads=torch.get_num_threads(),
        )

    def __setattr__(self, name: str, value: Any) -> None:
        # torchrl's `_start_workers` makes both of these and passes them on at once.
        if name == "_shm_done_flags":
            value = None
        elif name == "_events" and value is not None:
            value = [_PipeEvent() for _ in value]
        super().__setattr__(name, value)

    def check_alive(self) -> None:
        """Raise if a worker has died."""
        for index, worker in enumerate(self._processes()):
            if (code := worker.exitcode) is not None:
                self._kill_workers()
                raise RunError(f"worker {index} has died with {cause_of_death(code)}")

    def _start_workers(self) -> None:
        try:
            with self._deadline("a starting worker"):
                super()._start_workers()
        except (EOFError, ConnectionError) as error:
            self._end_workers()
            raise RunError("a worker has died while it started") from error

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        with self._noticing_deaths(), self._deadline("a worker"):
            return super().set_seed(seed, static_seed)

    def _reset(self, tensordict: TensorDictBase, **kwargs: Any) -> TensorDictBase:
        with self._noticing_deaths():
            return super()._reset(tensordict, **kwargs)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        with self._noticing_deaths():
            return super()._step(tensordict)

    def step_and_maybe_reset(
        self, tensordict: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        with self._noticing_deaths():
            return super().step_and_maybe_reset(tensordict)

    def _wait_for_workers(self, indices: Sequence[int]) -> None:
        deadline = time.monotonic() + self.BATCHED_PIPE_TIMEOUT
        deaths = [worker.sentinel for worker in self._workers]
        for index in indices:
            # Without shared buffers the answer itself comes through the channel.
            event = self._events[index]
            answer = event.reader if self._use_buffers else self.parent_channels[index]
            ready = connection.wait([answer, *deaths], deadline - time.monotonic())
            if not ready:
                self._kill_workers()
                raise hang_error(f"worker {index}", self.BATCHED_PIPE_TIMEOUT)
            if answer not in ready:
                raise EOFError  # as a dead worker's channel does
            event.clear()

    def _shutdown_workers(self) -> None:
        # torchrl's own raises if a worker is dead, and in 0.11 waits for a hung one without end.
        for channel in self.parent_channels:
            with suppress(OSError):
                channel.send(("close", None))
        deadline = time.monotonic() + EXIT_SECONDS
        try:
            for worker in self._workers:
                worker.join(max(0.0, deadline - time.monotonic()))
        finally:
            self._end_workers()
        for channel in self.parent_channels:
            channel.close()
        self._workers, self.parent_channels, self._events = [], [], None

    @contextmanager
    def _noticing_deaths(self) -> Iterator[None]:
        self.check_alive()
        try:
            yield
        except (EOFError, ConnectionError):
            # A process closes its pipes a moment before it has an exit code.
            workers = {worker.sentinel: worker for worker in self._processes()}
            for sentinel in connection.wait(list(workers), EXIT_SECONDS):
                workers[sentinel].join(EXIT_SECONDS)
            self.check_alive()
            raise

    @contextmanager
    def _deadline(self, who: str) -> Iterator[None]:
        """For calls that torchrl makes without a time limit: killing the workers unblocks them."""
        seconds, is_late = time_limit(), threading.Event()

        def expire() -> None:
            is_late.set()
            self._kill_workers()

        timer = threading.Timer(seconds, expire)
        timer.start()
        try:
            yield
        except (EOFError, ConnectionError):
            if is_late.is_set():
                self._end_workers()
                raise hang_error(who, seconds) from None
            raise
        finally:
            timer.cancel()

    def _processes(self) -> list[Any]:
        return vars(self).get("_workers", [])  # torchrl's `__getattr__` would start them

    def _kill_workers(self) -> None:
        for worker in self._processes():
            worker.kill()

    def _end_workers(self) -> None:
        self._kill_workers()
        for worker in self._processes():
            worker.join()


def _made_in_worker(make_env: Callable[[], EnvBase], main_pid: int) -> EnvBase:
    if os.getpid() != main_pid:  # torchrl also makes one in the main process, for its specs
        live_as_long_as_parent()
        # torchrl's worker would quit after this long without a command. The evaluation's workers
        # may be idle for hours.
        vars(torchrl._utils)["BATCHED_PIPE_TIMEOUT"] = None
    return make_env()
