"""The networks that people train, in plain torch, each for one member of a given width."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FEATURES, ACTIONS = 48, 8
ENTITIES, HEADS = 8, 4
CHUNK_STEPS, EPISODE_STEPS = 10, 25
ATARI_IMAGE, MELTINGPOT_IMAGE = (4, 84, 84), (3, 88, 88)
UNROLL_STEPS = 8
DROPOUT = 0.01


def mlp(width: int) -> nn.Module:
    hidden = [layer for n in (FEATURES, width) for layer in (nn.Linear(n, width), nn.Tanh())]
    return nn.Sequential(*hidden, nn.Linear(width, ACTIONS))


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(FEATURES, width), nn.Linear(width, width)
        self.head = nn.Linear(width, ACTIONS)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(torch.tanh(self.second(torch.tanh(self.first(x)))))


def mappo(width: int) -> nn.Module:
    hidden = [(nn.Linear(n, width), nn.ReLU(), nn.LayerNorm(width)) for n in (FEATURES, width)]
    return nn.Sequential(nn.LayerNorm(FEATURES), *hidden[0], *hidden[1], nn.Linear(width, ACTIONS))


class MappoEncoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.input_norm = nn.LayerNorm(FEATURES)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(n, width), nn.ReLU(), nn.LayerNorm(width))
            for n in (FEATURES, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.input_norm(x)
        for layer in self.layers:
            x = layer(x)
        return x


class Mappo(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.encoder, self.head = MappoEncoder(width), nn.Linear(width, ACTIONS)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(x))


class RecurrentMappo(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.encoder, self.gru = MappoEncoder(width), nn.GRU(width, width)
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, ACTIONS)

    def forward(self, x: Tensor, state: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        """x [T*N, F], state [N, H], and masks [T*N, 1] that are 0 where an episode starts."""
        chunks = state.shape[0]
        x, masks = self.encoder(x).unflatten(0, (-1, chunks)), masks.unflatten(0, (-1, chunks))
        steps, cuts = x.shape[0], []
        if steps > 1:  # The host reads the masks, to call the GRU once between two resets.
            cuts = ((masks[1:, :, 0] == 0).any(-1).nonzero()[:, 0] + 1).tolist()
        state, pieces = state.unsqueeze(0), []
        for start, stop in pairwise([0, *cuts, steps]):
            piece, state = self.gru(x[start:stop], state * masks[start])
            pieces.append(piece)
        return self.head(self.norm(torch.cat(pieces).flatten(0, 1))), state.squeeze(0)


class MappoWithCell(nn.Module):
    """RecurrentMappo, with a loop over the steps."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.encoder, self.cell = MappoEncoder(width), nn.GRUCell(width, width)
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, ACTIONS)

    def forward(self, x: Tensor, state: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        chunks, outputs = state.shape[0], []
        x, masks = self.encoder(x).unflatten(0, (-1, chunks)), masks.unflatten(0, (-1, chunks))
        for step in range(x.shape[0]):
            state = self.cell(x[step], state * masks[step])
            outputs.append(state)
        return self.head(self.norm(torch.stack(outputs).flatten(0, 1))), state


class Epymarl(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.encoder = nn.Linear(FEATURES, width)
        self.cell, self.head = nn.GRUCell(width, width), nn.Linear(width, ACTIONS)

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """x [N, T, F] and state [N, H]."""
        values = []
        for step in range(x.shape[1]):
            state = self.cell(F.relu(self.encoder(x[:, step])), state)
            values.append(self.head(state))
        return torch.stack(values, 1), state


def dropout_critic(width: int, activation: Callable[[], nn.Module]) -> nn.Module:
    hidden = [
        (nn.Linear(n, width), nn.Dropout(DROPOUT), nn.LayerNorm(width), activation())
        for n in (FEATURES, width)
    ]
    return nn.Sequential(*hidden[0], *hidden[1], nn.Linear(width, 1))


class DropoutCritic(nn.Module):
    def __init__(self, width: int, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.first, self.first_norm = nn.Linear(FEATURES, width), nn.LayerNorm(width)
        self.second, self.second_norm = nn.Linear(width, width), nn.LayerNorm(width)
        self.dropout, self.activation = nn.Dropout(DROPOUT), activation
        self.head = nn.Linear(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.activation(self.first_norm(self.dropout(self.first(x))))
        x = self.activation(self.second_norm(self.dropout(self.second(x))))
        return self.head(x)


class Residual(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.branch = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


def simba(width: int) -> nn.Module:
    blocks = [
        Residual(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        )
        for _ in range(2)
    ]
    return nn.Sequential(
        nn.Linear(FEATURES, width), *blocks, nn.LayerNorm(width), nn.Linear(width, 1)
    )


class SimbaBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.relu(self.up(self.norm(x))))


class Simba(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed = nn.Linear(FEATURES, width)
        self.blocks = nn.ModuleList(SimbaBlock(width) for _ in range(2))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed(x)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def bro(width: int) -> nn.Module:
    def normed(inputs: int) -> tuple[nn.Module, nn.Module]:
        return nn.Linear(inputs, width), nn.LayerNorm(width)

    blocks = [Residual(*normed(width), nn.ReLU(), *normed(width)) for _ in range(2)]
    return nn.Sequential(*normed(FEATURES), nn.ReLU(), *blocks, nn.Linear(width, 1))


class BroBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.first_norm = nn.Linear(width, width), nn.LayerNorm(width)
        self.second, self.second_norm = nn.Linear(width, width), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second_norm(self.second(F.relu(self.first_norm(self.first(x)))))


class Bro(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed, self.norm = nn.Linear(FEATURES, width), nn.LayerNorm(width)
        self.blocks = nn.ModuleList(BroBlock(width) for _ in range(2))
        self.head = nn.Linear(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.norm(self.embed(x)))
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def crossq(width: int) -> nn.Module:
    hidden = [(nn.BatchNorm1d(n), nn.Linear(n, width), nn.ReLU()) for n in (FEATURES, width)]
    return nn.Sequential(*hidden[0], *hidden[1], nn.BatchNorm1d(width), nn.Linear(width, 1))


class CrossQ(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first_norm, self.first = nn.BatchNorm1d(FEATURES), nn.Linear(FEATURES, width)
        self.second_norm, self.second = nn.BatchNorm1d(width), nn.Linear(width, width)
        self.head_norm, self.head = nn.BatchNorm1d(width), nn.Linear(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.first(self.first_norm(x)))
        x = F.relu(self.second(self.second_norm(x)))
        return self.head(self.head_norm(x))


# RMSNorm's default depends on the dtype, so the float64 reference would be another function.
RMS_EPSILON = 1e-6


class SwiGLU(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(width, width, bias=False) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


def sable(width: int) -> nn.Module:
    embed = nn.RMSNorm(FEATURES, RMS_EPSILON), nn.Linear(FEATURES, width), nn.SiLU()
    head = nn.RMSNorm(width, RMS_EPSILON), nn.Linear(width, ACTIONS)
    return nn.Sequential(*embed, Residual(SwiGLU(width)), *head)


class Sable(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.input_norm, self.embed = nn.RMSNorm(FEATURES, RMS_EPSILON), nn.Linear(FEATURES, width)
        self.gate, self.up, self.down = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.norm, self.head = nn.RMSNorm(width, RMS_EPSILON), nn.Linear(width, ACTIONS)

    def forward(self, x: Tensor) -> Tensor:
        x = F.silu(self.embed(self.input_norm(x)))
        return self.head(self.norm(x + self.down(F.silu(self.gate(x)) * self.up(x))))


def transformer(width: int) -> nn.Module:
    layer = nn.TransformerEncoderLayer(width, HEADS, width, dropout=0, batch_first=True)
    return nn.Sequential(nn.Linear(FEATURES, width), layer, nn.Linear(width, ACTIONS))


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(FEATURES, width), nn.Linear(width, ACTIONS)
        self.query, self.value, self.mix = (nn.Linear(width, width) for _ in range(3))
        # Softmax cancels a bias of the keys, whose gradient would be rounding noise alone.
        self.key = nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, width), nn.Linear(width, width)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        """x [N, entities, F]."""
        x = self.embed(x)
        rows, entities, width = x.shape
        query, key, value = (
            projection(x).view(rows, entities, HEADS, -1).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        weights = F.softmax(query @ key.transpose(-2, -1) / (width // HEADS) ** 0.5, dim=-1)
        attended = (weights @ value).transpose(1, 2).reshape(rows, entities, width)
        x = self.attention_norm(x + self.mix(attended))
        return self.head(self.mlp_norm(x + self.down(F.relu(self.up(x)))))


def _two_layers(inputs: int, width: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))


class DeepSets(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.per_entity = _two_layers(FEATURES, width, width)
        self.pooled = _two_layers(width, width, ACTIONS)

    def forward(self, x: Tensor) -> Tensor:
        """x [N, entities, F]."""
        return self.pooled(self.per_entity(x).mean(-2))


class Qmix(nn.Module):
    def __init__(self, width: int, hyper_width: int = 64) -> None:
        super().__init__()
        self.first_weight = _two_layers(FEATURES, hyper_width, ENTITIES * width)
        self.second_weight = _two_layers(FEATURES, hyper_width, width)
        self.first_bias = nn.Linear(FEATURES, width)
        self.second_bias = _two_layers(FEATURES, width, 1)

    def forward(self, state: Tensor, values: Tensor) -> Tensor:
        """state [N, F] and the agents' values [N, entities]."""
        first = self.first_weight(state).abs().view(state.shape[0], ENTITIES, -1)
        hidden = F.elu(torch.bmm(values.unsqueeze(1), first) + self.first_bias(state).unsqueeze(1))
        second = self.second_weight(state).abs().unsqueeze(2)
        return torch.bmm(hidden, second).squeeze(2) + self.second_bias(state)


def _atari_convolutions() -> list[nn.Module]:
    """They leave 64 x 7 x 7 values."""
    return [nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)]


def atari(width: int) -> nn.Module:
    layers = [layer for convolution in _atari_convolutions() for layer in (convolution, nn.ReLU())]
    return nn.Sequential(*layers, nn.Flatten(), *_two_layers(64 * 7 * 7, width, ACTIONS).children())


class Atari(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(_atari_convolutions())
        self.hidden, self.head = nn.Linear(64 * 7 * 7, width), nn.Linear(width, ACTIONS)

    def forward(self, images: Tensor) -> Tensor:
        for convolution in self.convolutions:
            images = F.relu(convolution(images))
        return self.head(F.relu(self.hidden(images.flatten(1))))


class MeltingPot(nn.Module):
    def __init__(self, width: int, memory: int = 128) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 16, 8, 8), nn.Conv2d(16, 32, 4)
        self.mlp = _two_layers(32 * 8 * 8, width, width)
        self.lstm, self.head = nn.LSTM(width, memory, batch_first=True), nn.Linear(memory, ACTIONS)

    def forward(self, images: Tensor) -> Tensor:
        """images [N, T, C, H, W]."""
        x = F.relu(self.second(F.relu(self.first(images.flatten(0, 1)))))
        x = F.relu(self.mlp(x.flatten(1)))
        x, _ = self.lstm(x.unflatten(0, images.shape[:2]))
        return self.head(x)


Inputs = Callable[[int, int], list[Tensor]]  # One member's arguments, for the rows and the width.


def _normal(*shapes: tuple[int, ...]) -> Inputs:
    return lambda rows, width: [torch.randn(rows, *shape) for shape in shapes]


def _chunks(steps: int, chunks: int, width: int) -> list[Tensor]:
    """Episodes that follow each other, cut into chunks and laid out with time first."""
    masks = torch.arange(chunks * steps).view(chunks, steps) % EPISODE_STEPS != 0
    x, state = torch.randn(steps * chunks, FEATURES), torch.randn(chunks, width)
    return [x, state, masks.T.reshape(-1, 1).float()]


def _episodes(steps: int, rows: int, width: int) -> list[Tensor]:
    return [torch.randn(rows, steps, FEATURES), torch.randn(rows, width)]


_vectors, _entities = _normal((FEATURES,)), _normal((ENTITIES, FEATURES))


class Member(NamedTuple):
    """With its typical sizes."""

    build: Callable[[int], nn.Module]  # A class with its own `forward`.
    build_otherwise: Callable[[int], nn.Module] | None  # A Sequential, where one can say it.
    width: int
    members: int
    rows: int  # In training. For a recurrent network, the number of sequences.
    inputs: Inputs = _vectors
    acting_inputs: Inputs | None = None  # None where acting is not timed.
    in_dim: int = -2
    smooth: bool = False  # Whether the gradients are continuous in the weights.
    suits_vmap: bool = True  # torch's recurrent layers and cells do not.


def _critic(
    activation: Callable[[Tensor], Tensor], module: type[nn.Module], **sizes: Any
) -> Member:
    sequential = partial(dropout_critic, activation=module)
    return Member(partial(DropoutCritic, activation=activation), sequential, **sizes)


MEMBERS = {
    "mlp": Member(MLP, mlp, 128, 3, 600, acting_inputs=_vectors, smooth=True),
    "mappo": Member(Mappo, mappo, 64, 3, 1600, acting_inputs=_vectors),
    "mappo-gru": Member(
        *(RecurrentMappo, MappoWithCell, 64, 3, 160),
        *(partial(_chunks, CHUNK_STEPS), partial(_chunks, 1)),
        suits_vmap=False,
    ),
    "epymarl": Member(
        *(Epymarl, None, 64, 3, 32, partial(_episodes, EPISODE_STEPS), partial(_episodes, 1)),
        suits_vmap=False,
    ),
    "droq": _critic(F.relu, nn.ReLU, width=256, members=2, rows=256),
    "tdmpc2": _critic(F.mish, nn.Mish, width=512, members=5, rows=256, smooth=True),
    "simba": Member(Simba, simba, 128, 2, 256, acting_inputs=_vectors),
    "bro": Member(Bro, bro, 256, 2, 128, acting_inputs=_vectors),
    "crossq": Member(CrossQ, crossq, 512, 2, 512),
    "sable": Member(Sable, sable, 128, 3, 512, smooth=True),
    "attention": Member(Attention, transformer, 64, 3, 128, _entities),
    "deepsets": Member(DeepSets, None, 128, 3, 128, _entities),
    "qmix": Member(Qmix, None, 32, 2, 32 * EPISODE_STEPS, _normal((FEATURES,), (ENTITIES,))),
    "atari": Member(Atari, atari, 512, 2, 32, _normal(ATARI_IMAGE), in_dim=-4),
    "meltingpot": Member(
        *(MeltingPot, None, 64, 4, 8, _normal((UNROLL_STEPS, *MELTINGPOT_IMAGE))),
        in_dim=-4,
        suits_vmap=False,
    ),
}
