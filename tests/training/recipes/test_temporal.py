"""The `starter` and `large` recipes, with tiny encoders."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from mcn.model.adaptation.base_model import BaseModelInfo
from mcn.model.adaptation.graph import append_head
from mcn.model.adaptation.head import EmbeddedExample, fit_head
from mcn.model.dataset.examples import Dataset, ImageExample
from mcn.model.dataset.loading import load_dataset
from mcn.model.inference.windowing import read_windows
from mcn.model.modelfile import read_model, read_spec, read_weights, write_model
from mcn.model.network.scenes import OutOfDistributionDetector
from mcn.model.network.vocabulary import ActionVocabulary
from mcn.model.runtime import open_runtime
from mcn.model.runtime.base import NetworkInput
from mcn.model.video import Video
from mcn.training.engine.initialization import FitOptions, WarmStart
from mcn.training.fit import fit
from mcn.training.recipes.temporal.large import LargeRecipe
from mcn.training.recipes.temporal.losses import compute_log_prior
from mcn.training.recipes.temporal.recipe import StarterRecipe, StarterSettings
from tests.support.scenes import write_scenes
from tests.support.trainers import build_trainer, use_one_thread  # noqa: F401

TINY = {"tiny_encoder": True, "rows": 4, "columns": 6, "time_steps": 2, "batch_size": 2, "unfreeze": 1}
VIDEO = {"video_rows": 2, "video_columns": 3}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return load_dataset(write_scenes(tmp_path_factory.mktemp("scenes"), train=6, val=3))


@pytest.fixture(scope="module")
def large(dataset, tmp_path_factory):
    options = FitOptions(
        "large", TINY | VIDEO | {"encoder_learning_rate": 0.05}, from_scratch=True, max_steps=3
    )
    return fit(dataset, tmp_path_factory.mktemp("large") / "large.onnx", options)


def test_large_export_has_verbs_nouns_and_prior_for_blank_frames(large, dataset):
    runtime = open_runtime(large, "cpu", precision="fp32")
    assert (runtime.spec.verbs, runtime.spec.nouns) == (("Take",), ("blue", "green", "red"))
    with Video(dataset.examples[0].path) as video:
        frames = next(read_windows(video, runtime.spec.geometry)).frames
    scene, blank = runtime.run([NetworkInput.from_frames(each, 3) for each in (frames, frames * 0)])
    assert scene.noun_likelihoods.sum() == pytest.approx(1)
    assert scene.embedding.shape == (3 * 32 + 256 + 32,)
    y, x = ((np.arange(count) + 0.5 - count / 2) / (0.15 * 48) for count in (48, 64))
    prior = np.exp(-(y[:, None] ** 2 + x**2) / 2)
    assert np.abs(blank.gaze_map - prior / prior.sum()).max() < 1e-6
    assert np.abs(scene.gaze_map - prior / prior.sum()).sum((1, 2)).min() > 0.1


@torch.no_grad()
def test_gaze_is_weighted_toward_center_only_in_unfamiliar_scene():
    recipe = StarterRecipe(["a", "b"], StarterSettings(**TINY))
    network, geometry = recipe.build().eval(), recipe.geometry  # Untrained gaze modules give a uniform map.
    frames = torch.zeros(1, 6, geometry.height, geometry.width, 3)
    frames[:, :, :, : geometry.width // 2] = 255
    inputs = (frames, torch.zeros(1, 24, 2), torch.zeros(1, 24), torch.zeros(1, 2), torch.ones(1, 2))

    def compute_central_mass():
        return network(*inputs).gaze_map[0, 12, 12:36, 16:48].sum().item()

    assert compute_central_mass() > 0.7
    descriptor = network.encoder.image(frames).mean((0, 2, 3, 4))
    network.scene_detector.scenes[0] = descriptor / descriptor.norm()
    assert compute_central_mass() == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize(("similarity", "expected"), [(1, 1), (0.82, 1), (0.71, 0.5), (0.3, 0.25)])
def test_confidence_scale_falls_with_scene_similarity(similarity, expected):
    detector = OutOfDistributionDetector(2)
    detector.scenes[0, 0] = 1
    features = torch.tensor([similarity, (1 - similarity**2) ** 0.5]).reshape(1, 2, 1, 1, 1)
    assert detector.compute_confidence_scale(features).item() == pytest.approx(expected, abs=1e-5)


def test_word_likelihoods_average_classifier_and_action_marginals():
    recipe = StarterRecipe(["Pour oil,pan", "Take oil", "Take pan"], StarterSettings(**TINY))
    logits = torch.tensor([[0.2, 0.2, 0.6, 0.5, 0.5, 0.9, 0.1]]).log()  # the actions, verbs and nouns
    verbs, nouns = recipe.build().recognition.compute_word_likelihoods(logits)
    assert verbs[0].tolist() == pytest.approx([0.35, 0.65])
    assert nouns[0].tolist() == pytest.approx([0.65, 0.35])


def test_large_export_can_be_adapted(large, dataset, tmp_path):
    file, original = read_model(large), open_runtime(large, "cpu", precision="fp32")
    base, windows = BaseModelInfo.from_file(file), []
    for example in dataset.examples[:2]:
        with Video(example.path) as video:
            windows.append(next(read_windows(video, file.spec.geometry)).frames)
    outputs = original.run([NetworkInput.from_frames(each, 3) for each in windows])
    nouns = torch.tensor(base.build_text_weights(file.spec.nouns) @ outputs[0].embedding / 2**0.5).softmax(0)
    # Each noun has one action, and the noun likelihoods are the mean of the two. The scene detector mixes in
    # a uniform distribution, which scales the deviations from it.
    own = 2 * outputs[0].noun_likelihoods - outputs[0].likelihoods
    deviations = [each - 1 / 3 for each in (nouns.numpy(), own)]
    np.testing.assert_allclose(*(each / np.abs(each).max() for each in deviations), atol=0.01)

    head = fit_head(
        [EmbeddedExample(name, o.embedding[None]) for name, o in zip("ab", outputs, strict=True)], base
    )
    append_head(file.model, head, head.build_spec(file.spec, "adapted"))
    write_model(tmp_path / "adapted.onnx", file.model)
    runtime = open_runtime(tmp_path / "adapted.onnx", "cpu", precision="fp32")
    adapted = runtime.run([NetworkInput.from_frames(each, 2) for each in windows])
    assert [each.likelihoods.argmax() for each in adapted] == [0, 1]
    np.testing.assert_allclose(adapted[0].gaze_map, outputs[0].gaze_map, atol=1e-6)


def test_init_from_model_file_equals_init_from_checkpoint(large):
    name = "encoder.video.blocks.1.mlp.fc1.weight"
    checkpoint = large.with_suffix(".run") / "checkpoint.safetensors"
    assert np.abs(load_file(checkpoint)[f"network/{name}"] - read_weights(large)[name]).max() > 1e-3
    torch.testing.assert_close(*(WarmStart.read(str(path)).weights[name] for path in (large, checkpoint)))


def test_init_transfers_verbs_and_nouns_by_name(large, dataset, tmp_path):
    parent = WarmStart.read(str(large))
    relabeled = replace(dataset, labels=("Drop red", "Take red"))
    start = build_trainer(relabeled, tmp_path, parent, max_steps=1).start
    assert start.header.spec.geometry == read_spec(large).geometry
    old, new = (weights["recognition.classify.weight"] for weights in (parent.weights, start.weights))
    # Old rows: three labels, Take, blue, green, red. New rows: two labels, Drop, Take, red.
    assert old[[2, 3, 6]].abs().sum(1).min() > 0
    assert torch.equal(new[[1, 3, 4]], old[[2, 3, 6]])
    assert not new[[0, 2]].any()


def test_large_extends_a_starter_and_trains_only_its_video_classifier(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(LargeRecipe, "load_pretrained", lambda *_: None)  # Tiny encoders have no weights.
    options = FitOptions("starter", TINY | {"unfreeze": 0}, from_scratch=True, max_steps=2)
    starter = fit(dataset, tmp_path / "starter.onnx", options, export=False)
    epochs = dict.fromkeys(["acted_on_epochs", "motion_epochs", "gaze_epochs"], 0)
    options = FitOptions("large", VIDEO | epochs, init=str(starter), max_steps=2)
    old, new = map(load_file, (starter, fit(dataset, tmp_path / "large.onnx", options, export=False)))
    assert [name for name in old if not np.array_equal(old[name], new[name]) and "scenes" not in name] == []
    assert new["network/recognition.classify_video.weight"].any()


def test_vocabulary_composes_actions_from_words():
    vocabulary = ActionVocabulary(["Turn on tap", "Pour oil,pan", "none"], ["Take pan"])
    assert (vocabulary.verbs, vocabulary.nouns) == (("Pour", "Take", "Turn on"), ("oil", "pan", "tap"))
    assert vocabulary.build_targets().tolist() == [[0, 2, 2], [1, 0, 0], [2, -1, -1], [3, 1, 1]]
    assert vocabulary.build_composition()[:, 1].tolist() == [1, 0, 0, 1, 0.5, 0]
    assert ActionVocabulary(["walking", "sitting", "using a phone"]).verbs == ()


def test_other_actions_need_frequent_words():
    actions = ["Take cup"] * 3 + ["Take lid"] * 2 + ["Put lid"] * 3 + ["Take typo"]
    examples = [ImageExample(Path("a.png"), action, None, "train") for action in actions]
    settings = StarterSettings().for_dataset(Dataset(tuple(examples), ("Take cup",)))
    assert settings.other_actions == ("Take lid",)
    log_prior = compute_log_prior(examples, ActionVocabulary(["Take cup"], settings.other_actions))
    assert log_prior.exp().tolist() == pytest.approx([0.6, 0.4, 1, 0.6, 0.4], abs=0.01)
