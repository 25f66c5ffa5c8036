"""The networks and losses against the figures in the papers."""

import math

import pytest
import torch

from mcn.model.network.encoders.i3d import pad_same
from mcn.training.data.clips import Clip
from mcn.training.recipes.beholder import BeholderRecipe, BeholderSettings
from mcn.training.recipes.losses import compute_action_loss, compute_gaze_image_loss, compute_gaze_kl_loss
from mcn.training.recipes.paper import PaperLosses, PaperRecipe, PaperSettings
from mcn.training.recipes.temporal.recipe import StarterRecipe, StarterSettings

LABELS = [str(number) for number in range(106)]


def test_paper_network_shapes_match_section_3_3():
    with torch.device("meta"):
        network = PaperRecipe(LABELS, PaperSettings()).build()
        features = network.encoder(torch.zeros(1, 24, 224, 224, 3, dtype=torch.uint8))
        likelihoods = torch.zeros(1, 106)
        assert features.shape == (1, 832, 6, 14, 14)
        assert network.saliency(features).shape == (1, 24, 224, 224)
        assert network.recognition.block(features).shape == (1, 1024, 3, 7, 7)
        assert network.action_gaze.generator(likelihoods).shape == (1, 64, 832, 3, 5, 5)
        assert network.action_gaze(features, likelihoods).shape == (1, 24, 224, 224)
    recognition = network.recognition
    assert (recognition.radius, recognition.gaze.out_features, recognition.non_gaze.out_features) == (
        1,
        512,
        256,
    )


def test_beholder_map_covers_whole_frame():
    with torch.device("meta"):
        network = BeholderRecipe(LABELS, BeholderSettings()).build()
        guidance = torch.zeros(1, 24, 2), torch.zeros(1, 24), torch.zeros(1, 106), torch.ones(1, 106)
        prediction = network(torch.zeros(1, 24, 240, 320, 3, dtype=torch.uint8), *guidance)
    assert (prediction.likelihoods.shape, prediction.gaze_map.shape) == ((1, 106), (1, 24, 15, 20))


def test_beholder_starter_encoder_reads_same_frames_as_starter():
    starter = StarterRecipe(LABELS, StarterSettings()).geometry
    expected = starter.model_copy(update={"positions": starter.positions[1::3]})
    assert BeholderRecipe(LABELS, BeholderSettings(encoder="starter")).geometry == expected


@pytest.mark.parametrize(
    ("length", "kernel", "before", "after"), [(224, 7, 2, 3), (56, 3, 0, 1), (15, 2, 0, 1), (15, 3, 1, 1)]
)
def test_padding_is_tensorflows_same(length, kernel, before, after):
    row = pad_same(torch.ones(1, 1, 1, 1, length), (1, 1, kernel), (1, 1, 2)).flatten().tolist()
    assert row == [0] * before + [1] * length + [0] * after


@pytest.mark.parametrize(
    ("baseline", "follows_predicted", "follows_measured", "sees_elsewhere"),
    [
        ("none", True, False, True),
        ("no-gaze", False, False, True),
        ("measured-gaze", False, True, False),
        ("gaze-region", True, False, False),
    ],
)
def test_each_baseline_trains_on_its_own_region(
    baseline, follows_predicted, follows_measured, sees_elsewhere
):
    settings = PaperSettings(shrink=16, baseline=baseline)
    torch.manual_seed(0)
    network = PaperRecipe(LABELS, settings).build().eval()
    channels, network.recognition.block = network.recognition.block.channels, torch.nn.Identity()
    features = torch.rand(1, channels, 3, 7, 7)

    def logits(features=features, predicted=1, measured=1):
        saliency = torch.full((1, 24, 7, 7), -20.0)
        saliency[..., predicted, predicted] = 0
        clips = Clip(None, torch.full((1, 24, 2), (measured + 0.5) / 7), torch.ones(1, 24), None)
        return PaperLosses(network, settings)._recognize_actions(features, saliency, clips)

    far_corner_changed = features.clone()
    far_corner_changed[..., 3:, 3:] += 1
    assert torch.equal(logits(), logits(predicted=5)) != follows_predicted
    assert torch.equal(logits(), logits(measured=5)) != follows_measured
    assert torch.equal(logits(), logits(far_corner_changed)) != sees_elsewhere


def test_gaze_image_target_is_gaussian_with_unit_peak():
    logits = torch.zeros(1, 1, 224, 224, requires_grad=True)
    compute_gaze_image_loss(
        logits, torch.tensor([[[100.5, 60.5]]]) / 224, torch.ones(1, 1), sigma=18
    ).backward()
    target = 0.5 - logits.grad[0, 0] * 224**2  # the gradient of binary cross-entropy is sigmoid - target
    assert target[60, [100, 118, 136]].tolist() == pytest.approx([1, math.exp(-0.5), math.exp(-2)], abs=1e-4)


def test_kl_loss_prior_is_gaussian_or_uniform():
    logits, gaze = torch.tensor([[[[0.0, math.log(3)]]]]), torch.tensor([[[0.25, 0.5]]])
    near = 1 / (1 + math.exp(-0.5))
    to_gaussian = 0.25 * math.log(0.25 / near) + 0.75 * math.log(0.75 / (1 - near))
    to_uniform = 0.25 * math.log(0.5) + 0.75 * math.log(1.5)
    assert compute_gaze_kl_loss(logits, gaze, torch.ones(1, 1), 1.0).item() == pytest.approx(
        to_gaussian, abs=1e-6
    )
    assert compute_gaze_kl_loss(logits, gaze, torch.zeros(1, 1), 1.0).item() == pytest.approx(
        to_uniform, abs=1e-6
    )


def test_action_loss_ignores_unlabeled_clips():
    logits = torch.tensor([[0.0, 0.0], [-9.0, 9.0]])
    assert compute_action_loss(logits, torch.tensor([1, -1])).item() == pytest.approx(math.log(2))
    assert compute_action_loss(logits, torch.tensor([-1, -1])).item() == 0
