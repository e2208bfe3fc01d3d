"""The networks of members.py in JAX, each for one member. Imported only where JAX is installed.

A function takes the weights by their names in the torch class, a key for dropout or None, and the
inputs. Images have their channels last, as XLA prefers. BatchNorm keeps no running statistics.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn import elu, mish, relu, silu

from benchmarks.jax_peers import CELLS
from benchmarks.problems.members import DROPOUT, ENTITIES, HEADS, RMS_EPSILON

Weights = Mapping[str, Any]


def linear(p: Weights, name: str, x: Any) -> Any:
    y = x @ p[f"{name}.weight"].T
    return y + p[f"{name}.bias"] if f"{name}.bias" in p else y


def norm(p: Weights, name: str, x: Any, axis: int = -1) -> Any:
    centered = x - x.mean(axis, keepdims=True)
    scale = jax.lax.rsqrt(jnp.square(centered).mean(axis, keepdims=True) + 1e-5)
    return centered * scale * p[f"{name}.weight"] + p[f"{name}.bias"]


def rms_norm(p: Weights, name: str, x: Any) -> Any:
    scale = jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + RMS_EPSILON)
    return x * scale * p[f"{name}.weight"]


def two_layers(p: Weights, name: str, x: Any) -> Any:
    return linear(p, f"{name}.2", relu(linear(p, f"{name}.0", x)))


def convolution(p: Weights, name: str, x: Any, stride: int) -> Any:
    kernel, layout = p[f"{name}.weight"].transpose(2, 3, 1, 0), ("NHWC", "HWIO", "NHWC")
    y = jax.lax.conv_general_dilated(x, kernel, (stride, stride), "VALID", dimension_numbers=layout)
    return relu(y + p[f"{name}.bias"])


def flattened(images: Any) -> Any:
    return images.transpose(0, 3, 1, 2).reshape(len(images), -1)


def scan(p: Weights, name: str, cell: str, x: Any, state: Any, masks: Any = None) -> Any:
    """Over x's first axis. `name` has a place for the parameter's kind."""
    weight_ih, weight_hh, bias_ih, bias_hh = (
        p[name.format(f"{kind}_{source}")] for kind in ("weight", "bias") for source in ("ih", "hh")
    )

    def step(state: Any, inputs: Any) -> tuple[Any, Any]:
        from_x, mask = inputs
        state = state if mask is None else tuple(part * mask for part in state)
        state = CELLS[cell](from_x, state[0] @ weight_hh.T + bias_hh, *state)
        return state, state[0]

    return jax.lax.scan(step, state, (x @ weight_ih.T + bias_ih, masks))


def mlp(p: Weights, key: Any, x: Any) -> Any:
    return linear(p, "head", jnp.tanh(linear(p, "second", jnp.tanh(linear(p, "first", x)))))


def _mappo_encoder(p: Weights, x: Any) -> Any:
    x = norm(p, "encoder.input_norm", x)
    for layer in ("encoder.layers.0", "encoder.layers.1"):
        x = norm(p, f"{layer}.2", relu(linear(p, f"{layer}.0", x)))
    return x


def mappo(p: Weights, key: Any, x: Any) -> Any:
    return linear(p, "head", _mappo_encoder(p, x))


def mappo_gru(p: Weights, key: Any, x: Any, state: Any, masks: Any) -> Any:
    steps = _mappo_encoder(p, x).reshape(-1, *state.shape)
    (state,), y = scan(p, "gru.{}_l0", "gru", steps, (state,), masks.reshape(len(steps), -1, 1))
    return linear(p, "head", norm(p, "norm", y.reshape(len(x), -1))), state


def epymarl(p: Weights, key: Any, x: Any, state: Any) -> Any:
    (state,), y = scan(p, "cell.{}", "gru", relu(linear(p, "encoder", x.swapaxes(0, 1))), (state,))
    return linear(p, "head", y).swapaxes(0, 1), state


def dropout_critic(activation: Callable[[Any], Any], p: Weights, key: Any, x: Any) -> Any:
    for index, name in enumerate(("first", "second")):
        x = linear(p, name, x)
        if key is not None:
            is_kept = jax.random.bernoulli(jax.random.fold_in(key, index), 1 - DROPOUT, x.shape)
            x = jnp.where(is_kept, x / (1 - DROPOUT), 0)
        x = activation(norm(p, f"{name}_norm", x))
    return linear(p, "head", x)


def simba(p: Weights, key: Any, x: Any) -> Any:
    x = linear(p, "embed", x)
    for block in ("blocks.0", "blocks.1"):
        x += linear(p, f"{block}.down", relu(linear(p, f"{block}.up", norm(p, f"{block}.norm", x))))
    return linear(p, "head", norm(p, "norm", x))


def bro(p: Weights, key: Any, x: Any) -> Any:
    x = relu(norm(p, "norm", linear(p, "embed", x)))
    for block in ("blocks.0", "blocks.1"):
        hidden = relu(norm(p, f"{block}.first_norm", linear(p, f"{block}.first", x)))
        x += norm(p, f"{block}.second_norm", linear(p, f"{block}.second", hidden))
    return linear(p, "head", x)


def crossq(p: Weights, key: Any, x: Any) -> Any:
    for name in ("first", "second"):
        x = relu(linear(p, name, norm(p, f"{name}_norm", x, 0)))
    return linear(p, "head", norm(p, "head_norm", x, 0))


def sable(p: Weights, key: Any, x: Any) -> Any:
    x = silu(linear(p, "embed", rms_norm(p, "input_norm", x)))
    x += linear(p, "down", silu(linear(p, "gate", x)) * linear(p, "up", x))
    return linear(p, "head", rms_norm(p, "norm", x))


def attention(p: Weights, key: Any, x: Any) -> Any:
    x = linear(p, "embed", x)
    query, keys, value = (
        linear(p, name, x).reshape(*x.shape[:2], HEADS, -1) for name in ("query", "key", "value")
    )
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, keys) * query.shape[-1] ** -0.5
    attended = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), value).reshape(x.shape)
    x = norm(p, "attention_norm", x + linear(p, "mix", attended))
    x = norm(p, "mlp_norm", x + linear(p, "down", relu(linear(p, "up", x))))
    return linear(p, "head", x)


def deepsets(p: Weights, key: Any, x: Any) -> Any:
    return two_layers(p, "pooled", two_layers(p, "per_entity", x).mean(-2))


def qmix(p: Weights, key: Any, state: Any, values: Any) -> Any:
    first = jnp.abs(two_layers(p, "first_weight", state)).reshape(len(state), ENTITIES, -1)
    hidden = elu((values[..., None] * first).sum(1) + linear(p, "first_bias", state))
    second = jnp.abs(two_layers(p, "second_weight", state))
    return (hidden * second).sum(-1, keepdims=True) + two_layers(p, "second_bias", state)


def atari(p: Weights, key: Any, images: Any) -> Any:
    for index, stride in enumerate((4, 2, 1)):
        images = convolution(p, f"convolutions.{index}", images, stride)
    return linear(p, "head", relu(linear(p, "hidden", flattened(images))))


def meltingpot(p: Weights, key: Any, images: Any) -> Any:
    x = convolution(p, "first", images.reshape(-1, *images.shape[2:]), 8)
    x = relu(two_layers(p, "mlp", flattened(convolution(p, "second", x, 1))))
    steps = x.reshape(*images.shape[:2], -1).swapaxes(0, 1)
    zeros = jnp.zeros((len(images), p["head.weight"].shape[-1]), x.dtype)
    _, y = scan(p, "lstm.{}_l0", "lstm", steps, (zeros, zeros))
    return linear(p, "head", y).swapaxes(0, 1)


NETWORKS: dict[str, Callable[..., Any]] = {
    "mlp": mlp,
    "mappo": mappo,
    "mappo-gru": mappo_gru,
    "epymarl": epymarl,
    "droq": partial(dropout_critic, relu),
    "tdmpc2": partial(dropout_critic, mish),
    "simba": simba,
    "bro": bro,
    "crossq": crossq,
    "sable": sable,
    "attention": attention,
    "deepsets": deepsets,
    "qmix": qmix,
    "atari": atari,
    "meltingpot": meltingpot,
}


def member_function(network: str, names: list[str], has_dropout: bool, is_training: bool) -> Any:
    """As `JaxNetwork` takes it. Its first input is a seed; training drops a recurrent state."""

    def function(weights: Any, seed: Any, *inputs: Any) -> Any:
        key = jax.random.key(seed.astype(jnp.uint32)) if has_dropout else None
        results = NETWORKS[network](dict(zip(names, weights, strict=True)), key, *inputs)
        return results[0] if is_training and isinstance(results, tuple) else results

    return function
