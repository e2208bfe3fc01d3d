"""Implementations that are functions of their weights, and so can be compiled or vmapped."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from benchmarks.case import Run, Settings
from benchmarks.networks import Reference, Tensors, TorchNetwork, stacked
from benchmarks.problems.backends import Wrap


@dataclass
class Program:
    """`function(weights, *inputs)`. The weights and inputs are placed, in their own layout."""

    function: Callable[..., Tensor]
    weights: Tensors
    inputs: Tensors
    output_layout: Callable[[Tensor], Tensors] = lambda output: [output]
    weight_layout: Callable[[Tensors], Tensors] = list

    def run(self, reference: Reference, backward: bool, settings: Settings) -> Run:
        function, inputs = self.function, self.inputs
        weights = [weight.requires_grad_() for weight in self.weights]
        network = TorchNetwork(
            lambda: (function(weights, *inputs),), weights, self.output_layout, self.weight_layout
        )
        return network.run(reference, backward, settings)

    def wrapped(self, wrap: Wrap) -> "Program":
        return replace(self, function=wrap(self.function))

    def transposed(self) -> "Program":
        """With each matrix stored the other way round, for which torch picks other kernels."""
        return replace(self, weights=[weight.mT.contiguous().mT for weight in self.weights])


def ensemble(programs: Sequence[Program]) -> Program:
    """One `vmap` over teams of one shape, each with its own weights and inputs."""
    first = programs[0]
    return Program(
        torch.vmap(first.function),
        stacked([program.weights for program in programs]),
        stacked([program.inputs for program in programs]),
        lambda output: stacked([first.output_layout(team) for team in output]),
        lambda weights: stacked([first.weight_layout(team) for team in zip(*weights, strict=True)]),
    )


def ensemble_reference(teams: Sequence[Reference]) -> Reference:
    output, grad_output = stacked([(team.output, team.grad_output) for team in teams])
    gradients = stacked([team.gradients for team in teams])
    return Reference(output, grad_output, gradients, teams[0].smooth)
