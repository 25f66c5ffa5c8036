"""Summarizes what the training images show: their scenes and their boxed objects."""

from collections import Counter
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mcn.model.dataset.examples import Example, ImageExample
from mcn.model.network.scenes import OutOfDistributionDetector
from mcn.training.recipes.losses import OBJECT_BIAS, OBJECT_INPUT_SCALE


@torch.no_grad()
def fit_prototypes(prototypes: Tensor, descriptors: Tensor) -> None:
    """Overwrites `prototypes` with the k-means centers of the normalized `descriptors`."""
    from sklearn.cluster import KMeans  # slow to import, and data loading processes import this module

    centers = F.normalize(descriptors.float().cpu()).unique(dim=0)
    if len(centers) > len(prototypes):
        kmeans = KMeans(len(prototypes), random_state=0).fit(centers.numpy())
        centers = torch.from_numpy(kmeans.cluster_centers_)
    prototypes.zero_()[: len(centers)].copy_(F.normalize(centers))


@torch.no_grad()
def copy_hand_probe(detector: OutOfDistributionDetector, probe: nn.Module, classes: Sequence[str]) -> None:
    """Gives `detector` the row of `probe` that was trained on boxes labeled "hand", if there is one."""
    if "hand" in classes:
        weight, bias = (each[classes.index("hand")] for each in probe.parameters())
        weight, bias = OBJECT_INPUT_SCALE * weight.reshape(1, -1, 1, 1, 1), OBJECT_BIAS + bias[None]
        detector.hand.load_state_dict({"weight": weight, "bias": bias})


def has_acted_on_box(example: Example) -> bool:
    return isinstance(example, ImageExample) and any(box.acted_on for box in example.boxes)


def list_object_classes(examples: Sequence[Example], max_count: int) -> tuple[str, ...]:
    """Returns the boxes' most frequent labels."""
    counts = Counter(box.label for e in examples if isinstance(e, ImageExample) for box in e.boxes)
    return tuple(label for label, _ in counts.most_common(max_count))
