import importlib

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchrl.modules import GRUCell, LSTMCell

from tests.compiler.checks import check, compare, recording, tensors

A, B, T, IN, H = 3, 5, 4, 7, 6

cells = pytest.mark.parametrize("cell", ["lstm", "gru"])


def benchmarl_rnn(cell, device, centralized=False, shared=False, layers=1, dropout=0.0, bias=True):
    pytest.importorskip("benchmarl")
    cls = getattr(importlib.import_module(f"benchmarl.models.{cell}"), f"MultiAgent{cell.upper()}")
    return cls(IN, H, A, device, centralized, shared, layers, dropout, bias, False)


def sequence(device, rows=B):
    is_init = torch.rand(rows, T, 1, device=device) < 0.3
    return *tensors(device, (rows, T, A, IN), dtype=torch.float32), is_init


def unrolled_products(compiled):
    return sum(node.target is F.linear for node in compiled.nodes)


@cells
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"centralized": True, "bias": False},
        {"centralized": True, "shared": True},
        {"layers": 2},
    ],
    ids=str,
)
def test_benchmarl_training(cell, settings, device):
    compiled = check(benchmarl_rnn(cell, device, **settings), *sequence(device))
    assert compiled.recurrents == settings.get("layers", 1)
    assert unrolled_products(compiled) == 0
    assert not any(node.target is torch.stack and len(node.args[0]) == T for node in compiled.nodes)


@cells
def test_benchmarl_acting(cell, device):
    states = [(B, A, 1, H)] * (2 if cell == "lstm" else 1)
    x, *state = tensors(device, (B, A, IN), *states, dtype=torch.float32)
    is_init = torch.rand(B, 1, device=device) < 0.5
    assert check(benchmarl_rnn(cell, device), x, is_init, *state).recurrents == 1


def test_benchmarl_takes_new_batch_sizes(device):
    model, graphs = benchmarl_rnn("lstm", device), []
    compiled = recording(model, graphs, dynamic=True, fullgraph=True)
    for rows in (B, 9):
        assert [f.kernel for f in compare(compiled, model, sequence(device, rows))] == ["lstm"]
    assert len(graphs) == 1


class Loop(nn.Module):
    """A time loop over torchrl's cell, with one departure from the plain form."""

    def __init__(self, cell, twist):
        super().__init__()
        self.cells = nn.ModuleList(
            (LSTMCell if cell == "lstm" else GRUCell)(H, H) for _ in range(2)
        )
        self.twist = twist

    def step(self, index, x, state):
        if len(state) == 2:
            return list(self.cells[index](x, tuple(state)))
        return [self.cells[index](x, state[0])]

    def reset(self, is_init, state, t):
        if self.twist == "no resets" or (self.twist == "resets start late" and t < 2):
            return state
        if self.twist == "inverted reset":
            return [torch.where(is_init, part, 0) for part in state]
        if self.twist == "reset per unit":
            is_init = is_init ^ (state[0] > 0)
        reset = [torch.where(is_init, int(self.twist == "reset to one"), part) for part in state]
        return [*state[:-1], reset[-1]] if self.twist == "last part reset" else reset

    def forward(self, xs, is_init, *state):
        twist, outputs, upper = self.twist, [], state
        inputs, flags = xs.unbind(1), is_init.unbind(1)
        if twist == "inputs cut without grad":
            with torch.no_grad():
                inputs = xs.unbind(1)
        for t in range(T)[::-1] if twist == "backwards" else range(T - (twist == "stops early")):
            x = xs[:, t] if twist == "indexed" else inputs[t]
            if twist in ("feedback", "direct feedback") and t:
                x = state[0] if twist == "direct feedback" else x + state[0]
            index = int(twist == "weights change" and t >= 2)
            state = self.step(index, x, self.reset(flags[t], state, t))
            output = state[-1] if twist == "last part kept" else state[0]
            if twist in ("two layers", "squashed between layers"):
                below = output if twist == "two layers" else output.sin()
                upper = self.step(1, below, self.reset(flags[t], upper, t))
                output = upper[0]
            outputs.append(output.sin() if twist == "head per step" else output)
            if twist == "truncated" and t == 1:
                state = [part.detach() for part in state]
            if twist == "state mutated" and t == 1:
                state[0].mul_(2)
        y = torch.stack(outputs, 1)
        if twist == "result mutated":
            y.mul_(2)
        return y, outputs[1], *state


# The calls of the operator that each form takes, for the LSTM and for the GRU.
TWISTS = {
    "none": (1, 1),
    "no resets": (1, 1),
    "indexed": (1, 1),
    "backwards": (1, 1),
    "stops early": (1, 1),
    "head per step": (1, 1),
    "result mutated": (1, 1),
    "inputs cut without grad": (1, 1),
    "two layers": (2, 2),
    "squashed between layers": (2, 2),
    "weights change": (2, 2),
    "resets start late": (2, 2),
    "truncated": (2, 2),
    "state mutated": (2, 2),
    "last part kept": (T, 1),
    "last part reset": (T, 1),
    "feedback": (T, T),
    "direct feedback": (T, T),
    "reset to one": (T, T),
    "inverted reset": (T, T),
    "reset per unit": (T, T),
}


@cells
@pytest.mark.parametrize("twist", TWISTS)
def test_loops_keep_their_meaning(cell, twist, device):
    xs, *state = tensors(device, (B, T, H), *[(B, H)] * (2 if cell == "lstm" else 1))
    is_init = torch.rand(B, T, 1, device=device) < 0.3
    compiled = check(Loop(cell, twist).to(device, torch.float64), xs, is_init, *state)
    assert compiled.recurrents == TWISTS[twist][cell == "gru"]
    assert unrolled_products(compiled) == 0


@cells
def test_a_loop_under_vmap_with_a_nan_before_a_reset(cell, device):
    loops = [Loop(cell, "none").to(device, torch.float64) for _ in range(A)]
    parameters = torch.func.stack_module_state(loops)[0]
    xs, *state = tensors(device, (B, T, A, H), *[(B, A, H)] * (2 if cell == "lstm" else 1))
    is_init = torch.zeros(B, T, 1, dtype=torch.bool, device=device)
    is_init[0, 0] = True
    state = [part.index_fill(0, torch.tensor(0, device=device), torch.nan) for part in state]

    def one(parameters, xs, state):
        return torch.func.functional_call(loops[0], parameters, (xs, is_init, *state))

    compiled = check(torch.vmap(one, (0, 2, 1), -2), parameters, xs, state)
    assert compiled.recurrents == 1


@pytest.mark.parametrize("change", ["gate order", "activation", "broadcast state", "gates kept"])
def test_other_cells_are_not_taken_for_an_lstm(change, device):
    def program(x, h, c, weight_ih, weight_hh):
        gates = F.linear(x, weight_ih) + F.linear(h, weight_hh)
        i, f, g, o = gates.chunk(4, -1)
        if change == "gate order":
            i, f = f, i
        g = g.relu() if change == "activation" else g.tanh()
        c = f.sigmoid() * (c[:1] if change == "broadcast state" else c) + i.sigmoid() * g
        return o.sigmoid() * c.tanh(), gates if change == "gates kept" else c

    inputs = tensors(device, (B, IN), (B, H), (B, H), (4 * H, IN), (4 * H, H))
    assert check(program, *inputs).recurrents == 0
