"""torch's own functions for a whole team at once.

Data has the agents on axis -2, or an axis of 1 there for all of them. Parameters have the agents on
axis 0, or with `unstacked` are those of one network.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from marlx._ops.cells import GRU, LSTM, Cell, weight_names
from marlx._ops.recurrent import recurrent


def members_of(value: Tensor, axis: int) -> Sequence[Tensor]:
    """Each member's part, contiguous: on others, BatchNorm for one is several times as slow."""
    return value.movedim(axis, 0).contiguous().unbind()


def team_of(parts: Sequence[Tensor], axis: int) -> Tensor:
    """``torch.stack``, which gives each part a contiguous gradient."""
    stacked = torch.stack(list(parts))
    return stacked.flatten().view(stacked.shape).movedim(0, axis)


class RecurrentCall(NamedTuple):
    """A call of torch.lstm, torch.gru or one of their cells. Its tensors may be nodes."""

    cell: Cell
    x: Any
    state: Sequence[Any]
    weights: Sequence[Any]
    layout: "_SequenceLayout | None"  # None for a single step

    def run(
        self, x: Tensor, state: Sequence[Tensor], weights: Sequence[Any], unstacked: bool
    ) -> Any:
        """What torch's function returns."""
        if self.layout is not None:
            return _run_sequence(self.cell, x, state, weights, self.layout, unstacked)
        _, final = recurrent(self.cell, x.unsqueeze(-3), state, *weights, unstacked=unstacked)
        return final if self.cell.states > 1 else final[0]


class _SequenceLayout(NamedTuple):
    has_biases: bool
    layers: int
    dropout: float
    training: bool
    bidirectional: bool
    batch_first: bool


_RECURRENT_FUNCTIONS: dict[Callable[..., Any], tuple[Cell, bool]] = {
    torch.lstm: (LSTM, True),
    torch.gru: (GRU, True),
    torch.lstm_cell: (LSTM, False),
    torch.gru_cell: (GRU, False),
}


def read_recurrent(function: Any, args: Sequence[Any], kwargs: Any) -> RecurrentCall | None:
    """None for other functions, for packed sequences, and for an LSTM with projections."""
    if function not in _RECURRENT_FUNCTIONS or kwargs:
        return None
    cell, is_sequence = _RECURRENT_FUNCTIONS[function]
    x, hx, *rest = args
    state = hx if cell.states > 1 else [hx]
    if not is_sequence:
        return RecurrentCall(cell, x, state, rest, None)
    if not all(type(option) in (bool, int, float) for option in rest[1:]):
        return None
    weights, layout = rest[0], _SequenceLayout(*rest[1:])
    cells = layout.layers * (2 if layout.bidirectional else 1)
    if len(weights) != cells * len(weight_names(layout.has_biases)):
        return None
    return RecurrentCall(cell, x, state, weights, layout)


def _run_sequence(
    cell: Cell,
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    layout: _SequenceLayout,
    unstacked: bool,
) -> tuple[Tensor, ...]:
    per_cell = len(weight_names(layout.has_biases))
    starts = list(zip(*(part.unbind(0) for part in state), strict=True))
    finals: list[Sequence[Tensor]] = []
    x = x if layout.batch_first else x.transpose(0, 1)
    for layer in range(layout.layers):
        if layer and layout.dropout:
            x = F.dropout(x, layout.dropout, layout.training)
        outputs = []
        for is_reversed in (False, True) if layout.bidirectional else (False,):
            index = len(finals)
            own = weights[index * per_cell : (index + 1) * per_cell]
            sequence = x.flip(-3) if is_reversed else x
            y, final = recurrent(cell, sequence, starts[index], *own, unstacked=unstacked)
            outputs.append(y.flip(-3) if is_reversed else y)
            finals.append(final)
        x = torch.cat(outputs, -1) if layout.bidirectional else outputs[0]
    y = x if layout.batch_first else x.transpose(0, 1).contiguous()
    return y, *(torch.stack(parts) for parts in zip(*finals, strict=True))
