from unittest.mock import Mock

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

from mcn.model.live.windowing import LiveFrame, SlidingWindowBuilder
from mcn.model.runtime import open_runtime
from mcn.model.runtime.base import NetworkInput
from mcn.model.runtime.token_cache import MAX_CACHED_FRAMES, OverlappingInput, TokenCache
from mcn.model.spec import Geometry, ModelSpec

GEOMETRY = Geometry(width=4, height=2, positions=(1, 4, 6, 9, 12, 14, 17, 20, 22))
# As in an exported network, the number of steps is a constant of the image encoder's shapes.
GRAPH = """
<ir_version: 10, opset_import: ["" : 20]>
stepped (uint8[B, 9, 2, 4, 3] frames, float[B, 24, 2] gaze, float[B, 24] gaze_mask,
         float[B, 2] action, float[B, 2] allowed)
  => (float[B, 2] likelihoods, float[B, 24, 2, 2] gaze_map)
<int64[3] middle = {{1, 4, 7}}, int64[3] patches = {{3, 8, 3}}, int64[3] class_shape = {{3, 1, 6}},
 int64[5] grid = {{1, 3, 3, 3, 6}}, int64[2] flat = {{1, -1}}, int64[3] slots = {{1, 24, 4}},
 int64[4] square = {{1, 24, 2, 2}}>
{{
    {frames} = Gather <axis = 1> (frames, middle)
    pixels = Cast <to = 1> ({frames})
    rows = Reshape (pixels, patches)
    embedded = MatMul (rows, projection)
    class_tokens = Expand (class_token, class_shape)
    sequence = Concat <axis = 1> (class_tokens, embedded)
    cells = Reshape (sequence, grid)
    {tokens} = Transpose <perm = [0, 4, 1, 2, 3]> (cells)
    features = Reshape ({tokens}, flat)
    logits = MatMul (features, to_labels)
    likelihoods = Softmax (logits)
    map_logits = MatMul (features, to_maps)
    by_slot = Reshape (map_logits, slots)
    normalized = Softmax (by_slot)
    gaze_map = Reshape (normalized, square)
}}
"""


def open_stepped_runtime(path, **tensor_names):
    model, random = parser.parse_model(GRAPH.format(**tensor_names)), np.random.default_rng(0)
    shapes = {"projection": (3, 6), "class_token": (1, 1, 6), "to_labels": (162, 2), "to_maps": (162, 96)}
    for name, shape in shapes.items():
        model.graph.initializer.append(
            numpy_helper.from_array(random.normal(0, 0.02, shape).astype("f4"), name)
        )
    spec = ModelSpec(name="stepped", recipe="starter", encoder="none", labels=("a", "b"), geometry=GEOMETRY)
    model.metadata_props.add(key="mcn", value=spec.model_dump_json())
    onnx.save(model, path)
    return open_runtime(path, "cpu", precision="fp32", threads=1)


@pytest.fixture
def runtime(tmp_path):
    return open_stepped_runtime(tmp_path / "cut.onnx", frames="image_frames", tokens="image_tokens")


def iter_window_frames(fps, frame_count):
    builder, random = SlidingWindowBuilder(GEOMETRY), np.random.default_rng(0)
    for index in range(frame_count):
        if window := builder.push(LiveFrame(index / fps, random.integers(0, 256, (2, 4, 3), np.uint8))):
            yield window.frames


@pytest.mark.parametrize("fps", [24, 29.97, 60])
def test_runtime_overlapping_windows_encode_one_frame_each_with_equal_results(runtime, tmp_path, fps):
    uncut = open_stepped_runtime(tmp_path / "uncut.onnx", frames="selected", tokens="encoded")
    windows = [OverlappingInput.from_frames(frames, 2) for frames in iter_window_frames(fps, 150)]
    outputs = runtime.run(windows)

    assert runtime.token_cache.miss_count == len(windows) > 10
    for actual, expected in zip(outputs, uncut.run(windows), strict=True):
        np.testing.assert_allclose(actual.gaze_map, expected.gaze_map, atol=1e-5)
        np.testing.assert_allclose(actual.likelihoods, expected.likelihoods, atol=1e-5)
    assert np.ptp([output.likelihoods[0] for output in outputs]) > 0.1


def test_runtime_ordinary_windows_bypass_cache(runtime):
    runtime.run([NetworkInput.from_frames(frames, 2) for frames in iter_window_frames(24, 24)])
    assert runtime.token_cache.miss_count == 0


@pytest.mark.parametrize(("steps", "expected_count"), [([0, 0, 0], 1), ([0, 1, 1], 2), ([0, 1, 2], 3)])
def test_runtime_repeated_frame_is_encoded_once_with_equal_results(runtime, tmp_path, steps, expected_count):
    uncut = open_stepped_runtime(tmp_path / "uncut.onnx", frames="selected", tokens="encoded")
    images = np.random.default_rng(0).integers(0, 256, (3, 2, 4, 3), np.uint8)
    windows = [NetworkInput.from_frames(images[steps].repeat(3, axis=0), 2)]
    image_encoder = runtime._encoders[1] = Mock(wraps=runtime._encoders[1])

    np.testing.assert_allclose(runtime.run(windows)[0].gaze_map, uncut.run(windows)[0].gaze_map, atol=1e-5)
    assert image_encoder.infer.call_count == expected_count


def test_cache_evicts_least_recently_used_frame():
    cache = TokenCache()
    for value in [*range(MAX_CACHED_FRAMES), 0, MAX_CACHED_FRAMES, 0]:
        cache.get_tokens(np.array(value), np.float32)
    assert cache.miss_count == MAX_CACHED_FRAMES + 1
    cache.get_tokens(np.array(1), np.float32)
    assert cache.miss_count == MAX_CACHED_FRAMES + 2
