import copy
import inspect
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import modules
from torchrl.modules.models.utils import SquashDims

import marlx
from marlx.torchrl import MultiAgentConvNet, MultiAgentLSTMModule
from tests.team_oracle import MODES, assert_same_values_and_gradients, in_threads

A, C = 3, 2
SMALL = {"in_features": C, "num_cells": [4, 5], "kernel_sizes": 3, "strides": [2, 1], "paddings": 1}


@pytest.fixture
def pair(device):
    """Ours and torchrl's, from one seed, in float64."""

    def build(centralized=False, shared=False, **options):
        for kind in (MultiAgentConvNet, modules.MultiAgentConvNet):
            torch.manual_seed(1)
            yield kind(A, centralized, shared, device=device, **SMALL | options).double()

    return build


@pytest.fixture
def images(device):
    return lambda *batch: torch.randn(*batch, A, C, 7, 6, device=device, dtype=torch.float64)


def without_tf32():
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)  # enabled defaults to False


def assert_same(ours, theirs, x):
    x.requires_grad_()
    results = []
    for net in (ours, theirs):
        y = net(x)
        weights = [p for _, p in sorted(net.named_parameters())]
        results.append([y, *torch.autograd.grad(y.sin().sum(), [x, *weights])])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("centralized", "shared"), MODES)
@pytest.mark.parametrize("batch", [(), (5,), (2, 3)])
def test_every_mode_matches_torchrl(pair, images, centralized, shared, batch):
    ours, theirs = pair(centralized, shared)
    x = images(*batch)
    before = x.clone()
    assert_same(ours, theirs, x)
    assert torch.equal(x, before)


@pytest.mark.parametrize(("centralized", "shared"), MODES)
def test_float32_at_a_size_that_is_split(device, centralized, shared):
    net = MultiAgentConvNet(A, centralized, shared, in_features=C, num_cells=[32, 8], device=device)
    x = torch.randn(48, A, C, 60, 60, device=device)
    with torch.no_grad(), without_tf32():
        seen = [x.flatten(1, 2)] * A if centralized else x.unbind(1)
        expected = [net.agent(a).double()(seen[a][::12].double()) for a in range(A)]
        torch.testing.assert_close(net(x)[::12], torch.stack(expected, 1).float())


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"activation_class": nn.Tanh},
        {"activation_class": nn.ReLU, "kernel_sizes": [(3, 1), (1, 2)]},
        {"activation_class": nn.ELU, "activation_kwargs": {"alpha": -0.5}},
        {"activation_class": nn.Softplus, "strides": 1, "paddings": ["same", "valid"]},
        {"activation_class": nn.PReLU},
        {
            "norm_class": nn.GroupNorm,
            "num_cells": [4, 4],
            "norm_kwargs": {"num_groups": 2, "num_channels": 4},
        },
        {
            "aggregator_class": nn.AdaptiveAvgPool2d,
            "aggregator_kwargs": {"output_size": 1},
            "squeeze_output": True,
        },
        {"aggregator_class": SquashDims, "aggregator_kwargs": {"ndims_in": 2}},
        {"aggregator_class": None},
    ],
)
def test_torchrls_options(pair, images, shared, options):
    ours, theirs = pair(False, shared, **options)
    assert_same(ours, theirs, images(2, 2))


def test_the_signature_and_the_state_dict_are_torchrls(pair):
    ours, theirs = pair()
    assert inspect.signature(type(ours)) == inspect.signature(type(theirs))
    assert isinstance(ours, type(theirs))
    for source, target in ((ours, theirs), (theirs, ours)):
        source.reset_parameters()
        target.load_state_dict(source.state_dict())
        torch.testing.assert_close(dict(ours.named_parameters()), dict(theirs.named_parameters()))


@pytest.mark.parametrize(("centralized", "shared"), MODES)
def test_lazy_channels_are_drawn_and_trained_as_if_given(device, centralized, shared):
    net = MultiAgentConvNet(A, centralized, shared, device=device)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    net(torch.randn(2, A, C, 32, 32, device=device)).sum().backward()
    first = net.agent(1)[0]
    assert first.in_channels == (A * C if centralized else C)
    bound = first.weight[0].numel() ** -0.5
    assert first.weight.std().item() == pytest.approx(bound / 3**0.5, rel=0.1)
    optimizer.step()
    assert not torch.equal(net.agent(1)[0].weight, first.weight)


def test_apply_visits_each_agents_convolutions(pair):
    net, _ = pair()
    net.apply(lambda layer: isinstance(layer, nn.Conv2d) and nn.init.orthogonal_(layer.weight))
    rows = net.params["0", "weight"].flatten(2)
    torch.testing.assert_close(rows @ rows.mT, torch.eye(4).to(rows).expand(A, 4, 4))


def test_agents_and_copies(pair, images):
    (net, _), x = pair(), images(2)
    net.load_agent(0, net.agent(2))
    torch.testing.assert_close(net(x)[:, 0], net.agent(2)(x[:, 0]))
    for clone in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        torch.testing.assert_close(clone(x), net(x))


@pytest.mark.parametrize(("centralized", "shared"), MODES)
def test_an_empty_batch(pair, images, centralized, shared):
    net, _ = pair(centralized, shared)
    assert net(images(0, 2)).shape == (0, 2, A, 60)


def test_nan_stays_with_its_agent_and_row(pair, images):
    (net, _), x = pair(), images(4).float()
    x[1, 2] = torch.nan
    assert net.float()(x).isnan().any(-1).nonzero().tolist() == [[1, 2]]


@pytest.mark.parametrize("layer", [0, 1, 2, 4])
def test_a_hook_on_an_inner_layer_fires(pair, images, layer):
    nets = list(pair())
    for net in nets:
        net._empty_net[layer].register_forward_hook(lambda _, __, output: 2 * output)
    assert_same(*nets, images(2))


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("activation_class", [nn.ELU, nn.PReLU])
def test_threads_can_share_a_module(pair, images, shared, activation_class):
    (ours, theirs), inputs = pair(False, shared, activation_class=activation_class), images(16, 2)
    torch.testing.assert_close(in_threads(ours, inputs), list(theirs(inputs)))


def ensemble(net, stacked, x, in_dim=None):
    def member(weights, x):
        with weights.to_module(net):
            return net(x)

    return torch.vmap(member, (0, in_dim))(stacked, x)


@pytest.mark.parametrize("shared", [False, True])
def test_an_ensemble_under_vmap(pair, images, shared):
    (ours, theirs), x = pair(False, shared), images(3)
    stacked = TensorDict.from_module(ours).data.expand(2).apply(torch.randn_like)
    leaves = [leaf.requires_grad_() for leaf in stacked.values(True, True)]
    outputs = ([ensemble(net, stacked, x)] for net in (ours, theirs))
    assert_same_values_and_gradients(*outputs, leaves)


@given(data=st.data())
def test_is_right_where_sizes_of_one_blur_the_layout(device, data):
    def choose(*options):
        return data.draw(st.sampled_from(options))

    torch.manual_seed(data.draw(st.integers(0, 1000)))
    channels, side, dtype = choose(1, 2), choose(3, 6), choose(torch.float32, torch.float64)
    modes = (choose(1, 3), choose(False, True), choose(False, True))
    options = {"num_cells": [choose(1, 4), choose(1, 3)], "kernel_sizes": [3, choose(1, (1, 2))]}
    options |= {"in_features": channels, "strides": 1, "device": device}
    kinds = (MultiAgentConvNet, modules.MultiAgentConvNet)
    nets = [kind(*modes, **options).to(dtype) for kind in kinds]
    x = torch.randn(2, choose(1, 2), modes[0], channels, side, 5, device=device, dtype=dtype)
    stacked = (
        TensorDict.from_module(nets[0]).data.expand(2).apply(lambda t: torch.randn_like(t) / 4)
    )
    leaves = [leaf.requires_grad_() for leaf in (x, *stacked.values(True, True))]
    outputs, members = [], choose(None, 0)
    with without_tf32():
        for net in nets:
            y = ensemble(net, stacked, x[0] if members is None else x, members)
            outputs.append([y, *torch.autograd.grad(y.sin().sum(), leaves)])
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)


def test_autocast_gives_what_a_convolution_gives(pair, images, device):
    net, x = next(pair()).float(), images(2).float()
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(net(x)[:, 1], net.agent(1)(x[:, 1]), atol=0.02, rtol=0)


def test_compiles_to_one_graph(pair, images):
    (net, _), x = pair(), images(2)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(net, backend="aot_eager", fullgraph=True)(x), net(x))


def test_explain_shows_one_kernel_call(pair, images):
    (entry,) = marlx.explain(next(pair()).cpu(), images(2).cpu())
    assert entry.fused and "conv2d kernel" in entry.reason
    assert "_empty_net.0 (Conv2d), _empty_net.1 (ELU), _empty_net.2 (Conv2d)" in entry.layers


def test_feeds_an_lstm_as_one_policy(pair, images, device):
    (net, _), x = pair(), images(2, 4)
    lstm = MultiAgentLSTMModule(
        60, 8, n_agents=A, in_key="features", out_key="y", default_recurrent_mode=True
    )
    policy = TensorDictSequential(TensorDictModule(net, ["pixels"], ["features"]), lstm.to(x))
    is_init = torch.zeros(2, 4, 1, dtype=torch.bool, device=device)
    y = policy(TensorDict(pixels=x, is_init=is_init, batch_size=[2, 4]))["y"]
    y[:, :, 1].sum().backward()
    convnet = net.agent(1)
    expected, _ = lstm.agent(1)(convnet(x[:, :, 1]))
    expected.sum().backward()
    torch.testing.assert_close(y[:, :, 1], expected)
    torch.testing.assert_close(net.params["0", "weight"].grad[1], convnet[0].weight.grad)


def test_bad_images_are_named(pair, images):
    (net, _), x = pair(), images(2)
    with pytest.raises(ValueError, match=r"x: expected 2 channels .* got 1"):
        net(x[:, :, :1])
    with pytest.raises(TypeError, match=r"x: expected dtype torch\.float64.* got torch\.uint8"):
        net(x.byte())
    with pytest.raises(ValueError, match="expects 3 but got 2"):
        net(x[:, :2])
