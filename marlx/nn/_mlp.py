"""One multilayer perceptron per agent."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from itertools import islice
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from marlx import _ops, _torch
from marlx._modules import (
    MAX_DEPTH,
    PlanCache,
    Sources,
    TeamModule,
    has_hooks,
    is_elementwise,
    is_list,
    named_tensors,
    network_of,
    positive_integer,
    reset_if_able,
    sources_of,
    store,
    tensor_tables,
)
from marlx._stacking import Stack
from marlx.nn._linear import Linear
from marlx.nn._team_layer import Device

_LINEAR_FORWARD = Linear.forward  # as at import: it may be patched since


class _Part(NamedTuple):
    """Layers that are one kernel call, or one that is called as a module."""

    layers: Sequence[Any]
    call: _ops.PreparedLayers | None


class MLP(TeamModule):
    """An MLP per agent, in one kernel call: ``x [*B,A,I] -> [*B,A,O]``.

    Args:
        n_agents, in_features, out_features, centralized, share_params: as for ``Linear``.
        hidden: the widths of the hidden layers.
        activation_class: called without arguments for the module after each hidden layer. One that
            the kernels do not have runs per agent, with its own parameters per weight set.

    Attributes:
        layers: the ``Linear`` layers.
        activations: the module after each of them but the last.
    """

    _stacks_own_tensors = False

    def __init__(
        self,
        n_agents: int,
        in_features: int | Sequence[int],
        out_features: int | Sequence[int],
        hidden: Sequence[int] = (256, 256),
        activation_class: Callable[[], nn.Module] = nn.Tanh,
        *,
        centralized: bool = False,
        share_params: bool | Sequence[int] = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not is_list(hidden):
            raise TypeError(f"hidden: expected a sequence of widths, got {hidden!r}")
        if isinstance(activation_class, nn.Module) or not callable(activation_class):
            raise TypeError(
                f"activation_class: expected a class such as nn.Tanh, got {activation_class!r}"
            )
        widths = list(islice(hidden, MAX_DEPTH + 1))
        if len(widths) > MAX_DEPTH:
            raise ValueError(f"hidden: expected at most {MAX_DEPTH} layers, got more")
        self.hidden = tuple(positive_integer(f"hidden[{i}]", n) for i, n in enumerate(widths))
        self._plans: PlanCache[list[_Part]] = PlanCache()
        sizes = [in_features, *self.hidden, out_features]
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        layers = [
            Linear(
                n_agents,
                sizes[index],
                sizes[index + 1],
                centralized=centralized if index == 0 else False,
                share_params=share_params,
                **factory,
            )
            for index in range(len(sizes) - 1)
        ]
        self.n_agents, self._sets = layers[0].n_agents, layers[0].weight_sets
        self.in_features, self.out_features = layers[0].in_features, layers[-1].out_features
        self.centralized, self.share_params = centralized, layers[0].share_params
        self.layers = nn.ModuleList(layers)
        self.activations = nn.ModuleList(
            _build_activation(activation_class, layer).to(**factory) for layer in layers[1:]
        )

    @property
    def weight_sets(self) -> tuple[int, ...]:
        return self._sets

    def forward(self, x: Tensor, active: Tensor | None = None) -> Tensor:
        """Where ``active`` (bool, ``[*B,A]``) is False the output is zero and gives no gradient."""
        parts = self._plans.get(self, self._modules, MLP._plan, MLP._sources)
        if len(parts) == 1 and active is None:
            layers, call = parts[0]
            if call is not None and not layers[0].centralized:
                y = call.shortcut(x)
                if y is not None:
                    return y
        for number, (layers, call) in enumerate(parts, 1):
            module = layers[0]
            if call is not None:
                _ops.remark(layers)
                x = module._from_kernel(call(module._kernel_input(x, active), active))
            elif isinstance(module, Linear):
                x = module(x) if active is None else module(x, active)
            else:
                # A centralized, shared layer's output is expanded: no place to work in place.
                x = module(x.contiguous())
                if active is not None and number == len(parts):
                    x = torch.where(active.unsqueeze(-1), x, 0)
        return x

    def _plan(self) -> list[_Part]:
        modules = self._sequence()
        parts, start = [], 0
        while start < len(modules):
            chain, stop = _chain_at(modules, start)
            layers, call = modules[start:stop], None
            if chain is not None:
                team = layers[0]._team
                last = [layer for layer in layers if isinstance(layer, Linear)][-1]
                if last._team.out_sizes:
                    team = _ops.Team(team.sets, team.in_sizes, last._team.out_sizes)
                call = _ops.PreparedLayers(chain.layers, team)
            parts.append(_Part(layers, call))
            start = stop
        return parts

    def _sources(self) -> Sources | None:
        children: Any = self._modules
        layers = [children["layers"], children["activations"], *self._sequence()]
        return sources_of(layers, [children, *tensor_tables(children["layers"])])

    def _sequence(self) -> list[Any]:
        children: Any = self._modules  # attribute access to a child costs a microsecond
        layers, activations = children["layers"]._modules, children["activations"]._modules
        modules = [None] * (len(layers) + len(activations))
        try:
            modules[::2], modules[1::2] = layers.values(), activations.values()
        except ValueError:
            raise ValueError(
                f"activations: expected one between each two of {len(layers)} layers, "
                f"got {len(activations)}"
            ) from None
        return modules

    def reset_parameters(self) -> None:
        """Draws each weight set as its own torch layers would be drawn."""
        for module in self._sequence():
            reset_if_able(module)

    def _copy_agent(self, i: int) -> nn.Module:
        copies = [
            m.agent(i) if isinstance(m, TeamModule) else deepcopy(m) for m in self._sequence()
        ]
        sequential = nn.Sequential(*copies)
        sequential.training = self.training
        return sequential

    def _write_agent(self, i: int, tensors: Mapping[str, Tensor]) -> None:
        for index, module in enumerate(self._sequence()):
            prefix = f"{index}."
            own = {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
            if isinstance(module, TeamModule):
                module._write_agent(i, own)
            else:
                for name, tensor in named_tensors(module).items():
                    store(tensor, own[name])


def _chain_at(modules: list[Any], start: int) -> tuple[_ops.LayerChain[Tensor] | None, int]:
    """The kernel call that starts with that module, and its end."""
    first, stop = _stage_of(modules[start]), start + 1
    # Every call starts with a Linear, which knows the team.
    if not isinstance(first, _ops.LinearStage) or _torch.has_global_hooks():
        return None, stop
    chain = _ops.LayerChain(first)
    for module in modules[stop:]:
        if isinstance(module, Linear) and modules[stop - 2]._outlet != module._inlet:
            break
        stage = _stage_of(module)
        if stage is None or not chain.extend(stage):
            break
        stop += 1
    return chain, stop


def _stage_of(module: Any) -> _ops.Stage[Tensor] | None:
    if not isinstance(module, Linear):
        layer = None if module._parameters else network_of(module, lambda name: None)
        return None if layer is None else layer.stages[0]
    # A parametrization, which has children, computes the weight anew for each call.
    if has_hooks(module) or module._modules or type(module).forward is not _LINEAR_FORWARD:
        return None
    weight = module.weight
    return _ops.LinearStage(weight, module.bias, weight.shape[-2])


class _PerAgentActivation(Stack):
    """An activation that may have parameters or mix features, shared as the layer ``like`` is."""

    def __init__(self, members: list[nn.Module], like: Linear) -> None:
        super().__init__(members)
        vars(self).update(n_agents=like.n_agents, _sets=like.weight_sets)

    @property
    def weight_sets(self) -> tuple[int, ...]:
        return self._sets

    def forward(self, x: Tensor) -> Tensor:
        """Each agent's module sees ``[rows, features]``, whatever the batch axes are."""
        *batch, agents, features = x.shape
        sets = self._sets if max(self._sets) else (0,) * agents  # one set serves a team of any size
        y = self._run_for(sets, x.reshape(prod(batch), agents, features))
        return y.reshape(*batch, *y.shape[1:])


def _build_activation(activation_class: Callable[[], nn.Module], like: Linear) -> nn.Module:
    try:
        first = activation_class()
    except TypeError as error:
        raise TypeError(
            f"activation_class: expected a class that needs no arguments, such as nn.Tanh: {error}"
        ) from error
    if not isinstance(first, nn.Module):
        raise TypeError(
            f"activation_class: expected it to return a module, got {type(first).__name__}"
        )
    if is_elementwise(first):
        return first
    return _PerAgentActivation([first, *(activation_class() for _ in range(1, like.n_sets))], like)
