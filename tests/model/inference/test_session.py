"""The session on constructed network outputs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mcn.model.errors import InputError, ModelError
from mcn.model.gaze import GazeTrack
from mcn.model.inference.session import PredictionSession, apply_temperature
from mcn.model.inference.windowing import Window
from mcn.model.options import PredictionOptions
from mcn.model.runtime.base import NetworkOutput
from mcn.model.schemas import VideoMetadata
from mcn.model.spec import Calibration, ModelSpec
from tests.support.tiny_model import GEOMETRY

SPEC = ModelSpec(name="", recipe="", encoder="", geometry=GEOMETRY, labels=tuple(map(str, range(100))))
UNIFORM = np.full(100, 0.01)


def build_gaussian(x, y, sigma, shape=(48, 64)):
    """`sigma` is a fraction of the height."""
    rows, columns = np.indices(shape) + 0.5
    density = np.exp(
        -((columns - x * shape[1]) ** 2 + (rows - y * shape[0]) ** 2) / (2 * (sigma * shape[0]) ** 2)
    )
    return density / density.sum()


PRIOR, PEAKED = build_gaussian(0.5, 0.5, 0.15), build_gaussian(0.3, 0.6, 0.05)


def build_likelihoods(*leading):
    return np.append(leading, np.full(100 - len(leading), (1 - sum(leading)) / (100 - len(leading))))


def build_output(likelihoods=None, maps=PEAKED, **fields):
    likelihoods = build_likelihoods(0.9) if likelihoods is None else likelihoods
    maps = np.broadcast_to(maps, (24, *maps.shape[-2:]))
    fields = {name: np.float32(values) for name, values in fields.items()}
    return NetworkOutput(np.float32(likelihoods), np.float32(maps), **fields)


def build_window(second):
    times_s = second + np.arange(24) / 24
    return Window(np.zeros(0, np.uint8), 24 * second, times_s, second, second + 1, times_s)


def run_session(outputs, spec=SPEC, error=None, **options):
    """Returns the chunks and the end event, for one output per second."""
    session = PredictionSession(spec, PredictionOptions(**options))
    session.start("0", VideoMetadata(width=64, height=48, duration=None))
    pushed = [session.push(build_window(second), output) for second, output in enumerate(outputs)]
    *chunks, end = *filter(None, pushed), *session.end(error)
    return chunks, end


def test_temperature_two_takes_square_roots():
    assert apply_temperature(np.float32([[0.9, 0.1, 0]]), 2)[0] == pytest.approx([0.75, 0.25, 0])


def test_session_actions_are_mean_over_windows():
    _, end = run_session([build_output(build_likelihoods(*top)) for top in [(0.8, 0.1), (0.2, 0.7)]])
    assert [(action.id, action.probability) for action in end.actions[:2]] == [
        (0, pytest.approx(0.5)),
        (1, pytest.approx(0.4)),
    ]


def test_session_error_ends_with_partial_result():
    chunks, end = run_session([build_output()] * 2, error=InputError("Truncated.", "broken_video"))
    assert (end.complete, end.error) == (False, {"code": "broken_video", "detail": "Truncated."})
    assert (end.video.frames, end.video.duration, chunks[-1].segments[0].end) == (48, 2, 2)


def test_session_non_finite_output_raises_error():
    with pytest.raises(ModelError, match="not finite"):
        run_session([build_output(UNIFORM * np.nan)])


def test_session_open_segment_grows_until_last_chunk():
    chunks, _ = run_session([build_output()] * 3)
    assert [chunk.open_segment and chunk.open_segment.end for chunk in chunks] == [1, 2, None]


def test_session_verbs_and_nouns_are_calibrated_and_averaged():
    names = {
        "verbs": ("cut", "take"),
        "nouns": ("pan", "egg"),
        "calibration": Calibration(verb_temperature=2),
    }
    outputs = [
        build_output(verb_likelihoods=[0.9, 0.1], noun_likelihoods=[0.4, 0.6]),
        build_output(verb_likelihoods=[0.5, 0.5], noun_likelihoods=[0.2, 0.8]),
    ]
    chunks, end = run_session(outputs, SPEC.model_copy(update=names))
    assert (chunks[0].verbs[0].label, chunks[0].verbs[0].probability) == ("cut", pytest.approx(0.75))
    assert (end.verbs[0].label, end.verbs[0].probability) == ("cut", pytest.approx(0.625))
    assert (end.nouns[0].label, end.nouns[0].probability) == ("egg", pytest.approx(0.7))


@pytest.mark.parametrize(
    ("likelihoods", "labels", "expected"),
    [
        (build_likelihoods(0.9, 0.001), ["1"], None),
        (build_likelihoods(0.9, 0.003, 0.001), ["1", "2"], None),
        (np.eye(100)[0], ["1", "2"], None),
        (UNIFORM, ["1"], None),
        (0.05 * np.eye(100)[1] + 0.95 * UNIFORM, ["1"], None),
        (build_likelihoods(0.5, 0.3), ["1"], "1"),
        (build_likelihoods(0.2, 0.08, 0.01), ["1", "2"], "1"),
    ],
    ids=["one", "two", "underflow", "uniform", "unfamiliar scene", "runner-up", "weak support"],
)
def test_labels_segment_is_null_without_model_support(likelihoods, labels, expected):
    spec = SPEC.model_copy(update={"calibration": Calibration(null_threshold=0.25)})
    [chunk], end = run_session([build_output(likelihoods)], spec, labels=labels)
    assert chunk.label == expected
    assert chunk.segments[0].probability == pytest.approx(likelihoods[1], abs=1e-6)
    assert sum(action.probability for action in end.actions if action.label in labels) == pytest.approx(1)


def test_labels_are_hidden_from_network():
    assert PredictionSession(SPEC, PredictionOptions(labels=["1"])).build_input(build_window(0)).allowed.all()


@pytest.mark.parametrize(
    ("recipe", "format_version", "trust", "expected"),
    [
        ("kernel", 2, 0.3, "prior"),
        ("kernel", 2, 0.7, "predicted"),
        ("starter", 1, 0.3, "prior"),
        ("starter", 2, 0.3, "predicted"),
        ("starter", 2, 0, "prior"),
    ],
)
def test_source_follows_fallback_weight(recipe, format_version, trust, expected):
    spec = SPEC.model_copy(update={"recipe": recipe, "format_version": format_version})
    likelihoods = trust * build_likelihoods(0.9) + (1 - trust) * UNIFORM
    [chunk], _ = run_session([build_output(likelihoods, trust * PEAKED + (1 - trust) * PRIOR)], spec)
    assert set(chunk.sources) == {expected}


@pytest.mark.parametrize("sigma", [0.1, 0.2, 10])
def test_source_centered_prediction_is_not_prior(sigma):
    [chunk], _ = run_session([build_output(maps=build_gaussian(0.5, 0.5, sigma))])
    assert set(chunk.sources) == {"predicted"}


@pytest.mark.parametrize("shape", [(48, 64), (7, 7), (224, 224)])
def test_source_is_prior_only_in_fallback_slots(shape):
    maps = np.stack(
        [build_gaussian(0.5, 0.5, 0.15, shape)] * 10 + [build_gaussian(0.2, 0.5, 0.1, shape)] * 14
    )
    [chunk], _ = run_session([build_output(maps=maps.astype(np.float16))])
    assert chunk.sources == ["prior"] * 10 + ["predicted"] * 14


@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    st.floats(-0.1, 1.9), st.floats(0.1, 0.45), st.sampled_from([30, 60, 200]), st.booleans(), st.booleans()
)
def test_blink_keeps_point_on_measured_path(start_s, length_s, rate_hz, rows_omitted, unfamiliar):
    times_s = np.arange(2 * rate_hz) / rate_hz
    xy = np.column_stack([0.8 + 0.05 * times_s, np.full(len(times_s), 0.2)])
    valid = (times_s < start_s) | (times_s > start_s + length_s)
    kept = valid if rows_omitted and valid[[0, -1]].all() else slice(None)
    track = GazeTrack.from_samples(times_s[kept], xy[kept], valid[kept])
    chunks, _ = run_session([build_output(UNIFORM, PRIOR) if unfamiliar else build_output()] * 2, gaze=track)
    for chunk in chunks:
        assert chunk.gaze[:, 0] == pytest.approx(0.8 + 0.05 * chunk.times_s, abs=0.03)
        assert not chunk.prior.any()
        assert not chunk.measured[np.abs(chunk.times_s - start_s - length_s / 2) < length_s / 2 - 0.07].any()


def test_long_tracking_loss_is_not_interpolated():
    times_s = np.arange(180) / 60
    track = GazeTrack.from_samples(times_s, np.full((180, 2), 0.9), (times_s < 1) | (times_s >= 2))
    chunks, _ = run_session([build_output(UNIFORM, PRIOR)] * 3, gaze=track)
    assert [set(chunk.sources) for chunk in chunks] == [{"measured"}, {"prior"}, {"measured"}]
