"""Replaces how any of torchrl's multi-agent networks computes, and keeps how it stores."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, Self

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torchrl.modules import MLP, MultiAgentNetBase

from marlx.nn._fusion import Plan
from marlx.nn._hooks import has_global_hooks, has_hooks
from marlx.nn._named import Tree, gather
from marlx.nn._per_agent import exclusively
from marlx.nn._remembered import Table, remembered_plan
from marlx.nn._sequence import chain_of, children_of, plan_of, run_stacked, run_unstacked
from marlx.nn._team import SharedOrOwn
from marlx.nn._template import apply_per_set, mark_stacked, member, reset_if_able, write_set
from marlx.torchrl._checkpoints import prepare_load
from marlx.torchrl._dotted_names import expose_branches
from marlx.torchrl._lazy import materialize, prepare_deepcopy


class FusedNet(SharedOrOwn, MultiAgentNetBase):
    """Mixin for a subclass of ``MultiAgentNetBase``, which may also override ``_compute``.

    It has no state of its own, so an existing instance is converted by changing its class. Call
    ``_adopt`` after that, or after torchrl's constructor.
    """

    # torchrl's, which has no types.
    _empty_net: nn.Module
    _pre_forward_check: Callable[[Tensor], Tensor]
    agent_dim: int
    initialized: bool
    vmap_randomness: str

    def _adopt(self) -> None:
        holds_stacks = not self.use_td_params
        # A network of the user's own class runs under vmap, where marked layers find the kernels.
        is_custom = type(self._empty_net).forward not in (MLP.forward, nn.Sequential.forward)
        if not self.share_params and (holds_stacks or is_custom):
            mark_stacked(self._empty_net)
        if self.use_td_params:
            expose_branches(self.params)

    def _tree(self) -> Tree | None:
        """The weights as of now: losses swap them between calls. None if the layers hold them."""
        children: Any = self._modules  # attribute access to a child costs a microsecond
        return _nested(children["params"]._param_td) if self.use_td_params else None

    def _tensors(self) -> dict[str, Tensor]:
        """The weights as of now, by their dotted names in ``_empty_net``."""
        return gather(self._empty_net, self._tree())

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
        planned = remembered_plan(self, FusedNet._plan, FusedNet._tables)
        if self.share_params:
            y = run_unstacked(planned, x)
        else:
            sets = range(self.n_agents)
            y = run_stacked(planned, x, in_dim, out_dim, sets, randomness=self.vmap_randomness)
        net: Any = self._modules["_empty_net"]
        if vars(net).get("_reshape_out") and _is_plain_mlp(net):
            y = y.view(*y.shape[:-1], *net.out_features)
        return y

    def _plan(self) -> Plan:
        net: Any = self._modules["_empty_net"]
        return plan_of((children_of if _is_plain_mlp(net) else chain_of)(net, self._tree()))

    def _tables(self) -> list[Table] | None:
        """The dicts that ``_tree`` reads, if those are all."""
        tables: list[Table] = []
        pending: list[Any] = [self.params._param_td] if self.use_td_params else []
        while pending:
            params = pending.pop()
            if type(params) is not TensorDict:
                return None
            tables += (params.__dict__, params._tensordict)
            pending += (v for v in params._tensordict.values() if not isinstance(v, Tensor))
        return tables

    def _initialize(self, x: Tensor, in_dim: int | None) -> None:
        shape = list(x.shape)
        if in_dim is not None and not self.share_params:
            del shape[in_dim]
        with exclusively(self._empty_net):
            if not self.initialized:
                materialize(self._empty_net, self._tensors(), self._entries(), shape, x)
                self._adopt()
                self.initialized = True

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
        with exclusively(self._empty_net):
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
        return member(self._empty_net, self._tensors(), None if self.share_params else i)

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
        with exclusively(self._empty_net):  # torchrl lends it the weights meanwhile
            return super().__repr__()


def _is_plain_mlp(net: nn.Module) -> bool:
    return type(net).forward is MLP.forward and not (has_hooks(net) or has_global_hooks())


def _joined(inputs: tuple[Any, ...]) -> Tensor:
    for index, x in enumerate(inputs or (None,)):
        if not isinstance(x, Tensor):
            raise TypeError(f"input {index}: expected a tensor, got {type(x).__name__}")
    return torch.cat(inputs, -1)


def _nested(params: Any) -> Tree:
    """The tensordict as plain dicts. For speed, a layer's is the tensordict's own: only read it."""
    if type(params) is not TensorDict:
        return {k: v if isinstance(v, Tensor) else _nested(v) for k, v in params.items()}
    tree = entries = params._tensordict
    for name, value in entries.items():
        if type(value) is TensorDict or not isinstance(value, Tensor):
            if tree is entries:
                tree = dict(entries)
            tree[name] = _nested(value)
    return tree
