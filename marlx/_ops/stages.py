"""The stages that networks are made of. Each takes one row of one agent to another.

`T` is whatever stands for a tensor in a front end: a tensor, its position in a list, or a node of a
graph. A stage's fields are its tensors, then its whole numbers, then its other numbers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from marlx._ops.activations import Activation


class LinearStage[T](NamedTuple):
    weight: T  # [S, O, I]
    bias: T | None  # [S, O], like all vectors
    width: int = 0  # O, or 0 if the front end has checked the next stage's


class ConvolutionStage[T](NamedTuple):
    weight: T  # [S, O, C, kernel_height, kernel_width]
    bias: T | None
    kernel_height: int
    stride_down: int
    padding_down: int
    kernel_width: int
    stride_across: int
    padding_across: int


class DropoutStage(NamedTuple):
    probability: float  # 0 outside training, and below 1


class NormStage[T](NamedTuple):
    """LayerNorm over the last axis if it `centers`, and otherwise RMSNorm."""

    weight: T | None
    bias: T | None
    width: int  # 0 if the front end has checked it
    centers: bool
    eps: float  # negative for RMSNorm's default, which depends on the dtype


class BatchNormStage[T](NamedTuple):
    """With the statistics of the batch if it `is_training`. The given ones are then updated."""

    weight: T | None
    bias: T | None
    mean: T
    variance: T
    is_training: bool
    eps: float
    momentum: float = 0.0


class AddStage(NamedTuple):
    """Of two values of one shape."""


class MultiplyStage(NamedTuple):
    """Of two values of one shape, or by a mask that has one feature and needs no gradient."""


class ConcatStage(NamedTuple):
    """Along the features."""


class SliceStage(NamedTuple):
    """One of some equal parts of the features."""

    part: int
    parts: int


class PoolStage(NamedTuple):
    """The sum or the mean over the entities."""

    averages: bool


class AttentionStage(NamedTuple):
    """Of queries, keys, values and perhaps a mask, which has a feature for each key."""

    heads: int
    mask_replaces: bool  # the scores where it is not zero; otherwise it is added to them
    may_see_nothing: bool  # then a query whose scores are all -inf gets zeros, and not NaN
    scale: float
    dropout: float


type Stage[T] = (
    LinearStage[T]
    | ConvolutionStage[T]
    | Activation
    | DropoutStage
    | NormStage[T]
    | BatchNormStage[T]
    | AddStage
    | MultiplyStage
    | ConcatStage
    | SliceStage
    | PoolStage
    | AttentionStage
)


class Fields(NamedTuple):
    """A kind of stage's number in csrc/core/network.h, and how many fields the kernel reads."""

    code: int
    tensors: int
    integers: int
    reals: int


FIELDS: dict[Any, Fields] = {
    LinearStage: Fields(1, 2, 0, 0),
    ConvolutionStage: Fields(2, 2, 6, 0),
    Activation: Fields(3, 0, 1, 1),
    DropoutStage: Fields(4, 0, 0, 1),
    NormStage: Fields(5, 2, 2, 1),
    BatchNormStage: Fields(6, 4, 1, 1),
    AddStage: Fields(7, 0, 0, 0),
    MultiplyStage: Fields(8, 0, 0, 0),
    ConcatStage: Fields(9, 0, 0, 0),
    SliceStage: Fields(10, 0, 2, 0),
    PoolStage: Fields(11, 0, 1, 0),
    AttentionStage: Fields(12, 0, 3, 2),
}


def tensors_of[T](stage: Stage[T]) -> list[T]:
    fields: Any = stage
    return [tensor for tensor in fields[: FIELDS[type(stage)].tensors] if tensor is not None]


def with_tensors[T, U](stage: Stage[T], convert: Callable[[T], U]) -> Stage[U]:
    """The same stage, with `convert(t)` for each tensor `t` that it has."""
    fields: Any = stage
    count = FIELDS[type(stage)].tensors
    if count == 0:
        return fields
    tensors = [None if tensor is None else convert(tensor) for tensor in fields[:count]]
    return type(fields)(*tensors, *fields[count:])


def has_product(stage: Stage[Any]) -> bool:
    return isinstance(stage, LinearStage | ConvolutionStage)


def dropout_of(stage: Stage[Any]) -> float:
    if isinstance(stage, DropoutStage):
        return stage.probability
    return stage.dropout if isinstance(stage, AttentionStage) else 0.0
