import random

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.nn.modules.module import _has_any_global_hook, register_module_forward_hook
from torch.nn.utils import prune
from torch.testing import assert_close

import marlx
from tests.team_oracle import torch_mlp


def summary(explanation):
    return [(entry.layers, entry.fused) for entry in explanation]


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = marlx.nn.MLP(3, 4, 5, (8,))
        self.memory = marlx.nn.GRU(3, 5, 6, num_layers=2)
        self.head = nn.Linear(6, 2)

    def forward(self, x):
        return self.head(self.memory(self.encoder(x))[0])


def test_names_what_is_fused_and_what_is_not(device):
    explanation = marlx.explain(Policy().to(device), torch.randn(7, 3, 4, device=device))
    assert summary(explanation) == [
        (
            "encoder.layers.0 (Linear), encoder.activations.0 (Tanh), encoder.layers.1 (Linear)",
            True,
        ),
        ("memory (GRU)", True),
        ("head (Linear)", False),
    ]
    assert [line.split()[0] for line in str(explanation).splitlines()] == ["fused"] * 4 + ["not"]
    assert "gru kernel" in explanation[1].reason and "ordinary" in explanation[2].reason


def test_gives_the_reason_for_each_layer_of_a_stack():
    def member():
        layers = [nn.Dropout(), nn.ReLU(), nn.BatchNorm1d(8, momentum=None), nn.Linear(8, 8)]
        return nn.Sequential(nn.Linear(4, 8), *layers, nn.LayerNorm(8), nn.Mish(), nn.Tanh())

    stack = marlx.stack([member() for _ in range(3)])
    explanation = marlx.explain(stack, torch.randn(7, 3, 4))
    expected = {
        "0 (Linear), 1 (Dropout), 2 (ReLU)": "network kernel",
        "3 (BatchNorm1d)": "the kernels have no BatchNorm1d",
        "4 (Linear), 5 (LayerNorm), 6 (Mish), 7 (Tanh)": "network kernel",
    }
    assert [entry.layers for entry in explanation] == list(expected)
    assert all(expected[entry.layers] in entry.reason for entry in explanation)


def test_looks_inside_a_class_of_the_users_own():
    class Member(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.act, self.b, self.c = (
                nn.Linear(4, 8),
                nn.ELU(),
                nn.Linear(8, 2),
                nn.PReLU(),
            )

        def forward(self, x):
            return self.c(self.b(self.act(self.a(x))))

    explanation = marlx.explain(marlx.stack([Member(), Member()]), torch.ones(7, 2, 4))
    assert summary(explanation) == [
        ("a (Linear), act (ELU), b (Linear)", True),
        ("c (PReLU)", False),
    ]


class Doing(nn.Module):
    def __init__(self, action):
        super().__init__()
        self.a, self.act, self.b = nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)
        self.action = action

    def forward(self, x):
        self.action(self, x)
        return self.b(self.act(self.a(self.act(self.a(x)))))


def counts(module, x):
    module.calls = 1


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (counts, "it changes self.calls"),
        (lambda module, x: x.sum() > 0 or None, "depends on the values of a tensor"),
        (lambda module, x: x.mul_(2), "writes to an input"),
        (lambda module, x: random.random(), "Python's random"),
    ],
)
def test_says_why_the_members_loop_and_lists_each_layer_once(action, words):
    explanation = marlx.explain(marlx.stack([Doing(action) for _ in range(3)]), torch.ones(7, 3, 4))
    assert [entry.layers for entry in explanation] == ["a (Linear)", "act (Tanh)", "b (Linear)"]
    assert all(words in entry.reason and "in a loop" in entry.reason for entry in explanation)


@pytest.mark.parametrize("loops", [False, True])
@pytest.mark.parametrize(("cell", "team"), [(nn.GRUCell, "GRU"), (nn.LSTMCell, "LSTM")])
def test_points_from_a_stepped_cell_to_the_recurrent_module(cell, team, loops):
    class Actor(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.cell = nn.Linear(4, 5), cell(5, 6)

        def forward(self, x):
            state = None
            if loops and x.sum() < 0:  # which no graph can hold
                return None
            for step in x.unbind(1):
                state = self.cell(self.fc(step).relu(), state)
            return state

    first, second = marlx.explain(marlx.stack([Actor(), Actor()]), torch.ones(7, 3, 2, 4))
    assert first.layers == ("fc (Linear)" if loops else "fc (Linear), relu")
    assert second.layers == f"cell ({cell.__name__})"
    assert second.fused and (f"marlx.nn.{team}" in second.reason) == loops


def test_tells_of_global_hooks_and_of_calls_that_miss_the_kernels():
    team = marlx.nn.MLP(3, 4, 2, (8,))
    with register_module_forward_hook(lambda *_: None):
        assert "global" in marlx.explain(team, torch.ones(3, 4))[1].reason
    (entry,) = marlx.explain(team.to("meta"), torch.ones(3, 4, device="meta"))
    assert not entry.fused and "meta" in entry.reason


def test_a_deep_network_has_an_entry_for_each_call():
    team = marlx.nn.MLP(3, 4, 2, (4,) * 20)
    explanation = marlx.explain(team, torch.ones(3, 4))
    names = [name.split()[0] for entry in explanation for name in entry.layers.split(", ")]
    assert len(explanation) == 3 and names[::2] == [f"layers.{i}" for i in range(21)]
    assert names[1::2] == [f"activations.{i}" for i in range(20)]


def test_finds_vmapped_modules_inside_a_function():
    members = [torch_mlp([4, 8, 2]) for _ in range(3)]
    parameters, _ = torch.func.stack_module_state(members)
    mapped = torch.vmap(lambda p, x: torch.func.functional_call(members[0], p, x))
    explanation = marlx.explain(mapped, parameters, torch.ones(3, 4))
    assert summary(explanation) == [
        ("Sequential.0 (Linear)", False),
        ("Sequential.2 (Linear)", False),
    ]
    assert "marlx.stack" in explanation[0].reason


def test_looks_through_a_compiled_model():
    compiled = torch.compile(marlx.nn.MLP(3, 4, 2, (8,)), backend="eager")
    assert [entry.fused for entry in marlx.explain(compiled, torch.ones(3, 4))] == [True]


@pytest.mark.parametrize("as_function", [False, True])
def test_leaves_the_model_its_input_and_the_generator_alone(device, as_function):
    stack = marlx.stack([nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()) for _ in range(3)])
    model = TensorDictModule(stack.to(device), ["x"], ["y"])
    data = TensorDict(x=torch.randn(7, 3, 4, device=device))
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    torch.manual_seed(1)
    assert len(marlx.explain((lambda td: model(td)) if as_function else model, data)) == 2
    drawn = torch.rand(4, device=device)
    torch.manual_seed(1)
    assert torch.equal(drawn, torch.rand(4, device=device))
    assert_close(model.state_dict(), state)
    assert list(data.keys()) == ["x"]


def test_takes_a_model_that_holds_a_computed_tensor():
    layer = prune.l1_unstructured(marlx.nn.Linear(3, 4, 2), "weight", 0.5)
    assert [entry.fused for entry in marlx.explain(layer, torch.randn(5, 3, 4))] == [True]


def test_errors_pass_through_and_leave_no_hooks():
    with pytest.raises(ValueError, match="x: expected shape"):
        marlx.explain(marlx.nn.Linear(3, 4, 2), torch.ones(3, 5))
    assert not _has_any_global_hook()
    with pytest.raises(TypeError, match="model: expected a module or a function, got int"):
        marlx.explain(3)
