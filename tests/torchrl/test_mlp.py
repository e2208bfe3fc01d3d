import copy
import inspect
import io
import pickle

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.testing import assert_close
from torchrl import modules

import marlx
from marlx.torchrl import MultiAgentMLP
from tests.team_oracle import (
    assert_same_gradients,
    assert_same_higher_derivatives,
    in_threads,
    kernel_calls,
    loop,
)


@pytest.fixture(params=["own", "shared", "centralized", "centralized shared"])
def mode(request, device):
    words = request.param.split()
    return {
        "centralized": "centralized" in words,
        "share_params": "shared" in words,
        "device": device,
    }


@pytest.fixture(params=[True, False], ids=["params", "layers"])
def storage(request):
    return {"use_td_params": request.param}


def build(kind=MultiAgentMLP, inputs=18, outputs=2, seed=0, **options):
    torch.manual_seed(seed)
    return kind(inputs, outputs, 3, **{"num_cells": [8, 6], **options})


def draw(mode, *shape):
    return torch.randn(shape or (7, 3, 18), device=mode["device"])


def agents_of(net):
    """An ordinary module per agent, which is the same one for agents that share weights."""
    return [net.agent(0)] * 3 if net.share_params else [net.agent(i) for i in range(3)]


def looped(net, x, agents=None):
    return loop(agents or agents_of(net), x, centralized=net.centralized)


def weights(net):
    return {name: p.detach().clone() for name, p in net.named_parameters()}


OPTIONS = {
    "plain": ({}, [3]),
    "no hidden layer": ({"num_cells": None, "depth": 0}, [1]),
    "no bias": ({"layer_kwargs": {"bias": False}, "activation_class": nn.Mish}, [3]),
    "last activation": ({"activate_last_layer": True, "activation_class": nn.ELU}, [3]),
    "shaped output": ({"outputs": (2, 3)}, [3]),
    "layer norm": (
        {"num_cells": [8, 8], "norm_class": nn.LayerNorm, "norm_kwargs": {"normalized_shape": 8}},
        [3],
    ),
    "own activation": ({"activation_class": nn.PReLU}, [1, 1, 1]),
    "mixing activation": (
        {"activation_class": nn.Softmax, "activation_kwargs": {"dim": -1}},
        [1, 1, 1],
    ),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_equals_torchrls_class(mode, name, traced_at_once):
    options, depths = OPTIONS[name]
    ours, theirs = (
        build(kind, **copy.deepcopy(options), **mode).double()
        for kind in (MultiAgentMLP, modules.MultiAgentMLP)
    )
    assert_close(weights(ours), weights(theirs), rtol=0, atol=0)
    x = draw(mode, 18, 3, 7, 2).double().permute(3, 2, 1, 0).requires_grad_()
    y, expected = ours(x[..., :5], x[..., 5:]), theirs(x)
    assert_close(y, expected)
    direction = torch.randn_like(y)
    assert_close(
        torch.autograd.grad(y, [x, *ours.parameters()], direction),
        torch.autograd.grad(expected, [x, *theirs.parameters()], direction),
    )
    for part in (x[0, 0], x[:0]):
        assert_close(ours(part), theirs(part))
    assert kernel_calls(ours, x) == [("mlp", depth) for depth in depths]
    assert list(ours.state_dict()) == list(theirs.state_dict())


@pytest.mark.parametrize("batch", [(), (0,), (1,), (2, 0), (0, 2), (2, 1)])
def test_empty_and_single_batches_equal_torchrls(mode, batch):
    x, results = draw(mode, *batch, 3, 18).requires_grad_(), []
    for net in (build(**mode), build(modules.MultiAgentMLP, **mode)):
        y = net(x)
        results.append([y, *torch.autograd.grad(y.sum(), [x, *net.parameters()])])
    assert_close(*results)


def test_looks_like_torchrls_class(mode):
    ours, theirs = build(**mode), build(modules.MultiAgentMLP, **mode)
    assert isinstance(ours, modules.MultiAgentMLP)
    assert inspect.signature(MultiAgentMLP) == inspect.signature(modules.MultiAgentMLP)
    assert repr(ours) == repr(theirs)
    assert [type(m) for m in ours.modules()][1:] == [type(m) for m in theirs.modules()][1:]


def test_norms_with_buffers_follow_the_loop(device, storage):
    norm = {"norm_class": nn.BatchNorm1d, "norm_kwargs": {"num_features": 8}, "num_cells": [8]}
    mode = {"centralized": False, "share_params": False, "device": device}
    net = build(**norm, **mode, **storage)
    agents = agents_of(net)
    for training in (True, False):
        net.train(training), nn.ModuleList(agents).train(training)
        x = draw(mode)
        assert_same_gradients(net, net(x), agents, looped(net, x, agents))


@pytest.mark.parametrize("batch", [(8, 8), (3, 4, 2), (6,)], ids=str)
def test_a_layer_sees_rows_whatever_the_batch_axes(mode, batch, is_warm):
    net = build(norm_class=nn.BatchNorm1d, norm_kwargs={"num_features": 8}, num_cells=[8], **mode)
    agents, x = agents_of(net.double()), draw(mode, *batch, 3, 18).double()
    rows = x.flatten(0, -3)
    if net.share_params and not net.centralized:  # the one network sees all agents' rows at once
        expected = agents[0](rows.flatten(0, 1)).view(*batch, 3, 2)
    elif net.share_params:
        expected = agents[0](rows.flatten(1)).view(*batch, 1, 2).expand(*batch, 3, 2)
    else:
        expected = looped(net, rows, agents).unflatten(0, batch)
    assert_same_gradients(net, net(x), agents, expected)


class Remembering(nn.Module):
    """Keeps a state in an attribute and in a buffer that it replaces, and has a setting."""

    def __init__(self):
        super().__init__()
        self.last, self.temperature, self.options = None, 1.0, {"shift": 0.0}
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        y = (x + (0 if self.last is None else self.last)) / self.temperature
        self.last, self.mean = x.detach(), 0.5 * self.mean + x.detach().mean()
        return y * self.mean + self.options["shift"]


def test_custom_layers_run_as_in_a_loop_over_the_agents(device, storage, is_warm):
    mode = {"centralized": False, "share_params": False, "device": device}
    net = build(activation_class=Remembering, num_cells=[8], **mode, **storage).double()
    agents = agents_of(net)
    for step in range(4):
        for network in (net._empty_net, *agents):
            network[1].temperature = 1.0 + step // 2
            network[1].options["shift"] = float(step == 3)
        x = draw(mode).double()
        assert_same_gradients(net, net(x), agents, looped(net, x, agents))
        net = copy.deepcopy(net) if step == 1 else net


def test_apply_changes_every_agents_layers_in_place(mode, storage):
    net, shapes = build(**mode, **storage), []
    parameters = list(net.parameters())

    def zero(layer):
        if isinstance(layer, nn.Linear):
            shapes.append(layer.weight.ndim)
            nn.init.zeros_(layer.weight)
            layer.bias = nn.Parameter(torch.ones_like(layer.bias))

    nn.Sequential(net).apply(zero)
    assert shapes == [2] * 3 * net.n_sets
    assert (net(draw(mode)) == 1).all()
    assert all(a is b for a, b in zip(parameters, net.parameters(), strict=True))
    net.reset_parameters()
    bound = net.agent(2)[2].weight.abs().max().item()
    assert 0.8 * 8**-0.5 < bound <= 8**-0.5


@pytest.mark.parametrize("copy_net", [True, False])
def test_the_stateful_net_initialises_each_agent_as_one_layer(device, storage, copy_net):
    mode = {"centralized": False, "share_params": False, "device": device}
    net = build(inputs=64, num_cells=[256], **mode, **storage)

    def kaiming(layer):
        if hasattr(layer, "weight"):
            nn.init.kaiming_normal_(layer.weight)

    net.get_stateful_net(copy_net).apply(kaiming)
    for agent in agents_of(net):
        assert agent[0].weight.std().item() == pytest.approx(0.177, rel=0.03)
    net.get_stateful_net(copy_net)[0].apply(lambda layer: nn.init.orthogonal_(layer.weight))
    assert_close(net.agent(1)[0].weight.T @ net.agent(1)[0].weight, torch.eye(64, device=device))
    x = draw(mode, 7, 3, 64)
    assert_close(net(x), looped(net, x))


def test_weights_rebound_on_the_stateful_net_wait_for_from_stateful_net(mode, storage):
    net = build(**mode, **storage)
    before, stateful = weights(net), net.get_stateful_net()

    def rebind(layer):
        if isinstance(layer, nn.Linear):
            layer.weight = nn.Parameter(torch.ones_like(layer.weight))
            layer.bias = nn.Parameter(torch.ones_like(layer.bias))

    stateful.apply(rebind)
    assert_close(weights(net), before)
    net.from_stateful_net(stateful)
    assert all((parameter == 1).all() for parameter in net.parameters())


def test_lazy_inputs_start_as_if_their_size_were_given(mode, storage):
    net = build(inputs=None, num_cells=[256], **mode, **storage)
    repr(net)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    x = draw(mode)
    with torch.inference_mode():
        net(x)
    first = [agent[0].weight for agent in agents_of(net)]
    std = (3 * first[0].shape[1]) ** -0.5
    assert all(weight.std().item() == pytest.approx(std, rel=0.05) for weight in first)
    assert torch.equal(first[0], first[1]) == net.share_params
    assert_close(net(x), looped(net, x))
    assert kernel_calls(net, x) == [("mlp", 2)]
    net(x).sum().backward()
    optimizer.step()
    assert not torch.equal(net.agent(0)[0].weight, first[0])
    build(num_cells=[256], **mode, **storage).load_state_dict(net.state_dict())


def test_a_lazy_net_can_be_copied_loaded_or_first_called_under_vmap(mode, storage):
    lazy, sized = build(inputs=None, **mode, **storage), build(**mode, **storage)
    x = draw(mode)
    duplicate = copy.deepcopy(lazy)
    assert_close(torch.vmap(duplicate)(x), looped(duplicate, x))
    lazy.load_state_dict(sized.state_dict())
    assert_close(lazy(x), sized(x))


@pytest.mark.parametrize("inputs", [18, None])
@pytest.mark.parametrize("centralized", [False, True])
def test_dropout_masks_are_independent_and_seeded(device, inputs, centralized):
    mode = {"centralized": centralized, "share_params": False, "device": device}
    net = build(inputs=inputs, num_cells=[64], dropout=0.5, **mode)
    x = torch.ones(3, 18, device=device)
    net(x)
    for i in range(3):
        net.load_agent(i, net.agent(0))
    outputs = []
    for _ in range(2):
        torch.manual_seed(1)
        outputs.append(net(x))
    assert torch.equal(*outputs) and len(outputs[0].unique(dim=0)) == 3
    assert_close(net.eval()(x), looped(net, x))
    assert kernel_calls(net, x) == [("mlp", 2)]


@pytest.mark.parametrize("activation_class", [nn.Tanh, nn.PReLU])
def test_swapped_parameters_count_also_under_vmap(mode, storage, activation_class):
    nets = [build(seed=k, activation_class=activation_class, **mode, **storage) for k in range(3)]
    x = draw(mode)
    expected = torch.stack([looped(net, x) for net in nets])

    def swapped(parameters):
        with parameters.to_module(nets[0]):
            return nets[0](x)

    assert_close(swapped(TensorDict.from_module(nets[1]).detach()), expected[1])
    assert_close(torch.vmap(swapped)(TensorDict.from_modules(*nets)), expected)
    others = dict(nets[2].named_parameters())
    assert_close(torch.func.functional_call(copy.deepcopy(nets[0]), others, x), expected[2])
    assert_close(torch.func.functional_call(nets[0], others, x), expected[2])
    assert_close(nets[0](x), expected[0])
    assert list(nets[0].state_dict()) == list(nets[1].state_dict())


def saved(module):
    file = io.BytesIO()
    torch.save(module.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_state_dicts_go_both_ways(mode, storage):
    x = draw(mode)
    for kinds in ((MultiAgentMLP, modules.MultiAgentMLP), (modules.MultiAgentMLP, MultiAgentMLP)):
        source, target = (
            nn.Sequential(build(kind, seed=seed, **mode, **storage))
            for seed, kind in enumerate(kinds)
        )
        target.load_state_dict(saved(source))
        assert_close(target(x), source(x))


@pytest.mark.parametrize("with_bookkeeping", [False, True], ids=["from 0.15", "from 0.11"])
def test_state_dicts_of_other_torchrl_versions_load(mode, with_bookkeeping):
    source, target = build(seed=1, **mode), build(**mode)
    state = weights(source)
    if with_bookkeeping:
        state |= {"params.__batch_size": source.params.batch_size, "params.__device": None}
    keys = list(state)
    assert target.load_state_dict(state) == ([], [])
    assert_close(weights(target), weights(source))
    assert list(state) == keys and target.params.batch_size == source.params.batch_size


def test_faulty_state_dicts_name_the_weight(mode):
    net = build(**mode)
    before, state = weights(net), weights(build(seed=1, **mode))
    without = {key: value for key, value in state.items() if key != "params.2.bias"}
    for faulty, message in [
        (without, r'Missing key.*"params.2.bias"'),
        ({**state, "params.2.bias": torch.ones(1)}, r"params.2.bias: .* got shape \[1\]"),
        ({**without, "params.9.bias": torch.ones(1)}, r'Unexpected key.*"params.9.bias"'),
    ]:
        with pytest.raises(RuntimeError, match=message):
            net.load_state_dict(faulty)
        assert_close(weights(net)["params.2.bias"], before["params.2.bias"])
    assert net.load_state_dict(without, strict=False) == (["params.2.bias"], [])


@pytest.mark.parametrize("activation_class", [nn.Tanh, nn.PReLU])
def test_threads_can_share_a_module(mode, activation_class):
    net, inputs = build(activation_class=activation_class, **mode), draw(mode, 24, 7, 3, 18)
    assert_close(in_threads(net, inputs), list(looped(net, inputs)))


@pytest.mark.parametrize("hooked", [False, True])
def test_autocast_gives_what_linear_gives(mode, hooked):
    net, x = build(**mode), draw(mode)
    if hooked:
        net._empty_net[4].register_forward_hook(lambda *_: None)
    with torch.autocast(x.device.type, torch.bfloat16):
        y = net(x)
        assert y.dtype == torch.bfloat16
        assert_close(y, looped(net, x), atol=0.02, rtol=0.02)


def test_higher_order_and_forward_derivatives(mode):
    net = build(**mode)
    agents = agents_of(net)
    assert_same_higher_derivatives(net, agents, lambda x: looped(net, x, agents), draw(mode))


@pytest.mark.parametrize("path", ["_empty_net", "_empty_net.1", "_empty_net.2"])
def test_hooks_fire_for_each_weight_set(mode, path):
    x, outputs, seen = draw(mode), [], []
    for kind in (modules.MultiAgentMLP, MultiAgentMLP):
        net = build(kind, outputs=(2, 2), **mode)
        net(x)
        handle = net.get_submodule(path).register_forward_hook(lambda _, args, y: y * 2)
        outputs.append(net(x))
    assert_close(*outputs)
    with register_module_forward_hook(lambda module, *_: seen.append(type(module))):
        net(x)
    layers = [*map(type, net._empty_net), modules.MLP]
    assert seen == layers * net.n_sets + [MultiAgentMLP]
    handle.remove()
    assert_close(net(x), build(outputs=(2, 2), **mode)(x))


def test_copies_casts_and_shared_memory(mode, storage):
    net, x = build(**mode, **storage), draw(mode)
    expected = net(x)
    copies = [copy.deepcopy(net), pickle.loads(pickle.dumps(net))]
    net.reset_parameters()
    for duplicate in copies:
        assert_close(duplicate.double()(x.double()).float(), expected)
        duplicate.float().load_state_dict(net.state_dict())
        assert_close(duplicate(x), net(x))
    assert all(parameter.is_shared() for parameter in net.share_memory().parameters())
    assert_close(net(x), looped(net, x))


@pytest.mark.parametrize(
    ("share_params", "activation_class"), [(False, nn.Tanh), (True, nn.Tanh), (False, nn.PReLU)]
)
def test_compiles_once_as_one_graph(device, share_params, activation_class):
    torch.compiler.reset()
    mode = {"centralized": share_params, "share_params": share_params, "device": device}
    net = build(activation_class=activation_class, **mode)
    agents = agents_of(net)
    compiled = torch.compile(net, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows, stance in ((7, "default"), (11, "fail_on_recompile")):
        x = draw(mode, rows, 3, 18)
        with torch.compiler.set_stance(stance):
            y = compiled(x)
        assert_same_gradients(net, y, agents, looped(net, x, agents))


@pytest.mark.parametrize(("share_params", "strict"), [(False, False), (False, True), (True, False)])
def test_exports_after_a_loss_has_locked_its_parameters(share_params, strict):
    net = build(centralized=False, share_params=share_params)
    locked = TensorDict.from_module(nn.Sequential(net)).lock_()
    x = torch.randn(7, 3, 18)
    program = torch.export.export(net, (x,), strict=strict)
    assert "marlx" not in program.graph_module.code and not program.constants
    assert_close(program.module()(x + 1), looped(net, x + 1))
    assert locked.is_locked and all(type(p) is nn.Parameter for p in net.params.values(True, True))


def test_an_instance_of_torchrls_class_converts_in_place(mode, storage):
    net, x = build(modules.MultiAgentMLP, **mode, **storage), draw(mode)
    expected, parameters = net(x), set(net.parameters())
    marlx.accelerate(net)
    assert_close(net(x), expected)
    assert set(net.parameters()) == parameters and kernel_calls(net, x) == [("mlp", 3)]


def test_explain_tells_ours_from_torchrls(mode):
    x = draw(mode)
    ours = marlx.explain(build(inputs=None, **mode), x)
    assert [entry.fused for entry in ours] == [True]
    theirs = marlx.explain(build(modules.MultiAgentMLP, inputs=None, **mode), x)
    assert len(theirs) == 5
    assert all(not entry.fused and "marlx.accelerate" in entry.reason for entry in theirs)


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.ones(7, 2, 18), ValueError, r"shape\[-2\]=3, but got torch.Size\(\[7, 2, 18\]\)"),
        (torch.ones(7, 3, 5), ValueError, "expected (18|54) features.*got (5|15)"),
        (torch.ones(18), ValueError, r"expected 3 agents on axis -2, got shape \[18\]"),
        (torch.ones(3, 18).long(), TypeError, "expected dtype torch.float32.*int64"),
        (None, TypeError, "input 0: expected a tensor, got NoneType"),
    ],
)
def test_bad_inputs_are_named(mode, x, error, message):
    with pytest.raises(error, match=message):
        build(**mode)(x if x is None else x.to(mode["device"]))
