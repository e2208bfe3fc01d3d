"""Ape-X's returns, actors, shards and settings, none of which needs Ray."""

import itertools
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from marlx.train import iql
from marlx.train.apex import Config
from marlx.train.apex.actor import Actor
from marlx.train.apex.returns import NStepReturns
from marlx.train.apex.shard import PRIORITY, Shard, priorities
from marlx.train.envs import with_agent_done
from marlx.train.errors import UsageError
from marlx.train.keys import ACTION, ACTION_VALUE, ALIVE, OBSERVATION, REWARD, TERMINATED, TIMED_OUT
from marlx.train.learner import Learner
from tests.train.combination import AGENTS, DIGITS, Combination


@given(
    n_steps=st.integers(1, 4),
    spare_steps=st.integers(0, 3),
    batches=st.integers(1, 3),
    envs=st.integers(1, 3),
    agents=st.integers(1, 3),
    gamma=st.sampled_from([0.5, 0.9, 1.0]),
    seed=st.integers(0, 1000),
)
def test_n_step_returns_equal_a_plain_loop(
    n_steps, spare_steps, batches, envs, agents, gamma, seed
):
    torch.manual_seed(seed)
    steps = batches * (n_steps + spare_steps)
    now, after, reward = torch.randn(3, envs, steps, agents, 1)
    done = torch.rand(envs, steps, 1) < 0.3
    terminated = done & (torch.rand(envs, steps, 1) < 0.5)  # the others are truncated
    stream = TensorDict({OBSERVATION: now}, [envs, steps])
    stream["next"] = {OBSERVATION: after, REWARD: reward, "done": done, "terminated": terminated}

    returns = NStepReturns(n_steps, gamma)
    parts = [returns.push(batch) for batch in with_agent_done(stream).chunk(batches, -1)]
    ours = torch.cat([part for part in (*parts, returns.flush()) if part is not None], -1)

    assert returns.flush() is None
    assert torch.equal(ours[OBSERVATION], now)
    for env, first in itertools.product(range(envs), range(steps)):
        total = 0
        for last in range(first, min(first + n_steps, steps)):
            total += gamma ** (last - first) * reward[env, last]
            if done[env, last]:
                break
        frame = ours[env, first]
        torch.testing.assert_close(frame["next", REWARD], total)
        assert torch.equal(frame["next", OBSERVATION], after[env, last])
        assert frame["next", TERMINATED].tolist() == [terminated[env, last].tolist()] * agents
        assert frame["steps_to_next_obs"].tolist() == [[last - first + 1]] * agents


def test_n_step_returns_stop_where_one_agent_times_out():
    """Of two agents, the first times out in the third of six steps, and the second plays on."""
    clock = torch.arange(1, 7).view(1, 6, 1, 1)
    last = torch.tensor([[3], [99]])
    never = torch.zeros(1, 6, 1, dtype=torch.bool)
    stream = TensorDict({OBSERVATION: torch.zeros(1, 6, 2, 1)}, [1, 6])
    stream["next"] = {
        OBSERVATION: (clock * (clock <= last)).float(),
        REWARD: (clock <= last).float(),
        ALIVE: clock < last,
        TIMED_OUT: clock == last,
        "done": never,
        "terminated": never,
    }
    frames = NStepReturns(3, gamma=0.5).push(with_agent_done(stream))[0, :3]
    assert frames["next", OBSERVATION][..., 0].T.tolist() == [[3, 3, 3], [3, 4, 5]]
    assert frames["steps_to_next_obs"][..., 0].T.tolist() == [[3, 2, 1], [3, 3, 3]]
    assert frames["next", REWARD][..., 0].T.tolist() == [[1.75, 1.5, 1], [1.75] * 3]
    assert not frames["next", TERMINATED].any()


SMALL = {"n_envs": 16, "steps": 4, "hidden": 8, "gamma": 0.5, "shards": 1, "warmup_frames": 0}


def q_values(policy, observation):
    return policy(TensorDict({OBSERVATION: observation}, len(observation)))[ACTION_VALUE].detach()


@pytest.fixture
def acting(monkeypatch):
    """Makes actors and shards in this process, whose threads they must not change."""
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)


@pytest.mark.parametrize("epsilon", [0.0, 1.0])
def test_an_actor_follows_the_weights_and_scores_its_frames(epsilon, acting):
    config = Config(**SMALL)
    actor = Actor(Combination, config, epsilon, seed=0)
    actor.collect(config.make_policy(Combination(1)).state_dict())
    policy = config.make_policy(Combination(1))
    collected, frames = actor.collect(policy.state_dict())

    assert collected == len(frames) == 64
    values = q_values(policy, frames[OBSERVATION])
    greedy = (frames[ACTION] == values.argmax(-1)).view(16, 4, AGENTS)[:, 2:]  # two are older
    assert greedy.float().mean() == (pytest.approx(0.5, abs=0.2) if epsilon else 1)
    steps_left = DIGITS - (frames[OBSERVATION][..., 2] * DIGITS).round()
    future = 0.5**3 * q_values(policy, frames["next", OBSERVATION]).amax(-1) * (steps_left > 3)
    chosen = values.gather(-1, frames[ACTION][..., None])
    error = (frames["next", REWARD] - chosen).squeeze(-1) + future
    torch.testing.assert_close(frames[PRIORITY], error.abs().mean(-1))


@pytest.mark.parametrize("n_steps", [1, 4])
def test_an_actor_hands_over_every_frame_once(n_steps, acting, tmp_path):
    config = Config(**SMALL, n_steps=n_steps)
    actor = Actor(lambda n: Combination(n, tmp_path), config, 0.1, seed=0)
    weights, shard = config.make_policy(Combination(1)).state_dict(), Shard(config, seed=0)
    answers = [*(actor.collect(weights) for _ in range(3)), actor.flush()]
    stored = sum(shard.add(pickle.loads(pickle.dumps(frames)), 1)[0] for _, frames in answers)
    (log,) = tmp_path.iterdir()
    assert log.stat().st_size == sum(collected for collected, _ in answers) == stored == 3 * 64


def test_the_learner_weighs_frames_and_finds_the_actors_priorities(acting):
    config = Config(**SMALL, minibatch_frames=32)
    env, shard = Combination(1), Shard(config, seed=0)
    policy = config.make_policy(env)
    _, frames = Actor(Combination, config, 0.5, seed=0).collect(policy.state_dict())
    shard.add(frames, 1)
    minibatch = shard.sample()
    learner = Learner(iql.make_loss(env, policy, config), config, config.tau)
    terms = learner.loss(minibatch.copy())["loss"]
    learner.update(minibatch)

    torch.testing.assert_close(priorities(minibatch), frames[PRIORITY][minibatch["slot"]])
    assert minibatch["priority_weight"].min() < 0.9
    torch.testing.assert_close(terms, minibatch["priority_weight"] * minibatch["td_error"][..., 0])


def test_priorities_leave_out_absent_agents_and_stay_finite():
    squares = torch.tensor([[1.0, 9.0], [4.0, 100.0], [4.0, 4.0], [torch.nan, torch.inf]])
    alive = torch.tensor([[1, 1], [1, 0], [0, 0], [1, 1]]).bool()
    frames = TensorDict({"td_error": squares[..., None], ALIVE: alive[..., None]}, [4])
    assert priorities(frames).tolist() == [2, 2, 0, 0]


def numbered(numbers, priority):
    """Frames whose action is their number."""
    return TensorDict({ACTION: torch.tensor(numbers)[:, None], PRIORITY: priority}, len(numbers))


def tiny_shard(**settings):
    """It has four slots."""
    tiny = {"n_envs": 1, "steps": 3, "buffer_frames": 8, "warmup_frames": 8, "shards": 2}
    return Shard(Config(**(tiny | settings), minibatch_frames=20_000), seed=0)


def shares(shard, count):
    return shard.sample()[ACTION].flatten().bincount(minlength=count).div(20_000).tolist()


def test_a_shard_draws_by_priority_once_it_is_warm(acting):
    shard = tiny_shard(alpha=0.5, beta=0.5)
    assert shard.add(numbered([0, 1], torch.tensor([1.0, 4.0])), 1) == (2, False)
    assert shard.sample() is None
    assert shard.add(numbered([2, 3], torch.tensor([9.0, 16.0])), 2) == (2, True)
    assert shares(shard, 4) == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.01)
    minibatch = shard.sample()
    expected = (minibatch[ACTION] + 1) ** -0.5
    torch.testing.assert_close(minibatch["priority_weight"], expected, rtol=1e-3, atol=0)


def test_priorities_are_not_written_onto_newer_frames(acting):
    shard, replacement = tiny_shard(alpha=1.0), tiny_shard()
    shard.add(numbered([0, 1, 2, 3], torch.ones(4)), 1)
    old = shard.sample()
    shard.add(numbered([4, 5], torch.ones(2)), 2)
    replacement.prioritize(old["slot"], old["stamp"], torch.ones(len(old)))
    replacement.add(numbered([0, 1, 2, 3], torch.ones(4)), 3)
    for each in (shard, replacement):
        each.prioritize(old["slot"], old["stamp"], 1.0 + old[ACTION][:, 0])
    assert shares(shard, 6) == pytest.approx([0, 0, 3 / 9, 4 / 9, 1 / 9, 1 / 9], abs=0.01)
    assert shares(replacement, 4) == pytest.approx([0.25] * 4, abs=0.01)


def test_a_shard_keeps_to_its_gigabytes(acting):
    shard = tiny_shard(buffer_frames=1000, buffer_gigabytes=100e-9)  # a frame has 12 bytes
    for stamp in range(3):
        shard.add(numbered([2 * stamp, 2 * stamp + 1], torch.ones(2)), stamp)
    assert shares(shard, 6) == pytest.approx([0, 0, 0.25, 0.25, 0.25, 0.25], abs=0.01)


def test_only_a_local_ray_must_fit_in_this_machine(monkeypatch):
    monkeypatch.setattr("marlx.train.memory.available_bytes", lambda _: 16 * 10**9)
    Config(actors=500, ray_address="127.0.0.1:1").check(Combination(1))
    with pytest.raises(UsageError, match=r"Ray's processes \(actors 500, shards 2\)"):
        Config(actors=500).check(Combination(1))


def test_each_actor_has_its_own_epsilon():
    config = Config(actors=3, epsilon=0.5, epsilon_power=5.0)
    assert [config.epsilon_of(actor) for actor in range(3)] == [1 / 2, 1 / 8, 1 / 32]
    assert Config(actors=1).epsilon_of(0) == 0.4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "gru"}, "cannot train model gru: choose mlp, or the recipe iql"),
        ({"seeds": 2}, "one team at a time"),
        ({"n_steps": 21}, r"at most steps \(20\), got 21"),
        ({"gamma": 0.0}, "gamma must be above 0"),
        ({"training_intensity": 0.0}, "training_intensity must be above 0"),
        ({"actors": 0}, "actors must be above 0"),
        ({"actors": 10**6}, "actors must be above 0 and at most 10000"),
        ({"n_envs": 10**9}, "n_envs must be above 0 and at most 1000000"),
        *(
            ({"ray_address": address}, "must be HOST:PORT")
            for address in ("auto", "127.0.0.1", "ray://127.0.0.1:1", "127.0.0.1:70000", "a..b:1")
        ),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        Config(**settings)
