"""The format in which a `Network` reaches the operators and the extension.

The slots are the first input, None, the dropout's keys, the other inputs, and the parameters.
Inputs and outputs are [*B, A, F], or with entities [*B, N, A, F]. An image is flattened to F, and
so is a convolution's weight. The codes are:

    the layout, and for images the fields of `ImageFormat`
    the number of inputs, and of operations
    for each operation: its kind, its number of sources, those, its parameters' positions or -1,
        and its other whole numbers
    the number of outputs, and their values

The constants are the operations' other numbers. csrc/bindings/network.h is the other end.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from marlx._ops.network import IMAGES, MAX_PORTS, Network, Operation
from marlx._ops.slots import Settings
from marlx._ops.stages import FIELDS
from marlx._ops.team import PLAIN

_KEYS_SLOT = 2
DATA_SLOTS = 2 + MAX_PORTS
_KINDS = {fields.code: kind for kind, fields in FIELDS.items()}


class ImageFormat(NamedTuple):
    """The input's size, and whether a flattened image has a channel's pixels together."""

    height: int
    width: int
    input_is_planar: bool
    output_is_planar: bool


class DecodedNetwork(NamedTuple):
    network: Network[int]
    image: ImageFormat | None
    inputs: Sequence[Any]
    keys: Any
    parameters: Sequence[Any]


def encode_settings(network: Network[int]) -> Settings:
    """A network on images still needs `with_image`."""
    codes = [network.layout, network.inputs, len(network.operations)]
    constants: list[float] = []
    for stage, sources in network.operations:
        fields: Any = stage
        code, tensors, integers, reals = FIELDS[type(stage)]
        codes += (code, len(sources), *sources)
        codes += [-1 if position is None else position for position in fields[:tensors]]
        codes += [int(number) for number in fields[tensors : tensors + integers]]
        constants += [float(x) for x in fields[tensors + integers : tensors + integers + reals]]
    return Settings([*codes, len(network.outputs), *network.outputs], constants, PLAIN)


def with_image(settings: Settings, image: ImageFormat) -> Settings:
    height, width, *flags = image
    codes = [IMAGES, height, width, *[1 if flag else 0 for flag in flags], *settings.codes[1:]]
    return Settings(codes, settings.constants, PLAIN)


def encode_tensors(inputs: Sequence[Any], keys: Any, parameters: Sequence[Any]) -> list[Any]:
    return [inputs[0], None, keys, *inputs[1:], *[None] * (MAX_PORTS - len(inputs)), *parameters]


def input_slot(index: int) -> int:
    return 0 if index == 0 else _KEYS_SLOT + index


def decode(tensors: Sequence[Any], settings: Settings) -> DecodedNetwork:
    codes, constants = list(settings.codes), list(settings.constants)

    def take(numbers: list[Any], count: int) -> list[Any]:
        return [numbers.pop(0) for _ in range(count)]

    image = ImageFormat(*take(codes, 4)) if codes.pop(0) == IMAGES else None
    input_count, operations = codes.pop(0), []
    for _ in range(codes.pop(0)):
        kind = _KINDS[codes.pop(0)]
        sources = tuple(take(codes, codes.pop(0)))
        _, parameters, integers, reals = FIELDS[kind]
        positions = [None if position < 0 else position for position in take(codes, parameters)]
        stage = kind(*positions, *take(codes, integers), *take(constants, reals))
        operations.append(Operation(stage, sources))
    inputs = [tensors[input_slot(index)] for index in range(input_count)]
    network = Network(input_count, operations, codes[1:])
    return DecodedNetwork(network, image, inputs, tensors[_KEYS_SLOT], tensors[DATA_SLOTS:])
