"""Who shares what, and the layout that products like: agents first, weights as [A, in, out]."""

from enum import StrEnum

from torch import Tensor

from benchmarks.networks import Tensors


class Sharing(StrEnum):
    OWN = "own"
    SHARED = "shared"
    CENTRALIZED = "centralized"
    BOTH = "both"

    @property
    def shared(self) -> bool:
        return self in (Sharing.SHARED, Sharing.BOTH)

    @property
    def centralized(self) -> bool:
        return self in (Sharing.CENTRALIZED, Sharing.BOTH)

    @property
    def options(self) -> dict[str, bool]:
        """As marlx's and torchrl's modules take them."""
        return {"centralized": self.centralized, "share_params": self.shared}

    def sets(self, agents: int) -> int:
        return 1 if self.shared else agents

    def distinct(self, agents: int) -> int:
        """How many of the agents' outputs differ."""
        return 1 if self is Sharing.BOTH else agents

    def width(self, agents: int, inputs: int) -> int:
        """The inputs of one network."""
        return agents * inputs if self.centralized else inputs

    def seen(self, x: Tensor) -> Tensor:
        """[..., A, I] as it is, or centralized [..., 1, A*I]."""
        return x.flatten(-2).unsqueeze(-2) if self.centralized else x


def agents_first(tensor: Tensor) -> Tensors:
    """[R, A, F] -> [A, R, F], and [R, T, A, F] -> [A, T, R, F]."""
    return [tensor.transpose(0, -2)]


def right_factors(weights: Tensors) -> Tensors:
    """Weights [A, O, I] -> [A, I, O], and biases [A, O] -> [A, 1, O]."""
    return [weight.mT if weight.ndim == 3 else weight[:, None] for weight in weights]


def side_by_side(weights: Tensors) -> Tensors:
    """For one plain product: weights [A, O, I] -> [I, A*O], and biases [A, O] -> [1, A*O]."""
    return [factor[0] for factor in right_factors([w.flatten(0, 1)[None] for w in weights])]


def unstacked(weights: Tensors) -> Tensors:
    """torchrl and BenchMARL store shared weights without the axis of sets."""
    return [weight[0] for weight in weights]
