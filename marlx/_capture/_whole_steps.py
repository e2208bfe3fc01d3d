"""After an error or Ctrl-C, weights and optimizers are those of a whole step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds a Ctrl-C back until the end. Only the main thread ever gets one."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            signal.raise_signal(signal.SIGINT)


class Undo:
    """For a call that is not replayed: copies of what it writes to, from before it did."""

    def __init__(self) -> None:
        self._copies: dict[Any, tuple[Tensor, Tensor]] = {}
        self._states: dict[Optimizer, dict[Tensor, dict[str, Any]]] = {}
        self._thread = threading.get_ident()

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor, _ in self._copies.values()]

    def save(self, tensor: Tensor) -> None:
        place = tensor.data_ptr(), tensor.shape, tensor.stride()
        if place not in self._copies:
            alias = tensor.detach()
            self._copies[place] = alias, alias.clone()

    @contextmanager
    def on_error(self) -> Iterator[None]:
        hook = register_optimizer_step_pre_hook(self._before_step)
        try:
            yield
        except BaseException:
            self._restore()
            raise
        finally:
            hook.remove()

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        """An optimizer makes its state in its first step."""
        if threading.get_ident() == self._thread and optimizer not in self._states:
            self._states[optimizer] = {p: dict(state) for p, state in optimizer.state.items()}

    def _restore(self) -> None:
        with uninterrupted(), torch.inference_mode():
            for tensor, copy in reversed(self._copies.values()):  # the oldest copy wins
                tensor.copy_(copy)
            for optimizer, states in self._states.items():
                optimizer.state.clear()
                optimizer.state.update(states)
