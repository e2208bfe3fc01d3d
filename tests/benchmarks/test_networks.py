import pytest
import torch

import marlx
from benchmarks.case import Settings
from benchmarks.harness import check
from benchmarks.suites import networks

SETTINGS = Settings(torch.device("cpu"), torch.float32, 1)
SHAPE = networks.Shape(60, 1, 25)
LABELS = [f"{case.name} {case.task}" for case in networks.cases(SHAPE, SETTINGS)]


def case_of(label):
    """A fresh one, so that its tensors follow the test's seed and are freed after it."""
    return next(c for c in networks.cases(SHAPE, SETTINGS) if f"{c.name} {c.task}" == label)


@pytest.fixture
def short_warm_up(monkeypatch):
    monkeypatch.setattr(networks, "WARM_MEMBER_CALLS", 1)


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.usefixtures("short_warm_up")
def test_the_contenders_agree_with_the_reference(label):
    case = case_of(label)
    for name, _, prepare in case.contenders:
        if name != "inductor" or label == "mlp acting":  # which compiles for seconds
            with torch.set_grad_enabled(case.needs_grad):
                error, _ = check(name, prepare(), SETTINGS)
            assert 0 < error < 1e-2


@pytest.mark.usefixtures("short_warm_up")
def test_dropout_is_active_after_the_checked_call():
    for name, _, prepare in case_of("droq forward+backward").contenders:
        if name != "inductor":
            run = prepare()
            first, second = (run.call()[0].tolist() for _ in range(2))
            assert first != second


def test_the_stack_is_warm_before_it_is_checked(monkeypatch):
    stack, grad_modes = marlx.stack, []

    def watched_stack(*args, **kwargs):
        team = stack(*args, **kwargs)
        team.register_forward_hook(lambda *_: grad_modes.append(torch.is_grad_enabled()))
        return team

    monkeypatch.setattr(marlx, "stack", watched_stack)
    with torch.no_grad():
        case_of("mlp acting").contenders[0].prepare()
    assert grad_modes == [False] * 150  # Two members.


def test_large_inputs_shorten_the_warm_up():
    assert [networks.warm_up_calls(3, n) for n in (4095, 4096, 10**7)] == [100, 50, 1]
