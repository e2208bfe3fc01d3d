"""Whole BenchMARL experiments, at tiny settings."""

import dataclasses

import pytest
import torch
from torchrl.modules import set_recurrent_mode

import marlx
from marlx import _ops

pytest.importorskip("benchmarl")

from benchmarl import algorithms
from benchmarl import models as stock
from benchmarl.environments import VmasTask
from benchmarl.experiment import Callback, Experiment, ExperimentConfig

from tests.benchmarl.tasks import TINY, CountdownTask

ALGORITHMS = ["Mappo", "Ippo", "Masac", "Maddpg", "Iql", "Qmix"]


class Recorder(Callback):
    """Keeps the batches, the losses, and what the policy makes of each batch as a sequence."""

    def on_setup(self):
        self.batches, self.replays, self.losses = [], [], []

    def on_batch_collected(self, batch):
        self.batches.append(batch.clone())
        with torch.no_grad(), set_recurrent_mode(True), torch.random.fork_rng([]):
            self.replays.append(self.experiment.policy(batch.clone()))

    def on_train_end(self, training_td, group):
        self.losses.append({k: v for k, v in training_td.items() if k.startswith("loss")})


def model(package, name):
    config = getattr(package, f"{name}Config").get_from_yaml()
    sizes = {"num_cells": [8]} if name == "Mlp" else {"hidden_size": 6, "mlp_num_cells": [8]}
    return dataclasses.replace(config, **sizes)


@pytest.fixture
def experiment(tmp_path):
    def build(algorithm, policy, critic=None, task=None, callbacks=(), **changes):
        settings = TINY | {"save_folder": str(tmp_path)} | changes
        algorithm = getattr(algorithms, f"{algorithm}Config").get_from_yaml()
        if hasattr(algorithm, "share_param_critic"):
            algorithm.share_param_critic = settings["share_policy_params"]
        if task is None:
            task = VmasTask.BALANCE.get_from_yaml()
            task.config.update(max_steps=7, n_agents=3)
        else:
            algorithm.use_tanh_normal = False  # its actions are unbounded
        config = dataclasses.replace(ExperimentConfig.get_from_yaml(), **settings)
        return Experiment(task, algorithm, policy, 0, config, critic, [Recorder(), *callbacks])

    return build


def run(experiment):
    with _ops.observe() as calls:
        experiment.run()
    record = experiment.callbacks[0]
    record.kernels = {call.kernel for call in calls if call.fused}
    assert all(call.fused for call in calls)
    assert all(loss.isfinite().all() for losses in record.losses for loss in losses.values())
    return record


def replay_error(record):
    """How far the second batch, which starts in mid-episode, is from what was acted on."""
    batch, replay = record.batches[1], record.replays[1]
    assert not batch["is_init"][:, 0].any() and batch["is_init"].any()
    output = next(k for k in ("logits", "param", "action_value") if k in batch["agents"].keys())  # noqa: SIM118
    return (replay["agents", output] - batch["agents", output]).abs().max()


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_mlp_losses_match_benchmarls(experiment, algorithm, shared):
    ours, theirs = (
        run(experiment(algorithm, model(package, "Mlp"), share_policy_params=shared))
        for package in (marlx.benchmarl, stock)
    )
    assert ours.kernels == {"mlp"} and len(ours.losses) == 2
    torch.testing.assert_close(ours.losses, theirs.losses, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_recurrent_policies_train_from_the_stored_state(experiment, algorithm, shared):
    name = "Gru" if shared else "Lstm"
    built = experiment(algorithm, model(marlx.benchmarl, name), share_policy_params=shared)
    record = run(built)
    assert record.kernels == {"mlp", name.lower()} and replay_error(record) < 1e-6
    sample = built.replay_buffers["agents"].sample()
    assert sample["agents", "hidden_gru_0" if shared else "hidden_lstm_h_0"].any()


def test_the_loss_itself_sees_the_stored_state(experiment):
    """At equal weights PPO's ratio is 1, which it is not for BenchMARL's own LSTM."""
    divergence = {}
    for package in (marlx.benchmarl, stock):
        built = experiment("Mappo", model(package, "Lstm"), lr=0.0)
        run(built)
        losses = built.losses["agents"](built.replay_buffers["agents"].sample())
        divergence[package] = losses["kl_approx"].abs().max()
    assert divergence[marlx.benchmarl] < 1e-6 < divergence[stock]


def test_dropout_between_layers_works_under_sacs_vmap(experiment):
    config = dataclasses.replace(model(marlx.benchmarl, "Gru"), n_layers=2, dropout=0.5)
    assert run(experiment("Masac", config)).kernels == {"mlp", "gru"}


def test_layers_in_a_sequence_and_evaluation(experiment):
    options = {"evaluation": True, "evaluation_interval": 20, "create_json": True}
    record = run(experiment("Mappo", layers_of("Sequence"), **options))
    assert record.kernels == {"mlp", "lstm", "gru"} and replay_error(record) < 1e-6


def layers_of(name):
    if name != "Sequence":
        return model(marlx.benchmarl, name)
    layers = [model(marlx.benchmarl, name) for name in ("Mlp", "Lstm", "Gru")]
    return stock.SequenceModelConfig(layers, [5, 4])


@pytest.mark.parametrize(
    ("algorithm", "name"), [("Ippo", "Gru"), ("Masac", "Lstm"), ("Ippo", "Sequence")]
)
def test_one_config_object_for_policy_and_critic_trains_as_two_do(experiment, algorithm, name):
    both = layers_of(name)
    expected = run(experiment(algorithm, layers_of(name), layers_of(name))).losses
    for _ in range(2):  # as in a Benchmark, which builds every experiment from the same objects
        record = run(experiment(algorithm, both, both))
        assert replay_error(record) < 1e-6
        torch.testing.assert_close(record.losses, expected, rtol=0, atol=0)


def test_two_config_objects_may_swap_roles_between_experiments(experiment):
    first, second = layers_of("Gru"), layers_of("Gru")
    before = run(experiment("Ippo", first, second))
    after = run(experiment("Ippo", second, first))
    assert replay_error(after) < 1e-6
    torch.testing.assert_close(after.losses, before.losses, rtol=0, atol=0)


def test_an_experiment_with_one_config_object_reloads(experiment):
    both = layers_of("Gru")
    saved = experiment("Ippo", both, both, checkpoint_at_end=True, max_n_iters=1)
    saved.run()
    (checkpoint,) = (saved.folder_name / "checkpoints").iterdir()
    loaded = Experiment.reload_from_file(str(checkpoint), {"max_n_iters": 3})
    assert replay_error(run(loaded)) < 1e-6


def test_an_accelerated_experiment_trains_as_before(experiment):
    converted = experiment("Masac", model(stock, "Lstm"))
    marlx.accelerate(converted.losses["agents"])
    ours, theirs = run(converted), run(experiment("Masac", model(stock, "Lstm")))
    assert ours.kernels == {"mlp", "lstm"}
    torch.testing.assert_close(ours.losses, theirs.losses, rtol=1e-3, atol=1e-5)


def test_parallel_collection_gives_the_serial_trajectories(experiment):
    parallel, serial = (
        run(experiment("Mappo", model(marlx.benchmarl, "Lstm"), task=CountdownTask(), **options))
        for options in ({"parallel_collection": True}, {})
    )
    assert replay_error(parallel) < 1e-6
    for key in ("action", "hidden_lstm_h_0"):
        torch.testing.assert_close(*(r.batches[1]["agents", key] for r in (parallel, serial)))


@pytest.mark.parametrize(("algorithm", "name"), [("Mappo", "Mlp"), ("Masac", "Lstm")])
@pytest.mark.parametrize("saver", ["benchmarl", "marlx"])
def test_checkpoints_load_and_train_on(experiment, algorithm, name, saver):
    package = stock if saver == "benchmarl" else marlx.benchmarl
    saved = experiment(algorithm, model(package, name), checkpoint_at_end=True, max_n_iters=1)
    saved.run()
    (checkpoint,) = (saved.folder_name / "checkpoints").iterdir()
    loaded = experiment(algorithm, model(marlx.benchmarl, name), restore_file=str(checkpoint))
    torch.testing.assert_close(*(list(e.losses["agents"].parameters()) for e in (loaded, saved)))
    assert len(run(loaded).losses) == 1
    if name == "Lstm":
        assert loaded.replay_buffers["agents"][:]["agents", "hidden_lstm_h_0"][-1].any()


@pytest.mark.filterwarnings("error:marlx.capture")
@pytest.mark.parametrize(
    ("algorithm", "name", "changes"),
    [("Mappo", "Gru", {}), ("Masac", "Mlp", {}), ("Qmix", "Mlp", {"soft_target_update": False})],
)
def test_captured_updates_give_benchmarls_losses(
    experiment, compilations, algorithm, name, changes
):
    changes = changes | {"on_policy_n_minibatch_iters": 8, "off_policy_n_optimizer_steps": 8}
    plain, captured = (
        run(experiment(algorithm, model(marlx.benchmarl, name), callbacks=callbacks, **changes))
        for callbacks in ([], [marlx.benchmarl.Capture()])
    )
    assert compilations
    torch.testing.assert_close(captured.losses, plain.losses, rtol=1e-4, atol=1e-6)
