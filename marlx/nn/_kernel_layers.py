"""torch's layers as one member of a stack sees them, computing on the kernels.

They run under vmap with ordinary shapes; the kernels' vmap rule then joins the members in one call.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from marlx import _ops
from marlx.nn import _deferred
from marlx.nn._recurrent import weight_names


class KernelLinear(nn.Linear):
    runs_on_kernels = True

    def forward(self, input: Tensor) -> Tensor:
        return _deferred.linear(input, _ops.Layer(self.weight, self.bias))


class _Recurrent:
    """States are a pair for an LSTM and one tensor for a GRU; the kernels always take a tuple."""

    runs_on_kernels = True
    _cell: ClassVar[_ops.Cell]
    bias: bool

    def _each_state(self, state: Any, fn: Callable[[Tensor], Any]) -> Any:
        if state is None:
            return None
        return fn(state) if self._cell.states == 1 else tuple(fn(part) for part in state)

    def _run_cell(
        self, x: Tensor, state: Any, weights: Sequence[Any], unstacked: bool
    ) -> tuple[Tensor, Any]:
        single = self._cell.states == 1
        parts = (state,) if single and state is not None else state
        y, parts = _ops.recurrent(self._cell, x, parts, *weights, unstacked=unstacked)
        return y, parts[0] if single else parts


class KernelRNN(_Recurrent):
    """Comes before ``nn.LSTM`` or ``nn.GRU`` among the bases."""

    batch_first: bool
    bidirectional: bool
    dropout: float
    num_layers: int
    proj_size: int
    training: bool

    def flatten_parameters(self) -> None:
        """cuDNN's flat buffer has no place for a stack."""

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        if not self.fits_kernels(input):
            return super().forward(input, hx)  # type: ignore[misc]
        hx = self._each_state(hx, lambda part: part.unsqueeze(-2))
        y, state = self.run_team(input.unsqueeze(-2), hx, unstacked=True)
        return y.squeeze(-2), self._each_state(state, lambda part: part.squeeze(-2))

    def fits_kernels(self, input: Any) -> bool:
        return isinstance(input, Tensor) and self.proj_size == 0

    def run_team(self, x: Tensor, hx: Any = None, unstacked: bool = False) -> tuple[Tensor, Any]:
        """``forward``, with an agent axis before the last of every input and output."""
        directions = ("", "_reverse") if self.bidirectional else ("",)
        self._check(x, hx, self.num_layers * len(directions))
        time_first = x.ndim == 4 and not self.batch_first
        x = x.transpose(0, 1) if time_first else x
        starts = self._each_state(hx, lambda part: part.unbind(0))
        if hx is not None and self._cell.states > 1:
            starts = list(zip(*starts, strict=True))
        finals: list[Any] = []
        for layer in range(self.num_layers):
            if layer and self.dropout:
                x = F.dropout(x, self.dropout, self.training)
            outputs = []
            for suffix in directions:
                names = [f"{name}_l{layer}{suffix}" for name in weight_names(self.bias)]
                weights = [getattr(self, name) for name in names]
                start = None if hx is None else starts[len(finals)]
                y, final = self._run_cell(x.flip(-3) if suffix else x, start, weights, unstacked)
                outputs.append(y.flip(-3) if suffix else y)
                finals.append(final)
            x = torch.cat(outputs, -1) if self.bidirectional else outputs[0]
        y = x.transpose(0, 1).contiguous() if time_first else x
        if self._cell.states == 1:
            return y, torch.stack(finals)
        return y, tuple(torch.stack(parts) for parts in zip(*finals, strict=True))

    def _check(self, x: Tensor, hx: Any, depth: int) -> None:
        if x.ndim not in (3, 4):
            raise ValueError(f"input: expected 2 or 3 axes for each member, got {x.ndim - 1}")
        for part in () if hx is None else (hx,) if self._cell.states == 1 else hx:
            if part.ndim != x.ndim or part.shape[0] != depth:
                raise ValueError(
                    f"hx: expected {x.ndim - 1} axes for each member, the first of size {depth}, "
                    f"got shape {[*part.shape[:-2], part.shape[-1]]}"
                )


class KernelLSTM(KernelRNN, nn.LSTM):
    _cell = _ops.LSTM


class KernelGRU(KernelRNN, nn.GRU):
    _cell = _ops.GRU


class _KernelCell(_Recurrent):
    def forward(self, input: Tensor, hx: Any = None) -> Any:
        state = self._each_state(hx, lambda part: part.unsqueeze(-2))
        weights = [getattr(self, name) for name in weight_names(self.bias)]
        _, state = self._run_cell(input[..., None, None, :], state, weights, unstacked=True)
        return self._each_state(state, lambda part: part.squeeze(-2))


class KernelLSTMCell(_KernelCell, nn.LSTMCell):
    _cell = _ops.LSTM


class KernelGRUCell(_KernelCell, nn.GRUCell):
    _cell = _ops.GRU


KERNEL_LAYERS: dict[type[nn.Module], type[nn.Module]] = {
    nn.Linear: KernelLinear,
    nn.LSTM: KernelLSTM,
    nn.GRU: KernelGRU,
    nn.LSTMCell: KernelLSTMCell,
    nn.GRUCell: KernelGRUCell,
}
