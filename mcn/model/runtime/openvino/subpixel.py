"""Rewrites a transposed convolution as a plain one whose outputs are interleaved, in an OpenVINO graph.

With a stride of 2, the even and the odd outputs each read half of the kernel. Each such phase is a plain
convolution, and one layer computes them all as channels (Shi et al., 2016).
"""

import math

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from mcn.model.runtime.base import FloatArray


def replace_with_subpixel_convolution(node: ov.Node) -> None:
    """Rewrite a 3-D transposed convolution, if its kernel size is a multiple of its stride."""
    settings, weight = node.get_attributes(), node.input_value(1).get_node()
    strides, kernel = settings["strides"], weight.data.shape[2:]
    if np.mod(kernel, strides).any() or max(settings["dilations"]) > 1 or any(settings["output_padding"]):
        return
    taps = ops.constant(_split_kernel_by_phase(weight.data, strides), name=weight.friendly_name)
    padding = [size - 1 for size in taps.data.shape[2:]]
    phases = ops.convolution(node.input_value(0), taps, [1] * 3, padding, padding, [1] * 3)
    node, phases = _move_activation(node, phases, math.prod(strides))
    start = settings["pads_begin"]
    stop = np.add(start, list(node.get_output_shape(0))[2:])
    cropped = ops.slice(_interleave_phases(phases, strides), start, stop, [1] * 3, [1, 2, 3])
    node.output(0).replace(ops.transpose(cropped, [0, 4, 1, 2, 3]).output(0))


def _split_kernel_by_phase(weights: FloatArray, strides: list[int]) -> FloatArray:
    """Reshape (channels, outputs, *kernel) to (phases * outputs, channels, *kernel / strides)."""
    channels, outputs, *kernel = weights.shape
    taps = [size // stride for size, stride in zip(kernel, strides, strict=True)]
    split = weights.reshape(channels, outputs, *np.column_stack([taps, strides]).flat)
    reversed_taps = np.flip(split, (2, 4, 6)).transpose(3, 5, 7, 1, 0, 2, 4, 6)
    return np.ascontiguousarray(reversed_taps.reshape(-1, channels, *taps))


def _move_activation(node: ov.Node, phases: ov.Node, count: int) -> tuple[ov.Node, ov.Node]:
    """Move batch norm and ReLU before the interleaving, to fuse them. Return the last old and new nodes."""
    if consumer := _find_sole_consumer(node, "BatchNormInference"):
        tiled = [ops.constant(np.tile(port.get_node().data, count)) for port in consumer.input_values()[1:]]
        epsilon = consumer.get_attributes()["epsilon"]
        node, phases = consumer, ops.batch_norm_inference(phases, *tiled, epsilon)
    if consumer := _find_sole_consumer(node, "Relu"):
        node, phases = consumer, ops.relu(phases)
    return node, phases


def _interleave_phases(phases: ov.Node, strides: list[int]) -> ov.Node:
    """Interleave the phases with channels last, their memory layout, so that contiguous blocks move."""
    batch, _, steps, rows, columns = phases.get_output_shape(0)
    channels_last = ops.transpose(phases, [0, 2, 3, 4, 1])
    split = ops.reshape(channels_last, [batch * steps, rows, columns, *strides[:2], -1], False)
    moved = ops.transpose(split, [0, 3, 1, 4, 2, 5])
    return ops.reshape(moved, [batch, *np.multiply([steps, rows, columns], strides), -1], False)


def _find_sole_consumer(node: ov.Node, type_name: str) -> ov.Node | None:
    consumers = [port.get_node() for port in node.output(0).get_target_inputs()]
    return consumers[0] if [consumer.get_type_name() for consumer in consumers] == [type_name] else None
