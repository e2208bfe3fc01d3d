"""The description of a network, and the only rules for what one kernel call can compute.

Sequences of modules, members' graphs and the compile backend all describe their layers as stages.
A plain chain of layers suits the MLP kernel, on any device. Other networks suit the CPU's network
kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from marlx._ops.activations import IDENTITY, Activation, activation_named
from marlx._ops.extension import native
from marlx._ops.stages import (
    AddStage,
    AttentionStage,
    BatchNormStage,
    ConvolutionStage,
    DropoutStage,
    LinearStage,
    MultiplyStage,
    NormStage,
    PoolStage,
    SliceStage,
    Stage,
    has_product,
    tensors_of,
    with_tensors,
)

MAX_LAYERS: int = native.MAX_LAYERS
MAX_SOURCES: int = native.MAX_SOURCES
MAX_PORTS: int = native.MAX_PORTS  # inputs, and outputs
MAX_STAGES: int = native.MAX_STAGES  # with the inputs
# With more, torch's own attention and sums are as quick.
MAX_ENTITIES = 64

# What a row of data is: [features], [entities, features] or [channels, height, width].
ROWS, ENTITIES, IMAGES = 0, 1, 2


class Layer[T](NamedTuple):
    """The MLP kernel's unit: a linear map, LayerNorm unless `norm_eps` is None, the activation."""

    weight: T  # [S, O, I]
    bias: T | None = None  # [S, O], like the norm's parameters
    activation: Activation = IDENTITY
    norm_eps: float | None = None
    norm_weight: T | None = None
    norm_bias: T | None = None

    @property
    def is_linear(self) -> bool:
        return self.norm_eps is None and self.activation.code == IDENTITY.code

    @property
    def parameters(self) -> tuple[T | None, ...]:
        return self.weight, self.bias, self.norm_weight, self.norm_bias

    def with_parameters[U](self, convert: Callable[[T], U]) -> "Layer[U]":
        """The same layer, with `convert(p)` for each parameter `p` that it has."""
        weight, bias, activation, eps, scale, shift = self
        return Layer(
            convert(weight),
            None if bias is None else convert(bias),
            activation,
            eps,
            None if scale is None else convert(scale),
            None if shift is None else convert(shift),
        )


class LayerChain[T]:
    """The layers of one call of the MLP kernel."""

    layers: list[Layer[T]]

    def __init__(self, first: LinearStage[T]) -> None:
        self.layers = [Layer(first.weight, first.bias)]
        self._width = first.width

    def extend(self, stage: Stage[T]) -> bool:
        """Appends `stage` if the same call can compute it, and says whether it did."""
        last = self.layers[-1]
        if changes_nothing(stage):
            return True
        if isinstance(stage, LinearStage) and len(self.layers) < MAX_LAYERS:
            self.layers.append(Layer(stage.weight, stage.bias))
            self._width = stage.width
        elif isinstance(stage, Activation) and last.activation.code == IDENTITY.code:
            self.layers[-1] = Layer(last.weight, last.bias, stage, *last[3:])
        elif isinstance(stage, NormStage) and stage.centers and last.is_linear:
            if stage.width != self._width:
                return False
            self.layers[-1] = Layer(*last[:3], stage.eps, stage.weight, stage.bias)
        else:
            return False
        return True

    def add_bias(self, bias: T) -> bool:
        last = self.layers[-1]
        if not last.is_linear or last.bias is not None:
            return False
        self.layers[-1] = Layer(last.weight, bias)
        return True


def changes_nothing(stage: Stage[Any]) -> bool:
    if isinstance(stage, DropoutStage):
        return stage.probability == 0
    return isinstance(stage, Activation) and stage.code == IDENTITY.code


class Operation[T](NamedTuple):
    stage: Stage[T]
    sources: tuple[int, ...]  # values, which count through the inputs and then the operations


class Network[T](NamedTuple):
    inputs: int
    operations: Sequence[Operation[T]]
    outputs: Sequence[int]  # values that are not inputs

    @property
    def layout(self) -> int:
        return layout_of(self.stages)

    @property
    def stages(self) -> list[Stage[T]]:
        return [operation.stage for operation in self.operations]

    def chain_at(self, start: int) -> tuple[LayerChain[T] | None, int]:
        """The longest chain from that operation whose inner values have no other use; its end."""
        first = self.operations[start].stage
        if not isinstance(first, LinearStage):
            return None, start + 1
        uses = [*self.outputs, *(s for operation in self.operations for s in operation.sources)]
        chain, stop = LayerChain(first), start + 1
        for stage, sources in self.operations[stop:]:
            value = self.inputs + stop - 1
            if sources != (value,) or uses.count(value) > 1 or not chain.extend(stage):
                break
            stop += 1
        return chain, stop

    def as_layers(self) -> list[Layer[T]] | None:
        """None unless it is one plain chain."""
        chain, stop = self.chain_at(0)
        is_whole = stop == len(self.operations) and self.inputs == len(self.outputs) == 1
        return chain.layers if chain is not None and is_whole else None

    def numbered(self) -> tuple["Network[int]", list[T]]:
        """With positions in a list of its tensors, of which a product's weight is the first."""
        tensors: list[Any] = []  # torch 2.11 cannot compile a body that names T

        def position(tensor: Any) -> int:
            tensors.append(tensor)
            return len(tensors) - 1

        first = [has_product(stage) for stage in self.stages].index(True)
        product = with_tensors(self.operations[first].stage, position)
        operations = [
            Operation(product if index == first else with_tensors(stage, position), sources)
            for index, (stage, sources) in enumerate(self.operations)
        ]
        return Network(self.inputs, operations, self.outputs), tensors

    def with_tensors[U](self: "Network[int]", tensors: Sequence[U]) -> "Network[U]":
        """The reverse of `numbered`."""
        operations = [
            Operation(with_tensors(stage, tensors.__getitem__), sources)
            for stage, sources in self.operations
        ]
        return Network(self.inputs, operations, self.outputs)

    def parameters(self) -> list[T]:
        return [tensor for stage, _ in self.operations for tensor in tensors_of(stage)]


def lone(stage: Stage[Any], inputs: int = 1) -> Network[Any]:
    return Network(inputs, [Operation(stage, tuple(range(inputs)))], (inputs,))


def joined[T](
    inputs: int, parts: Sequence[tuple[Network[T], Sequence[int]]], outputs: Sequence[int]
) -> Network[T]:
    """One network from parts that have one output each, and come with their sources.

    Those and `outputs` count through the inputs and then the parts.
    """
    operations: list[Operation[T]] = []
    results = list(range(inputs))
    for part, sources in parts:
        values = [results[source] for source in sources]
        for stage, local in part.operations:
            if changes_nothing(stage):
                values.append(values[local[0]])
            else:
                values.append(inputs + len(operations))
                operations.append(Operation(stage, tuple([values[i] for i in local])))
        results.append(values[part.outputs[0]])
    for output in outputs:
        if results[output] < inputs:  # an input cannot be an output too
            operations.append(Operation(IDENTITY, (results[output],)))
            results[output] = inputs + len(operations) - 1
    return Network(inputs, operations, [results[output] for output in outputs])


def in_sequence[T](parts: Sequence[Network[T]]) -> Network[T]:
    return joined(1, [(part, (index,)) for index, part in enumerate(parts)], (len(parts),))


# torch's glu over the last axis.
GLU: Network[Any] = Network(
    1,
    [
        Operation(SliceStage(0, 2), (0,)),
        Operation(SliceStage(1, 2), (0,)),
        Operation(activation_named("sigmoid"), (2,)),
        Operation(MultiplyStage(), (1, 3)),
    ],
    (4,),
)


def layout_of(stages: Sequence[Stage[Any]]) -> int:
    if any(isinstance(stage, ConvolutionStage) for stage in stages):
        return IMAGES
    mixes = any(isinstance(stage, PoolStage | AttentionStage) for stage in stages)
    return ENTITIES if mixes else ROWS


def fit_one_call(stages: Sequence[Stage[Any]], inputs: int = 1, outputs: int = 1) -> bool:
    """Whether a network may have all these stages. To be worth a call, it also needs a product."""
    if inputs + len(stages) > MAX_STAGES or max(inputs, outputs) > MAX_PORTS:
        return False
    layout = layout_of(stages)
    if layout == IMAGES:
        on_pixels = ConvolutionStage | Activation | AddStage
        return inputs == 1 and all(isinstance(s, on_pixels) or changes_nothing(s) for s in stages)
    return layout == ROWS or not any(isinstance(stage, BatchNormStage) for stage in stages)


def needs_whole_batch(stage: Stage[Any]) -> bool:
    """Then its source must be an input of the call."""
    return isinstance(stage, BatchNormStage) and stage.is_training


def why_unfused(layer: Network[Any] | None, name: str) -> str:
    """In words for users, why a layer of the class `name` is in no kernel call."""
    if layer is None:
        return f"the kernels have no {name} like this one"
    if all(changes_nothing(stage) for stage in layer.stages):
        return "it changes nothing"
    return f"{name} is fused only in a run of layers that has a Linear, or after a Conv2d"
