"""Environments in worker processes, and on the networks' device."""

import multiprocessing
import signal
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torchrl.envs import DeviceCastTransform, EnvBase, ParallelEnv

MakeEnv = Callable[[int], EnvBase]
_POLL_SECONDS = 2e-4


class _Workers(ParallelEnv):
    """Sleeps while the workers step. torchrl 0.15 spins on flags, taking a core from them."""

    def _wait_for_workers(self, workers: Sequence[int]) -> None:
        flags = vars(self).get("_shm_done_flags") if self._use_buffers else None
        while flags and any(not flags[i] and self._workers[i].is_alive() for i in workers):
            time.sleep(_POLL_SECONDS)
        super()._wait_for_workers(workers)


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
            # The workers rest during training, so this process keeps all its threads.
            num_threads=torch.get_num_threads(),
        )
    else:
        env = make_env(n_envs)
    env.set_seed(seed)
    here, there = env.device or torch.device("cpu"), torch.empty(0, device=device).device
    return env if here == there else env.append_transform(DeviceCastTransform(there, here))


def _in_worker(make_env: MakeEnv, n_envs: int) -> EnvBase:
    # A terminal sends Ctrl-C to the workers too. It is the main process that closes them.
    if multiprocessing.parent_process() is not None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    return make_env(n_envs)
