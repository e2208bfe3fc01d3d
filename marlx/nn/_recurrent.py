"""One LSTM or GRU per agent."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from marlx import _ops
from marlx._modules import MAX_DEPTH, check_shape, positive_integer, sizes_per_agent
from marlx.nn._team_layer import Device, TeamLayer

States = Sequence[Tensor]


def run_layers(
    cell: _ops.Cell,
    x: Tensor,
    state: States | None,
    layers: Sequence[Sequence[Tensor]],
    dropout: Callable[[Tensor], Tensor] | None = None,
    *,
    is_init: Tensor | None = None,
    stored: bool = False,
    team: _ops.Team = _ops.PLAIN,
    active: Tensor | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """``_ops.recurrent`` for several layers, with ``dropout`` between them.

    Each of ``layers`` is ``weight_ih, weight_hh`` and perhaps ``bias_ih, bias_hh``. The states have
    a layer axis: ``[*B,A,L,H]``, or ``[*B,T,A,L,H]`` when ``stored``.
    """
    finals: list[States] = []
    for k, weights in enumerate(layers):
        if k:
            team = _ops.Team(team.sets)
            x = x if dropout is None else dropout(x)
        start = None if state is None else [s.select(-2, k) for s in state]
        x, final = _ops.recurrent(
            cell, x, start, *weights, is_init=is_init, stored=stored, team=team, active=active
        )
        finals.append(final)
    if len(finals) == 1:
        return x, [s.unsqueeze(-2) for s in finals[0]]
    return x, [torch.stack(by_layer, -2) for by_layer in zip(*finals, strict=True)]


class Recurrent(TeamLayer):
    """What ``LSTM`` and ``GRU`` share: all but the cell and the form of the state."""

    _input_weight = "weight_ih_l0"
    _cell: ClassVar[_ops.Cell]
    _torch_class: ClassVar[Callable[..., nn.Module]]
    _state_names: ClassVar[tuple[str, ...]]
    _layer_names: list[list[str]]
    input_size: int | Sequence[int]
    hidden_size: int
    num_layers: int
    bias: bool
    between_layers: nn.Dropout | None

    def __init__(
        self,
        n_agents: int,
        input_size: int | Sequence[int],
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        dropout: float = 0.0,
        *,
        centralized: bool = False,
        share_params: bool | Sequence[int] = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        in_sizes = sizes_per_agent("input_size", input_size, n_agents)
        hidden_size = positive_integer("hidden_size", hidden_size)
        if isinstance(dropout, bool) or not isinstance(dropout, Real) or not 0 <= dropout <= 1:
            raise ValueError(f"dropout: expected a probability from 0 to 1, got {dropout!r}")
        super().__init__(in_sizes, (hidden_size,) * len(in_sizes), centralized, share_params)
        self.input_size = self._team.in_sizes or in_sizes[0]
        self.hidden_size = hidden_size
        self.num_layers = positive_integer("num_layers", num_layers, MAX_DEPTH)
        self.bias = bool(bias)
        # A real module: torchrl's losses look for one when they choose vmap's randomness.
        self.between_layers = nn.Dropout(float(dropout)) if dropout else None
        kinds = _ops.weight_names(bias)
        self._layer_names = [[f"{kind}_l{k}" for kind in kinds] for k in range(self.num_layers)]
        self._create_parameters(device, dtype)

    @property
    def dropout(self) -> float:
        """The probability of dropout between layers."""
        return 0.0 if self.between_layers is None else self.between_layers.p

    def _ordinary(self, in_size: int, out_size: int, **factory: Any) -> nn.Module:
        options = {"bias": self.bias, "batch_first": True, "dropout": self.dropout}
        return type(self)._torch_class(in_size, out_size, self.num_layers, **options, **factory)

    def _built_like_agent(self, module: nn.Module) -> nn.Module:
        """A cell is one layer."""
        if not isinstance(module, nn.LSTMCell | nn.GRUCell):
            return module
        kind = nn.LSTM if isinstance(module, nn.LSTMCell) else nn.GRU
        layer = kind(module.input_size, module.hidden_size, bias=module.bias, device="meta")
        weights = {f"{name}_l0": getattr(module, name) for name in _ops.weight_names(module.bias)}
        layer.load_state_dict({name: w.detach() for name, w in weights.items()}, assign=True)
        return layer

    def _run(
        self,
        x: Tensor,
        state: States | None,
        is_init: Tensor | None,
        active: Tensor | None,
        stored: bool,
    ) -> tuple[Tensor, list[Tensor]]:
        """Checks the arguments of ``run_layers`` and calls it with this module's weights."""
        kernel_x = self._kernel_input(x, active)
        shape = x.shape
        if len(shape) < 3:
            raise ValueError(f"x: expected shape [..., steps, agents, features], got {list(shape)}")
        agents = shape[-2]
        expected = (*shape[: -2 if stored else -3], agents, self.num_layers, self.hidden_size)
        if state is not None:
            for name, tensor in zip(self._state_names, state, strict=True):
                check_shape(name, tensor, expected)
        if is_init is not None:
            check_shape("is_init", is_init, (*shape[:-2], 1), (*shape[:-1], 1))
        own: Any = self._parameters  # quicker than getattr, which also finds swapped-in tensors
        layers = [
            [own[name] if name in own else getattr(self, name) for name in names]
            for names in self._layer_names
        ]
        dropout = self.between_layers
        # Centralized and shared, the kernels compute once unless a state or a mask is per agent.
        once = self.centralized and not any(self._sets)
        if once:
            if dropout is not None and dropout.training:
                state = state or [x.new_zeros(()).expand(expected)] * self._cell.states
            elif state is not None and all(_repeats_one_agent(s) for s in state):
                state = [s.narrow(-3, 0, 1) for s in state]
        y, final = run_layers(
            self._cell,
            kernel_x,
            state,
            layers,
            dropout,
            is_init=is_init,
            stored=stored,
            team=self._team,
            active=active,
        )
        if once:
            return self._from_kernel(y), [s.expand(*expected) for s in final]
        return y, final

    def extra_repr(self) -> str:
        return (
            f"n_agents={self.n_agents}, input_size={self.input_size}, "
            f"hidden_size={self.hidden_size}, num_layers={self.num_layers}, bias={self.bias}"
            f"{self._team_repr()}"
        )


class LSTM(Recurrent):
    """An ``nn.LSTM`` per agent: ``x [*B,T,A,I] -> y [*B,T,A,H]``, and the state ``(h, c)``.

    Args:
        n_agents: the size ``A`` of the agent axis.
        input_size: features per agent, or a list of them. Inputs are then padded to the largest,
            and the padding is never read.
        hidden_size: ``H``.
        num_layers: ``L``.
        bias: whether the layers have biases.
        dropout: the probability of dropout between layers. Each agent draws its own mask.
        centralized: every agent reads the features of all agents.
        share_params: True for one weight set, False for one per agent, or each agent's set number.

    Attributes:
        weight_ih_l{k}, weight_hh_l{k}, bias_ih_l{k}, bias_hh_l{k}: those of ``nn.LSTM``, stacked as
            ``[S, ...]`` for ``S`` weight sets. Centralized, ``weight_ih_l0`` has ``A*I`` columns.
    """

    _cell = _ops.LSTM
    _torch_class = nn.LSTM
    _state_names = ("state h", "state c")

    def forward(
        self,
        x: Tensor,
        state: tuple[Tensor, Tensor] | None = None,
        is_init: Tensor | None = None,
        active: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Returns ``y [*B,T,A,H]`` and the state after the last step.

        Args:
            x: ``[*B,T,A,I]``.
            state: ``h`` and ``c``, each ``[*B,A,L,H]``, or None for zeros.
            is_init: bool, ``[*B,T,1]`` for the team or ``[*B,T,A,1]`` per agent. Where it is True
                the state is zero before that step.
            active: bool, ``[*B,T,A]``. Where it is False the agent outputs zeros, keeps its state
                and gives no gradient.
        """
        if state is not None and not (isinstance(state, (tuple, list)) and len(state) == 2):
            got = (
                f"{len(state)} items" if isinstance(state, (tuple, list)) else type(state).__name__
            )
            raise TypeError(f"state: expected a pair (h, c) or None, got {got}")
        y, (h, c) = self._run(x, state, is_init, active, False)
        return y, (h, c)


class GRU(Recurrent):
    """An ``nn.GRU`` per agent: ``x [*B,T,A,I] -> y [*B,T,A,H]``, and the state ``h``.

    The arguments and attributes are those of ``marlx.nn.LSTM``.
    """

    _cell = _ops.GRU
    _torch_class = nn.GRU
    _state_names = ("state",)

    def forward(
        self,
        x: Tensor,
        state: Tensor | None = None,
        is_init: Tensor | None = None,
        active: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """As ``marlx.nn.LSTM.forward``, but the state is the one tensor ``h [*B,A,L,H]``."""
        y, (h,) = self._run(x, None if state is None else (state,), is_init, active, False)
        return y, h


def _repeats_one_agent(state: Tensor) -> bool:
    """Whether a state is one agent's, expanded, as a centralized and shared layer returns it."""
    # A gradient is owed to each agent's entry, and a traced graph may later meet other strides.
    return not (state.requires_grad or torch.compiler.is_compiling()) and state.stride(-3) == 0
