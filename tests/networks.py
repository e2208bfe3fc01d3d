"""Members in plain torch, each with the kernel calls that it should become."""

from math import inf
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

WIDTH, ROWS, STEPS, HEADS = 8, 5, 4, 2


class Member(nn.Module):
    """Has every layer, and uses those that its `function` does."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.a, self.b, self.c, self.d = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.joint, self.double_width = nn.Linear(2 * WIDTH, WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.norm, self.rms_norm = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.batch_norm = nn.BatchNorm1d(WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(WIDTH, HEADS, 12, 0, "gelu", batch_first=True)
        self.pre_norm = nn.TransformerEncoderLayer(
            WIDTH, HEADS, 12, 0, batch_first=True, norm_first=True
        )
        self.gru, self.lstm = nn.GRUCell(WIDTH, WIDTH), nn.LSTMCell(WIDTH, WIDTH)
        self.conv, self.same = nn.Conv2d(2, 3, 3, 2), nn.Conv2d(3, 3, 3, padding="same")
        self.dilated = nn.Conv2d(2, 3, 2, dilation=2)
        for parameter in self.parameters():
            parameter.data += 0.2 * torch.randn_like(parameter)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Case(NamedTuple):
    function: object
    inputs: str  # a letter for each, as in `draw_input`
    calls: list  # the kernels and their numbers of products, in training


CASES = {}


def case(inputs, *calls):
    def register(function):
        CASES[function.__name__] = Case(function, inputs, list(calls))
        return function

    return register


def draw_input(letter, rows=ROWS, device="cpu"):
    """Vectors, sets or sequences, images, and a bool or a float mask with a value for each step."""
    if letter in "bf":
        hidden = torch.rand(rows, STEPS, device=device) < 0.4
        hidden[:, 0] = False
        return (
            hidden
            if letter == "b"
            else (~hidden * torch.tensor([1, 1, 0.5, 1]).to(device)).double()
        )
    shape = {"v": (WIDTH,), "s": (STEPS, WIDTH), "i": (2, 7, 6)}[letter]
    return torch.randn(rows, *shape, dtype=torch.float64, device=device)


@case("v", ("network", 3))
def residual(m, x):
    x = m.a(m.rms_norm(x))
    return m.norm(x + m.c(F.relu(m.b(m.norm(x)))))


@case("v", ("network", 3))
def swiglu(m, x):
    return m.c(F.silu(m.a(x)) * m.b(x))


@case("v", ("network", 3))
def gates_from_halves(m, x):
    gate, value = m.double_width(x).chunk(2, dim=-1)
    return m.a(F.glu(m.double_width(F.gelu(gate) * value)))


@case("vv", ("network", 3))
def concatenated(m, x, y):
    return m.a(torch.tanh(m.joint(torch.cat([m.b(x), y], dim=-1))))


@case("v", ("network", 3))
def two_heads(m, x):
    trunk = torch.tanh(m.a(x))
    return m.b(trunk), m.c(trunk), trunk


@case("v", ("network", 20))
def twenty_layers(m, x):
    for _ in range(20):
        x = torch.tanh(m.a(x))
    return x


@case("v", ("network", 16), ("network", 14))
def too_many_stages_for_one_call(m, x):
    for _ in range(30):
        x = x + torch.tanh(m.a(x))
    return x


@case("v", ("mlp", 1), ("network", 1))
def interrupted_residual(m, x):
    h = m.a(x)
    return h + m.b(h.softmax(-1))


@case("v", ("mlp", 1), ("network", 1), ("network", 1))
def one_batch_norm_twice(m, x):
    norm = m.batch_norm
    tensors = norm.running_mean, norm.running_var, norm.weight, norm.bias
    first = m.b(F.batch_norm(m.a(x), *tensors, norm.training))
    return first, m.c(F.batch_norm(2 * x, *tensors, norm.training))


@case("sb", ("network", 2))
def masked_sum(m, x, hidden):
    return m.b((torch.tanh(m.a(x)) * (~hidden).unsqueeze(-1)).sum(1))


@case("sf", ("network", 1), ("mlp", 1))
def masked_mean(m, x, mask):
    return m.b((m.a(x) * mask[..., None]).sum(-2) / mask.sum(-1, keepdim=True))


@case("sv", ("network", 2))
def mean_beside_a_vector(m, x, own):
    return m.joint(torch.cat([m.a(x).mean(dim=1), own], -1))


@case("sb", ("network", 4))
def multi_head(m, x, hidden):
    later = torch.ones(STEPS, STEPS, dtype=torch.bool, device=x.device).triu(1)
    y, _ = m.attention(x, x, x, key_padding_mask=hidden, attn_mask=later)
    return m.norm(x + y)


@case("vs", ("network", 4))
def one_query(m, own, others):
    return m.attention(own[:, None], others, others, need_weights=False)[0]


@case("s")
def attention_whose_weights_are_used(m, x):
    return m.attention(x, x, x)


@case("sb", ("network", 12))
def encoder_layers(m, x, hidden):
    return m.pre_norm(m.encoder(x, src_key_padding_mask=hidden))


def heads_of(m, x):
    rows, entities, _ = x.shape
    return [layer(x).view(rows, entities, HEADS, -1).transpose(1, 2) for layer in (m.a, m.b, m.c)]


@case("sb", ("network", 4))
def scaled_dot_product(m, x, hidden):
    sees = ~hidden[:, None, None] & ~hidden[:, None, :, None]  # so some queries see nothing
    y = F.scaled_dot_product_attention(*heads_of(m, x), attn_mask=sees)
    return m.d(y.transpose(1, 2).contiguous().view(x.shape))


@case("s", ("network", 3))
def causal_without_heads(m, x):
    return F.scaled_dot_product_attention(m.a(x), m.b(x), m.c(x), is_causal=True, scale=0.5)


@case("sb", ("network", 4))
def written_out(m, x, hidden):
    query, key, value = heads_of(m, x)
    scores = (query @ key.transpose(-2, -1) / 2).masked_fill(~hidden[:, None, None], -1e9)
    return m.d((F.softmax(scores, dim=-1) @ value).permute(0, 2, 1, 3).flatten(2))


@case("s", ("mlp", 1), ("mlp", 1), ("mlp", 1))
def softmax_over_the_queries(m, x):
    return (m.a(x) @ m.b(x).mT).softmax(1) @ m.c(x)


@case("sb", ("mlp", 1), ("mlp", 1), ("mlp", 1))
def a_mask_for_each_head(m, x, hidden):
    mask = torch.zeros_like(x[..., :HEADS].mT).masked_fill(hidden[:, None], -inf)
    mask = mask + torch.arange(HEADS * STEPS, device=x.device).view(HEADS, STEPS).sin()
    y = F.scaled_dot_product_attention(*heads_of(m, x), attn_mask=mask[:, :, None])
    return y.transpose(1, 2).flatten(2)


@case("i", ("conv2d", 2))
def residual_convolutions(m, x):
    x = F.elu(m.conv(x))
    return (x + m.same(x)).flatten(1), x


@case("i", ("conv2d", 1))
def dilated_convolution(m, x):
    return F.relu(m.same(m.dilated(x)))


@case("sv", ("mlp", 1), ("gru", 1), ("mlp", 1))
def time_loop(m, x, h):
    outputs = []
    for t in range(STEPS):
        h = m.gru(F.relu(m.a(x[:, t])), h)
        outputs.append(m.b(h))
    return torch.stack(outputs, 1), h


@case("svf", ("gru", 1))
def masked_state(m, x, h, masks):
    outputs = []
    for t, step in enumerate(x.unbind(1)):
        h = m.gru(step, h * masks[:, t, None])
        outputs.append(h)
    return torch.stack(outputs)


@case("svb", ("network", 1), ("lstm", 1), ("gru", 1), ("network", 1))
def two_cells_and_a_skip(m, x, context, done):
    state, outputs = torch.zeros_like(context), []
    h = c = context
    for t in range(1, STEPS):
        seen = m.joint(torch.cat([x[:, t], context], 1))
        h, c = m.lstm(seen, (h * ~done[:, t, None], c * ~done[:, t, None]))
        state = m.gru(h, state)
        outputs.append(m.a(m.norm(state + seen)))
    return torch.stack(outputs, 1), c


@case("v", *[("gru", 1), ("mlp", 1)] * 2)
def fed_by_its_own_output(m, x):
    h = torch.zeros_like(x)
    for _ in range(2):
        h = m.gru(x, h)
        x = m.a(h)
    return x
