"""Withholds actions in scenes that are unlike the training data."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PROTOTYPE_COUNT = 64
OBJECT_PROBE_OUTPUTS = 64  # of the layer that learns boxed objects during tuning, hands among them
# A scene's score is its cosine similarity to the nearest prototype, plus a bonus for a visible hand.
HAND_BONUS = 0.2
MIN_SCENE_SCORE, FULL_SCENE_SCORE = 0.72, 0.8
# Below the usual similarity of an unseen wearer in the training scenes, the classifier is overconfident.
MIN_SIMILARITY, USUAL_SIMILARITY, MIN_CONFIDENCE_SCALE = 0.6, 0.82, 0.25
MIN_WEIGHT = 0.05  # keeps the order of flattened likelihoods


class OutOfDistributionDetector(nn.Module):
    """Scores a window from 0, for a scene unlike the training data, to 1."""

    scenes: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("scenes", torch.zeros(PROTOTYPE_COUNT, channels))
        self.hand = nn.Conv3d(channels, 1, 1)
        self.disable_hand_detection()

    @torch.no_grad()
    def disable_hand_detection(self) -> None:
        """Always grants HAND_BONUS, for data that has no hand boxes and may show no hands."""
        for parameter, value in zip(self.hand.parameters(), (0, 8), strict=True):
            parameter.fill_(value)

    def forward(self, features: Tensor) -> Tensor:
        hand = self.hand(features).flatten(3).amax(3).squeeze(1).sigmoid()
        score = (self._compute_similarity(features) + HAND_BONUS * hand).mean(1, keepdim=True)
        return ((score - MIN_SCENE_SCORE) / (FULL_SCENE_SCORE - MIN_SCENE_SCORE)).clamp(0, 1)

    def compute_confidence_scale(self, features: Tensor) -> Tensor:
        """Returns the (batch, 1) factor that lowers confidence in a scene only partly like the prototypes."""
        similarity = self._compute_similarity(features).mean(1, keepdim=True)
        scale = (similarity - MIN_SIMILARITY) / (USUAL_SIMILARITY - MIN_SIMILARITY)
        return scale.clamp(MIN_CONFIDENCE_SCALE, 1.0)

    def _compute_similarity(self, features: Tensor) -> Tensor:
        return (F.normalize(features.mean((3, 4)).transpose(1, 2), dim=2) @ self.scenes.T).amax(2)


def flatten_likelihoods(likelihoods: Tensor, weight: Tensor, allowed: Tensor) -> Tensor:
    """Mixes `weight` times `likelihoods` with a uniform distribution over the `allowed` columns."""
    weight = weight.clamp(min=MIN_WEIGHT)
    return weight * likelihoods + (1 - weight) * F.normalize(allowed, p=1)
