"""Replaces how any of torchrl's multi-agent networks computes, and keeps how it stores."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from math import prod
from threading import RLock
from typing import Any, Self

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torchrl.modules import MultiAgentMLP, MultiAgentNetBase

from marlx._modules import PlanCache, SharedOrOwn, Sources, reset_if_able, sources_of, tensor_tables
from marlx._stacking import LayerPlan, TemplateTeam
from marlx.torchrl._checkpoints import prepare_load
from marlx.torchrl._dotted_names import expose_branches
from marlx.torchrl._lazy import materialize, prepare_deepcopy
from marlx.torchrl._networks import plan_of, reshaped, team_of
from marlx.torchrl._weight_sets import (
    apply_per_set,
    flattened,
    held_tensors,
    mark_stacked,
    note_tensor_names,
    ordinary_copy,
    write_set,
)

# Held while torchrl's own code lends weights to a template, and while lazy layers get their sizes.
_template_lock = RLock()


class FusedNet(SharedOrOwn, MultiAgentNetBase):
    """Mixin for a subclass of ``MultiAgentNetBase``, which may also override ``_compute``.

    An existing instance is converted by changing its class. Call ``_adopt`` after that, or after
    torchrl's constructor.
    """

    # torchrl's, which has no types.
    _empty_net: nn.Module
    _pre_forward_check: Callable[[Tensor], Tensor]
    vmap_func_module: Callable[..., Callable[..., Tensor]]
    agent_dim: int
    initialized: bool
    _vmap_randomness: str

    def _adopt(self) -> None:
        self._marlx_plans: PlanCache[LayerPlan | None] = PlanCache()
        self._marlx_team: TemplateTeam | None = vars(self).get("_marlx_team")
        if self.use_td_params:
            expose_branches(self.params)
        elif not self.share_params:
            mark_stacked(self._empty_net)
        else:
            for layer in self._empty_net.modules():
                note_tensor_names(layer)
        # Now, since torch.compile could not make the members.
        if self._marlx_team is None and self.initialized and self._needs_members():
            self._team()

    def _needs_members(self) -> bool:
        return self._plan() is None

    def _team(self) -> TemplateTeam:
        count = None if self.share_params else self.n_agents
        team = team_of(self._empty_net, self._marlx_team, self._tensors(), count)
        if team is not self._marlx_team:
            self._marlx_team = team
        return team

    def _hidden_networks(self) -> list[tuple[str, nn.Module]]:
        """For ``explain``: modules that this one runs, and the names that stand for them."""
        team = self._marlx_team
        return [("_empty_net", member) for member in (team.members if team else ())]

    def _tensors(self) -> dict[str, Tensor]:
        """The weights as of now, by their names in ``_empty_net``: losses swap them."""
        children: Any = self._modules  # attribute access to a child costs a microsecond
        if self.use_td_params:
            return flattened(children["params"]._param_td)
        return held_tensors(children["_empty_net"])

    def forward(self, *inputs: Tensor) -> Tensor:
        x = inputs[0] if len(inputs) == 1 and isinstance(inputs[0], Tensor) else _joined(inputs)
        ndim = x.ndim
        if not -ndim <= self.agent_dim < ndim:
            raise ValueError(
                f"input: expected {self.n_agents} agents on axis {self.agent_dim}, "
                f"got shape {list(x.shape)}"
            )
        axis = self.agent_dim % ndim
        x = self._pre_forward_check(x)
        in_dim = None if self.centralized else axis
        if not self.initialized:
            self._initialize(x, in_dim)
        y = self._compute(x, in_dim, axis)
        if self.share_params and self.centralized:
            sizes = [*y.shape]
            sizes.insert(axis, self.n_agents)
            return y.unsqueeze(axis).expand(*sizes)
        if y.shape[axis] != self.n_agents:
            raise ValueError(
                f"output: expected {self.n_agents} agents on axis {axis}, got shape {list(y.shape)}"
            )
        return y

    def _compute(self, x: Tensor, in_dim: int | None, out_dim: int) -> Tensor:
        """Runs the networks on checked input, with the agent axis as in vmap.

        With shared weights it runs the one network on ``x`` as it is, and adds no axis.
        """
        net: Any = self._modules["_empty_net"]
        plan = self._marlx_plans.get(self, self._modules, type(self)._plan, FusedNet._sources)
        draws_alike = not self.share_params and self._vmap_randomness != "different"
        if draws_alike and (plan is None or plan.is_random):  # which only vmap itself can do
            dims = {"in_dims": (0, in_dim), "out_dims": (out_dim,)}
            with _template_lock:
                mapped = self.vmap_func_module(net, **dims, randomness=self._vmap_randomness)
                return mapped(self.params, x)
        if plan is None:
            return self._run_members(x, in_dim, out_dim)
        if self.share_params:
            return reshaped(net, plan.run_unstacked(x))
        y = plan.shortcut(x) if in_dim == x.ndim - 2 else None
        return reshaped(net, plan.run(x, in_dim, out_dim, self.n_agents) if y is None else y)

    def _run_members(self, x: Tensor, in_dim: int | None, out_dim: int) -> Tensor:
        batch = None
        if isinstance(self, MultiAgentMLP):  # whose layers, such as BatchNorm1d, expect rows
            batch = x.shape[: -1 if self.share_params else out_dim]
            x = x.reshape(prod(batch), *x.shape[len(batch) :])
            in_dim, out_dim = in_dim if in_dim is None else 1, 1
        if self.share_params:
            y = self._team().run(self._tensors(), True, x, None, 0).squeeze(0)
        else:
            y = self._team().run(self._tensors(), False, x, in_dim, out_dim)
        return y if batch is None else y.reshape((*batch, *y.shape[1:]))

    def _plan(self) -> LayerPlan | None:
        return plan_of(self._empty_net, self._tensors(), self.share_params)

    def _sources(self) -> Sources | None:
        layers = list(self._empty_net.modules())
        tables: list[Any] = [self._modules, *tensor_tables(layers)]
        if self.use_td_params:
            layers.append(self.params)
            pending = [self.params._param_td]
            while pending:
                params = pending.pop()
                if type(params) is not TensorDict:
                    return None
                tables += (params.__dict__, params._tensordict)
                pending += (v for v in params._tensordict.values() if not isinstance(v, Tensor))
        return sources_of(layers, tables)

    def _initialize(self, x: Tensor, in_dim: int | None) -> None:
        shape = list(x.shape)
        if in_dim is not None and not self.share_params:
            del shape[in_dim]
        with _template_lock:
            if not self.initialized:
                materialize(self._empty_net, self._tensors(), self._entries(), shape, x)
                self.initialized = True
                self._adopt()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self._marlx_team is not None:
            self._team()  # now, since torch.compile could not pass the change on
        return self

    def apply(self, fn: Callable[[nn.Module], Any]) -> Self:
        """Applies ``fn`` to an ordinary network per weight set, and keeps what it changes."""
        apply_per_set(fn, self._empty_net, self._tensors(), self._entries())
        for name, child in self.named_children():
            if name not in ("params", "_empty_net"):
                child.apply(fn)
        fn(self)
        return self

    def reset_parameters(self) -> None:
        """Draws each weight set as its own network would be drawn."""
        apply_per_set(reset_if_able, self._empty_net, self._tensors(), self._entries())

    def get_stateful_net(self, copy: bool = True) -> nn.Module:
        """As in torchrl, but the result's ``apply`` visits ordinary layers, agent by agent."""
        self._follow_layers()
        with _template_lock:
            net = super().get_stateful_net(copy)
        if not self.share_params:
            mark_stacked(net, restack=True)
        return net

    def from_stateful_net(self, stateful_net: nn.Module) -> None:
        self._follow_layers()
        super().from_stateful_net(stateful_net)

    def _follow_layers(self) -> None:
        """Brings ``params`` up to date where the layers hold the weights, which may be new ones."""
        if not self.use_td_params and self.initialized:
            tensors: Any = {tuple(name.split(".")): t for name, t in self._tensors().items()}
            self.params: Any = TensorDict(tensors, self.params.batch_size)

    def _copy_agent(self, i: int) -> nn.Module:
        number = None if self.share_params else i
        net = self._empty_net if self._marlx_team is None else self._team().members[number or 0]
        return ordinary_copy(net, self._tensors(), number)

    def _write_agent(self, i: int, tensors: Mapping[str, Tensor]) -> None:
        write_set(self._tensors(), None if self.share_params else i, tensors)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        _, _, missing, unexpected, errors = rest
        prepare_load(self, state_dict, prefix, missing, unexpected, errors)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._follow_layers()
        self._adopt()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        prepare_deepcopy(self, memo)
        copy = memo[id(self)] = object.__new__(type(self))
        copy.__setstate__(deepcopy(self.__getstate__(), memo))
        return copy

    def __repr__(self) -> str:
        with _template_lock:  # torchrl lends it the weights meanwhile
            return super().__repr__()


def _joined(inputs: tuple[Any, ...]) -> Tensor:
    for index, x in enumerate(inputs or (None,)):
        if not isinstance(x, Tensor):
            raise TypeError(f"input {index}: expected a tensor, got {type(x).__name__}")
    return torch.cat(inputs, -1)
