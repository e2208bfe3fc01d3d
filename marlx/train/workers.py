"""Environments in worker processes, and on the networks' device."""

import multiprocessing
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torchrl.envs import DeviceCastTransform, EnvBase, ParallelEnv

MakeEnv = Callable[[int], EnvBase]
_PATIENCE_SECONDS = 1.0  # between looks at whether a silent worker is alive


class _Workers(ParallelEnv):
    """Sleeps while the workers step.

    torchrl 0.15 spins on shared flags instead, which takes a core from them. Given no flags, its
    workers set events, as those of 0.11 do.
    """

    _denied_flags = False

    @property
    def _shm_done_flags(self) -> None:
        return None

    @_shm_done_flags.setter
    def _shm_done_flags(self, flags: object) -> None:
        self._denied_flags = True

    def _wait_for_workers(self, workers: Sequence[int]) -> None:
        if not (self._denied_flags and self._use_buffers):
            super()._wait_for_workers(workers)
            return
        for index in workers:
            while not self._events[index].wait(_PATIENCE_SECONDS):
                if not self._workers[index].is_alive():
                    raise RuntimeError(f"worker {index} has died")
            self._events[index].clear()


def start_envs(
    make_env: MakeEnv, n_envs: int, *, seed: int, workers: int = 0, device: str = "cpu"
) -> EnvBase:
    """`make_env(n_envs)`, or with workers `[workers, n_envs / workers]` of them, rounded up.

    The workers only simulate. The policy acts for all of them at once in this process, so there
    are no weights to send and the number of workers does not change a run's result.
    """
    if workers:
        env = _Workers(
            workers,
            partial(_in_worker, make_env, -(-n_envs // workers)),
            mp_start_method="spawn",
            daemon=True,
            # torchrl would take threads away for good, but the workers rest during training.
            num_threads=torch.get_num_threads(),
        )
    else:
        env = make_env(n_envs)
    env.set_seed(seed)
    here, there = env.device or torch.device("cpu"), torch.empty(0, device=device).device
    return env if here == there else env.append_transform(DeviceCastTransform(there, here))


@contextmanager
def leaving_cores_to(workers: int) -> Iterator[None]:
    """While the workers step: torch's idle threads spin for milliseconds after each action."""
    threads = torch.get_num_threads()
    if not workers:
        yield
        return
    torch.set_num_threads(max(1, threads - workers))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _in_worker(make_env: MakeEnv, n_envs: int) -> EnvBase:
    # A terminal sends Ctrl-C to the workers too. It is the main process that closes them.
    if multiprocessing.parent_process() is not None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    return make_env(n_envs)
