import copy
import pickle
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import marlx.nn
from marlx import _ops
from tests.accuracy import assert_as_accurate
from tests.team_oracle import (
    MODES,
    as_tuple,
    assert_same_values_and_gradients,
    draw,
    in_threads,
    loop_over_time,
)

A, I, H = 3, 5, 6  # noqa: E741


@pytest.fixture(params=[marlx.nn.LSTM, marlx.nn.GRU], ids=["lstm", "gru"], scope="module")
def kind(request):
    return request.param


@pytest.fixture
def make(kind, device):
    return lambda *args, **options: kind(*args, **options, device=device, dtype=torch.float64)


@pytest.fixture
def randn(device):
    return partial(draw, device)


def random_state(team, *batch, agents=A):
    like = team.weight_hh_l0
    shape = (*batch, agents, team.num_layers, team.hidden_size)
    h, c = (like.new_empty(shape).normal_().requires_grad_() for _ in range(2))
    return (h, c) if isinstance(team, marlx.nn.LSTM) else h


def flat(result):
    return [result[0], *as_tuple(result[1])]


def assert_matches_torch(team, x, state=None, is_init=None, active=None):
    x.requires_grad_()
    expected = loop_over_time(team, x, state, is_init, active)
    leaves = [x, *team.parameters(), *(() if state is None else as_tuple(state))]
    assert_same_values_and_gradients(flat(team(x, state, is_init, active)), expected, leaves)


@pytest.mark.parametrize(("centralized", "shared"), MODES)
@pytest.mark.parametrize("resets", [None, (1,), (A, 1)])
def test_every_mode_matches_torch(make, randn, centralized, shared, resets):
    team = make(A, I, H, 2, centralized=centralized, share_params=shared)
    is_init = resets and randn(2, 4, *resets) > 0.5
    assert_matches_torch(team, randn(2, 4, A, I), None, is_init)
    assert_matches_torch(team, randn(2, 4, A, I), random_state(team, 2), is_init)


@given(data=st.data())
def test_every_combination_of_options_matches_torch(kind, device, data):
    def choose(*options):
        return data.draw(st.sampled_from(options))

    torch.manual_seed(data.draw(st.integers(0, 1000)))
    sizes, rows, steps = choose(I, [2, 5, 3]), choose(1, 3, 17), choose(1, 5)
    team = kind(
        *(A, sizes, choose(1, 7, 20), choose(1, 3), choose(True, False)),
        centralized=choose(False, True),
        share_params=choose(False, True, [0, 1, 0], [2, 0, 1]),
        device=device,
        dtype=torch.float64,
    )
    x = torch.randn(rows, steps, A, I, device=device, dtype=torch.float64)
    if sizes != I:
        for agent, size in enumerate(sizes):
            x[:, :, agent, size:] = torch.nan
    chance = torch.rand(2, rows, steps, A, 1, device=device)
    assert_matches_torch(
        team,
        x,
        random_state(team, rows) if choose(True, False) else None,
        choose(None, chance[0] < 0.3, chance[0, :, :, 0] < 0.3),
        choose(None, chance[1, ..., 0] < 0.7),
    )


def test_long_saturated_sequences_stay_accurate(kind, device):
    team = kind(2, I, H, 2, device=device)
    x = torch.randn(1, 2000, 2, I, device=device)
    x[:, ::7] *= 1e4
    torchs, exact = (
        torch.stack([team.agent(a).to(dtype)(x[:, :, a].to(dtype))[0] for a in range(2)], 2)
        for dtype in (torch.float32, torch.float64)
    )
    y, _ = team(x)
    assert_as_accurate(y, torchs, exact)
    assert all(g.isfinite().all() for g in torch.autograd.grad(y.sum(), team.parameters()))


@pytest.mark.parametrize(("centralized", "shared"), MODES)
def test_stepping_equals_the_sequence(make, randn, centralized, shared):
    team = make(A, I, H, 2, centralized=centralized, share_params=shared)
    x, is_init = randn(2, 6, A, I), randn(2, 6, A, 1) > 0.8
    is_init[:, :2] = False
    state, ys = None, []
    with torch.no_grad():
        for t in range(6):
            y, state = team(x[:, t : t + 1], state, is_init[:, t : t + 1] if t > 1 else None)
            ys.append(y)
    torch.testing.assert_close((torch.cat(ys, 1), state), team(x, is_init=is_init))


def test_no_nan_and_no_gradient_crosses_one_agents_reset(make, randn, device):
    team, x = make(A, I, H, 2), randn(2, 6, A, I).requires_grad_()
    is_init = torch.zeros(2, 6, A, 1, dtype=torch.bool, device=device)
    is_init[:, 3, 1] = True
    y, _ = team(x, is_init=is_init)
    (grad,) = torch.autograd.grad(y[:, 3:].sum(), x)
    assert not grad[:, :3, 1].any()
    assert grad[:, :3, 0].all()

    poisoned = x.detach().clone()
    poisoned[:, 1, 1] = torch.nan
    after, _ = team(poisoned, is_init=is_init)
    assert after[:, 1:3, 1].isnan().all()
    torch.testing.assert_close((after[:, 3:], after[:, :, 0]), (y[:, 3:], y[:, :, 0]))


def test_an_absent_agent_keeps_its_state_whatever_it_is_shown(make, randn, device):
    team, x = make(A, I, H, 2), randn(2, 3, A, I)
    x[:, :, 1] = torch.nan
    active = torch.tensor([True, False, True], device=device).expand(2, 3, A)
    state = random_state(team, 2)
    y, final = team(x, state, active=active)
    assert not y[:, :, 1].any()
    for before, after in zip(as_tuple(state), as_tuple(final), strict=True):
        assert torch.equal(before[:, 1], after[:, 1])
    for grad in torch.autograd.grad(y.sum(), team.parameters()):
        assert grad[0].any() and not grad[1].any()


@pytest.mark.parametrize("batch", [(), (2, 3), (0,), (2, 0)])
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("joint", [False, True])
def test_any_batch_shape_and_no_steps(make, randn, batch, steps, joint):
    team = make(A, I, H, 2, centralized=joint, share_params=joint)
    x, state = randn(*batch, steps, A, I), random_state(team, *batch)
    y, final = team(x, state, randn(*batch, steps, 1) > 9)
    assert y.shape == (*batch, steps, A, H)
    assert as_tuple(team(x)[1])[0].shape == (*batch, A, 2, H)
    if y.numel():
        rows = [s.reshape(-1, A, 2, H) for s in as_tuple(state)]
        expected, *_ = loop_over_time(team, x.reshape(-1, steps, A, I), rows)
        torch.testing.assert_close(y, expected.view_as(y))
    else:
        torch.testing.assert_close(final, state)
        grads = torch.autograd.grad(y.sum(), team.parameters(), materialize_grads=True)
        assert not any(grad.any() for grad in grads)


def test_a_shared_policy_serves_another_team_size(make, randn):
    team = make(A, I, H, share_params=True)
    assert_matches_torch(team, randn(2, 3, 7, I), random_state(team, 2, agents=7))


def test_centralized_and_shared_is_computed_once(make, randn):
    team = make(A, I, H, 2, centralized=True, share_params=True)
    with torch.no_grad():
        _, state = team(randn(2, 1, A, I))
        y, _ = team(randn(2, 1, A, I), state, randn(2, 1, 1) > 0)
    assert y.shape == (2, 1, A, H) and y.stride(-2) == 0


@pytest.mark.parametrize("centralized", [False, True])
def test_each_agent_draws_its_own_seeded_dropout_mask(make, randn, centralized):
    team = make(A, I, 32, 2, dropout=0.5, centralized=centralized, share_params=True)
    x = randn(2, 3, 1, I).expand(2, 3, A, I).clone()
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(team(x)[0])
    assert torch.equal(draws[0], draws[1]) and not torch.equal(draws[0], draws[2])
    assert not torch.allclose(draws[0][:, :, 0], draws[0][:, :, 1])
    assert draws[0].all(), "the last layer's output is not dropped"
    assert any(isinstance(module, nn.Dropout) for module in team.modules())
    assert_matches_torch(team.eval(), x)


def test_parameters_are_torchs_stacked_and_drawn_per_set(kind):
    team = kind(4, 40, 64, 2, share_params=[0, 1, 1, 2])
    ordinary = getattr(nn, kind.__name__)(40, 64, 2)
    shapes = {name: (3, *p.shape) for name, p in ordinary.state_dict().items()}
    assert {name: p.shape for name, p in team.state_dict().items()} == shapes
    for p in team.parameters():
        assert p.abs().max() <= 1 / 8 and p.std().item() == pytest.approx(0.125 / 3**0.5, rel=0.1)
        assert not torch.equal(p[0], p[1])


def test_apply_visits_an_ordinary_module_per_agent(make):
    def orthogonal(module):
        if isinstance(module, nn.RNNBase):
            nn.init.orthogonal_(module.weight_hh_l0)
            module.bias_ih_l0.data = torch.ones_like(module.bias_ih_l0)

    team = make(A, I, H).apply(orthogonal)
    weight = team.weight_hh_l0
    torch.testing.assert_close(weight.mT @ weight, torch.eye(H).to(weight).expand(A, H, H))
    assert (team.bias_ih_l0 == 1).all() and not torch.equal(weight[0], weight[1])


def test_agents_move_out_and_in_with_their_own_sizes(make, randn):
    sizes = [2, 5, 3]
    team, other, x = make(A, sizes, H, 2), make(A, sizes, H, 2), randn(2, 4, A, I)
    y, _ = team(x)
    for a, size in enumerate(sizes):
        agent = team.agent(a)
        assert type(agent) in (nn.LSTM, nn.GRU) and agent.input_size == size
        torch.testing.assert_close(agent(x[:, :, a, :size])[0], y[:, :, a])
        other.load_agent(a, agent)
    torch.testing.assert_close(other.state_dict(), team.state_dict())
    with pytest.raises(ValueError, match=r"weight_ih_l0: expected shape \[\d+, 2\], got"):
        other.load_agent(0, team.agent(1))


def test_copies_compute_the_same(make, randn):
    team, x = make(A, [2, 5, 3], H, 2, share_params=[0, 0, 1]), randn(2, 4, A, I)
    for clone in (copy.deepcopy(team), pickle.loads(pickle.dumps(team))):
        torch.testing.assert_close(clone(x), team(x))


def test_threads_share_one_module(make, randn):
    team, inputs = make(A, I, H, 2), randn(16, 2, 9, A, I).unbind()
    torch.testing.assert_close(in_threads(team, inputs), [team(x) for x in inputs])


@pytest.mark.parametrize(("centralized", "shared"), MODES)
def test_an_ensemble_stays_fused_under_vmap(make, randn, centralized, shared):
    teams = [make(A, I, H, 2, centralized=centralized, share_params=shared) for _ in range(2)]
    stacked, _ = torch.func.stack_module_state(teams)
    x, is_init, state = randn(2, 4, A, I), randn(2, 2, 4, 1) > 0.5, random_state(teams[0], 2)

    def member(weights, resets):
        return torch.func.functional_call(teams[0], weights, (x, state, resets))[0]

    with _ops.observe() as calls:
        ys = torch.vmap(member)(stacked, is_init)
    assert [call.fused for call in calls] == [True, True]
    grads = torch.autograd.grad(ys.sum(), list(stacked.values()))
    for e, team in enumerate(teams):
        y, *_ = loop_over_time(team, x, state, is_init[e])
        expected = torch.autograd.grad(y.sum(), team.parameters())
        torch.testing.assert_close([ys[e], *(g[e] for g in grads)], [y, *expected])


def test_one_compiled_graph_serves_every_length(make, kind, randn):
    joint = kind is marlx.nn.GRU
    team = make(A, [2, 5, 3], H, 2, centralized=joint, share_params=joint or [0, 1, 0])
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    compiled = torch.compile(team, backend=backend, fullgraph=True, dynamic=True)
    for rows, steps in ((4, 9), (7, 40)):
        masks = randn(rows, steps, 1) > 1, randn(rows, steps, A) > -1
        inputs = (randn(rows, steps, A, I), random_state(team, rows), *masks)
        leaves = list(team.parameters())
        assert_same_values_and_gradients(flat(compiled(*inputs)), flat(team(*inputs)), leaves)
    (graph,) = graphs
    assert sum("marlx.recurrent" in str(node.target) for node in graph.graph.nodes) == 2


def test_a_gradient_penalty_matches_torch(make, randn):
    team, x = make(A, I, H, 2), randn(2, 3, A, I).requires_grad_()
    with torch.backends.cudnn.flags(enabled=False):  # cuDNN has no double backward
        ours, expected = (
            torch.autograd.grad(y.square().sum(), x, create_graph=True)
            for y in (team(x)[0], loop_over_time(team, x)[0])
        )
    assert_same_values_and_gradients(ours, expected, list(team.parameters()))


def test_autocast_takes_a_float32_state_and_its_own(kind, device):
    team, x = kind(A, I, H, 2, device=device), torch.randn(2, 3, A, I, device=device)
    state = random_state(team, 2)
    with torch.autocast(device.type, torch.bfloat16):
        y, _ = team(x, team(x, state)[1])
    assert y.dtype == torch.bfloat16
    torch.testing.assert_close(y.float(), team(x, team(x, state)[1])[0], atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"x": torch.ones(A, I)},
            r"x: expected shape \[..., steps, agents, features\], got \[3, 5",
        ),
        ({"x": torch.ones(2, 4, 1, I)}, r"x: expected shape \[..., 3 agents, 5 features\]"),
        ({"x": torch.ones(2, 4, A, I).long()}, "x: expected dtype torch.float32.*int64"),
        ({"h": torch.ones(2, A, H)}, r"state.*: expected shape \[2, 3, 2, 6\], got \[2, 3, 6\]"),
        ({"h": torch.ones(2, 1, 2, H)}, r"state.*: expected shape \[2, 3, 2, 6\]"),
        ({"h": torch.ones(2, A, 2, H).double()}, "state.*: expected dtype torch.float32"),
        ({"h": [1.0]}, "state.*: expected a tensor, got list"),
        (
            {"is_init": torch.ones(2, 4, A).bool()},
            r"is_init: .* \[2, 4, 1\] or \[2, 4, 3, 1\], got",
        ),
        ({"is_init": torch.ones(2, 4, 1)}, "is_init: expected dtype torch.bool"),
        ({"active": torch.ones(2, A).bool()}, r"active: expected shape \[2, 4, 3\], got \[2, 3\]"),
        ({"active": torch.ones(2, 4, A)}, "active: expected dtype torch.bool"),
    ],
)
def test_bad_input_is_named(kind, change, message):
    arguments = {"x": torch.ones(2, 4, A, I), "h": torch.ones(2, A, 2, H)} | change
    h = arguments.pop("h")
    with pytest.raises((TypeError, ValueError), match=message):
        kind(A, I, H, 2)(**arguments, state=(h, h) if kind is marlx.nn.LSTM else h)


def test_an_lstm_state_is_a_pair():
    with pytest.raises(TypeError, match=r"state: expected a pair \(h, c\) or None, got Tensor"):
        marlx.nn.LSTM(A, I, H)(torch.ones(2, 4, A, I), torch.ones(2, A, 1, H))


@pytest.mark.parametrize(
    "change",
    [
        {"input_size": [1, 2]},
        {"hidden_size": 0},
        {"num_layers": 1.5},
        {"dropout": 1.5},
        {"share_params": [0, 2, 2]},
    ],
)
def test_bad_constructor_arguments_are_named(kind, change):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(change))}: expected"):
        kind(**{"n_agents": A, "input_size": I, "hidden_size": H} | change)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("bias", [False, True])
def test_load_agent_takes_a_cell(kind, bias):
    team = getattr(marlx.nn, kind)(3, 4, 5, bias=bias)
    cell, x = getattr(torch.nn, f"{kind}Cell")(4, 5, bias=bias), torch.randn(6, 1, 3, 4)
    team.load_agent(1, cell)
    state = cell(x[:, 0, 1])
    torch.testing.assert_close(team(x)[0][:, 0, 1], state[0] if kind == "LSTM" else state)
    with pytest.raises(ValueError, match=r"weight_ih_l1: expected shape .* got no such tensor"):
        getattr(marlx.nn, kind)(3, 4, 5, 2, bias=bias).load_agent(0, cell)
