"""The network family: its checks, its plain-torch reference and its entry point."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from marlx._ops import checks, network_slots, stages
from marlx._ops.activations import Activation
from marlx._ops.extension import MAX_AXIS_SIZE, native
from marlx._ops.kernel import Kernel, Layout, Tensors
from marlx._ops.network import ENTITIES, Network
from marlx._ops.network_slots import DATA_SLOTS, DecodedNetwork, ImageFormat
from marlx._ops.registration import register
from marlx._ops.slots import Settings
from marlx._ops.stage_functions import apply_stage, drop_as_kernel


class _Size(NamedTuple):
    """Of one value, for one row and agent. `lines` are its entities, or its height and width."""

    lines: tuple[int, ...]
    width: int


class _NetworkKernel(Kernel):
    name = "network"
    data_slots = DATA_SLOTS
    x_axes = ("agents", "features")
    native_forward = staticmethod(native.network_forward)
    native_backward = staticmethod(native.network_backward)
    native_prepared = native.PreparedNetwork

    def layout(self, tensors: Tensors, settings: Settings, ensemble: bool) -> Layout:
        decoded = network_slots.decode(tensors, settings)
        network, image, inputs, keys, parameters = decoded
        for x in inputs:
            checks.check_tensor("x", x, self.x_axes)
        first = checks.check_weight("weight of layer 0", parameters[0], ensemble)
        agents = checks.count_agents(settings.team, first.shape[-3], [*inputs, keys])
        batch = inputs[0].shape[: -3 if network.layout == ENTITIES else -2]
        for x in inputs:
            checks.check_agents(x, agents)
            checks.check_like("x", x, first, [(*batch, *x.shape[len(batch) :])])
        sizes = _sizes_of(decoded, len(batch))
        outputs = [
            (*batch, *size.lines, agents, size.width)
            if image is None
            else (*batch, agents, prod(size.lines) * size.width)
            for size in [sizes[value] for value in network.outputs]
        ]
        # Dynamo cannot call the extension, and has no use for this count.
        if torch.compiler.is_dynamo_compiling():
            return Layout(agents, outputs, 0)
        kept = zip(sizes, _are_saved(network), strict=True)
        saved_per_row = sum(prod(size.lines) * size.width for size, is_saved in kept if is_saved)
        return Layout(agents, outputs, prod(batch) * agents * saved_per_row)

    def reference(self, tensors: Tensors, settings: Settings) -> list[Tensor]:
        network, image, inputs, keys, parameters = network_slots.decode(tensors, settings)
        shapes = self.layout(tensors, settings, self.is_ensemble(tensors)).outputs
        values = [x if image is None else as_images(x, image) for x in inputs]
        for numbered, sources in network.operations:
            stage = stages.with_tensors(numbered, lambda position: parameters[position])
            if isinstance(stage, stages.ConvolutionStage):
                weight = stage.weight.unflatten(-1, (-1, stage.kernel_height, stage.kernel_width))
                stage = stages.ConvolutionStage(weight, *stage[1:])
            drop = partial(
                drop_as_kernel,
                keys=keys,
                value=len(values),
                has_entities=network.layout == ENTITIES,
            )
            values.append(apply_stage(stage, [values[source] for source in sources], drop))
        outputs = [values[value] for value in network.outputs]
        if image is not None:
            outputs = [(y if image.output_is_planar else y.movedim(-3, -1)) for y in outputs]
            outputs = [y.flatten(-3) for y in outputs]
        return [y.expand(shape).contiguous() for y, shape in zip(outputs, shapes, strict=True)]

    def gradients_to_compute(
        self, needs: Sequence[bool], grads: Tensors, settings: Settings
    ) -> Sequence[bool]:
        """What only an unused output depends on gets no gradient, as in torch."""
        if all(grad is not None for grad in grads):
            return needs
        network = network_slots.decode(needs, settings).network
        values = zip(network.outputs, grads, strict=True)
        reached = {value for value, grad in values if grad is not None}
        slots: set[int] = set()
        for value, (stage, sources) in reversed(
            list(enumerate(network.operations, network.inputs))
        ):
            if value in reached:
                reached.update(sources)
                slots.update(DATA_SLOTS + position for position in stages.tensors_of(stage))
        slots.update(network_slots.input_slot(value) for value in reached if value < network.inputs)
        return [need and slot in slots for slot, need in enumerate(needs)]

    def describe(self, tensors: Tensors, settings: Settings) -> tuple[str, int]:
        network, image, *_ = network_slots.decode(tensors, settings)
        products = sum(stages.has_product(stage) for stage, _ in network.operations)
        return "network" if image is None else "conv2d", products


def as_images(flat: Tensor, image: ImageFormat) -> Tensor:
    """The kernel's input as [..., C, H, W]."""
    if image.input_is_planar:
        return flat.unflatten(-1, (-1, image.height, image.width))
    return flat.unflatten(-1, (image.height, image.width, -1)).movedim(-1, -3)


def convolved_size(stage: stages.ConvolutionStage[Any], pixels: Sequence[int]) -> tuple[int, int]:
    height, width = pixels[0] + 2 * stage.padding_down, pixels[1] + 2 * stage.padding_across
    if height < stage.kernel_height or width < stage.kernel_width:
        raise ValueError(
            f"x: expected images of at least the kernel's {stage.kernel_height} x "
            f"{stage.kernel_width} pixels with their padding, got {height} x {width}"
        )
    return (
        (height - stage.kernel_height) // stage.stride_down + 1,
        (width - stage.kernel_width) // stage.stride_across + 1,
    )


def _sizes_of(decoded: DecodedNetwork, batch_axes: int) -> list[_Size]:
    network, image, inputs, _, parameters = decoded
    sizes = [_Size(tuple(x.shape[batch_axes:-2]), x.shape[-1]) for x in inputs]
    if image is not None:
        pixels = image.height, image.width
        sizes = [_Size(pixels, sizes[0].width // max(prod(pixels), 1))]
    layer = 0
    for numbered, sources in network.operations:
        stage = stages.with_tensors(numbered, lambda position: parameters[position])
        size = _result_size(stage, [sizes[source] for source in sources], layer, parameters[0])
        count = prod(size.lines) * size.width
        # Comparing a symbolic size would add a guard to the graph. The extension checks it later.
        if (
            not torch.compiler.is_dynamo_compiling()
            and type(count) is int
            and count > MAX_AXIS_SIZE
        ):
            raise ValueError(f"x: expected at most {MAX_AXIS_SIZE} values a row, got {count}")
        sizes.append(size)
        layer += stages.has_product(stage)
    return sizes


def _result_size(
    stage: stages.Stage[Tensor], sources: Sequence[_Size], layer: int, like: Tensor
) -> _Size:
    """`layer` counts the products before this stage."""
    lines, width = sources[0]
    name = "x" if layer == 0 else f"input of layer {layer}"
    vectors = stages.tensors_of(stage)
    if isinstance(stage, stages.LinearStage | stages.ConvolutionStage):
        weight = checks.check_weight(f"weight of layer {layer}", vectors.pop(0), like.ndim == 4)
        shape = (*like.shape[:-2], *weight.shape[-2:])
        checks.check_like(f"weight of layer {layer}", weight, like, [shape])
        if isinstance(stage, stages.ConvolutionStage):
            channels = weight.shape[-1] // (stage.kernel_height * stage.kernel_width)
            _check_width(name, width, channels, "channels on axis -3")
            lines = convolved_size(stage, lines)
        else:
            _check_width(name, width, weight.shape[-1])
        width = weight.shape[-2]
    elif isinstance(stage, stages.NormStage) and stage.width:
        _check_width(name, width, stage.width)
    elif isinstance(stage, stages.BatchNormStage):
        _check_width(name, width, stage.mean.shape[-1])
    elif isinstance(stage, stages.ConcatStage):
        width = sum(source.width for source in sources)
    elif isinstance(stage, stages.SliceStage):
        if width % stage.parts:
            raise ValueError(f"{name}: expected {stage.parts} equal parts, got {width} features")
        width //= stage.parts
    elif isinstance(stage, stages.PoolStage):
        lines = (1,)
    elif isinstance(stage, stages.AttentionStage):
        width = sources[2].width
    for vector in vectors:
        owner = f"bias of layer {layer}" if stages.has_product(stage) else "a norm's parameter"
        checks.check_like(owner, vector, like, [(*like.shape[:-2], width)])
    return _Size(lines, width)


def _check_width(name: str, found: int, expected: int, unit: str = "features on axis -1") -> None:
    if found != expected:
        raise ValueError(f"{name}: expected {expected} {unit}, got {found}")


def _are_saved(network: Network[int]) -> list[bool]:
    wiring: list[Any] = [(0, 0, ())] * network.inputs
    for stage, sources in network.operations:
        activation = stage.code if isinstance(stage, Activation) else 0
        wiring.append((stages.FIELDS[type(stage)].code, activation, sources))
    return native.saved_stages(wiring)


NETWORK_KERNEL = _NetworkKernel()
run_network = register(NETWORK_KERNEL)
