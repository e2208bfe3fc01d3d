import pytest
import torch

pytest.importorskip("vmas")

from marlx.train.envs import make_env
from marlx.train.keys import OBSERVATION
from marlx.train.vmas_reset import SEPARABLE_SCENARIOS, reset_together

CHOSEN = torch.tensor([1, 0, 1, 1, 0, 0, 1, 1, 0, 1, 1]).bool()


def play(scenario, interrupt, steps):
    """What `steps` random steps give, after as many before `interrupt(simulator)`."""
    env = make_env(f"vmas/{scenario}", len(CHOSEN), seed=1)
    torch.manual_seed(0)
    results = []
    for step in range(2 * steps):
        if step == steps:
            with env._simulating():
                interrupt(env.simulator)
        env._set_seed(step)
        results.append(env._step(env.full_action_spec.rand()))
        results[-1]["steps"] = env.simulator.steps.clone()
    return torch.stack(results[steps:], 1)


@pytest.mark.parametrize("scenario", SEPARABLE_SCENARIOS)
@pytest.mark.parametrize("steps", [3, pytest.param(40, marks=pytest.mark.slow)])
def test_chosen_environments_start_anew_and_the_others_go_on(scenario, steps):
    got = play(scenario, lambda simulator: reset_together(simulator, CHOSEN), steps)
    undisturbed = play(scenario, lambda simulator: None, steps)
    all_new = play(scenario, lambda simulator: simulator.reset(return_observations=False), steps)
    for rows, expected in ((~CHOSEN, undisturbed), (CHOSEN, all_new)):
        torch.testing.assert_close(
            got[rows].to_dict(), expected[rows].to_dict(), rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("scenario", SEPARABLE_SCENARIOS)
def test_new_episodes_are_drawn_apart(scenario):
    env = make_env(f"vmas/{scenario}", len(CHOSEN))
    before = env.reset()
    after = env.reset(before.clone().set("_reset", CHOSEN[:, None]))[OBSERVATION]
    assert len(torch.cat([before[OBSERVATION], after[CHOSEN]]).unique(dim=0)) == 11 + 7


@pytest.mark.parametrize(
    ("name", "options", "calls"),
    [("balance", {}, 0), ("balance", {"package_mass": 2}, 7), ("passage", {}, 7)],
)
def test_only_proven_scenarios_are_reset_together(name, options, calls, monkeypatch):
    env = make_env(f"vmas/{name}", len(CHOSEN), options=options)
    indices = []
    monkeypatch.setattr(env.simulator, "reset_at", lambda index, **_: indices.append(index))
    env.reset(env.reset().set("_reset", CHOSEN[:, None]))
    assert len(indices) == calls


def test_an_episode_may_be_over_when_it_starts():
    start = make_env("vmas/buzz_wire", 800).reset()
    assert 0 < start["done"].sum() < 800
