"""Quantizes the layers that have recorded ranges to int8, in an OpenVINO graph.

Each layer's input becomes integers, `x / step + zero`. The steps move into the layer's weights and
the zeros into its bias, so the layer itself is a plain integer product.

Without VNNI, x86 adds the products of two adjacent channels in 16 bits. That is safe while their two
weights add up to at most 128 in magnitude, as an input is at most 255.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from numpy.typing import ArrayLike, NDArray

from mcn.model.runtime.activation_ranges import Ranges
from mcn.model.runtime.base import FloatArray

SMOOTHING = (
    0.8  # SmoothQuant's alpha: the fraction of the channels' scale differences that moves into the weights
)
# These copy or choose among their inputs, or pad with zeros, so rounding before them is rounding after.
_DATA_MOVEMENT_OPS = {"MaxPool", "Pad", "Reshape", "Slice", "Transpose"}
_ELEMENTWISE_OPS = {"Add", "FakeQuantize", "Gelu", "Multiply"}  # that OpenVINO can fuse into a convolution


class QuantizedLayer(NamedTuple):
    node: ov.Node
    entry: ov.Node  # the first node on the way to it that takes integers
    weight: ov.Node  # (outputs, channels, *kernel); a transposed convolution swaps the first two
    bounds: FloatArray
    vnni: bool


class QuantizedWeights(NamedTuple):
    integers: NDArray[np.int8]
    scale: FloatArray  # for each output

    def dequantize(self) -> NDArray[np.float64]:
        return self.integers.astype(np.float64) * self.scale

    def build_node(self) -> ov.Node:
        return ops.multiply(ops.convert(ops.constant(self.integers), "f32"), _create_constant(self.scale))


def quantize_model(model: ov.Model, ranges: Ranges, vnni: bool) -> None:
    """Quantize in place. Call `model.reshape` first: it folds each weight's transpose into its MatMul."""
    weight_by_node = {
        consumer.get_node(): weight
        for weight in model.get_ordered_ops()
        if weight.friendly_name in ranges
        for consumer in weight.output(0).get_target_inputs()
    }
    convolutions = {node for node in weight_by_node if node.get_type_name() == "Convolution" and not vnni}
    by_input: dict[ov.Output, list[QuantizedLayer]] = defaultdict(list)
    for node, weight in weight_by_node.items():
        entry = _find_entry_node(node, convolutions)
        by_input[entry.input_value(0)].append(
            QuantizedLayer(node, entry, weight, ranges[weight.friendly_name], vnni)
        )
    products = []
    for source, layers in by_input.items():
        if layers[0].node.get_type_name() == "MatMul":
            products += _quantize_linear(source, layers)
        else:
            _quantize_convolutions(source, layers)
    for product in products:  # last, because a consumer may quantize the next layer's input
        while not vnni and _move_consumer_before_layout_change(product):
            pass
    model.validate_nodes_and_infer_types()


def _find_entry_node(node: ov.Node, convolutions: set[ov.Node]) -> ov.Node:
    """Find where to quantize the input of `node`: before pooling and interleaving, which int8 speeds up."""
    producer = node.input_value(0).get_node()
    return _find_entry_node(producer, convolutions) if _moves_only_into(producer, convolutions) else node


def _moves_only_into(node: ov.Node, ends: set[ov.Node]) -> bool:
    consumers = (port.get_node() for port in node.output(0).get_target_inputs())
    return node.get_type_name() in _DATA_MOVEMENT_OPS and all(
        r in ends or _moves_only_into(r, ends) for r in consumers
    )


def _quantize_linear(source: ov.Output, layers: list[QuantizedLayer]) -> list[ov.Node]:
    """Return each layer's integer product. Each channel has its own step and zero point, for outliers."""
    low, high = np.minimum(layers[0].bounds[0], 0), np.maximum(layers[0].bounds[1], 0)
    span = np.maximum(high - low, np.median(high - low) + 1e-6)  # Other inputs may activate a channel.
    weight_size = np.sqrt(np.square(np.concatenate([layer.weight.data for layer in layers])).mean(0))
    step = span**SMOOTHING / (weight_size + 1e-9) ** (1 - SMOOTHING)
    step *= (span / step).max() / 254
    zero = np.round(127.5 - (high + low) / 2 / step)
    # Scaled beforehand: OpenVINO gives wrong results when it fuses per-channel bounds into a normalization.
    scaled = ops.add(ops.multiply(source, _create_constant(1 / step)), _create_constant(zero))
    integers, products = _insert_fake_quantize(scaled.output(0), 1, 0), []
    for layer in layers:
        weights = _quantize_weights(layer, step)
        consumers = layer.node.output(0).get_target_inputs()
        product = _connect_layer(layer, integers, weights)  # also if replaced, so that it leaves `source`
        if not layer.vnni:
            product = _build_pointwise_convolution(integers, weights)
        shifted = ops.add(product, _create_constant(-weights.dequantize() @ zero))
        for consumer in consumers:
            consumer.replace_source_output(shifted.output(0))
        products.append(product)
    return products


def _build_pointwise_convolution(integers: ov.Node, weights: QuantizedWeights) -> ov.Node:
    """Build a MatMul as a 1x1 convolution. Without VNNI, only the convolution is faster than fp32."""
    *leading, channels = integers.get_output_shape(0)
    image = ops.transpose(ops.reshape(integers, [1, 1, -1, channels], False), [0, 3, 1, 2])
    kernel = QuantizedWeights(weights.integers[..., None, None], weights.scale[..., None, None]).build_node()
    convolved = ops.convolution(image, kernel, [1, 1], [0, 0], [0, 0], [1, 1])
    return ops.reshape(ops.transpose(convolved, [0, 2, 3, 1]), [*leading, -1], False)


def _move_consumer_before_layout_change(reshape: ov.Node) -> bool:
    """Move a pointwise convolution's only consumer next to it, where it is fused. Return whether it moved."""
    port, *other_ports = reshape.output(0).get_target_inputs()
    node, transpose = port.get_node(), reshape.input_value(0).get_node()
    operands = [each for each in node.inputs() if each.get_index() != port.get_index()]
    if other_ports or node.get_type_name() not in _ELEMENTWISE_OPS or not all(map(_is_per_channel, operands)):
        return False
    if node.get_output_shape(0) != reshape.get_output_shape(0):  # A constant adds axes.
        return False
    for operand in operands:
        values = operand.get_source_output().get_node().data
        operand.replace_source_output(_create_constant(values.reshape(1, -1, 1, 1)).output(0))
    for consumer in node.output(0).get_target_inputs():
        consumer.replace_source_output(reshape.output(0))
    port.replace_source_output(transpose.input_value(0))
    transpose.input(0).replace_source_output(node.output(0))
    return True


def _is_per_channel(operand: ov.Input) -> bool:
    is_constant = operand.get_source_output().get_node().get_type_name() == "Constant"
    return is_constant and all(size == 1 for size in list(operand.get_shape())[:-1])


def _quantize_convolutions(source: ov.Output, layers: list[QuantizedLayer]) -> None:
    """Quantize with one step, as activations are too sparse for per-channel ranges. Padding stays 0."""
    bounds = np.concatenate([layer.bounds.ravel() for layer in layers])
    minimum = -128 if bounds.min() < 0 else 0
    step = (np.abs(bounds).max() + 1e-6) / (minimum + 255)
    integers = _insert_fake_quantize(source, step, minimum)
    for layer in layers:
        _connect_layer(layer, integers, _quantize_weights(layer, step))


def _insert_fake_quantize(source: ov.Output, step: float, minimum: int) -> ov.Node:
    ends = np.array([minimum, minimum + 255])
    return ops.fake_quantize(source, *map(_create_constant, [*(ends * step), *ends]), levels=256)


def _quantize_weights(layer: QuantizedLayer, step: FloatArray) -> QuantizedWeights:
    weights = layer.weight.data * step
    outputs = int(layer.node.get_type_name() == "ConvolutionBackpropData")
    others = tuple(axis for axis in range(weights.ndim) if axis != outputs)
    sizes = np.abs(weights)
    if not layer.vnni and weights.ndim == 2:
        pairs = np.add.reduceat(weights, np.arange(0, weights.shape[1], 2), axis=1)
        sizes = np.concatenate([sizes, np.abs(pairs)], axis=1)
    elif not layer.vnni:  # Which two a convolution pairs up depends on its kernel.
        sizes *= 2
    scale = sizes.max(others, keepdims=True) / 127 + 1e-20
    return QuantizedWeights(np.round(weights / scale).astype(np.int8), scale)


def _connect_layer(layer: QuantizedLayer, integers: ov.Node, weights: QuantizedWeights) -> ov.Node:
    layer.node.input(1).replace_source_output(weights.build_node().output(0))
    layer.entry.input(0).replace_source_output(integers.output(0))
    return layer.node


def _create_constant(values: ArrayLike) -> ov.Node:
    return ops.constant(np.asarray(values, np.float32))
