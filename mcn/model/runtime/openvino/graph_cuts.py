"""Cuts an OpenVINO graph of static shapes at its named tensors."""

from typing import NamedTuple

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from mcn.model.runtime.base import FloatArray
from mcn.model.runtime.token_cache import IMAGE_FRAMES, IMAGE_TOKENS


class ImageEncoderCut(NamedTuple):
    selector: ov.Model  # from the graph's inputs to `image_frames`
    encoder: ov.Model  # from one step of `image_frames` to that step of `image_tokens`
    tokens_input: ov.Node  # the parameter from which the rest of the graph reads `image_tokens`


def find_tensor(model: ov.Model, name: str) -> ov.Output | None:
    ports = (port for node in model.get_ops() for port in node.outputs())
    return next((port for port in ports if name in port.get_names()), None)


def replace_with_input(tensor: ov.Output, name: str, shape: list[int] | None = None) -> ov.Node:
    """Return a new parameter, which the consumers of `tensor` now read instead."""
    parameter = ops.parameter(shape or tensor.get_shape(), tensor.get_element_type(), name=name)
    for consumer in tensor.get_target_inputs():
        consumer.replace_source_output(parameter.output(0))
    return parameter


def bind_inputs(model: ov.Model, values: dict[str, FloatArray]) -> ov.Model:
    """Replace the inputs named in `values` by constants, which share the arrays' memory. Return `model`."""
    for name, port in [(name, model.input(name)) for name in values]:
        parameter = port.get_node()
        port.replace(ops.constant(values[name], shared_memory=True).output(0))
        model.remove_parameter(parameter)
    return model


def cut_image_encoder(model: ov.Model) -> ImageEncoderCut | None:
    """Cut `model` in place. Return None if it does not name the tensors, or also encodes mirrored frames."""
    frames, tokens = find_tensor(model, IMAGE_FRAMES), find_tensor(model, IMAGE_TOKENS)
    if frames is None or tokens is None or frames.get_shape()[0] != 1:
        return None
    _, step_count, *frame_shape = frames.get_shape()
    tokens_input = replace_with_input(tokens, IMAGE_TOKENS)
    selector = ov.Model([frames], model.get_parameters()).clone()
    before_cut = {node.get_instance_id() for node in ov.Model([frames], model.get_parameters()).get_ops()}
    for node in ov.Model([tokens], model.get_parameters()).get_ops():
        if node.get_type_name() in ("Reshape", "Broadcast") and node.get_instance_id() not in before_cut:
            _resize_to_one_step(node, step_count)
    frame_input = replace_with_input(frames, IMAGE_FRAMES, [1, 1, *frame_shape])
    encoder = ov.Model([tokens], [frame_input, *model.get_parameters()])
    encoder.validate_nodes_and_infer_types()
    return ImageEncoderCut(selector, encoder, tokens_input)


def _resize_to_one_step(node: ov.Node, step_count: int) -> None:
    """Replace `step_count` by 1 in the target shape of `node`, where it is the outermost axis above 1."""
    shape = np.array(node.get_output_shape(0))
    if len(shape) >= 3 and shape[axis := np.argmax(shape > 1)] == step_count:
        shape[axis] = 1
        node.input(1).replace_source_output(ops.constant(shape).output(0))
