"""A module that has been called many times still follows every change at once."""

import copy
import gc
import pickle
import warnings
import weakref
from collections import OrderedDict

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.func import functional_call

import marlx
import marlx.torchrl
from marlx import _ops

AGENTS, FEATURES = 3, 5


def plain():
    return marlx.nn.MLP(AGENTS, FEATURES, 2, (FEATURES, FEATURES), nn.LeakyReLU)


def stacked():
    def member():
        return nn.Sequential(
            *(nn.Linear(FEATURES, FEATURES), nn.LayerNorm(FEATURES), nn.LeakyReLU()),
            *(nn.Dropout(1.0), nn.Linear(FEATURES, 2)),
        )

    return marlx.stack([member() for _ in range(AGENTS)]).eval()


def drop_in(share_params=False, **options):
    return marlx.torchrl.MultiAgentMLP(
        *(FEATURES, 2, AGENTS),
        centralized=False,
        share_params=share_params,
        num_cells=[FEATURES] * 2,
        activation_class=nn.LeakyReLU,
        **options,
    )


def shared_drop_in():
    return drop_in(share_params=True)


def drop_in_without_tensordict():
    return drop_in(use_td_params=False)


each_module = pytest.mark.parametrize(
    "build", [plain, stacked, drop_in, shared_drop_in, drop_in_without_tensordict]
)


@pytest.fixture
def x():
    return torch.randn(7, AGENTS, FEATURES)


@pytest.fixture
def plans(monkeypatch):
    """Gains an entry whenever a plan is made."""
    made, start = [], _ops.PreparedCall.__init__
    monkeypatch.setattr(_ops.PreparedCall, "__init__", lambda *a: made.append(None) or start(*a))
    return made


@pytest.fixture(autouse=True, params=[True, False], ids=["training", "acting"])
def grad_mode(request):
    """Without gradients, a warm module goes straight to its prepared call."""
    with torch.set_grad_enabled(request.param):
        yield


def warm(module, x, plans):
    for _ in range(20):
        module(x)
    plans.clear()
    y = module(x)
    assert not plans
    return y


def place_of(module, kind):
    """The parent and name of the first layer of that class."""
    return next(
        (parent, name)
        for parent in module.modules()
        for name, child in parent.named_children()
        if isinstance(child, kind)
    )


def first(module, kind):
    return getattr(*place_of(module, kind))


def write_a_weight(module):
    next(module.parameters()).data.mul_(2)


def rebind_a_weights_data(module):
    weight = next(module.parameters())
    weight.data = 2 * weight.data


def transpose_a_weight(module):
    weight = next(p for p in module.parameters() if p.shape[-2:] == (FEATURES, FEATURES))
    weight.data = weight.data.mT


def replace_the_weights(module):
    doubled = {k: 2 * v if torch.is_tensor(v) else v for k, v in module.state_dict().items()}
    if "params" in module._modules:
        module.params.unlock_()
        module.params["0", "weight"] = nn.Parameter(doubled["params.0.weight"])
    else:
        module.load_state_dict(doubled, assign=True)


def set_a_slope(module):
    first(module, nn.LeakyReLU).negative_slope = 0.7


def replace_a_layer(module):
    setattr(*place_of(module, nn.LeakyReLU), nn.Tanh())


def change_a_class(module):
    first(module, nn.LeakyReLU).__class__ = nn.Tanh


def add_a_hook(module):
    first(module, nn.LeakyReLU).register_forward_hook(lambda _, __, y: y + 1)


def add_a_pre_hook(module):
    first(module, nn.LeakyReLU).register_forward_pre_hook(lambda _, z: z[0] + 1)


def bind_a_forward(module):
    first(module, nn.LeakyReLU).forward = torch.sin


@each_module
@pytest.mark.parametrize(
    "change",
    [
        write_a_weight,
        rebind_a_weights_data,
        transpose_a_weight,
        replace_the_weights,
        set_a_slope,
        replace_a_layer,
        change_a_class,
        add_a_hook,
        add_a_pre_hook,
        bind_a_forward,
    ],
)
def test_a_change_counts_at_once(build, change, x, plans):
    module = build()
    never_called = copy.deepcopy(module)
    before = warm(module, x, plans)
    change(module), change(never_called)
    expected = never_called(x)
    assert not torch.allclose(before, expected)
    assert all(torch.equal(module(x), expected) for _ in range(20))


@pytest.mark.parametrize("kind", [torch.clone, nn.Buffer, lambda t: nn.Parameter(t, False)])
def test_a_slope_in_a_tensor_can_change_in_place(kind, x):
    module = plain()
    layer = first(module, nn.LeakyReLU)
    del layer.negative_slope
    layer.negative_slope = kind(torch.tensor(0.1))
    for _ in range(20):
        module(x)
    layer.negative_slope.fill_(0.7)
    torch.testing.assert_close(module(x)[:, 1], module.agent(1)(x[:, 1]))


@each_module
def test_a_warm_module_takes_any_input_that_a_new_one_does(build, x, plans):
    module = build()
    cold = [copy.deepcopy(module) for _ in range(6)]
    warm(module, x, plans)
    inputs = x[0], x[:0], x.expand(2, 7, -1, -1), x.mT.contiguous().mT, x._neg_view(), x.flip(0)
    for fresh, other in zip(cold, inputs, strict=True):
        assert torch.equal(module(other), fresh(other))
    for bad in (x[:, :2], x[..., :2], x.double(), x.long(), x.to_sparse(), x[0, 0]):
        if build is not shared_drop_in or bad.shape != (7, 2, FEATURES):
            with pytest.raises((ValueError, TypeError)):
                module(bad)
    with torch.autocast("cpu"):
        assert module(x).dtype == torch.bfloat16


def test_dropout_follows_the_mode(x, plans):
    module = stacked()
    before = warm(module, x, plans)
    assert torch.equal(module.train()(x), module.get_parameter("4.bias").expand_as(before))
    assert torch.equal(module.eval()(x), before)


@each_module
def test_a_patched_class_counts_at_once(build, x, plans, monkeypatch):
    module = build()
    warm(module, x, plans)
    kind = marlx.nn.Linear if build is plain else nn.Linear
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, x: 0 * forward(self, x))
    assert not module(x).any()


@each_module
def test_a_global_hook_counts_at_once(build, x, plans):
    module, seen = build(), []
    warm(module, x, plans)
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(type(m))):
        module(x)
    assert nn.LeakyReLU in seen


def test_reordered_layers_count_at_once(x):
    def member():
        inner = nn.Sequential(nn.Linear(FEATURES, FEATURES), nn.Tanh())
        inner._modules = OrderedDict(inner._modules)  # as after deleting a layer
        return nn.Sequential(inner)

    module = marlx.stack([member() for _ in range(AGENTS)])
    for _ in range(20):
        module(x)
    for member in module.members:
        member[0]._modules.move_to_end("0")
    torch.testing.assert_close(module(x)[:, 1], module.agent(1)(x[:, 1]))


@each_module
def test_swapped_tensors_count_and_are_not_kept(build, x, plans):
    module = build()
    before = warm(module, x, plans)
    zeros = TensorDict.from_module(module).apply(lambda weight: 0 * weight)
    lent = [weakref.ref(tensor) for tensor in zeros.values(True, True)]
    with zeros.to_module(module):
        assert not any(module(x).any() for _ in range(40))
    del zeros
    gc.collect()
    assert lent and not any(reference() is not None for reference in lent)
    assert torch.equal(module(x), before)


@pytest.mark.parametrize("build", [plain, stacked])
def test_functional_call(build, x, plans):
    module = build()
    warm(module, x, plans)
    zeros = {name: nn.Parameter(0 * weight) for name, weight in module.named_parameters()}
    assert not functional_call(module, zeros, x).any()


@each_module
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_uses_its_own_weights(build, duplicate, x, plans):
    module = build()
    before = warm(module, x, plans)
    other = duplicate(module)
    write_a_weight(module)
    assert torch.equal(other(x), before)


def test_a_replica_uses_its_own_layers(x, plans):
    module, other = plain(), plain()
    warm(module, x, plans)
    replica = module._replicate_for_data_parallel()
    replica.layers = other.layers
    assert torch.equal(replica(x), other(x))


def test_the_weights_go_with_the_module(x, plans):
    module = plain()
    warm(module, x, plans)
    weight = weakref.ref(module.layers[0].weight)
    gc.disable()
    try:
        del module
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("build", [plain, drop_in])
@pytest.mark.parametrize("breaks", [False, True])
def test_compiled_and_eager_calls_take_turns(build, breaks, x):
    module, graphs = build(), []
    if breaks:
        first(module, nn.LeakyReLU).forward = torch.compiler.disable(torch.sin)
    torch.compiler.reset()
    compiled = torch.compile(module, backend=lambda graph, _: graphs.append(graph) or graph)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*(Snapshot|holds|Prepared)")
        compiled(x)  # The drop-in makes members here, for the layer that was changed.
        expected, count = compiled(x), len(graphs)
        for _ in range(20):
            torch.testing.assert_close((module(x), compiled(x)), (expected, expected))
    assert len(graphs) == count
