"""Lets torch reach the tensors of a ``TensorDictParams`` by their dotted names.

``torch.export`` and ``functional_call`` swap ``params.0.weight`` by attribute access. For ``0``
tensordict then builds a throwaway module, so the swap is lost, or raises if the params are locked.
"""

from typing import Any

from torch import Tensor, nn


def expose_branches(params: Any) -> None:
    for name, value in params.items():
        if not isinstance(value, Tensor) and not hasattr(type(params), name):
            params._modules.pop(name, None)  # unpickling makes it a child, which breaks loading
            vars(params)[name] = _Branch(params, (name,))


class _Branch(nn.Module):
    """Reads and writes one nested tensordict of whichever tensors ``params`` holds at the time."""

    def __init__(self, params: Any, path: tuple[str, ...]) -> None:
        super().__init__()
        vars(self).update(_params=params, _path=path)

    def __getattr__(self, name: str) -> Any:
        value = None if name.startswith("__") else self._params.get((*self._path, name), None)
        if value is None:
            raise AttributeError(name)
        return value if isinstance(value, Tensor) else _Branch(self._params, (*self._path, name))

    def __setattr__(self, name: str, value: Any) -> None:
        self._params.get(self._path)._tensordict[name] = value
