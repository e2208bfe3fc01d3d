"""Same-shaped torch modules as one module."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils import _pytree as pytree

from marlx import _ops
from marlx.nn._arguments import check_agent_axis, integer, is_list
from marlx.nn._differences import first_difference
from marlx.nn._fusion import Plan
from marlx.nn._hooks import has_global_hooks, has_hooks
from marlx.nn._kernel_layers import KernelRNN
from marlx.nn._named import STACKED_NAMES, Tree, gather, named_tensors, owner, tensor_attributes
from marlx.nn._per_agent import call_per_agent
from marlx.nn._remembered import Table, remembered_plan, tables_of
from marlx.nn._sequence import chain_of, plan_of, run_stacked
from marlx.nn._team import TeamModule
from marlx.nn._template import (
    apply_per_set,
    copy_with,
    mark_stacked,
    member,
    reset_if_able,
    write_set,
)

InDim = int | tuple[int | None, ...] | None


def stack(modules: Iterable[nn.Module], *, in_dim: InDim = -2, out_dim: int = -2) -> "Stack":
    """Joins same-shaped modules into one that computes what a loop over them would.

    Their tensors are copied, and keep their ``state_dict`` keys with a leading axis of members.
    Linear layers with their LayerNorms and activations, LSTMs and GRUs run on the kernels, also
    inside classes of your own.

    Args:
        modules: the members, which may differ in nothing but the values of their tensors.
        in_dim: the members' axis in each tensor passed by position, as in ``torch.vmap``. None
            gives all members the same input; a tuple has an entry per argument.
        out_dim: the members' axis in each tensor returned.
    """
    return Stack(modules, in_dim=in_dim, out_dim=out_dim)


class Stack(TeamModule):
    """What ``marlx.stack`` returns."""

    _template: nn.Module

    def __init__(
        self, modules: Iterable[nn.Module], *, in_dim: InDim = -2, out_dim: int = -2
    ) -> None:
        super().__init__()
        members = _checked_members(modules)
        for dim in in_dim if isinstance(in_dim, tuple) else (in_dim,):
            if dim is not None:
                integer("in_dim", dim)
        self.in_dim, self.out_dim = in_dim, integer("out_dim", out_dim)
        self.n_agents = len(members)
        self._sets = tuple(range(len(members)))
        self._team = _ops.PLAIN
        template = _stacked_template(members)
        # The template is no child, which would prefix every key: this module takes its place, by
        # sharing the tables that hold its layers and tensors.
        tables = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set", "training")
        vars(self).update({name: vars(template)[name] for name in tables}, _template=template)
        vars(self)[STACKED_NAMES] = vars(template).get(STACKED_NAMES, ())

    @property
    def weight_sets(self) -> tuple[int, ...]:
        return self._sets

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Calls each member. Keyword arguments, and those that hold no tensor, go to all alike."""
        in_dim = self.in_dim
        if isinstance(in_dim, tuple):
            if len(args) > len(in_dim):
                raise TypeError(
                    f"expected at most {len(in_dim)} inputs, as in_dim has, got {len(args)}"
                )
            return self._run(args, kwargs, in_dim[: len(args)], self._sets)
        return self._run(args, kwargs, (in_dim,) * len(args), self._sets)

    def _run(
        self,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        dims: Sequence[int | None],
        sets: Sequence[int],
    ) -> Any:
        state = self.__dict__
        template, tree = state["_template"], self._tree() if state[STACKED_NAMES] else None
        is_rnn = type(template).forward is KernelRNN.forward
        if is_rnn and tree is None and not kwargs and self._suits_team_call(template, args, dims):
            return template.run_team(*args)
        if kwargs or len(args) != 1 or not isinstance(args[0], Tensor):
            return call_per_agent(template, tree, sets, args, kwargs, dims, self.out_dim)
        x, dim = args[0], dims[0]
        if dim is not None:
            check_agent_axis(0, x, dim, len(sets))
        planned = self._plan() if tree else remembered_plan(self, Stack._plan, Stack._tables)
        return run_stacked(planned, x, dim, self.out_dim, sets, self._team)

    def _plan(self) -> Plan:
        return plan_of(chain_of(self._template, self._tree()))

    def _tables(self) -> list[Table]:
        return tables_of(self._template)

    def _suits_team_call(self, rnn: Any, args: tuple[Any, ...], dims: Sequence[int | None]) -> bool:
        """True if a stack of bare RNNs has its axes where the kernels do, and needs no vmap."""
        tensors = [leaf for leaf in pytree.tree_leaves(args) if leaf is not None]
        return (
            len(args) in (1, 2)
            and rnn.fits_kernels(args[0])
            and all(dim == -2 for dim in (*dims, self.out_dim))
            and all(isinstance(t, Tensor) and t.shape[-2:-1] == (self.n_agents,) for t in tensors)
            and not (rnn._modules or has_hooks(rnn) or has_global_hooks())
        )

    def _tree(self) -> Tree | None:
        """The template's own tensors that tensordict has swapped, which it keeps on this module."""
        state = self.__dict__
        return {name: state[name] for name in state[STACKED_NAMES] if name in state} or None

    def _tensors(self) -> dict[str, Tensor]:
        return gather(self._template, self._tree())

    def train(self, mode: bool = True) -> Self:
        self._template.train(mode)
        self.training = mode
        return self

    def apply(self, fn: Callable[[nn.Module], Any]) -> Self:
        """Applies ``fn`` to an ordinary copy of each member, and keeps what it changes."""
        apply_per_set(fn, self._template, self._tensors(), range(self.n_sets))
        self.training = self._template.training
        return self

    def reset_parameters(self) -> None:
        """Calls ``reset_parameters`` on each layer of each member that has it."""
        self.apply(reset_if_able)

    def _copy_agent(self, i: int) -> nn.Module:
        return member(self._template, self._tensors(), self._sets[i])

    def _write_agent(self, i: int, tensors: Mapping[str, Tensor]) -> None:
        write_set(self._tensors(), self._sets[i], tensors)

    def extra_repr(self) -> str:
        kind = f"{type(self._template).__name__}({self._template.extra_repr()})"
        return f"{self.n_agents} x {kind}, in_dim={self.in_dim}, out_dim={self.out_dim}"


def _checked_members(modules: Iterable[nn.Module]) -> list[nn.Module]:
    if not is_list(modules) or isinstance(modules, nn.Sequential | nn.ModuleDict):
        raise TypeError(f"modules: expected a list of modules, got one {type(modules).__name__}")
    members = list(modules)
    if not members:
        raise ValueError("modules: expected at least one module, got none")
    for index, module in enumerate(members):
        where = f"modules[{index}]"
        if not isinstance(module, nn.Module):
            raise TypeError(f"{where}: expected a torch.nn.Module, got {type(module).__name__}")
        for path, layer in module.named_modules():
            if isinstance(layer, Mapping):
                raise TypeError(
                    f"{where}.{path}: expected layers that hold their own parameters, "
                    f"got a {type(layer).__name__}"
                )
        for name, tensor in named_tensors(module).items():
            if is_lazy(tensor):
                raise ValueError(
                    f"{where}.{name}: expected a tensor, got a lazy one; call the module once first"
                )
        if difference := first_difference(members[0], module):
            problem = "differs from modules[0]" if index else "cannot be copied"
            raise ValueError(f"{where} {problem} in {difference}")
    return members


def _stacked_template(members: list[nn.Module]) -> nn.Module:
    tensors = [named_tensors(module) | tensor_attributes(module) for module in members]
    attributes = tensor_attributes(members[0])
    stacks: dict[int, Tensor] = {}  # by id, so that tied tensors stay tied
    for name, first in tensors[0].items():
        constant = name in attributes and first.grad_fn is None
        if constant and all(torch.equal(first, own[name]) for own in tensors):
            continue
        values = torch.stack([own[name].detach() for own in tensors])
        is_parameter = isinstance(first, nn.Parameter)
        stacks[id(first)] = nn.Parameter(values, first.requires_grad) if is_parameter else values
    stacked = {name: stacks[id(t)] for name, t in tensors[0].items() if id(t) in stacks}
    template = copy_with(members[0], stacked)
    for name in attributes.keys() & stacked.keys():
        layer, last = owner(template, name)
        layer.register_buffer(last, layer._parameters.pop(last), persistent=False)
    mark_stacked(template)
    return template
