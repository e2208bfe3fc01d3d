"""The recurrent family; csrc/core/recurrent.h defines what it computes."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from marlx._ops import checks, reference, slots
from marlx._ops.cells import STEPS, Cell
from marlx._ops.extension import native
from marlx._ops.kernel import Kernel, Layout, RunKernel, Tensors
from marlx._ops.mlp import activity_flags, as_one_layer, is_half, is_wide_and_common
from marlx._ops.network import Layer
from marlx._ops.registration import register
from marlx._ops.slots import RecurrentTensors, Settings
from marlx._ops.team import PLAIN, Team

_CPU_CHECKPOINTS, _CUDA_CHECKPOINTS = native.CPU_CHECKPOINTS, native.CUDA_CHECKPOINTS


class _RecurrentKernel(Kernel):
    name = "recurrent"
    data_slots = slots.RECURRENT_DATA_SLOTS
    x_axes = ("steps", "agents", "features")
    native_forward = staticmethod(native.recurrent_forward)
    native_backward = staticmethod(native.recurrent_backward)

    def cuda_lacks(self, tensors: Tensors) -> bool:
        return RecurrentTensors(*tensors).state_factor is not None

    def run_step_by_step(
        self, run: RunKernel, given: RecurrentTensors, settings: Settings
    ) -> Sequence[Tensor]:
        """With torch multiplying the state by its factor. Such calls have no other masks."""
        state, outputs = [part for part in (given.h, given.c) if part is not None], []
        for x, factor in zip(given.x.split(1, -3), given.state_factor.unbind(-3), strict=True):
            h, c = [*(part * factor for part in state), None][:2]
            y, *state = run(self, given._replace(x=x, state_factor=None, h=h, c=c), settings)
            outputs.append(y)
        return [torch.cat(outputs, -3), *state]

    def run_in_stages(
        self, run: RunKernel, tensors: Tensors, settings: Settings, ensemble: bool
    ) -> Sequence[Tensor] | None:
        """Projects a very wide common input beforehand, and leaves the kernel an identity."""
        given = RecurrentTensors(*tensors)
        x, weight = given.x, given.weight_ih
        if x.is_cuda and self.cuda_lacks(tensors):
            return self.run_step_by_step(run, given, settings)
        if not is_wide_and_common(x, weight, given.active, settings.team, 16) or is_half(x):
            return None
        self.layout(tensors, settings, ensemble)  # while errors can still name the caller's shapes
        # The identity's zeros would turn an infinity into NaN. The gates saturate either way.
        largest = torch.finfo(weight.dtype).max
        projected = as_one_layer(run, x, Layer(weight))
        projected = F.hardtanh(projected, -largest, largest)
        identity = torch.eye(weight.shape[-2], dtype=weight.dtype, device=weight.device)
        identity = identity.expand(*weight.shape[:-1], -1)
        return run(self, given._replace(x=projected, weight_ih=identity), settings)

    def layout(self, tensors: Tensors, settings: Settings, ensemble: bool) -> Layout:
        cell, stored = slots.decode_recurrent(settings)
        x, active, is_init, factor, h, c, *parameters = RecurrentTensors(*tensors)
        weight_ih, weight_hh, bias_ih, bias_hh = parameters
        checks.check_tensor("x", x, self.x_axes)
        weight_ih = checks.check_weight("weight_ih", weight_ih, ensemble)
        hidden = checks.check_weight("weight_hh", weight_hh, ensemble).shape[-1]
        gates = (*weight_ih.shape[:-2], cell.gates * hidden)
        checks.check_like("weight_hh", weight_hh, weight_ih, [(*gates, hidden)])
        checks.check_like("weight_ih", weight_ih, weight_ih, [(*gates, weight_ih.shape[-1])])
        for name, bias in (("bias_ih", bias_ih), ("bias_hh", bias_hh)):
            if bias is not None:
                checks.check_like(name, bias, weight_ih, [gates])
        agents = checks.count_agents(settings.team, gates[-2], [x, active, is_init, factor, h, c])
        checks.check_input(x, weight_ih, settings.team, agents)

        sequence, steps = x.shape[:-2], x.shape[-3]
        if active is not None:
            checks.check_like(
                "active", active.squeeze(-1), weight_ih, [(*sequence, agents)], torch.bool
            )
        if is_init is not None:
            for_team = is_init.ndim > 1 and is_init.shape[-2] == 1
            shapes = [(*sequence, 1), (*sequence, agents, 1)]
            given = is_init.squeeze(-2) if for_team and is_init.ndim == x.ndim else is_init
            checks.check_like("is_init", given, weight_ih, shapes, torch.bool)
        if factor is not None:
            shapes = [(*sequence, agents, 1), (*sequence, 1, 1)]
            checks.check_like("state_factor", factor, weight_ih, shapes)
        rows = sequence if stored else sequence[:-1]
        for name, state in (("state h", h), ("state c", c)):
            if state is not None:
                shapes = [(*rows, agents, hidden), (*rows, 1, hidden)]
                checks.check_like(name, state, weight_ih, shapes)

        # As Checkpoints::saved, in sizes that may be symbolic.
        interval, replace_kept = _CPU_CHECKPOINTS if x.is_cpu else _CUDA_CHECKPOINTS
        checkpoints = (steps - 1) // interval + (0 if replace_kept and steps > 0 else 1)
        kept_steps = steps - checkpoints if replace_kept else steps
        saved_per_row = (kept_steps * cell.kept + checkpoints * cell.states) * hidden
        outputs = [(*sequence, agents, hidden)] + [(*rows, agents, hidden)] * cell.states
        return Layout(agents, outputs, prod(sequence[:-1]) * agents * saved_per_row)

    def reference(self, tensors: Tensors, settings: Settings) -> list[Tensor]:
        cell, stored = slots.decode_recurrent(settings)
        team, ensemble = settings.team, self.is_ensemble(tensors)
        x, active, is_init, factor, h, c, *parameters = RecurrentTensors(*tensors)
        spread: Any = (
            p if p is None else reference.per_agent(p, team, ensemble) for p in parameters
        )
        weight_ih, weight_hh, bias_ih, bias_hh = spread
        y_shape, state_shape = self.layout(tensors, settings, ensemble).outputs[:2]
        given = [
            x.new_zeros(state_shape) if s is None else s.expand(state_shape)
            for s in (h, c)[: cell.states]
        ]
        projected = reference.linear(reference.masked_input(x, team, active), weight_ih, bias_ih)
        if x.shape[-3] == 0:
            y = projected[..., : y_shape[-1]].expand(y_shape)
            return [t.clone(memory_format=torch.contiguous_format) for t in (y, *given)]

        starts = [s.unbind(-3) for s in given] if stored else []
        state = [s[0] for s in starts] if stored else given
        history = []
        for t, from_input in enumerate(projected.unbind(-3)):
            if is_init is not None:
                fresh = [s[t] for s in starts] if stored else [x.new_zeros(())] * cell.states
                state = _choose(is_init.select(-3, t), fresh, state)
            if factor is not None:
                state = [part * factor.select(-3, t) for part in state]
            from_hidden = reference.linear(state[0], weight_hh, bias_hh)
            stepped = STEPS[cell.name](from_input, from_hidden, state)
            state = stepped if active is None else _choose(active.select(-3, t), stepped, state)
            history.append(state)

        y = reference.masked(torch.stack([s[0] for s in history], -3), active)
        if stored:
            last = _last_steps(x, is_init)
            state = [
                reference.masked(torch.stack([s[index] for s in history], -3), last)
                for index in range(cell.states)
            ]
        return [t.contiguous() for t in (y, *state)]

    def output_features(self, tensors: Tensors) -> int:
        return RecurrentTensors(*tensors).weight_hh.shape[-1]

    def describe(self, tensors: Tensors, settings: Settings) -> tuple[str, int]:
        return slots.decode_recurrent(settings)[0].name, 1


def _choose(condition: Tensor, yes: Sequence[Tensor], no: Sequence[Tensor]) -> list[Tensor]:
    return [torch.where(condition, a, b) for a, b in zip(yes, no, strict=True)]


def _last_steps(x: Tensor, is_init: Tensor | None) -> Tensor:
    """Bool [..., T, A or 1, 1]: where a trajectory ends."""
    steps = x.shape[-3]
    last = (torch.arange(steps, device=x.device) == steps - 1).view(steps, 1, 1)
    return last if is_init is None else last | is_init.roll(-1, -3)


RECURRENT_KERNEL = _RecurrentKernel()
_run = register(RECURRENT_KERNEL)


def recurrent(
    cell: Cell,
    x: Tensor,
    state: Sequence[Tensor] | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    *,
    is_init: Tensor | None = None,
    stored: bool = False,
    team: Team = PLAIN,
    active: Tensor | None = None,
    unstacked: bool = False,
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """One layer: x [*B, T, A or 1, I] -> y [*B, T, A, H] and the outgoing state.

    `state` holds `cell.states` tensors [*B, A or 1, H], or is None for zeros. `is_init` is bool
    [*B, T, 1] or [*B, T, A, 1], and `active` bool [*B, T, A]. `unstacked` is as for `mlp`.

    With `stored`, the states have a step axis like x. They are read at the first step and at each
    `is_init` step, and come back filled at each trajectory's last step and zero elsewhere.
    """
    if is_init is not None:
        is_init = checks.check_tensor("is_init", is_init)
        if isinstance(x, Tensor) and is_init.ndim == x.ndim - 1 and is_init.shape[-1:] == (1,):
            is_init = is_init.unsqueeze(-2)
    h = None if state is None else state[0]
    c = None if state is None or cell.states == 1 else state[1]
    data = x, activity_flags(active), is_init, None, h, c
    tensors = RecurrentTensors(*data, weight_ih, weight_hh, bias_ih, bias_hh)
    outputs = _run(tensors, slots.encode_recurrent(cell, stored, team), unstacked)
    return outputs[0], tuple(outputs[1:])
