import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

from mcn.model.runtime.openvino import cpu_features, quantization
from mcn.model.runtime.openvino.quantization import quantize_model

pytestmark = pytest.mark.skipif(not cpu_features.is_x86(), reason="int8 is for x86")


def compute_max_error(layer, source, bounds, inputs, vnni):
    model = ov.Model([layer], [source])
    config = {"INFERENCE_PRECISION_HINT": "f32"}
    exact = cpu_features.get_core().compile_model(model, "CPU", config)(inputs)[0]
    quantize_model(model, {"weight": bounds}, vnni)
    assert "FakeQuantize" in {node.get_type_name() for node in model.get_ops()}
    quantized = cpu_features.get_core().compile_model(model, "CPU", config)(inputs)[0]
    return np.abs(quantized - exact).max() / np.abs(exact).max()


@pytest.mark.parametrize("vnni", sorted({False, cpu_features.has_vnni()}))
@pytest.mark.parametrize("channels", [7, 33, 384])
def test_linear_layer_maximum_inputs_do_not_overflow(channels, vnni):
    rng = np.random.default_rng(channels)
    weights = (rng.random((48, channels)) < rng.random((48, 1))) * rng.choice([-1, 1], (48, 1))
    source = ops.parameter([2, 5, channels], np.float32)
    layer = ops.matmul(source, ops.constant(weights.astype("f4"), name="weight"), False, True)
    inputs = rng.uniform(0.9, 1, (2, 5, channels)).astype("f4")
    bounds = np.float32([[0] * channels, [1] * channels])
    assert compute_max_error(layer, source, bounds, inputs, vnni) < 0.02


@pytest.mark.parametrize("minimum", [0, -1])
@pytest.mark.parametrize("channels", [3, 16])
@pytest.mark.parametrize("convolve", [ops.convolution, ops.convolution_backprop_data])
def test_convolution_maximum_inputs_do_not_overflow(convolve, channels, minimum):
    source = ops.parameter([1, channels, 4, 8, 8], np.float32)
    weights = ops.constant(np.ones((channels, channels, 3, 3, 3), "f4"), name="weight")
    layer = convolve(source, weights, [1] * 3, pads_begin=[1] * 3, pads_end=[1] * 3, dilations=[1] * 3)
    inputs = np.ones((1, channels, 4, 8, 8), "f4")
    assert (
        compute_max_error(layer, source, np.float32([[minimum], [1]]), inputs, cpu_features.has_vnni()) < 0.02
    )


@pytest.mark.parametrize("minimum", [0, -1])
@pytest.mark.parametrize("has_other_consumer", [False, True])
def test_quantization_before_pooling_preserves_outputs(monkeypatch, minimum, has_other_consumer):
    def run_quantized_model():
        rng = np.random.default_rng(0)
        source = ops.parameter([1, 8, 4, 6, 6], np.float32)
        padded = ops.pad(source, [0, 0, 1, 1, 1], [0, 0, 1, 1, 1], "constant")
        pooled = ops.max_pool(padded, [1] * 3, [1] * 3, [0] * 3, [0] * 3, [2] * 3).output(0)
        outputs = [pooled] if has_other_consumer else []
        for name, read in {"direct": source, "pooled": pooled}.items():
            weights = ops.constant(rng.normal(size=(8, 8, 1, 1, 1)).astype("f4"), name=name)
            outputs.append(ops.convolution(read, weights, [1] * 3, [0] * 3, [0] * 3, [1] * 3).output(0))
        model = ov.Model(outputs, [source])
        quantize_model(model, dict.fromkeys(["direct", "pooled"], np.float32([[minimum], [1]])), vnni=False)
        compiled = cpu_features.get_core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        results = compiled(rng.uniform(minimum, 1.1, source.shape).astype("f4")).to_tuple()
        return results, padded.input_value(0).get_node().get_type_name()

    early, padded_type = run_quantized_model()
    assert padded_type == ("Parameter" if has_other_consumer else "FakeQuantize")
    monkeypatch.setattr(quantization, "_DATA_MOVEMENT_OPS", set())
    for result, late in zip(early, run_quantized_model()[0], strict=True):
        np.testing.assert_allclose(result, late, atol=1e-5)


def test_int8_is_detected_on_x86():
    assert cpu_features.has_int8()


@pytest.mark.parametrize(("offset_shape", "expected_producer"), [([8], "Reshape"), ([8, 8], "Add")])
def test_linear_layer_per_channel_consumers_move_before_layout_change(offset_shape, expected_producer):
    rng = np.random.default_rng(0)
    weights, bias, offset = (rng.normal(size=shape).astype("f4") for shape in ([8, 16], [8], offset_shape))
    source = ops.parameter([2, 8, 16], np.float32)
    product = ops.matmul(source, ops.constant(weights, name="weight"), False, True)
    result = ops.relu(ops.add(ops.gelu(ops.add(ops.constant(bias), product), "erf"), ops.constant(offset)))
    inputs, bounds = rng.random((2, 8, 16), np.float32), np.float32([[0] * 16, [1] * 16])

    assert compute_max_error(result, source, bounds, inputs, vnni=False) < 0.02
    assert result.input_value(0).get_node().get_type_name() == expected_producer
