"""A run's evaluations: in the run's own process, or in a second one while the run collects."""

import io
import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torchrl.envs import EnvBase

from marlx.train.child_process import EXIT_SECONDS, cause_of_death, live_as_long_as_parent
from marlx.train.errors import RunError
from marlx.train.evaluation import episode_returns
from marlx.train.networks import prepared_for
from marlx.train.random_streams import RandomStream


class Evaluator:
    """Plays `policy` in the environments of `start_envs()`, with random generators of its own.

    An environment may draw from, or reseed, generators that training also uses.
    """

    def __init__(
        self, policy: nn.Module, start_envs: Callable[[], EnvBase], stream: RandomStream
    ) -> None:
        self._policy, self._stream = policy, stream
        with stream.active():
            self._env = prepared_for(policy, start_envs())

    def begin(self) -> None:
        """The policy must stay as it is until `returns` is called."""

    def returns(self) -> Tensor:
        """`[envs, agents]`."""
        with self._stream.active():
            return episode_returns(self._policy, self._env)

    def close(self) -> None:
        self._env.close(raise_if_closed=False)


class EvaluatorProcess:
    """An `Evaluator` in a process of its own, which works between `begin` and `returns`."""

    def __init__(
        self, policy: nn.Module, start_envs: Callable[[], EnvBase], stream: RandomStream
    ) -> None:
        self._policy = policy
        context = multiprocessing.get_context("spawn")
        self._channel, far_end = context.Pipe()
        arguments = cloudpickle.dumps((policy, start_envs, stream))
        self._process = context.Process(target=_serve, args=(far_end, arguments), daemon=True)
        self._process.start()
        far_end.close()

    def begin(self) -> None:
        with self._noticing_death():
            _send(self._channel, self._policy.state_dict())

    def returns(self) -> Tensor:
        with self._noticing_death():
            return _receive(self._channel)

    def close(self) -> None:
        self._channel.close()  # which ends the process's loop
        self._process.join(EXIT_SECONDS)
        self._process.kill()
        self._process.join()

    @contextmanager
    def _noticing_death(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            self._process.join()
            cause = cause_of_death(self._process.exitcode or 0)
            raise RunError(f"the evaluation's process has died with {cause}") from None


def _serve(channel: Connection, arguments: bytes) -> None:
    live_as_long_as_parent()
    torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    policy, start_envs, stream = cloudpickle.loads(arguments)
    evaluator = Evaluator(policy, start_envs, stream)
    with closing(evaluator):
        while (weights := _next_weights(channel)) is not None:
            policy.load_state_dict(weights)
            returns = evaluator.returns()
            with suppress(ConnectionError):  # the run has stopped meanwhile
                _send(channel, returns)


def _next_weights(channel: Connection) -> dict[str, Tensor] | None:
    with suppress(EOFError, OSError):
        return _receive(channel)
    return None


# As bytes, because torch would pass tensors through shared memory, of which containers have little.
def _send(channel: Connection, tensors: Any) -> None:
    buffer = io.BytesIO()
    torch.save(tensors, buffer)
    channel.send_bytes(buffer.getbuffer())


def _receive(channel: Connection) -> Any:
    return torch.load(io.BytesIO(channel.recv_bytes()), weights_only=True)
