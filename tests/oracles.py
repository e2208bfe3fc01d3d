"""What the kernels must compute, as loops over torch's own modules, and how to compare with it."""

import torch
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call
from torch.nn import functional as F

from marlx import _ops
from tests.accuracy import assert_as_accurate

ACTIVATIONS = [
    nn.Identity(),
    nn.Tanh(),
    nn.Sigmoid(),
    nn.ReLU(),
    nn.LeakyReLU(0.2),
    nn.LeakyReLU(-0.5),
    nn.ELU(0.7),
    nn.GELU(),
    nn.GELU("tanh"),
    nn.SiLU(),
    nn.Mish(),
]


def of_agent(tensor, agent, axis=0):
    return None if tensor is None else tensor.select(axis, agent % tensor.shape[axis])


def looped_mlp(x, layers, agents, sets=None):
    """`layers` holds (weight, bias, activation module, None or (norm weight, norm bias))."""
    outputs = []
    for agent in range(agents):
        own = sets[agent] if sets else agent
        y = of_agent(x, agent, -2)
        for weight, bias, activation, norm in layers:
            y = F.linear(y, of_agent(weight, own), of_agent(bias, own))
            if norm is not None:
                y = F.layer_norm(y, y.shape[-1:], *(of_agent(p, own) for p in norm))
            y = activation(y)
        outputs.append(y)
    return torch.stack(outputs, -2)


def looped_network(x, parameters, activation, agents):
    """From each layer's weight and bias in turn, with `activation` after all but the last."""
    kinds = [activation] * (len(parameters) // 2 - 1) + [nn.Identity()]
    layers = zip(parameters[::2], parameters[1::2], kinds, strict=True)
    return looped_mlp(x, [(*layer, None) for layer in layers], agents)


def rnn_parameter_shapes(cell, sets, features, hidden):
    gates = (sets, cell.gates * hidden)
    return [(*gates, features), (*gates, hidden), gates, gates]


def fused_layers(layers):
    return [
        _ops.Layer(
            weight, bias, _ops.activation_of(activation), *(() if norm is None else (1e-5, *norm))
        )
        for weight, bias, activation, norm in layers
    ]


def looped_rnn(
    cell, x, state, parameters, agents, is_init=None, active=None, stored=False, sets=None
):
    """One nn.LSTM or nn.GRU per agent and row, called once per stretch between resets.

    x is [rows, T, A or 1, I]; is_init and active are [rows, T, A]. Returns y and the states.
    """
    rows, steps = x.shape[:2]
    hidden = parameters[1].shape[-1]
    names = ("weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0")
    kind = nn.LSTM if cell is _ops.LSTM else nn.GRU
    module = kind(x.shape[-1], hidden, bias=parameters[2] is not None).to(x)
    zero = x.new_zeros(hidden)
    y = x.new_zeros(rows, steps, agents, hidden)
    final = [x.new_zeros(y.shape if stored else (rows, agents, hidden)) for _ in range(cell.states)]
    for agent in range(agents):
        own = sets[agent] if sets else agent
        weights = {
            n: of_agent(p, own) for n, p in zip(names, parameters, strict=True) if p is not None
        }
        for row in range(rows):
            resets = [False] * steps if is_init is None else is_init[row, :, agent].tolist()
            starts = [t for t in range(steps) if t == 0 or resets[t]]
            for start, end in zip(starts, [*starts[1:], steps], strict=True):
                place = (row, start) if stored else (row,)
                if state is None or (resets[start] and not stored):
                    current = [zero] * cell.states
                else:
                    current = [of_agent(s[place], agent) for s in state]
                taken = [t for t in range(start, end) if active is None or active[row, t, agent]]
                if taken:
                    hx = tuple(s[None] for s in current) if cell is _ops.LSTM else current[0][None]
                    out, hx = functional_call(
                        module, weights, (of_agent(x[row, taken], agent, 1), hx)
                    )
                    y[row, taken, agent] = out
                    current = [s[0] for s in (hx if cell is _ops.LSTM else (hx,))]
                for tensor, value in zip(final, current, strict=True):
                    tensor[(row, end - 1, agent) if stored else (row, agent)] = value
    return [y, *final]


def results_and_gradients(function, tensors, dtype, grads):
    leaves = [
        t if t is None else t.detach().to(dtype).requires_grad_(t.requires_grad) for t in tensors
    ]
    outputs = function(*leaves)
    if not grads:
        grads += [torch.randn_like(output) for output in outputs]
    wanted = [t for t in leaves if t is not None and t.requires_grad]
    pairs = [(y, g.to(dtype)) for y, g in zip(outputs, grads, strict=True) if y.requires_grad]
    if not pairs:
        return [*outputs, *map(torch.zeros_like, wanted)]
    ys, gs = zip(*pairs, strict=True)
    return [*outputs, *torch.autograd.grad(ys, wanted, gs, materialize_grads=True)]


def assert_matches(ours, oracle, tensors, sums_may_cancel=False):
    """Both map `tensors` to a list. Compares those, and the gradients that `tensors` ask for.

    `sums_may_cancel` is for tiny layers in half precision: see `slack_for_cancelling`.
    """
    dtype, grads = tensors[0].dtype, []
    found = results_and_gradients(ours, tensors, dtype, grads)
    torchs = results_and_gradients(oracle, tensors, dtype, grads)
    exact = (
        torchs
        if dtype == torch.float64
        else results_and_gradients(oracle, tensors, torch.float64, grads)
    )
    for index, triple in enumerate(zip(found, torchs, exact, strict=True)):
        try:
            assert_as_accurate(*triple, name=f"result {index}")
        except AssertionError:
            is_gradient = index >= len(grads)
            if not (sums_may_cancel and is_gradient and dtype.itemsize == 2):
                raise
            slack = slack_for_cancelling(oracle, tensors, index, exact[index])
            assert_as_accurate(*triple, name=f"result {index}", slack=slack)


def slack_for_cancelling(oracle, tensors, index, gradient):
    """Extra room for `gradient`, the oracle's result `index`, if it is small only by chance.

    A gradient is a sum, and its rounding error follows the size of the terms. The usual bound takes
    that size from the gradient's largest entry. With few entries, all may cancel at once. So draw
    other gradients of the outputs to see how large it usually is, and allow for the shortfall.
    """
    draws = [results_and_gradients(oracle, tensors, torch.float64, [])[index] for _ in range(8)]
    usual = torch.stack(draws).square().mean(0).sqrt().max().item()
    largest = gradient.abs().max().item()
    has_cancelled = largest < usual / 2
    return 4 * torch.finfo(tensors[0].dtype).eps * (usual - largest) if has_cancelled else 0


def draw_tensor(draw, shape, device, dtype=torch.float64, scale=1.0):
    """Random values, laid out in memory in one of several ways, that may want a gradient."""
    layout = draw(st.sampled_from(["contiguous", "permuted", "sliced", "offset"]))
    values = torch.randn(shape, device=device, dtype=dtype) * scale
    if layout == "permuted":
        order = draw(st.permutations(range(len(shape))))
        values = (
            values.permute(order).contiguous().permute([order.index(i) for i in range(len(shape))])
        )
    elif layout == "sliced":
        values = torch.stack([values, values * torch.nan], -1)[..., 0]
    elif layout == "offset":
        values = F.pad(values, (1, 2), value=torch.nan)[..., 1:-2]
    return values.requires_grad_(draw(st.sampled_from([True, True, False])))
