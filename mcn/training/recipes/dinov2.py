"""What the recipes on per-frame DINOv2 share: the encoder's size, and its cached tokens."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor, nn

from mcn.model.dataset.examples import Example, VideoExample
from mcn.model.errors import InputError
from mcn.model.modelfile import read_weights
from mcn.model.network.encoders.dinov2 import SMALL, TINY, Dinov2Encoder
from mcn.model.network.encoders.published import load_weights
from mcn.model.spec import WINDOW_FRAMES, Geometry
from mcn.training.data.cache.features import (
    EncodedClip,
    EncodedClips,
    FeatureCache,
    FeatureExtractor,
    WindowLister,
    WindowReference,
    list_tiled_windows,
)
from mcn.training.data.clips import TargetBuilder, read_window
from mcn.training.data.views import ViewPlan
from mcn.training.data.virtual_camera import CameraPath
from mcn.training.recipes.recipe import Settings, TrainingJob

GEOMETRY = Geometry(width=252, height=196, positions=(0, 5, 9, 14, 18, 23))
STARTER_GEOMETRY = Geometry(width=224, height=168, positions=(4, 12, 20))  # of its image stream, by default
TRIAL_EXAMPLES_PER_STEP = 16


def limit_trial_examples(examples: Sequence[Example], job: TrainingJob) -> Sequence[Example]:
    """Subsamples `examples` evenly if `job` has `max_steps`, so that a trial encodes few of them."""
    if not job.max_steps:
        return examples
    return examples[:: len(examples) // (job.max_steps * TRIAL_EXAMPLES_PER_STEP) + 1]


def load_kernel_weights(path: Path, modules: Mapping[str, nn.Module]) -> None:
    """Loads each of `modules` from the weights with its prefix in `path`, a `kernel` model file."""
    stored = {name: torch.from_numpy(array) for name, array in read_weights(path).items()}
    if "familiarity.hand.weight" not in stored:
        raise InputError(f"weights={path} is not a model of the kernel recipe.")
    for prefix, module in modules.items():
        load_weights(module, {name.removeprefix(prefix): tensor for name, tensor in stored.items()})


def read_plan_frames(geometry: Geometry, plan: ViewPlan) -> tuple[NDArray[np.uint8], NDArray[np.float64]]:
    """Returns a video's window or the camera's pan over an image, and the times of its slots."""
    if isinstance(plan.example, VideoExample):
        window = read_window(plan.example, geometry, plan.start_s)
        return window.frames, window.slot_times_s
    return plan.camera.render_frames(plan.example, geometry), np.zeros(WINDOW_FRAMES)


class CachedFeatureSettings(Settings, frozen=True):
    shots: int = Field(2, ge=1, description="How many clips the virtual camera makes of each image.")
    tiny_encoder: bool = Field(False, description="A two-block encoder on small frames, for --from-scratch.")

    def check_published_weights(self) -> None:
        if self.tiny_encoder:
            raise InputError("The tiny encoder has no published weights. Add --from-scratch.")

    def encode_clips(
        self,
        cache: FeatureCache,
        job: TrainingJob,
        list_windows: WindowLister,
        builder: TargetBuilder,
        step_slots: Sequence[int],
    ) -> EncodedClips:
        """Fills `cache` with the training examples."""
        examples = limit_trial_examples(job.dataset.split("train"), job)
        return EncodedClips(cache, cache.prepare_windows(examples, list_windows), builder, step_slots)


class Dinov2Settings(CachedFeatureSettings, frozen=True):
    def get_dinov2_geometry(self) -> Geometry:
        geometry = STARTER_GEOMETRY if self.encoder == "starter" else GEOMETRY
        return geometry.model_copy(update={"width": 84, "height": 84}) if self.tiny_encoder else geometry

    def build_dinov2(self) -> Dinov2Encoder:
        geometry, size = self.get_dinov2_geometry(), TINY if self.tiny_encoder else SMALL
        return Dinov2Encoder((geometry.height // size.patch_px, geometry.width // size.patch_px), size)

    def list_windows(self, example: Example, fingerprint: str) -> list[WindowReference]:
        """Tiles a video, or pans over an image `shots` times."""
        if isinstance(example, VideoExample):
            return list_tiled_windows(example, fingerprint)
        generators = (np.random.default_rng((int(fingerprint, 16), shot)) for shot in range(self.shots))
        return [
            WindowReference((fingerprint, shot), ViewPlan(example, CameraPath.draw_random(rng)))
            for shot, rng in enumerate(generators)
        ]

    def open_token_cache(
        self,
        encoder: Dinov2Encoder,
        start: int = 0,
        stop: int | None = None,
        source: FeatureCache | None = None,
    ) -> FeatureCache:
        """Opens the cache of the tokens after block `stop`, computed from `source` at block `start`."""
        geometry = self.get_dinov2_geometry()

        def extract(inputs: Tensor) -> Tensor:
            tokens = inputs.flatten(0, 1).float() if source else encoder.embed_patches(inputs)
            return encoder.forward_blocks(tokens, start, stop).unflatten(0, inputs.shape[:2])

        layers = [encoder.patches, *encoder.blocks[:stop], *([encoder.norm] if stop is None else [])]
        weights = [encoder.class_token, encoder.positions, *nn.ModuleList(layers).parameters()]
        shape = (len(geometry.positions), 1 + encoder.grid[0] * encoder.grid[1], encoder.channels)
        limit_gb = self.cache_gb if stop is None else self.cache_gb / 2  # the final tokens need as much again
        extractor = FeatureExtractor(extract, weights, shape, partial(read_plan_frames, geometry))
        return FeatureCache(extractor, geometry, limit_gb, self.mixed_precision, source)


def to_feature_grid(clips: EncodedClip) -> Tensor:
    """Converts a batch's cached tokens to features as the encoder gives them."""
    grid = clips.targets.acted_on.shape[2:]
    return clips.features[:, :, 1:].float().unflatten(2, grid).permute(0, 4, 1, 2, 3)
