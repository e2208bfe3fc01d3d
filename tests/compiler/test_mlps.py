import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call, stack_module_state
from torch.nn import functional as F
from torchrl.modules import MultiAgentMLP

from tests.compiler.checks import check, compare, recording, tensors

A, B, IN, HIDDEN, OUT = 3, 5, 7, 6, 2


def mlp(device, *middle, hidden=HIDDEN):
    layers = nn.Linear(IN, hidden), *(middle or [nn.Tanh()]), nn.Linear(hidden, OUT)
    return nn.Sequential(*layers).to(device, torch.float64)


def functional(members):
    """(parameters, x) -> y for one member, and the stacked parameters."""
    template = copy.deepcopy(members[0]).to("meta")
    return (lambda p, x: functional_call(template, p, (x,))), stack_module_state(members)[0]


@pytest.mark.parametrize("share_params", [False, True])
@pytest.mark.parametrize("centralized", [False, True])
def test_torchrl_mlp_is_one_call_for_every_batch_size(centralized, share_params, device):
    model = MultiAgentMLP(
        IN, OUT, A, centralized=centralized, share_params=share_params, num_cells=[8, 6]
    ).to(device)
    graphs = []
    # torch 2.11 breaks the graph where torchrl swaps in shared parameters.
    compiled = recording(model, graphs, dynamic=True, fullgraph=not share_params)
    for rows in (5, 11, 2):
        findings = compare(compiled, model, tensors(device, (rows, A, IN), dtype=torch.float32))
        assert [(f.kernel, f.layers, f.fused) for f in findings] == [("mlp", 3, True)]
    targets = [node.target for graph in graphs for node in graph.nodes]
    assert targets.count(torch.ops.marlx.mlp.default) == 1
    assert F.linear not in targets


@pytest.mark.parametrize(
    ("x_shape", "in_dims", "out_dims"),
    [
        ((A, B, IN), 0, 0),
        ((B, A, IN), (0, -2), -2),
        ((B, IN), (0, None), 1),
        ((IN, A), (0, 1), 1),
        ((4, B, IN, A), (0, -1), -1),
        ((0, A, IN), (0, 1), 0),
    ],
)
@pytest.mark.parametrize("alone", [True, False])
def test_vmap_over_stacked_modules(x_shape, in_dims, out_dims, alone, device):
    one, parameters = functional([mlp(device) for _ in range(A)])
    program = torch.vmap(one if alone else lambda p, x: one(p, x).sin(), in_dims, out_dims)
    compiled = check(program, parameters, *tensors(device, x_shape))
    assert compiled.mlps == [2]
    assert any("vmap" in str(node.target) for node in compiled.nodes) != alone


@pytest.mark.parametrize("last", [nn.Identity(), nn.SiLU()])
def test_a_result_in_the_kernels_order_is_not_copied_and_may_be_overwritten(last, device):
    model = mlp(device).append(last)
    compiled = check(lambda x: model(x).mul_(2), *tensors(device, (B, IN)))
    assert compiled.mlps == [2]
    assert "clone" not in [node.target for node in compiled.nodes]


@pytest.mark.parametrize("first_is_mapped", [True, False])
def test_vmap_over_some_parameters_and_on_other_axes(first_is_mapped, device):
    def one(x, w1, b1, w2):
        return F.linear(F.linear(x, w1, b1).tanh(), w2)

    first, in_dim = ((HIDDEN, IN, A), 2) if first_is_mapped else ((HIDDEN, IN), None)
    inputs = tensors(device, (B, IN), first, (HIDDEN,), (OUT, A, HIDDEN))
    assert check(torch.vmap(one, (None, in_dim, None, 1)), *inputs).mlps == [2]


@pytest.mark.parametrize("outer", ["data", "parameters", "both"])
def test_nested_vmap(outer, device):
    one, parameters = functional([mlp(device) for _ in range(A)])
    if outer != "data":
        parameters = {name: torch.stack([p, p.cos()]) for name, p in parameters.items()}
    (x,) = tensors(device, (B, A, IN) if outer == "parameters" else (2, B, A, IN))
    in_dims = {"data": (None, 0), "parameters": (0, None), "both": 0}[outer]

    def program(parameters, x):
        y = torch.vmap(torch.vmap(one, (0, 1)), in_dims)(parameters, x)
        return y, y[..., :1].view(-1)  # The view needs the strides that eager code gives.

    assert check(program, parameters, x).mlps == [2]


@pytest.mark.parametrize(
    "middle",
    [
        [nn.Sigmoid()],
        [nn.ReLU(inplace=True)],
        [nn.LeakyReLU(0.3, inplace=True)],
        [nn.ELU(0.7)],
        [nn.GELU()],
        [nn.GELU("tanh")],
        [nn.Identity()],
        [nn.Dropout(0.0), nn.SiLU(), nn.Dropout(0.5).eval()],
        [nn.LayerNorm(HIDDEN, eps=0.1), nn.Mish()],
        [nn.LayerNorm(HIDDEN, elementwise_affine=False)],
    ],
    ids=str,
)
def test_activations_and_norms_are_fused(middle, device):
    one, parameters = functional([mlp(device, *middle) for _ in range(A)])
    parameters = {name: p + torch.rand_like(p) for name, p in parameters.items()}
    x = tensors(device, (A, B, IN))
    assert check(torch.vmap(one), parameters, *x).mlps == [2]


def test_a_norm_after_the_activation_is_part_of_the_same_call(device):
    nets = nn.ModuleList(mlp(device, nn.ReLU(), nn.LayerNorm(HIDDEN)) for _ in range(A))
    for parameter in nets.parameters():
        parameter.data += torch.rand_like(parameter)
    one, parameters = functional(list(nets))
    x, first, last, scale = tensors(device, (A, B, IN), (A, IN, 6), (A, 6, 2), (6,))

    def looped(x):
        return torch.stack([net(x[i]) for i, net in enumerate(nets)])

    def stacked(x, first, last, scale):
        return nn.functional.layer_norm((x @ first).tanh(), (6,), scale) @ last

    on_cpu = int(device.type == "cpu")
    assert check(torch.vmap(one), parameters, x).networks == on_cpu
    assert check(looped, x, parameters=list(nets.parameters())).networks == on_cpu
    assert check(stacked, x, first, last, scale).mlps == [1]


def test_float_attributes_are_fused_and_guarded_under_dynamic(device):
    model = mlp(device, nn.LayerNorm(HIDDEN), nn.LeakyReLU(0.1), nn.Dropout(0.0))
    compiled, x = recording(model, [], dynamic=True), tensors(device, (B, IN))
    for slope in (0.1, 0.6):
        model[2].negative_slope = slope
        assert [(f.layers, f.fused) for f in compare(compiled, model, x)] == [(2, True)]


ROW_WEIGHTS = [(A, IN, HIDDEN), (A, 1, HIDDEN), (A, HIDDEN, OUT), (A, 1, OUT)]
TORCH_WEIGHTS = [(A, HIDDEN, IN), (A, HIDDEN), (A, OUT, HIDDEN), (A, OUT)]
HAND_WRITTEN = {
    "baddbmm": (lambda x, w, b: torch.baddbmm(b, x, w), (A, B, IN), ROW_WEIGHTS),
    "baddbmm method": (lambda x, w, b: b[:, None].baddbmm(x, w.mT), (A, B, IN), TORCH_WEIGHTS),
    "bmm": (lambda x, w, b: b + torch.bmm(x, w), (A, B, IN), ROW_WEIGHTS),
    "bmm in place": (lambda x, w, b: x.bmm(w).add_(b), (A, B, IN), ROW_WEIGHTS),
    "no bias": (lambda x, w, b: torch.bmm(x, w), (A, B, IN), ROW_WEIGHTS),
    "shared bias": (lambda x, w, b: x @ w + b[0, 0], (A, B, IN), ROW_WEIGHTS),
    "shared input": (lambda x, w, b: x @ w + b, (B, IN), ROW_WEIGHTS),
    "broadcast input": (lambda x, w, b: x @ w + b, (1, B, IN), ROW_WEIGHTS),
    "row vectors": (lambda x, w, b: x @ w + b, (B, A, 1, IN), ROW_WEIGHTS),
    "columns": (lambda x, w, b: torch.baddbmm(b[..., None], w, x), (A, IN, B), TORCH_WEIGHTS),
    "einsum": (lambda x, w, b: torch.einsum("bai,aoi->bao", x, w) + b, (B, A, IN), TORCH_WEIGHTS),
    "einsum, weight first": (
        lambda x, w, b: torch.einsum("aoi, ...ai -> ...ao", [w, x]) + b,
        (4, B, A, IN),
        TORCH_WEIGHTS,
    ),
    "einsum, agents first": (
        lambda x, w, b: torch.einsum("abi,aio->abo", x, w) + b,
        (A, B, IN),
        ROW_WEIGHTS,
    ),
    "addmm": (lambda x, w, b: torch.addmm(b[0], x, w[0].t()), (B, IN), TORCH_WEIGHTS),
}


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", HAND_WRITTEN)
def test_hand_written_layers(name, dynamic, device):
    layer, x_shape, weight_shapes = HAND_WRITTEN[name]

    def program(x, w1, b1, w2, b2):
        return layer(layer(x, w1, b1).tanh_(), w2, b2)

    assert check(program, *tensors(device, x_shape, *weight_shapes), dynamic=dynamic).mlps == [2]


def test_a_centralized_einsum(device):
    def program(x, w1, b1, w2, b2):
        hidden = torch.relu(torch.einsum("bi,aoi->bao", x, w1) + b1)
        return torch.einsum("bai,aoi->abo", hidden, w2) + b2[:, None]

    assert check(program, *tensors(device, (B, IN), *TORCH_WEIGHTS)).mlps == [2]


@pytest.mark.parametrize("dim", [0, -2, -1])
@pytest.mark.parametrize("inputs", ["index", "unbind", "shared", "cat"])
def test_a_python_loop_is_one_call(inputs, dim, device):
    nets = nn.ModuleList(mlp(device, nn.LayerNorm(HIDDEN), nn.ReLU(True)) for _ in range(A))
    nets[1].requires_grad_(False)

    def program(x):
        if inputs == "unbind":
            return torch.stack([net(v) for net, v in zip(nets, x.unbind(1), strict=True)], dim)
        shared = x[:, 0]
        pick = {
            "index": lambda i: x[..., i, :],
            "shared": lambda i: shared,
            "cat": lambda i: torch.cat([x[:, i, :2], x[:, 0, 2:]], -1),
        }[inputs]
        return torch.stack([net(pick(i)) for i, net in enumerate(nets)], dim=dim)

    compiled = check(program, *tensors(device, (B, A, IN)), parameters=list(nets.parameters()))
    is_block = inputs == "cat" and device.type == "cpu"
    assert (compiled.mlps, compiled.networks) == (([], 1) if is_block else ([2], 0))
    assert f"a loop over {A} networks" in compiled.reasons


@pytest.mark.parametrize("odd", ["width", "activation", "slope", "bias", "reused", "mutated"])
def test_a_loop_over_unlike_networks_is_a_call_each(odd, device):
    middle = {"activation": nn.ELU(0.1), "slope": nn.LeakyReLU(0.2)}.get(odd, nn.LeakyReLU(0.1))
    nets = nn.ModuleList([mlp(device, nn.LeakyReLU(0.1))])
    nets.append(mlp(device, middle, hidden=HIDDEN + (odd == "width")))
    if odd == "bias":
        nets[1][0].bias = None

    def program(x):
        ys = [net(x) for net in nets]
        if odd == "mutated":
            ys[0].mul_(2)
        return torch.stack(ys), ys[0] if odd == "reused" else x.cos()

    compiled = check(program, *tensors(device, (B, IN)), parameters=list(nets.parameters()))
    assert compiled.mlps == [2, 2]


def test_a_deep_network(device):
    model = nn.Sequential(*(m for _ in range(11) for m in (nn.Linear(4, 4), nn.Tanh())))
    compiled = check(model.to(device, torch.float64), *tensors(device, (B, 4)))
    assert (compiled.mlps, compiled.networks) == (([], 1) if device.type == "cpu" else ([8, 3], 0))


def test_autocast_gives_the_same_dtype(device):
    model = mlp(device).float()

    def program(x):
        with torch.autocast(device.type, torch.bfloat16):
            return model(x)

    x = tensors(device, (B, IN), dtype=torch.float32)
    assert check(program, *x, parameters=list(model.parameters()), tolerance=0.05).mlps == [2]
