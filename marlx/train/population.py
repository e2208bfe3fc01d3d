"""Several independent teams, one for each seed, as one set of torchrl modules.

A population's data has the seeds on its first batch axis. In a simulator, the first seed has the
first environments, and so on.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torch import nn


class SeedStack(TensorDictModuleBase):
    """Modules of one architecture, each for its own share of the data. Their weights are stacked.

    The kernels take the seeds as one more axis before the agents, so all run in one call.
    """

    template: nn.Module

    def __init__(self, modules: Sequence[Any]) -> None:
        super().__init__()
        self.seeds = len(modules)
        self.in_keys, self.out_keys = modules[0].in_keys, modules[0].out_keys
        self.params = TensorDict.from_modules(*modules, as_module=True)
        vars(self)["template"] = modules[0]  # no child: its own weights are not used

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        inputs = tensordict.select(*self.in_keys, strict=False)
        if inputs.batch_size[0] != self.seeds or inputs.ndim == 1:
            inputs = inputs.reshape(self.seeds, -1)
        outputs: Any = torch.vmap(self._run_one, randomness="different")(self.params, inputs)
        # One seed's NaN would make a distribution or the simulator raise, for all seeds.
        outputs = outputs.apply(lambda y: y.where(y.isfinite(), 1.0))
        return tensordict.update(outputs.reshape(tensordict.batch_size))

    def _run_one(self, params: TensorDictBase, inputs: TensorDictBase) -> TensorDictBase:
        with params.to_module(self.template):
            return self.template(inputs).select(*self.out_keys)


def for_each_seed[Module: nn.Module](make: Callable[[], Module], seeds: int) -> Module:
    """`make()`, in which each network is a `SeedStack` of newly drawn ones if there are several."""
    return make() if seeds == 1 else _stacked([make() for _ in range(seeds)])


def _stacked(modules: list[Any]) -> Any:
    first = modules[0]
    if isinstance(first, TensorDictSequential):
        for index in range(len(first.module)):
            first.module[index] = _stacked([module.module[index] for module in modules])
        return first
    return first if next(first.parameters(), None) is None else SeedStack(modules)


def copy_seed(population: nn.Module, seed: int, single: nn.Module) -> None:
    """Gives the ordinary module `single` the weights of one seed."""
    for path, module in population.named_modules():
        if isinstance(module, SeedStack):
            weights = TensorDict.from_module(single.get_submodule(path))
            weights.data.update_(module.params.data[seed])
