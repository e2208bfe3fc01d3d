"""The recurrent kernels' numbers. test_cpu_targets.py repeats them on every instruction set."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import marlx.functional as MF
from marlx import _ops
from marlx._ops.recurrent import RECURRENT_KERNEL
from tests.oracles import (
    assert_matches,
    draw_tensor,
    looped_rnn,
    rnn_parameter_shapes,
)

each_cell = pytest.mark.parametrize("cell", [_ops.LSTM, _ops.GRU], ids=lambda cell: cell.name)


@pytest.fixture(autouse=True)
def oracle_without_onednn(monkeypatch):
    """Its LSTM has half precision only on some processors."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)


def random_case(
    cell, device, agents, rows, steps, features, hidden, dtype=torch.float32, sets=None
):
    """x, the parameters at torch's scale, and the state."""
    shapes = rnn_parameter_shapes(cell, sets or agents, features, hidden)
    tensors = [torch.randn(rows, steps, agents, features)]
    tensors += [torch.randn(shape) / (3 * hidden) ** 0.5 for shape in shapes]
    tensors += [torch.randn(rows, agents, hidden) for _ in range(cell.states)]
    return [t.to(device, dtype).requires_grad_() for t in tensors]


def functional(cell, is_init=None):
    def run(x, *rest):
        if cell is _ops.GRU:
            return list(MF.gru(x, rest[4], *rest[:4], is_init=is_init))
        y, state = MF.lstm(x, rest[4:], *rest[:4], is_init=is_init)
        return [y, *state]

    return run


def check_case(cell, tensors, is_init):
    agents = tensors[0].shape[-2]
    resets = None if is_init is None else is_init.flatten(2).expand(-1, -1, agents)
    assert_matches(
        functional(cell, is_init),
        lambda x, *rest: looped_rnn(cell, x, rest[4:], rest[:4], agents, resets),
        tensors,
    )


@each_cell
@pytest.mark.parametrize(
    "shape",
    [
        (2, 1, 1, 18, 128),
        (2, 31, 1, 18, 40),
        (3, 4, 50, 18, 128),
        (1, 27, 9, 32, 64),
        (1, 1, 5, 7, 400),
        (1, 50, 10, 7, 260),
        (2, 50, 9, 5, 9),
    ],
    ids=str,
)
def test_float32_is_as_accurate_as_torch(device, cell, shape):
    is_init = torch.rand(*shape[1:3], 1, device=device) < 0.05
    check_case(cell, random_case(cell, device, *shape), is_init)


@each_cell
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(2, 3, 6, 5, 12), (3, 9, 19, 21, 70)], ids=str)
def test_half_precision(device, cell, dtype, shape):
    check_case(cell, random_case(cell, device, *shape, dtype), None)


@each_cell
@pytest.mark.parametrize(("agents", "features"), [(6, 600), (1, 1800)])
def test_a_very_wide_common_input(device, cell, agents, features):
    """Large enough to be projected beforehand, for all agents at once."""
    tensors = random_case(cell, device, agents, 30, 10, features, 8)
    tensors[0] = (tensors[0].detach()[:, :, :1] / 6).requires_grad_()
    is_init = torch.rand(30, 10, 1, device=device) < 0.1

    def oracle(x, *rest):
        return looped_rnn(cell, x, rest[4:], rest[:4], agents, is_init.expand(-1, -1, agents))

    assert_matches(functional(cell, is_init), oracle, tensors)
    tensors[0].detach()[3, 4, 0, 5] = torch.inf
    torch.testing.assert_close(functional(cell, is_init)(*tensors)[0], oracle(*tensors)[0])


@each_cell
def test_2000_steps(device, cell):
    check_case(cell, random_case(cell, device, 2, 1, 2000, 6, 24), None)


@each_cell
@pytest.mark.parametrize("scale", [30, 1e4])
def test_saturated_gates(device, cell, scale):
    tensors = random_case(cell, device, 2, 4, 40, 6, 48)
    tensors[0].detach().mul_(scale)
    outputs = functional(cell)(*tensors)
    assert all(g.isfinite().all() for g in torch.autograd.grad(outputs[0].sum(), tensors))
    if scale < 100:
        check_case(cell, tensors, None)
    else:
        exact = looped_rnn(
            cell,
            tensors[0].double(),
            *([t.double() for t in part] for part in (tensors[5:], tensors[1:5])),
            2,
        )
        torch.testing.assert_close(outputs[0].double(), exact[0], atol=1e-3, rtol=0)


@each_cell
@settings(max_examples=80)
@given(data=st.data())
def test_any_shape_stride_and_team(device, set_threads, cell, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 1000)))
    set_threads(draw(st.integers(1, 3)))
    dtype = draw(st.sampled_from([torch.float64, torch.float64, torch.bfloat16, torch.float16]))
    agents, features = draw(st.integers(1, 3)), draw(st.integers(1, 20))
    rows, steps = draw(
        st.sampled_from([(1, 1), (2, 3), (3, 4), (4, 9), (1, 110), (27, 5), (9, 14)])
    )
    hidden = draw(st.integers(1, 35) | st.just(72))
    sets = draw(st.sampled_from([(), (), (0, 1, 0)[:agents]]))
    stack = max(sets) + 1 if sets else draw(st.sampled_from([agents, 1]))
    x_agents = agents if stack == 1 else draw(st.sampled_from([agents, 1]))
    in_sizes = draw(st.just(()) | st.tuples(*[st.integers(1, features)] * agents))
    sizes = torch.tensor(in_sizes or [features] * agents, device=device)
    real = (torch.arange(features, device=device) < sizes[:, None]).view(x_agents, -1)
    stored, has_bias, has_state = (draw(st.booleans()) for _ in range(3))
    is_init, active = (
        torch.rand(rows, steps, count, device=device) < chance if draw(st.booleans()) else None
        for count, chance in ((draw(st.sampled_from([1, agents])), 0.15), (agents, 0.7))
    )

    tensors = [draw_tensor(draw, (rows, steps, *real.shape), device, dtype)]
    tensors[0].detach().masked_fill_(~real, torch.nan)
    for shape in rnn_parameter_shapes(cell, stack, real.shape[1], hidden):
        present = has_bias or len(shape) == 3
        tensors.append(draw_tensor(draw, shape, device, dtype, scale=0.2) if present else None)
    state_shape = (rows, steps) if stored else (rows,)
    for _ in range(cell.states * has_state):
        tensors.append(
            draw_tensor(
                draw, (*state_shape, draw(st.sampled_from([agents, 1])), hidden), device, dtype
            )
        )

    def ours(x, *rest):
        y, state = _ops.recurrent(
            cell,
            x,
            rest[4:] or None,
            *rest[:4],
            is_init=None if is_init is None else is_init[..., None],
            stored=stored,
            team=_ops.Team(sets, in_sizes),
            active=active,
        )
        return [y, *state]

    def oracle(x, *rest):
        resets = None if is_init is None else is_init.expand(-1, -1, agents)
        return looped_rnn(
            cell, x.where(real, 0), rest[4:] or None, rest[:4], agents, resets, active, stored, sets
        )

    assert_matches(ours, oracle, tensors, sums_may_cancel=True)
    if dtype == torch.float64:
        assert_matches(torch.func.functionalize(ours), oracle, tensors)  # takes the reference


@each_cell
def test_gradcheck(device, cell):
    tensors = random_case(cell, device, 2, 2, 6, 2, 3, torch.float64)
    is_init = torch.rand(2, 6, 2, 1, device=device) < 0.2

    def run(*tensors):
        return tuple(functional(cell, is_init)(*tensors))

    checks = {"check_forward_ad": True, "check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(run, tensors, **checks)
    assert torch.autograd.gradgradcheck(run, tensors, fast_mode=True)


@each_cell
def test_neither_nan_nor_gradient_crosses_a_reset(device, cell):
    tensors = random_case(cell, device, 2, 3, 10, 4, 9)
    is_init = torch.zeros(3, 10, 2, 1, dtype=torch.bool, device=device)
    is_init[1, 6, 0] = True
    run = functional(cell, is_init)
    clean = run(*tensors)[0]
    (dx,) = torch.autograd.grad(
        clean,
        tensors[0],
        torch.zeros_like(clean).index_fill(1, torch.tensor(8, device=device), torch.nan),
    )
    assert not dx[1, :6, 0].any()
    assert dx[1, 6:9, 0].isnan().all()
    assert dx[1, :6, 1].isnan().all()

    tensors[0].detach()[1, 2, 0] = torch.nan
    dirty = run(*tensors)[0]
    assert dirty[1, 2:6, 0].isnan().all()
    dirty[1, 2:6, 0] = clean[1, 2:6, 0]
    assert torch.equal(dirty, clean)


@each_cell
@pytest.mark.parametrize(
    "wrap", [lambda f: f, torch.func.functionalize], ids=["fused", "reference"]
)
@pytest.mark.parametrize(("rows", "steps"), [(0, 3), (2, 0)])
def test_empty_input_passes_the_state_through(device, cell, wrap, rows, steps):
    tensors = random_case(cell, device, 2, rows, steps, 4, 5)
    y, *state = wrap(functional(cell))(*tensors)
    assert y.shape == (rows, steps, 2, 5)
    assert all(map(torch.equal, state, tensors[5:]))
    grads = torch.autograd.grad(y.sum() + 2 * state[0].sum(), tensors, materialize_grads=True)
    assert not any(g.any() for g in (*grads[:5], *grads[6:]))
    assert (grads[5] == 2).all()


@each_cell
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_bits_repeat_at_any_thread_count(device, set_threads, cell, threads):
    def run():
        y = functional(cell)(*tensors)[0]
        return y, *torch.autograd.grad(y.square().sum(), tensors)

    set_threads(threads)
    tensors = random_case(cell, device, 3, 5, 21, 10, 48, sets=1)
    assert all(map(torch.equal, run(), run()))
    check_case(cell, tensors, None)


@pytest.mark.parametrize("cell", [_ops.LSTM, _ops.GRU], ids=lambda cell: cell.name)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("is_stepwise", [False, True])
def test_a_factor_on_the_state(device, cell, dtype, is_stepwise):
    """Over several checkpoints. The stepwise way is the one for devices whose kernels lack it."""
    if not is_stepwise and _ops.info()["cpu_target"] == "cuda on the host":
        pytest.skip("the emulation has no such kernel")
    rows, steps, agents, hidden = 5, 19, 2, 20
    shapes = [(rows, steps, agents, 7), *[(rows, agents, hidden)] * cell.states]
    shapes += rnn_parameter_shapes(cell, agents, 7, hidden)
    tensors = [(torch.randn(s, device=device, dtype=dtype) / 3).requires_grad_() for s in shapes]
    factor = torch.randint(3, (rows, steps, agents, 1), device=device) / 2

    def run(_, slots, settings):
        return torch.ops.marlx.recurrent(list(slots), *_ops.slots.to_arguments(settings))

    def ours(x, *others):
        h, c = [*others[: cell.states], None][:2]
        slots = _ops.slots.RecurrentTensors(x, None, None, factor.to(x), h, c, *others[-4:])
        way = (
            RECURRENT_KERNEL.run_step_by_step
            if is_stepwise
            else lambda run, *call: run(None, *call)
        )
        return way(run, slots, _ops.slots.encode_recurrent(cell))

    def oracle(x, *others):
        state, outputs = others[: cell.states], []
        for t in range(steps):
            state = [part * factor[:, t].to(x) for part in state]
            y, *state = looped_rnn(cell, x[:, t, None], state, others[-4:], agents)
            outputs.append(y)
        return [torch.cat(outputs, 1), *state]

    assert_matches(ours, oracle, tensors)
