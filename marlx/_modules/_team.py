"""What every module with a weight set per agent offers."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from marlx._modules._arguments import integer
from marlx._modules._named import named_tensors


class TeamModule(nn.Module):
    """A module whose parameters and buffers each hold one entry per weight set, on axis 0."""

    n_agents: int
    _stacks_own_tensors = True  # False where they belong to children that are teams themselves

    @property
    def weight_sets(self) -> tuple[int, ...]:
        """The weight set of each agent."""
        return tuple(range(self.n_agents))

    @property
    def n_sets(self) -> int:
        """The number of weight sets."""
        return max(self.weight_sets) + 1

    def agent(self, i: int) -> nn.Module:
        """Returns an ordinary torch module that holds a copy of agent ``i``'s weights."""
        return self._copy_agent(self._agent_index(i))

    def load_agent(self, i: int, module: nn.Module) -> None:
        """Copies the weights of ``module``, which is built like ``agent(i)``, into agent ``i``.

        Agents that share its weight set change with it. After an error nothing has changed.
        """
        i = self._agent_index(i)
        before = self._copy_agent(i)
        tensors = _matching_tensors(self._built_like_agent(module), before)
        try:
            self._write_agent(i, tensors)
        except ValueError:  # from a layer that cannot be written, perhaps not the first
            self._write_agent(i, named_tensors(before))
            raise

    def _copy_agent(self, i: int) -> nn.Module:
        raise NotImplementedError

    def _built_like_agent(self, module: nn.Module) -> nn.Module:
        """For a class whose ``load_agent`` also takes another kind of module."""
        return module

    def _write_agent(self, i: int, tensors: Mapping[str, Tensor]) -> None:
        """Stores ``tensors``, which have the names and shapes of those of ``agent(i)``."""
        raise NotImplementedError

    def _by_set(self, tensor: Tensor) -> Tensor:
        """Views one of this module's tensors, or one shaped like it, as ``[S, ...]``."""
        return tensor

    def _belongs_to_agents(self, name: str) -> bool:
        """False for a parameter that does not have one entry for each of ``weight_sets``."""
        return True

    def _agent_index(self, i: int) -> int:
        i = integer("i", i)
        if not -self.n_agents <= i < self.n_agents:
            raise IndexError(f"i: expected one of {self.n_agents} agents, counted from 0, got {i}")
        return i % self.n_agents


class SharedOrOwn(TeamModule):
    """Stores as torchrl does: a set per agent, or one shared set without the axis of sets."""

    share_params: bool

    @property
    def weight_sets(self) -> tuple[int, ...]:
        return (0,) * self.n_agents if self.share_params else tuple(range(self.n_agents))

    def _by_set(self, tensor: Tensor) -> Tensor:
        return tensor.unsqueeze(0) if self.share_params else tensor

    def _entries(self) -> Sequence[int | None]:
        """Where each weight set lies on axis 0; None for the shared one."""
        return [None] if self.share_params else range(self.n_agents)


def _matching_tensors(module: nn.Module, expected: nn.Module) -> dict[str, Tensor]:
    if not isinstance(module, nn.Module):
        raise TypeError(f"module: expected a torch.nn.Module, got {type(module).__name__}")
    layers, given_layers = (
        dict(root.named_modules(remove_duplicate=False)) for root in (expected, module)
    )
    for path in layers | given_layers:
        kind, given_kind = type(layers.get(path)), type(given_layers.get(path))
        # Names are compared because parametrized layers each have a class of their own.
        related = issubclass(kind, given_kind) or issubclass(given_kind, kind)
        if not related and kind.__name__ != given_kind.__name__:
            wanted, got = (k.__name__.replace("NoneType", "no layer") for k in (kind, given_kind))
            raise ValueError(f"module{path and '.'}{path}: expected {wanted}, got {got}")
    tensors, given = named_tensors(expected), named_tensors(module)
    for name in tensors | given:
        wanted, got = (
            f"shape {list(side[name].shape)}" if name in side else "no such tensor"
            for side in (tensors, given)
        )
        if wanted != got:
            raise ValueError(f"module.{name}: expected {wanted}, got {got}")
    return {name: given[name].detach().to(tensor) for name, tensor in tensors.items()}
