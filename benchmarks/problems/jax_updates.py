"""The updates of the `update` suite in JAX: the loss, clipping, Adam and targets in one program.

A network is a list of each layer's bias and weight. Those of a team are [A, out] and [A, in, out].
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
from tensordict import TensorDict
from torch import Tensor

from benchmarks import jax_peers
from benchmarks.case import Run, Settings
from benchmarks.problems.losses import LEARNING_RATE, MAX_NORM, TAU

Tree = dict[str, Any]
# torch's and torchrl's defaults.
BETA_1, BETA_2, ADAM_EPS = 0.9, 0.999, 1e-8
GAMMA, CLIP, ENTROPY_COEFF = 0.99, 0.2, 0.01
LEAST_SCALE = 0.01


def _own(weights: Sequence[Any], x: Any) -> Any:
    """x [A, R, I], each agent's own."""
    return jax.vmap(jax_peers.mlp)(weights, x)


def _centralized(weights: Sequence[Any], x: Any) -> Any:
    joint = x.swapaxes(0, 1).reshape(x.shape[1], -1)
    return jax.vmap(jax_peers.mlp, (0, None))(weights, joint)[..., 0]


def _normal(actor: Sequence[Any], observation: Any) -> tuple[Any, Any]:
    loc, raw = jnp.split(_own(actor, observation), 2, -1)
    return loc, jax.nn.softplus(raw + math.log(math.expm1(1 - LEAST_SCALE))) + LEAST_SCALE


def _log_prob(loc: Any, scale: Any, x: Any) -> Any:
    """Of the action tanh(x)."""
    normal = -0.5 * ((x - loc) / scale) ** 2 - jnp.log(scale) - 0.5 * math.log(2 * math.pi)
    return (normal - 2 * (math.log(2) - x - jax.nn.softplus(-2 * x))).sum(-1)


def _sample(loc: Any, scale: Any, noise: Any) -> tuple[Any, Any]:
    x = loc + scale * noise
    return jnp.tanh(x), _log_prob(loc, scale, x)


def _huber(error: Any) -> Any:
    return jnp.where(jnp.abs(error) < 1, 0.5 * error**2, jnp.abs(error) - 0.5)


def mappo(weights: Tree, targets: Tree, batch: Tree, noise: Any) -> Any:
    loc, scale = _normal(weights["actor"], batch["observation"])
    ratio = jnp.exp(_log_prob(loc, scale, jnp.arctanh(batch["action"])) - batch["log_prob"])
    advantage = batch["advantage"][..., 0]
    gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantage)
    error = _centralized(weights["critic"], batch["observation"]) - batch["target"][..., 0]
    return (ENTROPY_COEFF * _sample(loc, scale, noise[0])[1] - gain + _huber(error)).mean()


def masac(weights: Tree, targets: Tree, batch: Tree, noise: Any) -> Any:
    def twins(critics: Sequence[Any], observation: Any, action: Any) -> Any:
        return jax.vmap(_centralized, (0, None))(
            critics, jnp.concatenate([observation, action], -1)
        )

    frozen = jax.lax.stop_gradient(weights)
    alpha, now, then = jnp.exp(frozen["log"][0]), batch["observation"], batch["next_observation"]
    action, log_prob = _sample(*_normal(frozen["actor"], then), noise[0])
    future = twins(targets["qvalue"], then, action).min(0) - alpha * log_prob
    target = batch["next_reward"][..., 0] + GAMMA * ~batch["next_terminated"][..., 0] * future
    critic_loss = _huber(twins(weights["qvalue"], now, batch["action"]) - target).sum(0)

    action, log_prob = _sample(*_normal(weights["actor"], now), noise[1])
    actor_loss = alpha * log_prob - twins(frozen["qvalue"], now, action).min(0)
    alpha_loss = -weights["log"][0] * (jax.lax.stop_gradient(log_prob) - action.shape[-1])
    return (critic_loss + actor_loss + alpha_loss).mean()


def _mix(mixer: Sequence[Any], values: Any, observation: Any) -> Any:
    state = observation.swapaxes(0, 1).reshape(observation.shape[1], -1)
    v_first, v_last, bias, first, last = (mixer[i : i + 2] for i in range(0, len(mixer), 2))
    linear = jax_peers.mlp
    weights = jnp.abs(linear(first, state)).reshape(len(state), len(values), -1)
    hidden = jax.nn.elu((values.T[..., None] * weights).sum(1) + linear(bias, state))
    offset = linear(v_last, jax.nn.relu(linear(v_first, state)))[:, 0]
    return (hidden * jnp.abs(linear(last, state))).sum(-1) + offset


def qmix(weights: Tree, targets: Tree, batch: Tree, noise: Any) -> Any:
    now, then = batch["observation"], batch["next_observation"]
    chosen = jnp.take_along_axis(_own(weights["local"], now), batch["choice"][..., None], -1)
    future = _mix(targets["mixer"], _own(targets["local"], then).max(-1), then)
    target = batch["team_reward"][:, 0] + GAMMA * ~batch["team_terminated"][:, 0] * future
    return ((_mix(weights["mixer"], chosen[..., 0], now) - target) ** 2).mean()


# Each loss, how often it draws the actions' noise, and the networks that have targets.
LOSSES: dict[str, tuple[Callable[..., Any], int, tuple[str, ...]]] = {
    "mappo": (mappo, 1, ()),
    "masac": (masac, 2, ("qvalue",)),
    "qmix": (qmix, 0, ("local", "mixer")),
}


def _update(loss: Callable[..., Any], state: Any, batch: Tree, noise: Any) -> Any:
    weights, targets, first, second, step = state
    value, grads = jax.value_and_grad(loss)(weights, targets, batch, noise)
    norm = jnp.sqrt(sum((g**2).sum() for g in jax.tree.leaves(grads)))
    grads = jax.tree.map(lambda g: g * jnp.minimum(MAX_NORM / (norm + 1e-6), 1), grads)
    step += 1
    first = jax.tree.map(lambda m, g: m + (1 - BETA_1) * (g - m), first, grads)
    second = jax.tree.map(lambda v, g: BETA_2 * v + (1 - BETA_2) * g**2, second, grads)
    rate, root = LEARNING_RATE / (1 - BETA_1**step), jnp.sqrt(1 - BETA_2**step)
    weights = jax.tree.map(
        lambda w, m, v: w - rate * m / (jnp.sqrt(v) / root + ADAM_EPS), weights, first, second
    )
    followed = {name: weights[name] for name in targets}
    targets = jax.tree.map(lambda t, w: t + TAU * (w - t), targets, followed)
    return value, (weights, targets, first, second, step)


def run(
    name: str,
    parameters: dict[str, Tensor],
    batch: TensorDict,
    expected: Sequence[Tensor],
    settings: Settings,
) -> Run:
    """`parameters` are the torchrl loss's by sorted name. The results are as the suite's."""
    jax_peers.configure(settings)
    loss, draws, with_targets = LOSSES[name]

    def array(tensor: Tensor) -> Any:
        return jnp.asarray(jnp.from_dlpack(settings.place(tensor), copy=True))

    def laid_out(key: str, tensor: Tensor) -> Tensor:
        return tensor.mT if key.endswith("weight") else tensor

    def networks(*names: str) -> Tree:
        items = [(key.split("_")[0], laid_out(key, p)) for key, p in parameters.items()]
        return {n: [array(p) for key, p in items if key == n] for n in names or dict(items)}

    weights = networks()
    moments = [jax.tree.map(jnp.zeros_like, weights) for _ in range(2)]
    state = (
        weights,
        networks(*with_targets) if with_targets else {},
        *moments,
        array(torch.zeros(())),
    )
    data = {key: array(t.transpose(0, 1)) for key, t in batch["agents"].items()}
    data |= {f"next_{key}": array(t.transpose(0, 1)) for key, t in batch["next", "agents"].items()}
    data |= {f"team_{key}": array(batch["next", key]) for key in ("reward", "terminated")}
    shape, dtype = (draws, *data["action"].shape), data["action"].dtype

    @partial(jax.jit, donate_argnums=0)
    def update(state: Any, data: Tree, key: Any) -> Any:
        key, drawn = jax.random.split(key)
        return *_update(loss, state, data, jax.random.normal(drawn, shape, dtype)), key

    key = jax.random.key(0)
    compiled_update = update.lower(state, data, key).compile()
    is_first = True

    def call() -> list[Any]:
        nonlocal state, key, is_first
        if is_first:  # the call that is checked takes torch's noise
            like = batch["agents", "action"]
            noise = [array(torch.randn_like(like).transpose(0, 1)) for _ in range(draws)]
            value, state = jax.jit(partial(_update, loss))(state, data, noise)
            is_first = False
            return [value, *jax.tree.leaves([state[2], state[0]])]
        value, state, key = compiled_update(state, data, key)
        return [value.block_until_ready()]

    keys = ["loss", *parameters, *parameters]
    wanted = [laid_out(key, tensor) for key, tensor in zip(keys, expected, strict=True)]
    return Run(call, wanted, caller_computes=False, replays=True)
