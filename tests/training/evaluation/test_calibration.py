from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from scipy.special import softmax

from mcn.model.dataset.examples import VideoExample
from mcn.model.dataset.provenance import build_provenance
from mcn.model.modelfile import read_spec
from mcn.model.runtime import open_runtime
from mcn.model.spec import Calibration
from mcn.training.evaluation.calibration import (
    calibrate_model,
    fit_calibration,
    fit_null_threshold,
    fit_temperature,
    select_validation_examples,
)
from mcn.training.evaluation.evaluator import (
    ACTION,
    NOUN,
    VERB,
    ExampleResult,
    collect_example_predictions,
    subsample_examples,
)
from mcn.training.evaluation.metrics import ClassPredictions
from tests.support.color_dataset import build_dataset, write_image_examples
from tests.support.media import GRAY, draw_mark
from tests.support.tiny_model import write_tiny_model

VIDEO = VideoExample(Path("video.mp4"), "red", None, "val", 0, 1)


def calibrate(path, dataset):
    return calibrate_model(open_runtime(path), dataset)


def sample_calibrated_predictions(count, class_count=10):
    """Draw each target from its own probabilities."""
    rng = np.random.default_rng(0)
    probabilities = softmax(2 * rng.normal(size=(count, class_count)), axis=1)
    return ClassPredictions(probabilities, rng.multinomial(1, probabilities).argmax(axis=1))


def build_results(probabilities_by_head, targets):
    """Take (examples, windows, classes) arrays."""
    return [
        ExampleResult(
            VIDEO,
            dict.fromkeys(probabilities_by_head, target),
            {head: probabilities[index] for head, probabilities in probabilities_by_head.items()},
            [],
            {},
            None,
        )
        for index, target in enumerate(targets)
    ]


def test_temperatures_undo_known_sharpening_of_each_head(tiny_model):
    probabilities, targets = sample_calibrated_predictions(2000)
    factors = {ACTION: 2.5, VERB: 0.5, NOUN: 1}
    sharpened = {head: softmax(k * np.log(probabilities), axis=1)[:, None] for head, k in factors.items()}
    fitted = fit_calibration(build_results(sharpened, targets), read_spec(tiny_model))
    temperatures = [fitted.temperature, fitted.verb_temperature, fitted.noun_temperature]
    assert temperatures == pytest.approx(list(factors.values()), rel=0.1)


def test_temperature_calibrates_example_means_better_than_window_fit():
    rng = np.random.default_rng(0)
    targets = rng.integers(10, size=500)
    probabilities = softmax(rng.normal(size=(500, 3, 10)) + 1.3 * np.eye(10)[targets, None], axis=2)
    examples = build_results({ACTION: probabilities}, targets)
    windows = build_results({ACTION: probabilities.reshape(-1, 1, 10)}, targets.repeat(3))
    joint, window_only = (
        collect_example_predictions(examples, Calibration(temperature=fit_temperature(results)))
        for results in (examples, windows)
    )
    assert joint.compute_calibration_error() < window_only.compute_calibration_error() - 0.02


def test_calibration_barely_moves_with_three_examples():
    predictions = ClassPredictions(np.array([[0.6, 0.4]] * 3), np.zeros(3, int))
    assert 0.9 < fit_temperature(build_results({ACTION: predictions.probabilities[:, None]}, [0] * 3)) <= 1
    assert fit_null_threshold(predictions, np.ones(3)) < 0.1


@pytest.mark.parametrize("other_count", [0, 6000])
def test_null_threshold_nearly_maximizes_f1(other_count):
    probabilities, targets = sample_calibrated_predictions(3000)
    others = softmax(1.2 * np.random.default_rng(1).normal(size=(other_count, 10)), axis=1)
    predictions = ClassPredictions(
        np.vstack([probabilities, others]), np.append(targets, np.full(other_count, -1))
    )
    confidence, is_correct = (
        predictions.probabilities.max(axis=1),
        predictions.probabilities.argmax(1) == predictions.targets,
    )

    def compute_f1(threshold):
        is_labeled = confidence >= threshold
        return 2 * is_correct[is_labeled].sum() / (is_labeled.sum() + 3000)

    threshold = fit_null_threshold(predictions, np.ones(len(confidence)))
    assert compute_f1(threshold) > max(map(compute_f1, np.linspace(0, 1, 101))) - 0.005
    assert (confidence < threshold).any()


def test_other_actions_raise_null_threshold(tiny_model):
    probabilities, targets = sample_calibrated_predictions(200, 3)
    known, spec = build_results({ACTION: probabilities[:, None]}, targets), read_spec(tiny_model)
    others = [replace(known[0], targets={}, probabilities={ACTION: np.array([[0.5, 0.3, 0.2]])})] * 200
    assert (
        fit_calibration(known, spec).null_threshold
        < 0.5
        < fit_calibration(known + others, spec).null_threshold
    )


def test_validation_uses_images_only_for_tasks_that_videos_lack(tmp_path, tiny_model):
    images, spec = write_image_examples(tmp_path, "val", "a"), read_spec(tiny_model)
    video = replace(VIDEO, path=images[0].path)
    without_gaze = [replace(image, gaze=None) for image in images]
    assert select_validation_examples(build_dataset(without_gaze, [video]), spec) == [video]
    assert select_validation_examples(build_dataset(images, [video]), spec) == [video, *images]


def test_calibration_replaces_scores(tmp_path):
    val = write_image_examples(tmp_path, "val", "ab")
    val[0] = replace(val[0], action="blue")
    model = write_tiny_model(tmp_path / "model.onnx", scores={"stale": 1})
    spec = calibrate(model, build_dataset(val))
    assert (spec.scores["examples"], spec.scores["top1"], spec.scores["top3"]) == (6, 0.8333, 1)
    assert spec.scores["aae"] < 1 < spec.scores["aae_centre"]
    assert "stale" not in spec.scores
    assert spec.calibration.point == "centre"


def test_calibration_selects_peak_for_bimodal_maps(tmp_path):
    val = write_image_examples(tmp_path, "val", "ab")
    for image in val:
        second = 0.97 * draw_mark((0.06, 0.06), (64, 64), GRAY)
        both = np.maximum(draw_mark(image.gaze, (64, 64), GRAY), second.astype(np.uint8))
        cv2.imwrite(image.path, both)
    spec = calibrate(write_tiny_model(tmp_path / "model.onnx"), build_dataset(val))
    assert spec.calibration.point == "peak"
    assert spec.scores["aae"] < 2


def test_calibration_stores_no_scores_from_training_files(tmp_path):
    train = write_image_examples(tmp_path, "train", "a")
    provenance = build_provenance(build_dataset(train), None, False)
    model = write_tiny_model(tmp_path / "model.onnx", provenance=provenance, scores={"top1": 1})
    assert calibrate(model, build_dataset(train)).calibration == Calibration()
    assert calibrate(model, build_dataset(train, [replace(train[0], split="val")])).scores == {}


@pytest.mark.parametrize("lengths_s", [[3] * 5000, [7200], [1, 3600, 2] * 40])
def test_subsample_fills_window_budget(lengths_s):
    examples = [
        VideoExample(Path(f"{i}.mp4"), "cut", None, "val", 5, 5 + length)
        for i, length in enumerate(lengths_s)
    ]
    selected = subsample_examples(examples, 500)
    assert 250 <= sum(example.end_s - example.start_s for example in selected) <= 500
    assert all(
        5 <= example.start_s < example.end_s <= 5 + lengths_s[int(example.path.stem)] for example in selected
    )
    assert selected == subsample_examples(examples, 500)


def test_training_files_calibrate_but_are_not_scored(tmp_path):
    train = write_image_examples(tmp_path, "train", "a")
    model = write_tiny_model(
        tmp_path / "m.onnx", provenance=build_provenance(build_dataset(train), None, False)
    )
    tracked = [replace(image, action=None) for image in write_image_examples(tmp_path, "val", "b", 2)]
    spec = calibrate(model, build_dataset(train, [replace(p, split="val") for p in train], tracked))
    assert spec.calibration.null_threshold > 0
    assert (spec.scores["examples"], "aae" in spec.scores, "top1" in spec.scores) == (2, True, False)


def test_validation_sample_keeps_rare_task(tmp_path, tiny_model):
    image = write_image_examples(tmp_path, "val", "a", 1)[0]
    dataset = build_dataset([replace(image, gaze=None)] * 40_000, [image])
    assert image in select_validation_examples(dataset, read_spec(tiny_model))
