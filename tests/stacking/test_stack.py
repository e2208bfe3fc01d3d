import copy
import pickle
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.func import functional_call
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import marlx
from tests.team_oracle import (
    assert_same_gradients,
    assert_same_higher_derivatives,
    draw,
    in_threads,
    kernel_calls,
    loop,
    torch_mlp,
)


def critic():
    def block(n_in, activation):
        norm = nn.LayerNorm(8)
        nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
        return nn.Sequential(nn.Linear(n_in, 8), nn.Dropout(0.0), norm, activation)

    return nn.Sequential(block(4, nn.Mish()), block(8, nn.ReLU(True)), nn.Linear(8, 2, bias=False))


class NormedLinear(nn.Linear):
    def forward(self, x):
        return F.normalize(super().forward(x), dim=-1)


class Residual(nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        self.gain = gain
        self.log_std = nn.Parameter(torch.randn(4))
        self.body = torch_mlp([4, 8, 4])
        self.head = NormedLinear(4, 4)
        self.offset = torch.randn(4)

    def forward(self, x, shift=0.0):
        x = F.relu(x + self.body(x) + self.offset.to(x), inplace=True)
        return self.head(x) * self.log_std.exp() * self.gain + shift


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.BatchNorm1d(4), nn.Linear(4, 2)

    def forward(self, x):
        y = self.linear(self.norm(x))
        return y if x.sum() > 0 else -y


class Averaging(nn.Module):
    """Replaces its buffer, which backward still needs."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("scale", torch.rand(4))

    def forward(self, x):
        y = self.linear(x) * self.scale
        self.scale = 0.9 * self.scale + 0.1 * y.detach().mean(0)
        return y


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.lstm = nn.Linear(4, 5), nn.LSTM(5, 6, batch_first=True)
        self.cell = nn.GRUCell(6, 3)

    def forward(self, x):
        self.lstm.flatten_parameters()
        return self.cell(self.lstm(self.encoder(x).relu())[0])


class Functional(nn.Module):
    """Calls its activations itself, and has a trunk with two heads."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.mean, self.std = (nn.Linear(4, 4) for _ in range(5))
        self.norm = nn.LayerNorm(4)
        nn.init.normal_(self.norm.weight)

    def forward(self, x):
        x = F.dropout(F.leaky_relu(self.norm(self.a(x)), 0.3, inplace=True), training=False)
        x = self.c(F.gelu(self.b(x), approximate="tanh"))
        x.tanh_()
        return torch.cat([torch.sigmoid(self.mean(x)), F.elu(self.std(x), 0.5).exp()], -1)


class Reversed(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.view_as(x))
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda _, grad: -grad)


def reused(a, b, x):
    h = a(x)
    later = b(h)
    return h.relu_() + later + h * torch.sigmoid(h)


def overwritten(a, b, x):
    x = x * 2
    h = a(x)
    x.zero_()
    return b(h)


def overwritten_result(a, b, x):
    h = a(x)
    y = b(h)
    h.add_(1)
    return y + h


def across_grad_modes(a, b, x):
    h = a(x)
    with torch.no_grad():
        target, scale = b(h), h.abs()
    return b(h * scale) + a(target)


def inner_vmap(a, b, x):
    h = a(x)
    return torch.vmap(lambda row: b(row) + h[0])(h)


def halved_gradient(a, b, x):
    h = a(x).relu()
    if h.requires_grad:
        h.register_hook(lambda grad: grad / 2)
    return b(h)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.function = nn.Linear(4, 4), nn.Linear(4, 4), function

    def forward(self, x):
        return self.function(self.a, self.b, x)


def tied():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    return nn.Sequential(first, nn.Softmax(0), second, nn.Softplus(), first)


def convolutional():
    image = nn.Unflatten(1, (1, 2, 2))
    return nn.Sequential(
        image, nn.Conv2d(1, 3, 2), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(3, 2)
    )


def parametrized():
    return nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)), nn.Tanh())


# Each takes [rows, 4], and once warm makes these kernel calls.
# Members in a loop are too small for any.
MEMBERS = {
    "linear": (lambda: nn.Linear(4, 2), [("mlp", 1)]),
    "mlp": (lambda: torch_mlp([4, 8, 8, 2], nn.GELU), [("mlp", 3)]),
    "critic": (critic, [("mlp", 3)]),
    "own class": (Residual, [("network", 2), ("network", 1)]),
    "functional": (Functional, [("mlp", 3), ("mlp", 1), ("mlp", 1)]),
    "skip connection": (lambda: Calling(lambda a, b, x: b(h := a(x).relu()) + h), [("network", 2)]),
    "recurrent": (Recurrent, [("mlp", 1), ("lstm", 1), ("gru", 1)]),
    "branching": (Branching, []),
    "averaging": (Averaging, []),
    "tied": (tied, [("mlp", 1)] * 2),  # explain lists the repeated layer once
    "convolutional": (convolutional, [("conv2d", 1), ("mlp", 1)]),
    "parametrized": (parametrized, []),
    "hooked norm": (lambda: nn.utils.spectral_norm(nn.Linear(4, 3)), []),
    "cumulative norm": (lambda: nn.BatchNorm1d(4, momentum=None), []),
    "attention": (lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.0), [("network", 2)]),
}


def makes_its_calls(name, device, *call):
    """Only the CPU has kernels for more than plain chains of layers."""
    found, expected = kernel_calls(*call), MEMBERS[name][1]
    needs_cpu = any(kernel in ("network", "conv2d") for kernel, _ in expected)
    return found == expected or (needs_cpu and device.type != "cpu")


def build(name, device, **dims):
    members = [MEMBERS[name][0]().to(device, torch.float64) for _ in range(3)]
    return marlx.stack(members, **dims), members


@pytest.mark.parametrize("name", MEMBERS)
def test_training_and_evaluation_match_the_loop(device, name, is_warm):
    stack, members = build(name, device)
    assert list(stack.state_dict()) == list(members[0].state_dict())
    for training in (True, True, False):
        stack.train(training), nn.ModuleList(members).train(training)
        x = draw(device, 7, 3, 4)
        assert_same_gradients(stack, stack(x), members, loop(members, x))
    assert not is_warm or makes_its_calls(name, device, stack.train(), x)


@pytest.mark.parametrize(
    "function",
    [
        reused,
        overwritten,
        overwritten_result,
        across_grad_modes,
        inner_vmap,
        halved_gradient,
        lambda a, b, x: b(Reversed.apply(a(x))),
        lambda a, b, x: b(a(x).tanh().relu()).view(-1).view(-1, 4),
        lambda a, b, x: torch.distributions.Normal(a(x), 1.0, False).log_prob(b(x)),
    ],
)
def test_fusing_inside_a_forward_keeps_its_meaning(device, function, is_warm):
    members = [Calling(function).to(device, torch.float64) for _ in range(3)]
    stack, x = marlx.stack(members), draw(device, 7, 3, 4)
    with torch.inference_mode():
        assert_close(marlx.stack(members)(x), loop(members, x))
    with torch.no_grad():
        assert_close(stack(x), loop(members, x))
    if function not in (reused, overwritten, overwritten_result):  # torch has no gradients there
        assert_same_gradients(stack, stack(x), members, loop(members, x))


@pytest.mark.parametrize("name", ["critic", "own class", "convolutional", "branching"])
@pytest.mark.parametrize(("in_dim", "out_dim"), [(0, 0), (None, 0), (None, -2), (1, -1), (-1, 1)])
def test_the_agent_axis_is_as_in_vmap(device, name, in_dim, out_dim, traced_at_once):
    stack, members = build(name, device, in_dim=in_dim, out_dim=out_dim)
    inputs = [draw(device, 7, 4)] * 3 if in_dim is None else list(draw(device, 3, 7, 4))
    expected = torch.stack([m(x) for m, x in zip(members, inputs, strict=True)], out_dim)
    assert_close(stack(inputs[0] if in_dim is None else torch.stack(inputs, in_dim)), expected)


def test_several_inputs_and_keywords(device, is_warm):
    stack, members = build("own class", device, in_dim=(None, 0), out_dim=0)
    x, shift = draw(device, 7, 4), draw(device, 3, 4)
    expected = [member(x, own) for member, own in zip(members, shift, strict=True)]
    assert_close(stack(x, shift), torch.stack(expected))
    assert_close(stack(x, shift=shift[0]), torch.stack([m(x, shift[0]) for m in members]))
    assert_close(stack(x, 2.0), torch.stack([m(x, 2.0) for m in members]))


@pytest.mark.parametrize("in_dim", [-2, 0])
@pytest.mark.parametrize(
    ("kind", "options", "shape", "n_calls"),
    [
        (nn.LSTM, {}, (5, 2), 1),
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True}, (2, 5), 4),
        (nn.GRU, {"num_layers": 2, "bias": False}, (5,), 2),
        (nn.GRU, {"bidirectional": True}, (5, 2), 2),
        (nn.LSTM, {"proj_size": 3}, (5, 2), 0),
        (nn.RNN, {}, (5, 2), 0),
    ],
)
def test_recurrent_members(device, kind, options, shape, n_calls, in_dim, is_warm):
    members = [kind(4, 6, **options, device=device, dtype=torch.float64) for _ in range(3)]
    stack = marlx.stack(members, in_dim=in_dim, out_dim=in_dim)
    x = torch.stack(list(draw(device, 3, *shape, 4)), in_dim)
    own = [member(own_x) for member, own_x in zip(members, x.unbind(in_dim), strict=True)]
    own = [members[i](x.select(in_dim, i), own[i][1]) for i in range(3)]
    expected = tree_map(lambda *parts: torch.stack(parts, in_dim), *own)
    result = stack(x, stack(x)[1])
    assert_close(result, expected)
    flat = [torch.cat([t.flatten() for t in tree_leaves(both)]) for both in (result, expected)]
    assert_same_gradients(stack, flat[0], members, flat[1])
    assert len(kernel_calls(stack, x)) == n_calls * (1 if is_warm else 3)


@pytest.mark.parametrize("in_dim", [None, 0])
@pytest.mark.parametrize("dropout", [nn.Dropout, nn.Dropout1d])
def test_dropout_masks_are_independent_and_seeded(device, in_dim, dropout):
    member = nn.Sequential(dropout(0.5), nn.Linear(4, 2)).to(device)
    stack = marlx.stack([member] * 3, in_dim=in_dim, out_dim=0)
    x = torch.ones(*(() if in_dim is None else (3,)), 32, 4, device=device)
    stack(x)
    outputs = []
    for _ in range(2):
        torch.manual_seed(1)
        outputs.append(stack(x))
    assert torch.equal(*outputs) and len(outputs[0].unique(dim=0)) == 3
    assert_close(stack.eval()(x), member.eval()(x).expand(3, 32, 2))


@pytest.mark.parametrize(("name", "path"), [("critic", "0.2"), ("own class", "body.0")])
def test_hooks_on_inner_layers_fire(device, name, path):
    stack, members = build(name, device)
    seen = []
    for module in (stack, *members):
        module.get_submodule(path).register_forward_hook(lambda _, args, y: y * 2)
    x = draw(device, 7, 3, 4).requires_grad_()
    assert_close(stack(x), loop(members, x))
    stack.get_submodule(path).register_full_backward_hook(lambda *_: seen.append(1))
    stack(x).sum().backward()
    assert len(seen) == 3


@pytest.mark.parametrize("name", ["linear", "critic", "own class", "recurrent"])
def test_swapped_parameters_count_also_under_vmap(device, name, is_warm):
    stack, members = build(name, device)
    other = copy.deepcopy(stack)
    other.reset_parameters()
    x = draw(device, 7, 3, 4)
    expected = torch.stack([loop(members, x), loop([other.agent(i) for i in range(3)], x)])
    assert not torch.allclose(*expected)

    def swapped(parameters):
        with parameters.to_module(stack):
            return stack(x)

    parameters = TensorDict.from_modules(stack, other)
    assert_close(torch.vmap(swapped)(parameters), expected)
    assert not is_warm or makes_its_calls(name, device, torch.vmap(swapped), parameters)
    others = dict(other.named_parameters())
    assert_close(functional_call(stack, others, x), expected[1])
    grads = torch.func.grad(lambda p: functional_call(stack, p, x).sum())(others)
    assert_close(tuple(grads.values()), torch.autograd.grad(other(x).sum(), list(others.values())))
    assert_close(stack(x), expected[0])


@pytest.mark.parametrize("name", ["mlp", "own class", "functional"])
def test_higher_order_and_forward_derivatives(device, name, is_warm):
    stack, members = build(name, device)
    assert_same_higher_derivatives(stack, members, partial(loop, members), draw(device, 7, 3, 4))


@pytest.mark.parametrize("name", ["critic", "own class", "recurrent", "branching"])
def test_threads_can_share_a_module(device, name, is_warm):
    stack, members = build(name, device)
    inputs = draw(device, 16, 7, 3, 4)
    assert_close(in_threads(stack, inputs), [loop(members, x) for x in inputs])


@pytest.mark.parametrize("name", ["linear", "critic", "own class", "convolutional"])
def test_compiles_as_one_graph(device, name):
    torch.compiler.reset()
    stack, members = build(name, device)
    compiled = torch.compile(stack, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (7, 11):
        x = draw(device, rows, 3, 4)
        assert_same_gradients(stack, compiled(x), members, loop(members, x))


@pytest.mark.parametrize("name", ["linear", "own class", "recurrent", "tied"])
def test_copies_and_agents_stand_alone(device, name):
    stack, members = build(name, device)
    x = draw(device, 7, 3, 4)
    expected = loop(members, x)
    copies = [copy.deepcopy(stack), pickle.loads(pickle.dumps(stack))]
    agents = [stack.agent(i) for i in range(3)]
    stack.reset_parameters()
    assert_close(loop(members, x), expected)
    assert_close(loop(agents, x), expected)
    assert [type(m) for m in agents[0].modules()] == [type(m) for m in members[0].modules()]
    assert b"marlx" not in pickle.dumps(agents[0])
    for duplicate in copies:
        assert_close(duplicate.float()(x.float()), expected.float())
    for i, member in enumerate(members):
        stack.load_agent(i, member)
    assert_close(stack(x), expected)


class Keeping(nn.Linear):
    def forward(self, x):
        self.features = super().forward(x)
        self.doubled = 2 * self.features
        return self.doubled


def test_results_kept_in_attributes_do_not_prevent_copies(device):
    stack = marlx.stack([Keeping(4, 2, device=device) for _ in range(3)])
    x = torch.randn(7, 3, 4, device=device)
    expected = stack(x)
    assert_close(loop([stack.agent(i) for i in range(3)], x), expected)
    assert_close(pickle.loads(pickle.dumps(stack))(x), expected)


def test_inner_layers_reset_as_one_layer_would():
    stack = marlx.stack([nn.Sequential(nn.Linear(16, 64)) for _ in range(3)])
    stack.get_submodule("0").reset_parameters()
    assert stack.get_parameter("0.weight").abs().max().item() == pytest.approx(0.25, rel=0.02)


def test_an_ensemble_of_teams(device, is_warm):
    teams = [marlx.nn.MLP(2, 4, 3, (8,), nn.PReLU, device=device) for _ in range(3)]
    stack = marlx.stack(teams, in_dim=None, out_dim=0)
    x = torch.randn(7, 2, 4, device=device)
    assert_same_gradients(stack, stack(x), teams, torch.stack([team(x) for team in teams]))
    assert_close(stack.agent(1)(x), teams[1](x))


def test_autocast_gives_the_loops_dtype(device, is_warm):
    members = [nn.Conv1d(7, 2, 1, device=device) for _ in range(3)]
    x = torch.randn(7, 3, 4, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        assert_close(marlx.stack(members)(x), loop(members, x))


class Closing(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 2)
        self.function = lambda x: self.linear(x)


@pytest.mark.parametrize(
    ("first", "other", "message"),
    [
        (
            torch_mlp([4, 8, 2]),
            torch_mlp([4, 9, 2]),
            r"shape of 0.weight: .*\[8, 4\], got \[9, 4\]",
        ),
        (torch_mlp([4, 8, 2]), torch_mlp([4, 8, 2], nn.ELU), "class of 1: expected Tanh, got ELU"),
        (torch_mlp([4, 8, 2]), torch_mlp([4, 2]), "modules of the module"),
        (nn.Linear(4, 2), nn.Linear(4, 2, bias=False), r"parameters .*'bias'\], got \['weight'\]"),
        (nn.Linear(4, 2), nn.Linear(4, 2).double(), "dtype of weight"),
        (nn.Linear(4, 2), nn.Linear(4, 2).requires_grad_(False), "requires_grad of weight"),
    ],
)
def test_the_first_difference_is_named(first, other, message):
    with pytest.raises(ValueError, match=rf"modules\[2\] differs from modules\[0\] in {message}"):
        marlx.stack([first, first, other])


@pytest.mark.parametrize(
    "members",
    [
        lambda: [Residual(1.0), Residual(1.0), Residual(2.0)],
        lambda: [nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(slope)) for slope in (0.1, 0.1, 0.5)],
        lambda: [nn.Sequential(nn.Linear(4, 4), nn.Dropout(1.0).train(i == 2)) for i in range(3)],
    ],
)
def test_members_may_differ_in_their_settings(device, members, is_warm):
    members = [member.to(device, torch.float64) for member in members()]
    stack, x = marlx.stack(members), draw(device, 7, 3, 4)
    assert_same_gradients(stack, stack(x), members, loop(members, x))


@pytest.mark.parametrize(
    ("modules", "options", "error", "message"),
    [
        ([], {}, ValueError, "modules: expected at least one"),
        (torch_mlp([4, 4, 4]), {}, TypeError, "modules: expected a list of modules"),
        ({"a": nn.Tanh()}, {}, TypeError, "modules: expected a list of modules, got one dict"),
        ([nn.Tanh(), 3], {}, TypeError, r"modules\[1\]: expected a torch.nn.Module, got int"),
        ([nn.LazyLinear(2)], {}, ValueError, r"modules\[0\].weight: .*lazy"),
        ([Closing()], {}, ValueError, "closes over"),
        ([nn.Tanh()], {"in_dim": "0"}, TypeError, "in_dim: expected an integer"),
        ([nn.Tanh()], {"out_dim": None}, TypeError, "out_dim: expected an integer"),
        ([nn.Tanh()], {"out_dim": (0, None)}, TypeError, "out_dim: expected an integer"),
    ],
)
def test_bad_arguments_are_named(modules, options, error, message):
    with pytest.raises(error, match=message):
        marlx.stack(modules, **options)


@pytest.mark.parametrize("name", ["mlp", "own class"])
def test_bad_inputs_are_named_and_do_no_harm(device, name, traced_at_once):
    stack, _ = build(name, device)
    for shape in ((7, 1, 4), (4,)):
        with pytest.raises(ValueError, match="input 0: expected 3 agents on axis -2, got shape"):
            stack(draw(device, *shape))
    # A class of the user's raises what it would in a loop.
    error = (ValueError, "expected 4 features") if name == "mlp" else (RuntimeError, "7x5 and 4x8")
    with pytest.raises(error[0], match=error[1]):
        stack(draw(device, 7, 3, 5))
    with pytest.raises(TypeError, match=r"must be Tensor, not numpy\.ndarray"):
        stack(torch.zeros(7, 3, 4).numpy())
    assert makes_its_calls(name, device, stack, draw(device, 7, 3, 4))


@pytest.mark.parametrize("out_dim", [-5, 3])
def test_an_out_dim_beyond_the_output_is_named(device, out_dim):
    stack, _ = build("mlp", device, out_dim=out_dim)
    with pytest.raises(
        ValueError, match=f"out_dim: expected one of the output's 3 axes, got {out_dim}"
    ):
        stack(draw(device, 7, 3, 4))


def test_inner_layers_and_methods_say_how_to_call_them():
    stack = marlx.stack([Residual() for _ in range(3)])
    with pytest.raises(TypeError, match=r"\[member.body\[0\]\(...\) for member in stack.members\]"):
        stack.body[0](torch.randn(3, 4))
    stack = marlx.stack([nn.BatchNorm1d(4) for _ in range(3)])
    with pytest.raises(AttributeError, match=r"\[member.reset_running_stats\(...\) for member in"):
        stack.reset_running_stats()
