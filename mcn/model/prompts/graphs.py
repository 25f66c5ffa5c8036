"""Builds ONNX graphs of SigLIP's two towers from its published weights, without PyTorch.

Sizes are read from the weights. Each graph has one input, `tokens`, of a fixed shape, which compiles to the
fastest code. It returns unnormalized embeddings as `features`, one in each row.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

from mcn.model.modelfile import FEATURES
from mcn.model.runtime.base import FloatArray

HEAD_WIDTH = 64
LAYER_NORM_EPSILON = 1e-6

WeightReader = Callable[[str], FloatArray]


class TowerGraph(NamedTuple):
    """A graph without its weight matrices, which would be copied several times on the way through ONNX."""

    model: onnx.ModelProto
    matrices: dict[str, FloatArray]  # by the name under which `model` reads each


def build_text_graph(read_weight: WeightReader, depth: int) -> TowerGraph:
    """Returns the text tower. Its input is (1, length, width): rows of the vocabulary table."""
    builder = _GraphBuilder(read_weight)
    positions = read_weight("text_model.embeddings.position_embedding.weight")
    tokens = builder.add_node("Add", "tokens", builder.add_constant(positions))
    tokens = builder.add_encoder(tokens, "text_model.encoder", depth)
    last_token = builder.add_node("Gather", tokens, builder.add_constant(len(positions) - 1), axis=1)
    pooled = builder.add_layer_norm(last_token, "text_model.final_layer_norm")
    return builder.build_model([1, *positions.shape], builder.add_linear(pooled, "text_model.head"))


def build_image_graph(read_weight: WeightReader, depth: int, image_count: int) -> TowerGraph:
    """Returns the image tower. Its input is (image_count, patches, 3 * patch size ** 2), from -1 to 1."""
    builder = _GraphBuilder(read_weight)
    name = "vision_model.embeddings"
    kernel, bias = (read_weight(f"{name}.patch_embedding.{x}") for x in ("weight", "bias"))
    positions = read_weight(f"{name}.position_embedding.weight")
    tokens = builder.add_linear("tokens", name, (kernel.reshape(len(kernel), -1), bias))
    tokens = builder.add_node("Add", tokens, builder.add_constant(positions))
    tokens = builder.add_encoder(tokens, "vision_model.encoder", depth)
    tokens = builder.add_layer_norm(tokens, "vision_model.post_layernorm")

    name = "vision_model.head"  # attention pooling, with a learned query
    weights, biases = (np.split(read_weight(f"{name}.attention.in_proj_{x}"), 3) for x in ("weight", "bias"))
    probes = builder.add_constant(read_weight(f"{name}.probe").repeat(image_count, axis=0))
    query, key, value = (
        builder.add_linear(source, f"{name}.attention.{part}_proj", (weight, bias))
        for part, source, weight, bias in zip("qkv", (probes, tokens, tokens), weights, biases, strict=True)
    )
    pooled = builder.add_attention(query, key, value, f"{name}.attention")
    pooled = builder.add_node("Flatten", builder.add_mlp(pooled, f"{name}.layernorm", f"{name}.mlp"))
    return builder.build_model([image_count, len(positions), kernel[0].size], pooled)


class _GraphBuilder:
    """Each `add_` method appends to the graph, and returns the name of its output tensor."""

    def __init__(self, read_weight: WeightReader) -> None:
        self._read_weight = read_weight
        self._model = onnx.ModelProto(ir_version=10, opset_import=[helper.make_opsetid("", 20)])
        self._graph = self._model.graph
        self._matrices: dict[str, FloatArray] = {}

    def build_model(self, input_shape: list[int], output: str) -> TowerGraph:
        self._graph.name = "siglip"
        self._graph.node.append(helper.make_node("Identity", [output], [FEATURES]))
        self._graph.input.append(helper.make_tensor_value_info("tokens", TensorProto.FLOAT, input_shape))
        self._graph.output.append(helper.make_tensor_value_info(FEATURES, TensorProto.FLOAT, [None, None]))
        return TowerGraph(self._model, self._matrices)

    def add_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        output = f"{op_type}_{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def add_constant(self, value: ArrayLike) -> str:
        name = f"constant_{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def add_linear(
        self, source: str, name: str, parameters: tuple[FloatArray, FloatArray] | None = None
    ) -> str:
        weight, bias = parameters or (self._read_weight(f"{name}.weight"), self._read_weight(f"{name}.bias"))
        self._matrices[f"{name}.weight"] = weight
        transposed = self.add_node("Transpose", f"{name}.weight", perm=[1, 0])
        return self.add_node("Add", self.add_node("MatMul", source, transposed), self.add_constant(bias))

    def add_layer_norm(self, source: str, name: str) -> str:
        parameters = (self.add_constant(self._read_weight(f"{name}.{x}")) for x in ("weight", "bias"))
        return self.add_node("LayerNormalization", source, *parameters, epsilon=LAYER_NORM_EPSILON)

    def add_attention(self, query: str, key: str, value: str, name: str) -> str:
        """Adds multi-head attention over projected tokens, and its output projection."""
        width = len(self._read_weight(f"{name}.out_proj.bias"))

        def split_heads(source: str, order: list[int]) -> str:
            shape = self.add_constant([0, 0, width // HEAD_WIDTH, HEAD_WIDTH])
            return self.add_node("Transpose", self.add_node("Reshape", source, shape), perm=order)

        query = self.add_node("Mul", query, self.add_constant(np.float32(HEAD_WIDTH**-0.5)))
        scores = self.add_node("MatMul", split_heads(query, [0, 2, 1, 3]), split_heads(key, [0, 2, 3, 1]))
        weights = self.add_node("Softmax", scores)
        heads = self.add_node("MatMul", weights, split_heads(value, [0, 2, 1, 3]))
        heads = self.add_node("Transpose", heads, perm=[0, 2, 1, 3])
        merged = self.add_node("Reshape", heads, self.add_constant([0, 0, width]))
        return self.add_linear(merged, f"{name}.out_proj")

    def add_mlp(self, source: str, norm_name: str, name: str) -> str:
        """Adds a residual MLP."""
        hidden = self.add_linear(self.add_layer_norm(source, norm_name), f"{name}.fc1")
        update = self.add_linear(self.add_node("Gelu", hidden, approximate="tanh"), f"{name}.fc2")
        return self.add_node("Add", source, update)

    def add_encoder(self, tokens: str, name: str, depth: int) -> str:
        for layer in (f"{name}.layers.{index}" for index in range(depth)):
            normalized = self.add_layer_norm(tokens, f"{layer}.layer_norm1")
            query, key, value = (self.add_linear(normalized, f"{layer}.self_attn.{x}_proj") for x in "qkv")
            update = self.add_attention(query, key, value, f"{layer}.self_attn")
            tokens = self.add_mlp(
                self.add_node("Add", tokens, update), f"{layer}.layer_norm2", f"{layer}.mlp"
            )
        return tokens
