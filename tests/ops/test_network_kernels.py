"""Networks of any stages, against torch's own functions applied to each agent in turn."""

from itertools import combinations
from math import inf

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

import marlx.functional as MF
from marlx import _ops
from tests.oracles import ACTIVATIONS, assert_matches, draw_tensor, of_agent

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
SMOOTH = [module for module in ACTIVATIONS if "ReLU" not in type(module).__name__]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


class Drawn:
    """A network that grows by one stage at a time, beside the same for one agent in plain torch."""

    def __init__(self, draw, device, dtype, has_entities):
        self.draw, self.device, self.dtype, self.has_entities = draw, device, dtype, has_entities
        self.agents = draw(st.integers(1, 3))
        self.sets = draw(st.sampled_from([self.agents, 1]))
        self.rows = draw(st.sampled_from([3, 7, 40] if has_entities else [3, 7, 230]))
        self.entities = draw(st.sampled_from([2, 5, 8, 19])) if has_entities else None
        self.sizes = [(self.entities, self.width()) for _ in range(draw(st.integers(1, 2)))]
        self.inputs = [self.data(*size) for size in self.sizes]
        if has_entities:
            self.add_masks()
        self.parameters, self.operations, self.functions = [], [], []

    def width(self):
        return self.draw(st.sampled_from([6, 12, 20, 64, 70]))

    def data(self, lines, width):
        agents = self.draw(st.sampled_from([self.agents, self.agents, 1]))
        shape = (self.rows, agents, width) if lines is None else (self.rows, lines, agents, width)
        return draw_tensor(self.draw, shape, self.device, self.dtype)

    def add_masks(self):
        """One for attention, which leaves each query a key, and one of zeros and ones."""
        queries = self.draw(st.sampled_from([1, self.entities]))
        hidden = self.data(queries, self.entities).detach() > 0.5
        hidden[..., 0] = False
        self.key_mask, self.entity_mask = len(self.inputs), len(self.inputs) + 1
        self.inputs.append(torch.zeros_like(hidden, dtype=self.dtype).masked_fill(hidden, -inf))
        self.inputs.append((self.data(self.entities, 1).detach() > 0).to(self.dtype))
        self.sizes += [None, None]

    def parameter(self, *shape, scale=1.0, optional=False):
        if optional and self.draw(st.integers(0, 3)) == 0:
            return None
        shape = (self.sets, *shape)
        self.parameters.append(draw_tensor(self.draw, shape, self.device, self.dtype, scale))
        return len(self.parameters) - 1

    def value(self, suits=lambda size: True):
        """One of the latest that suit, or None."""
        fitting = [v for v, size in enumerate(self.sizes) if size is not None and suits(size)]
        return self.draw(st.sampled_from(fitting[-3:])) if fitting else None

    def add(self, stage, sources, size, function):
        """`function(parameters, *sources)` is for one agent."""
        self.operations.append(_ops.Operation(stage, tuple(sources)))
        self.functions.append(function)
        self.sizes.append(size)
        return len(self.sizes) - 1

    def linear(self, source=None, width=None):
        source = self.value() if source is None else source
        (lines, inputs), width = self.sizes[source], width or self.width()
        w, b = (
            self.parameter(width, inputs, scale=inputs**-0.5),
            self.parameter(width, optional=True),
        )
        stage = _ops.LinearStage(w, b)
        return self.add(stage, [source], (lines, width), lambda p, x: F.linear(x, p[w], p[b]))

    def activation(self):
        source = self.value()
        module = self.draw(st.sampled_from(ACTIVATIONS if self.dtype == torch.float64 else SMOOTH))
        self.add(_ops.activation_of(module), [source], self.sizes[source], lambda p, x: module(x))

    def norm(self):
        source, centers = self.value(), self.draw(st.booleans())
        width = self.sizes[source][1]
        w = self.parameter(width, optional=True)
        b = self.parameter(width, optional=True) if centers else None

        def function(p, x):
            if centers:
                return F.layer_norm(x, (width,), p[w], p[b], 0.1)
            return F.rms_norm(x, (width,), p[w], 0.1)

        self.add(_ops.NormStage(w, b, width, centers, 0.1), [source], self.sizes[source], function)

    def batch_norm(self):
        source = self.value()
        width = self.sizes[source][1]
        w, b = self.parameter(width, optional=True), self.parameter(width, optional=True)
        mean, variance = self.parameter(width), self.parameter(width)
        self.parameters[mean] = self.parameters[mean].detach()
        self.parameters[variance] = self.parameters[variance].detach().abs() + 0.5
        stage = _ops.BatchNormStage(w, b, mean, variance, False, 1e-5)

        def function(p, x):
            return F.batch_norm(
                x, *(p[i] if i is None else p[i].contiguous() for i in (mean, variance, w, b))
            )

        self.add(stage, [source], self.sizes[source], function)

    def sum_or_product(self):
        first = self.value()
        sources = first, self.value(lambda size: size == self.sizes[first])
        if self.draw(st.booleans()):
            self.add(_ops.AddStage(), sources, self.sizes[first], lambda p, x, y: x + y)
        else:
            self.add(_ops.MultiplyStage(), sources, self.sizes[first], lambda p, x, y: x * y)

    def concat(self):
        first = self.value()
        lines = self.sizes[first][0]
        sources = [first, *(self.value(lambda size: size[0] == lines) for _ in range(2))]
        size = lines, sum(self.sizes[source][1] for source in sources)
        self.add(_ops.ConcatStage(), sources, size, lambda p, *xs: torch.cat(xs, -1))

    def half(self):
        if (source := self.value(lambda size: size[1] % 2 == 0 and size[1] > 6)) is not None:
            part, (lines, width) = self.draw(st.integers(0, 1)), self.sizes[source]
            stage = _ops.SliceStage(part, 2)
            self.add(stage, [source], (lines, width // 2), lambda p, x: x.chunk(2, -1)[part])

    def pool(self):
        source, averages = self.value(lambda size: size[0] > 1), self.draw(st.booleans())
        if self.draw(st.booleans()):
            sources = source, self.entity_mask
            source = self.add(
                _ops.MultiplyStage(), sources, self.sizes[source], lambda p, x, m: x * m
            )
        reduce, size = torch.mean if averages else torch.sum, (1, self.sizes[source][1])
        self.add(_ops.PoolStage(averages), [source], size, lambda p, x: reduce(x, 1, True))

    def attention(self):
        heads, size, value_size = (
            self.draw(st.sampled_from(c)) for c in ([1, 2], [3, 16], [5, 16])
        )
        asking, seen = self.value(), self.value(lambda size: size[0] > 1)
        sources = [self.linear(asking, heads * size)]
        sources += [self.linear(seen, heads * n) for n in (size, value_size)]
        # Softmax cancels a bias of the keys, whose gradient would be rounding noise alone.
        if (bias := self.operations[-2].stage.bias) is not None:
            self.parameters[bias].requires_grad_(False)
        queries = self.sizes[asking][0]
        if self.draw(st.booleans()) and self.inputs[self.key_mask].shape[1] in (1, queries):
            sources.append(self.key_mask)

        def function(p, *operands):
            split = [x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in operands[:3]]
            scores = split[0] @ split[1].mT * 0.3 + sum(mask[:, None] for mask in operands[3:])
            return (scores.softmax(-1) @ split[2]).transpose(1, 2).flatten(2)

        stage = _ops.AttentionStage(heads, *(self.draw(st.booleans()) for _ in range(2)), 0.3, 0.0)
        self.add(stage, sources, (queries, heads * value_size), function)

    def check(self, run):
        count, last = len(self.inputs), len(self.sizes) - 1
        outputs = [*{last, self.draw(st.integers(count, last))}]
        agents = max(self.sets, *(x.shape[-2] for x in self.inputs))
        network, order = _ops.Network(count, self.operations, outputs).numbered()
        call = _ops.NetworkCall(network)

        def ours(*tensors):
            return run(call, tensors[:count], [tensors[count + position] for position in order])

        def oracle(*tensors):
            results = []
            for agent in range(agents):
                own = {None: None} | dict(enumerate(of_agent(p, agent) for p in tensors[count:]))
                values = [of_agent(x, agent, -2) for x in tensors[:count]]
                for function, (_, sources) in zip(self.functions, self.operations, strict=True):
                    values.append(function(own, *(values[source] for source in sources)))
                results.append([values[output] for output in outputs])
            return [torch.stack(each, -2) for each in zip(*results, strict=True)]

        assert_matches(ours, oracle, [*self.inputs, *self.parameters], sums_may_cancel=True)


def draw_network(draw, device, dtype, has_entities):
    drawn = Drawn(draw, device, dtype, has_entities)
    kinds = ["linear", "linear", "activation", "norm", "sum_or_product", "concat", "half"]
    special = ["attention", "pool"] if has_entities else ["batch_norm"]
    names = draw(st.lists(st.sampled_from(kinds + special), min_size=1, max_size=7))
    required = ["linear", draw(st.sampled_from(special))] if has_entities else ["linear"]
    for name in draw(st.permutations(names + required)):
        if name not in special or drawn.value(lambda size: size[0] != 1) is not None:
            getattr(drawn, name)()
    return drawn


@each_dtype
@pytest.mark.parametrize("has_entities", [False, True], ids=["rows", "entities"])
@settings(max_examples=25)
@given(data=st.data())
def test_drawn_networks(device, dtype, has_entities, data):
    torch.manual_seed(0)
    draw_network(data.draw, device, dtype, has_entities).check(_ops.NetworkCall.__call__)


@pytest.mark.parametrize("has_entities", [False, True], ids=["rows", "entities"])
@given(data=st.data())
def test_in_pieces_as_on_other_devices(has_entities, data):
    torch.manual_seed(0)
    drawn = draw_network(data.draw, "cpu", torch.float64, has_entities)
    drawn.check(_ops.NetworkCall.run_in_pieces)


def call_of(*stages):
    network, parameters = _ops.in_sequence([_ops.lone(stage) for stage in stages]).numbered()
    return lambda x: _ops.NetworkCall(network)([x], parameters)[0]


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize(("rows", "width"), [(5, 5), (700, 70)])
def test_batch_norm_in_training(device, dtype, rows, width):
    shapes = [(rows, 3, width), (3, width), (3, width), (3, 9, width)]
    tensors = [torch.randn(s, device=device, dtype=dtype, requires_grad=True) for s in shapes]
    statistics = {}

    def fresh_statistics(name, x):
        statistics[name, x.dtype] = x.new_zeros(3, width), x.new_ones(3, width)
        return statistics[name, x.dtype]

    def ours(x, scale, shift, weight):
        norm = _ops.BatchNormStage(scale, shift, *fresh_statistics("ours", x), True, 1e-5, 0.1)
        return [call_of(norm, _ops.LinearStage(weight, None))(x + 3)]

    def oracle(x, scale, shift, weight):
        mean, variance = fresh_statistics("torch", x)
        each = zip((x + 3).unbind(1), mean, variance, scale, shift, strict=True)
        normed = [F.batch_norm(*own, training=True) for own in each]
        return [torch.stack(list(map(F.linear, normed, weight)), 1)]

    assert_matches(ours, oracle, tensors)
    assert_close(statistics["ours", dtype], statistics["torch", dtype])


def masks_of(probability, rows=600, agents=3, width=100, dtype=torch.float32, device="cpu"):
    """What two dropouts in one call multiply by."""
    identity = torch.eye(width, dtype=dtype, device=device).expand(agents, -1, -1)
    drop = _ops.DropoutStage(probability)
    operations = [(_ops.LinearStage(0, None), (0,)), (drop, (1,)), (drop, (1,))]
    call = _ops.NetworkCall(_ops.Network(1, [_ops.Operation(*o) for o in operations], (2, 3)))
    return torch.stack(call([identity.new_ones(rows, 1, width)], [identity]))


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("probability", [0.01, 0.5, 0.9])
def test_dropout_has_its_rate_in_every_row_and_feature(device, dtype, probability):
    masks = masks_of(probability, dtype=dtype, device=device)
    assert_close(masks.unique().tolist(), [0.0, 1 / (1 - probability)], rtol=1e-6, atol=0)
    dropped = (masks == 0).double()
    for axes in [(0, 1, 2, 3), (0, 1, 2), (1, 3), (0, 2, 3)]:
        count = dropped.numel() // dropped.mean(axes).numel()
        deviations = (dropped.mean(axes) - probability) / (
            probability * (1 - probability) / count
        ) ** 0.5
        assert deviations.abs().max() < 6
        if deviations.numel() >= 100:  # nor more even than chance
            assert 0.75 < deviations.std() < 1.25


def test_dropouts_masks_are_independent(device):
    signs = masks_of(0.5, device=device) - 1
    pairs = [*combinations(signs.unbind(0), 2), *combinations(signs.unbind(2), 2)]
    pairs += [(signs, signs.roll(shift, axis)) for axis in (1, 3) for shift in (1, 2, 4, 8, 16, 32)]
    pairs.append((signs, masks_of(0.5, device=device) - 1))
    for first, second in pairs:
        assert abs((first * second).sum()) < 5 * first.numel() ** 0.5


def test_dropout_repeats_from_a_seed_on_any_number_of_threads(device, set_threads):
    found = []
    for threads in (1, 2, 5):
        set_threads(threads)
        torch.manual_seed(3)
        found.append(masks_of(0.3, device=device))
    assert all(torch.equal(masks, found[0]) for masks in found)


@pytest.mark.parametrize("has_entities", [False, True], ids=["rows", "entities"])
def test_backward_draws_the_masks_that_forward_drew(device, has_entities):
    """Finite differences see forward's. Double backward draws them again in plain torch."""
    x = torch.randn(2, 3, 2, 4, dtype=torch.float64, device=device, requires_grad=True)
    weight = torch.randn(2, 4, 4, dtype=torch.float64, device=device, requires_grad=True)
    mixing = _ops.AttentionStage(2, False, True, 0.7, 0.4), (2, 2, 1)
    middle = mixing if has_entities else (_ops.activation_named("tanh"), (2,))
    drop = _ops.DropoutStage(0.3)
    operations = [(_ops.LinearStage(0, None), (0,)), (drop, (1,)), middle, (drop, (3,))]
    call = _ops.NetworkCall(_ops.Network(1, [_ops.Operation(*o) for o in operations], (4,)))

    def function(x, weight):
        torch.manual_seed(1)
        return call([x], [weight])[0]

    assert torch.autograd.gradcheck(function, (x, weight), fast_mode=True)
    grads = [
        torch.autograd.grad(function(x, weight).square().sum(), (x, weight), create_graph=twice)
        for twice in (False, True)
    ]
    assert_close(*grads)


def test_nan_stays_in_its_agent_and_row(device):
    weight = torch.randn(3, 8, 8, device=device)
    linear, norm = _ops.LinearStage(weight, None), _ops.NormStage(None, None, 8, False, -1.0)
    x = torch.randn(40, 3, 8, device=device)
    x[17, 1, 2] = torch.nan
    y = call_of(norm, linear, _ops.DropoutStage(0.5), linear)(x.requires_grad_())
    for result in (y, *torch.autograd.grad(y.sum(), x)):
        assert result.isnan().any(-1).nonzero().tolist() == [[17, 1]]


def test_what_only_an_unused_output_needs_gets_no_gradient(device):
    weights = [torch.randn(2, 4, 4, device=device, requires_grad=True) for _ in range(3)]
    operations = [_ops.Operation(_ops.LinearStage(i, None), (min(i, 1),)) for i in range(3)]
    call = _ops.NetworkCall(_ops.Network(1, operations, (2, 3)))
    call([torch.randn(5, 2, 4, device=device)], weights)[1].sum().backward()
    assert [weight.grad is None for weight in weights] == [False, True, False]


def looped_conv2d(x, weight, bias, activation, **geometry):
    outputs = []
    for agent in range(max(x.shape[-4], len(weight))):
        own = of_agent(x, agent, -4)
        images = own.reshape(-1, *own.shape[-3:]).contiguous()
        y = F.conv2d(
            images, of_agent(weight, agent).contiguous(), of_agent(bias, agent), **geometry
        )
        outputs.append(activation(y).view(*own.shape[:-3], *y.shape[1:]))
    return torch.stack(outputs, -4)


@each_dtype
@settings(max_examples=25)
@given(data=st.data())
def test_drawn_convolutions(device, dtype, data):
    torch.manual_seed(0)
    draw = data.draw

    def pair(least, most):
        return draw(st.integers(least, most)), draw(st.integers(least, most))

    agents, kernel, padding = draw(st.integers(1, 3)), pair(1, 5), pair(0, 3)
    sets, inputs = (draw(st.sampled_from([agents, agents, 1])) for _ in range(2))
    channels, outputs = (draw(st.sampled_from([1, 2, 3, 5, 16, 35])) for _ in range(2))
    pixels = [
        max(k - 2 * p, 1) + draw(st.integers(0, 14)) for k, p in zip(kernel, padding, strict=True)
    ]
    batch = draw(st.sampled_from([(), (1,), (9,), (2, 3)]))
    x = draw_tensor(draw, (*batch, inputs, channels, *pixels), device, dtype)
    if draw(st.booleans()):
        last = x.detach().movedim(-3, -1).contiguous().movedim(-1, -3)
        x = last.requires_grad_(x.requires_grad)
    scale = (channels * kernel[0] * kernel[1]) ** -0.5
    weight = draw_tensor(draw, (sets, outputs, channels, *kernel), device, dtype, scale)
    bias = draw_tensor(draw, (sets, outputs), device, dtype) if draw(st.booleans()) else None
    activation = draw(st.sampled_from(ACTIVATIONS if dtype == torch.float64 else SMOOTH))
    options = {"stride": pair(1, 4), "padding": padding, "activation": activation}
    assert_matches(
        lambda *tensors: [MF.conv2d(*tensors, **options)],
        lambda *tensors: [looped_conv2d(*tensors, **options)],
        [x, weight, bias],
        sums_may_cancel=True,
    )


@pytest.mark.parametrize("threads", [1, 3])
def test_a_convolution_of_many_large_images(device, threads, set_threads):
    set_threads(threads)
    shapes = [(21, 2, 4, 50, 50), (2, 32, 4, 8, 8), (2, 32)]
    tensors = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    assert_matches(
        lambda *given: [MF.conv2d(*given, stride=2, padding=1)],
        lambda *given: [looped_conv2d(*given, torch.nn.Identity(), stride=2, padding=1)],
        tensors,
    )
