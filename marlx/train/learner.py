"""One gradient step on a torchrl loss."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives import LossModule, SoftUpdate

import marlx
from marlx.train.config import BaseConfig
from marlx.train.errors import UsageError
from marlx.train.keys import ALIVE

# Compiling takes about as long as this many updates save.
LEAST_CAPTURED_UPDATES = 3000


class Learner:
    """Fused Adam on `loss`. With `tau`, its target networks follow after every step.

    The loss's terms are `[*rows, agents]` (`reduction="none"`), and their mean over the living
    agents is minimised; or they are scalars. With several seeds, a minibatch is `[rows, seeds]`,
    and each seed takes the step that it would take alone.

    Attributes:
        update: takes one step on a minibatch.
        figure_names: the loss's terms and `grad_norm`, as `take_figures` has them.
    """

    def __init__(self, loss: LossModule, config: BaseConfig, tau: float | None = None) -> None:
        self.loss, self._config = loss, config
        # By name: Adam's saved state goes by position, whichever torchrl made the loss.
        named = [(name, p) for name, p in sorted(loss.named_parameters()) if p.requires_grad]
        self.parameters = [parameter for _, parameter in named]
        # SAC puts the axis of its two critics first.
        self._seed_axes = [int(name.startswith("qvalue_network")) for name, _ in named]
        rates = config.learning_rates
        self.optimizer: Any = torch.optim.Adam(self.parameters, max(rates), fused=True)
        device = self.parameters[0].device
        self._rate_shares = (
            torch.tensor(rates, device=device) / max(rates) if len(set(rates)) > 1 else None
        )
        self.targets = None if tau is None else SoftUpdate(loss, tau=tau)
        self._terms = [str(key) for key in loss.out_keys if str(key).startswith("loss")]
        self.figure_names = [*self._terms, "grad_norm"]
        # The figures' sums, and then the number of updates.
        self._sums = torch.zeros(len(self.figure_names) + 1, config.seeds, device=device)
        repays = device.type == "cuda" or config.planned_updates >= LEAST_CAPTURED_UPDATES
        self.update: Callable[[TensorDictBase], None] = (
            marlx.capture(self._update) if config.capture and repays else self._update
        )

    def _update(self, minibatch: TensorDictBase) -> None:
        seeds = self._config.seeds
        minibatch = minibatch if seeds == 1 else minibatch.transpose(0, 1).contiguous()
        terms = self.loss(minibatch)
        means = [_mean_per_seed(terms[name], minibatch, seeds) for name in self._terms]
        self.optimizer.zero_grad()
        torch.stack(means).sum().backward()
        norms = self._clip()
        self._step()
        if self.targets is not None:
            self.targets.step()
        self._sums += torch.stack([*means, norms, torch.ones_like(norms)]).detach()

    def _clip(self) -> Tensor:
        """Returns each seed's norm from before."""
        limit = self._config.max_grad_norm
        if self._config.seeds == 1:
            grads = [p.grad for p in self.parameters if p.grad is not None]
            norm = torch.nn.utils.get_total_norm(grads)
            # Fused Adam divides by `grad_scale` as it goes, for GradScaler: this needs no own pass.
            self.optimizer.grad_scale = (norm / limit).clamp(min=1)
            return norm.view(1)
        grads = self._by_seed([p.grad for p in self.parameters])
        squares = [grad.square().sum(tuple(range(grad.ndim - 1))) for grad in grads]
        norms = torch.stack(squares).sum(0).sqrt()
        for grad in grads:
            grad.div_((norms / limit).clamp(min=1))
        return norms

    def _step(self) -> None:
        if self._rate_shares is None:
            self.optimizer.step()
            vars(self.optimizer).pop("grad_scale", None)
            return
        weights = self._by_seed([p.detach() for p in self.parameters])
        before = [weight.clone() for weight in weights]
        self.optimizer.step()  # at the largest rate, to which Adam's step is proportional
        for weight, start in zip(weights, before, strict=True):
            weight.lerp_(start, 1 - self._rate_shares)

    def _by_seed(self, tensors: list[Any]) -> list[Tensor]:
        """Views with the seeds on the last axis."""
        pairs = zip(tensors, self._seed_axes, strict=True)
        return [tensor.movedim(axis, -1) for tensor, axis in pairs if tensor is not None]

    def set_progress(self, frames: int) -> None:
        """Sets the learning rate for the updates after so many frames."""
        config = self._config
        left = max(1 - frames / config.frames, 0.0) if config.lr_schedule == "linear" else 1.0
        self.optimizer.param_groups[0]["lr"] = max(config.learning_rates) * left

    def take_figures(self) -> dict[str, Tensor]:
        """Each figure's mean `[seeds]` over the updates since the last call, if there were any."""
        *sums, count = self._sums.to("cpu", copy=True)
        self._sums.zero_()
        pairs = zip(self.figure_names, sums, strict=True)
        return {name: total / count for name, total in pairs} if count.any() else {}

    def _weights(self) -> dict[str, Tensor]:
        # Not the loss's state_dict, whose other entries differ between versions of torchrl.
        targets = {k: t for k, t in self.loss.named_buffers() if k.startswith("target_")}
        return {k: t.detach() for k, t in (dict(self.loss.named_parameters()) | targets).items()}

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self._weights(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        weights, saved = self._weights(), state["weights"]
        for name in sorted(weights.keys() | saved.keys()):
            if name not in weights or name not in saved or weights[name].shape != saved[name].shape:
                raise UsageError(f"the checkpoint is of other networks: {name} does not match")
            weights[name].copy_(saved[name])
        self.optimizer.load_state_dict(state["optimizer"])


def _mean_per_seed(term: Tensor, minibatch: TensorDictBase, seeds: int) -> Tensor:
    if term.ndim == 0 and seeds == 1:
        return term.view(1)
    if term.ndim == 0:
        # QMixerLoss always takes the mean over all seeds. That has the right gradient for each,
        # and its squared errors have the right values.
        own = minibatch["td_error"].reshape(seeds, -1).mean(1)
        return _ValueWithGradientOf.apply(own, term)
    alive = minibatch.get(ALIVE, None)
    if alive is None:
        return term.reshape(seeds, -1).mean(1)
    total = term.where(alive.squeeze(-1), 0.0).reshape(seeds, -1).sum(1)
    return total / alive.reshape(seeds, -1).sum(1).clamp(min=1)


class _ValueWithGradientOf(torch.autograd.Function):
    """`values`, each of which passes its gradient on to the scalar `other`."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, other: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad.sum()
