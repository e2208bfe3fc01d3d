"""One multilayer perceptron per agent."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from marlx import _ops
from marlx.nn._arguments import is_list, positive_integer
from marlx.nn._fusion import Plan, is_elementwise, plan
from marlx.nn._linear import Linear
from marlx.nn._named import named_tensors
from marlx.nn._remembered import remembered_plan
from marlx.nn._stack import Stack
from marlx.nn._stacked import Device
from marlx.nn._team import TeamModule
from marlx.nn._template import reset_if_able, write_set

_LINEAR_FORWARDS = (Linear.forward,)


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
        self.hidden = tuple(positive_integer(f"hidden[{i}]", n) for i, n in enumerate(hidden))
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
        planned: Any = remembered_plan(self, MLP._plan)
        modules, _, steps = planned
        for first, last, stop, run in steps:
            module = modules[first]
            if run:
                team, out_sizes = module._team, modules[last]._team.out_sizes
                if out_sizes:
                    team = _ops.Team(team.sets, team.in_sizes, out_sizes)
                x = module._run(x, run, team, active)
            elif isinstance(module, Linear):
                x = module(x) if active is None else module(x, active)
            else:
                # A centralized, shared layer's output is expanded: no place to work in place.
                x = module(x.contiguous())
                if active is not None and stop == len(modules):
                    x = torch.where(active.unsqueeze(-1), x, 0)
        return x

    def _plan(self) -> Plan:
        return plan(self._sequence(), _LINEAR_FORWARDS, None, True)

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
                write_set(named_tensors(module), None, own)


class _PerAgentActivation(Stack):
    """An activation that may have parameters or mix features, shared as the layer ``like`` is."""

    def __init__(self, members: list[nn.Module], like: Linear) -> None:
        super().__init__(members)
        self.n_agents, self._sets = like.n_agents, like.weight_sets
        self._team = _ops.Team(like._team.sets)

    def forward(self, x: Tensor) -> Tensor:
        # One weight set serves a team of any size.
        sets = self._sets if max(self._sets) else (0,) * x.shape[-2]
        return self._run((x,), {}, (-2,), sets)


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
