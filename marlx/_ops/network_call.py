"""Runs a `Network` in the quickest way that its tensors allow."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from marlx._ops import autocast, network_slots, routing, stages
from marlx._ops.activations import Activation
from marlx._ops.mlp import mlp
from marlx._ops.network import (
    ENTITIES,
    IMAGES,
    MAX_ENTITIES,
    Network,
    changes_nothing,
    needs_whole_batch,
)
from marlx._ops.network_kernel import convolved_size, run_network
from marlx._ops.network_slots import ImageFormat
from marlx._ops.stage_functions import apply_stage

# A row's key has fewer than 64 bits, since torch's random integers need a range that fits in them.
KEY_LIMIT = 2**62


class NetworkCall:
    """A network whose tensors are positions in each call's `parameters`.

    Data is [*B, A or 1, F], or [*B, N, A or 1, F] in a network that has entities, or images
    [*B, A or 1, C, H, W]. Results have that form too. `unstacked` is as for `mlp`.
    """

    def __init__(self, network: Network[int], unstacked: bool = False) -> None:
        self.network, self.layout, self._unstacked = network, network.layout, unstacked
        self._layers = network.as_layers()
        self.settings = network_slots.encode_settings(network)
        every = network.stages
        self.is_random = any(stages.dropout_of(stage) > 0 for stage in every)
        self._training_norms = [op for op in network.operations if needs_whole_batch(op.stage)]
        self._has_norms = any(
            isinstance(s, stages.NormStage | stages.BatchNormStage) for s in every
        )
        self._convolutions = [s for s in every if isinstance(s, stages.ConvolutionStage)]
        # Autocast leaves norms and sums in their inputs' precision, and a kernel call has only one.
        self._suits_autocast = all(stages.has_product(s) or type(s) is Activation for s in every)
        # Whether no output can be another, or a view of an input.
        self.has_own_outputs = len(network.outputs) == 1 and not (
            isinstance(every[-1], stages.SliceStage) or changes_nothing(every[-1])
        )
        self._pieces: list[tuple[Any, int, int]] | None = None

    def __call__(
        self, inputs: Sequence[Tensor], parameters: Sequence[Tensor], channels_last: bool = False
    ) -> Sequence[Tensor]:
        """With `channels_last`, images may come back in that memory format."""
        if self._layers is not None:
            layers = [layer.with_parameters(parameters.__getitem__) for layer in self._layers]
            return [mlp(inputs[0], layers, unstacked=self._unstacked)]
        if not self.suits_kernel(inputs, parameters):
            return self.run_in_pieces(inputs, parameters)
        if self.layout == IMAGES:
            return self._run_on_images(inputs[0], parameters, channels_last)
        if self._training_norms:
            inputs, parameters = self._with_batch_statistics(inputs, parameters)
        keys = self._draw_keys(inputs, parameters[0]) if self.is_random else None
        tensors = network_slots.encode_tensors(inputs, keys, parameters)
        return run_network(tensors, self.settings, self._unstacked)

    def run_in_pieces(self, inputs: Sequence[Tensor], parameters: Sequence[Tensor]) -> list[Tensor]:
        """Plain chains of layers in the MLP kernel, and the stages between them in torch."""
        network = self.network
        if self._unstacked:
            parameters = [parameter.unsqueeze(0) for parameter in parameters]
        axis = -4 if self.layout == IMAGES else -2
        agents = max([parameters[0].shape[0], *[x.shape[axis] for x in inputs]])

        def drop(x: Tensor, probability: float) -> Tensor:
            return F.dropout(x.expand(*x.shape[:-2], agents, -1), probability)

        values = dict(enumerate(inputs))
        for chain, start, stop in self._cut():
            numbered, positions = network.operations[start]
            sources = [values[source] for source in positions]
            stage = stages.with_tensors(numbered, parameters.__getitem__)
            if chain is not None:
                layers = [layer.with_parameters(parameters.__getitem__) for layer in chain.layers]
                y = mlp(sources[0], layers)
            elif isinstance(stage, stages.BatchNormStage) and stage.is_training:
                y = team_batch_norm(sources[0].expand(-1, agents, -1), stage)
            else:
                y = apply_stage(stage, sources, drop)
            values[network.inputs + stop - 1] = y
        outputs = [values[value] for value in network.outputs]
        return [
            y.expand(*y.shape[:axis], agents, *y.shape[axis + 1 :]).contiguous() for y in outputs
        ]

    def _cut(self) -> list[tuple[Any, int, int]]:
        pieces = self._pieces
        if pieces is None:
            pieces, start = [], 0
            while start < len(self.network.operations):
                chain, stop = self.network.chain_at(start)
                pieces.append((chain, start, stop))
                start = stop
            if not torch.compiler.is_dynamo_compiling():
                self._pieces = pieces
        return pieces

    def suits_kernel(self, inputs: Sequence[Tensor], parameters: Sequence[Tensor]) -> bool:
        x = inputs[0]
        if not x.is_cpu or (not self._suits_autocast and autocast.is_enabled_for(x)):
            return False
        # Norms in float32 may stand between layers in half precision.
        if self._has_norms and any(parameter.dtype != x.dtype for parameter in parameters):
            return False
        if self.layout == ENTITIES and not all(0 < v.shape[-3] <= MAX_ENTITIES for v in inputs):
            return False
        for stage, (source,) in self._training_norms:
            if not _trains_in_kernel(
                inputs[source], stages.with_tensors(stage, parameters.__getitem__)
            ):
                return False
        # An exported graph, for one, should hold torch's dropout.
        return not self.is_random or routing.choose([*inputs, *parameters]).fused

    def _draw_keys(self, inputs: Sequence[Tensor], weight: Tensor) -> Tensor:
        agents = max([1 if self._unstacked else weight.shape[0], *[x.shape[-2] for x in inputs]])
        rows = (*inputs[0].shape[:-3], 1) if self.layout == ENTITIES else inputs[0].shape[:-2]
        return torch.randint(KEY_LIMIT, (*rows, agents, 1), device=weight.device)

    def _with_batch_statistics(
        self, given_inputs: Sequence[Tensor], given_parameters: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Updates the running statistics, and puts the batch's in their place."""
        inputs, parameters = list(given_inputs), list(given_parameters)
        for stage, (source,) in self._training_norms:
            assert isinstance(stage, stages.BatchNormStage)
            running = parameters[stage.mean], parameters[stage.variance]
            x = inputs[source] = inputs[source].expand(-1, len(running[0]), -1).contiguous()
            # Each feature has its own statistics, so the agents' features can stand side by side.
            _, variance = torch.batch_norm_update_stats(
                x.detach().flatten(1), running[0].view(-1), running[1].view(-1), stage.momentum
            )
            # That function adds the rows one by one, which costs its mean several bits.
            parameters[stage.mean] = x.detach().mean(0, dtype=variance.dtype)
            parameters[stage.variance] = variance.view(x.shape[1:])
        return inputs, parameters

    def _run_on_images(
        self, x: Tensor, parameters: Sequence[Tensor], channels_last: bool
    ) -> list[Tensor]:
        is_planar = x.stride(-3) != 1 or x.shape[-3] == 1
        image = ImageFormat(x.shape[-2], x.shape[-1], is_planar, not channels_last)
        flat = (x if is_planar else x.movedim(-3, -1)).flatten(-3)
        tensors = network_slots.encode_tensors([flat], None, self.flat_parameters(parameters))
        settings = network_slots.with_image(self.settings, image)
        outputs = run_network(tensors, settings, self._unstacked)
        sizes = self.output_pixels(x.shape[-2:])
        return [
            y.unflatten(-1, (*size, y.shape[-1] // (size[0] * size[1]))).movedim(-1, -3)
            if channels_last
            else y.unflatten(-1, (y.shape[-1] // (size[0] * size[1]), *size))
            for y, size in zip(outputs, sizes, strict=True)
        ]

    def flat_parameters(self, parameters: Sequence[Any]) -> list[Any]:
        flat = list(parameters)
        for stage in self._convolutions:
            flat[stage.weight] = flat[stage.weight].flatten(-3)
        return flat

    def output_pixels(self, pixels: Sequence[int]) -> list[Sequence[int]]:
        sizes = [pixels]
        for stage, (source, *_) in self.network.operations:
            is_convolution = isinstance(stage, stages.ConvolutionStage)
            sizes.append(convolved_size(stage, sizes[source]) if is_convolution else sizes[source])  # type: ignore[arg-type]
        return [sizes[value] for value in self.network.outputs]


def _trains_in_kernel(x: Tensor, norm: Any) -> bool:
    """The kernel takes x's gradient from those of the weight and the bias, in their dtype."""
    has_sums = all(v is not None and v.requires_grad for v in (norm.weight, norm.bias))
    needs_sums = x.requires_grad and torch.is_grad_enabled()
    return (
        x.element_size() >= 4
        and x.numel() > 0
        and (has_sums or not needs_sums)
        and routing.is_eager()
    )


def team_batch_norm(x: Tensor, stage: stages.BatchNormStage[Any]) -> Tensor:
    """torch's own BatchNorm for x [rows, A, F], with the agents' features side by side."""
    # view, since a copy of the statistics would lose their update.
    mean, variance = (None if v is None else v.view(-1) for v in (stage.mean, stage.variance))
    weight, bias = (None if v is None else v.flatten() for v in (stage.weight, stage.bias))
    options = stage.is_training, stage.momentum, stage.eps
    return F.batch_norm(x.flatten(1), mean, variance, weight, bias, *options).view(x.shape)
