"""A callback that replays BenchMARL's updates with ``marlx.capture``."""

from functools import partial
from typing import Any

from benchmarl.experiment import Callback, Experiment
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import SoftUpdate

import marlx


class Capture(Callback):
    """Pass it among an ``Experiment``'s callbacks. The experiment takes the same steps, faster."""

    def on_setup(self) -> None:
        updates = {group: _GroupUpdate(self.experiment, group) for group in self.experiment.losses}
        # BenchMARL has no hook around an update, and its own reads the gradient's norm as a float.
        self.experiment._optimizer_loop = partial(_sample_and_update, self.experiment, updates)


class _GroupUpdate:
    """It holds only what an update reads, so that the experiment's counters do not guard it."""

    def __init__(self, experiment: Experiment, group: str) -> None:
        self.loss, self.optimizers = experiment.losses[group], experiment.optimizers[group]
        self.process = partial(experiment.algorithm.process_loss_vals, group)
        self.settings = experiment.config
        updater = experiment.target_updaters[group]
        self.soft_updater = updater if isinstance(updater, SoftUpdate) else None
        self.run = marlx.capture(self._update)

    def _update(self, minibatch: TensorDictBase) -> TensorDictBase:
        terms = self.loss(minibatch)
        figures = terms.detach()
        for name, term in self.process(terms).items():
            if name in self.optimizers:
                optimizer = self.optimizers[name]
                term.backward()
                figures[f"grad_norm_{name}"] = self._clip(optimizer)
                optimizer.step()
                optimizer.zero_grad()
        if self.soft_updater is not None:
            self.soft_updater.step()
        return figures

    def _clip(self, optimizer: Any) -> Tensor:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        limit = self.settings.clip_grad_val
        if limit is not None and self.settings.clip_grad_norm:
            nn.utils.clip_grads_with_norm_(parameters, limit, norm)
        elif limit is not None:
            nn.utils.clip_grad_value_(parameters, limit)
        return norm


def _sample_and_update(
    experiment: Experiment, updates: dict[str, _GroupUpdate], group: str
) -> TensorDictBase:
    replay, updater = experiment.replay_buffers[group], experiment.target_updaters[group]
    minibatch = replay.sample().to(experiment.config.train_device)
    figures = updates[group].run(minibatch)
    replay.update_tensordict_priority(minibatch)
    if updater is not updates[group].soft_updater:  # a hard update counts its steps in Python
        updater.step()
    if (more := experiment._on_train_step(minibatch, group)) is not None:
        figures.update(more)
    return figures
