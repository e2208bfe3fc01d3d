"""Each model against BenchMARL's own, on the same weights."""

import copy
import dataclasses
import pickle
from pathlib import Path

import pytest
import torch
from torchrl.data import Composite, Unbounded

import marlx
from marlx import _ops

stock = pytest.importorskip("benchmarl.models")

A, OUT = 3, 2
SMALL = {
    "Mlp": {"num_cells": [8, 8]},
    "Cnn": {"cnn_num_cells": [4, 4], "mlp_num_cells": [8]},
    "Deepsets": {"local_nn_num_cells": [8], "out_features_local_nn": 5, "global_nn_num_cells": [8]},
    "Lstm": {"hidden_size": 6, "n_layers": 2, "mlp_num_cells": [8]},
    "Gru": {"hidden_size": 6, "n_layers": 2, "mlp_num_cells": [8]},
}
# Whether the input has an agent axis, centralised, and share_params.
ROLES = [(True, c, s) for c in (False, True) for s in (False, True)]
ROLES += [(False, True, False), (False, True, True)]


def config(package, name, **changes):
    default = getattr(package, f"{name}Config").get_from_yaml()
    return dataclasses.replace(default, **SMALL[name] | changes)


def build(package, name, device, role=ROLES[0], **changes):
    per_agent, centralised, shared = role
    team = (A,) if per_agent else ()
    inputs = {"x": Unbounded((*team, 4)), "more": Unbounded((*team, 1))}
    if name == "Cnn":
        inputs["pixels"] = Unbounded((*team, 6, 7, 2))
    if name == "Deepsets":
        inputs["set"] = Unbounded((*team, 4, 3))
    inputs = Composite(agents=Composite(inputs, shape=team)) if per_agent else Composite(inputs)
    outputs = Composite(y=Unbounded((OUT,) if centralised and shared else (A, OUT)))
    torch.manual_seed(1)
    return config(package, name, **changes).get_model(
        inputs, outputs, "agents", per_agent, A, centralised, shared, device, Composite()
    )


def sequences(model, device):
    data = model.input_spec.rand((2, 5)).to(device)
    return data.set("is_init", torch.rand(2, 5, 1, device=device) < 0.3)


def output_and_gradients(model, data):
    y = model(data.clone())["y"]
    return [y, *torch.autograd.grad(y.sin().sum(), list(model.parameters()))]


@pytest.mark.parametrize("name", SMALL)
def test_configs_have_benchmarls_fields_and_defaults(name):
    ours, theirs = (getattr(p, f"{name}Config").get_from_yaml() for p in (marlx.benchmarl, stock))
    assert isinstance(ours, type(theirs)) and ours.is_rnn == theirs.is_rnn
    assert dataclasses.asdict(ours) == dataclasses.asdict(theirs)


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("role", ROLES, ids=str)
def test_models_and_accelerated_models_match_benchmarls(device, name, role):
    theirs = build(stock, name, device, role)
    data = sequences(theirs, device)
    with torch.backends.cudnn.flags(allow_tf32=False):
        expected = output_and_gradients(theirs, data)
        for ours in (
            build(marlx.benchmarl, name, device, role),
            marlx.accelerate(copy.deepcopy(theirs)),
        ):
            assert list(ours.state_dict()) == list(theirs.state_dict())
            with _ops.observe() as calls:
                torch.testing.assert_close(output_and_gradients(ours, data), expected)
            fused = {call.kernel for call in calls if call.fused}
            own = {"Cnn": "conv2d" if device.type == "cpu" else "mlp", "Deepsets": "mlp"}
            assert fused == {"mlp", own.get(name, name.lower())}


@pytest.mark.parametrize("name", ["Lstm", "Gru"])
@pytest.mark.parametrize("role", ROLES[:3], ids=str)
@torch.no_grad()
def test_acting_matches_benchmarl_and_a_chunk_replays_from_its_stored_state(device, name, role):
    models = {package: build(package, name, device, role) for package in (marlx.benchmarl, stock)}
    data, acted = sequences(models[stock], device), {}
    data["is_init"][:, 2] = False
    for package, model in models.items():
        state = config(package, name).get_model_state_spec().zero((2, A)).to(device)
        steps = []
        for step in data.clone().unbind(1):
            step["agents"].update(state)
            steps.append(model(step))
            state = step["next", "agents"]
        acted[package] = torch.stack(steps, 1)
    ours = acted[marlx.benchmarl]
    torch.testing.assert_close(ours["y"], acted[stock]["y"])
    torch.testing.assert_close(models[marlx.benchmarl](ours[:, 2:].clone())["y"], ours["y"][:, 2:])


@pytest.mark.parametrize("name", ["Lstm", "Gru"])
@pytest.mark.parametrize("changes", [{"bias": False}, {"compile": True}, {"dropout": 0.5}], ids=str)
def test_recurrent_options(device, name, changes):
    ours, theirs = (build(package, name, device, **changes) for package in (marlx.benchmarl, stock))
    ours.load_state_dict(theirs.state_dict())
    data = sequences(ours, device)
    training = ours(data.clone())["y"]
    with torch.compiler.set_stance("force_eager"):
        expected = theirs.eval()(data.clone())["y"]
    torch.testing.assert_close(ours.eval()(data.clone())["y"], expected)
    assert torch.allclose(training, expected, atol=1e-5) == ("dropout" not in changes)


@pytest.mark.parametrize("name", ["Lstm", "Gru"])
@pytest.mark.parametrize("role", ROLES[:2], ids=str)
def test_recurrent_agents_move_out_and_in(device, name, role):
    model = build(marlx.benchmarl, name, device, role)
    team, x = getattr(model, name.lower()), torch.randn(2, 5, A, 5, device=device)
    other = getattr(torch.nn, name.upper())(5, 6, 2, batch_first=True, device=device)
    team.load_agent(1, other)
    y, *_ = team(x, torch.zeros(2, 5, 1, dtype=torch.bool, device=device))
    with torch.backends.cudnn.flags(allow_tf32=False):
        torch.testing.assert_close(y[:, :, 1], other(x[:, :, 1])[0])
        torch.testing.assert_close(y[:, :, 2], team.agent(2)(x[:, :, 2])[0])


@pytest.mark.parametrize("role", ROLES[:2], ids=str)
def test_apply_visits_each_agents_cells(device, role):
    def orthogonal(module):
        if type(module).__name__ == "LSTMCell":
            torch.nn.init.orthogonal_(module.weight_hh)

    model = build(marlx.benchmarl, "Lstm", device, role).apply(orthogonal)
    weight = model.lstm.agent(2).weight_hh_l1
    torch.testing.assert_close(weight.T @ weight, torch.eye(6, device=device))


@pytest.mark.parametrize("role", [ROLES[0], ROLES[2], ROLES[-1]], ids=str)
def test_a_hook_on_a_cell_fires(device, role):
    models = [build(package, "Gru", device, role) for package in (marlx.benchmarl, stock)]
    for model in models:
        cell = next(m for m in model.modules() if type(m).__name__ == "GRUCell")
        cell.register_forward_hook(lambda _, __, h: 2 * h)
    data = sequences(models[0], device)
    if role[0]:
        data["agents", "hidden_gru_0"] = torch.zeros(2, 5, A, 2, 6, device=device)
    torch.testing.assert_close(*(output_and_gradients(model, data) for model in models))


@pytest.mark.parametrize("centralised", [False, True])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_an_accelerated_network_steps_as_before(device, centralised, shared, batch):
    theirs = stock.lstm.MultiAgentLSTM(5, 6, A, device, centralised, shared, 2, 0, True, False)
    ours = marlx.accelerate(copy.deepcopy(theirs))
    team = batch if centralised and shared else (*batch, A)
    x, state = torch.randn(*batch, A, 5, device=device), torch.randn(2, *team, 2, 6, device=device)
    is_init = torch.arange(2, device=device).bool()[: sum(batch) or 1].view(*batch, 1)
    torch.testing.assert_close(ours(x, is_init, *state), theirs(x, is_init, *state))
    with pytest.raises(ValueError, match=r"c_0: expected shape \[.*2, 6\], got"):
        ours(x, is_init, state[0], state[1][..., :1, :])


@pytest.mark.parametrize("name", SMALL)
def test_models_pickle(device, name):
    model = build(marlx.benchmarl, name, device)
    data = sequences(model, device)
    clone = pickle.loads(pickle.dumps(model))
    torch.testing.assert_close(clone(data.clone())["y"], model(data)["y"])


@pytest.mark.parametrize("name", SMALL)
def test_models_export_as_plain_aten(name):
    model = build(marlx.benchmarl, name, "cpu")
    data = sequences(model, "cpu")

    class Tensors(torch.nn.Module):
        def forward(self, values):
            return self.model(type(data)(values, data.shape))["y"]

    wrapper = Tensors()
    wrapper.model = model
    program = torch.export.export(wrapper, (data.to_dict(),))
    assert not any("marlx" in str(node.target) for node in program.graph.nodes)
    torch.testing.assert_close(program.module()(data.to_dict()), model(data)["y"])


def test_a_missing_is_init_says_what_to_add(device):
    model = build(marlx.benchmarl, "Lstm", device)
    with pytest.raises(KeyError, match=r"is_init.*InitTracker"):
        model(sequences(model, device).exclude("is_init"))


def test_configs_that_the_first_release_saved_with_its_experiments_load():
    stored = Path(__file__).parents[1] / "stored" / "benchmarl_configs_1.pkl"
    kinds = [getattr(marlx.benchmarl, f"{name}Config") for name in ("Lstm", "Gru", "Mlp", "Cnn")]
    assert pickle.loads(stored.read_bytes()) == [kind.get_from_yaml() for kind in kinds]
