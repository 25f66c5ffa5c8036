"""The `starter` recipe: optionally tunes the encoder, then trains the heads on cached features."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypeVar

import numpy as np
import torch
from accelerate.utils import send_to_device
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor, nn

from mcn.model.dataset.examples import Dataset, Example, ImageExample, VideoExample, filter_labeled
from mcn.model.labels import find_opposite_labels, split_label
from mcn.model.network.encoders import dinov2
from mcn.model.network.encoders.streams import MultiStreamEncoder
from mcn.model.network.encoders.transformer import find_adaptable_layers
from mcn.model.network.encoders.vjepa import VjepaEncoder
from mcn.model.network.scenes import OBJECT_PROBE_OUTPUTS
from mcn.model.network.temporal import TemporalMCN
from mcn.model.network.vocabulary import ActionVocabulary
from mcn.model.spec import FRAMES_PER_STEP, WINDOW_FRAMES, Geometry
from mcn.training.data.cache.features import (
    EncodedClips,
    FeatureCache,
    FeatureExtractor,
    WindowReference,
    list_tiled_windows,
)
from mcn.training.data.cache.frames import cache_frames
from mcn.training.data.clips import RandomClips, TargetBuilder
from mcn.training.data.sampling import BatchSampler, ZippedSamples
from mcn.training.data.views import RandomViews, View, ViewAugmentation, ViewPlan, render_views
from mcn.training.recipes.dinov2 import CachedFeatureSettings, load_kernel_weights
from mcn.training.recipes.recipe import ClassAxis, Recipe, Stage, TrainingJob, warm_cosine
from mcn.training.recipes.scenes import copy_hand_probe, fit_prototypes, has_acted_on_box, list_object_classes
from mcn.training.recipes.temporal.losses import JointLoss, compute_log_prior, encode_frames

MIN_WORD_EXAMPLES = 5
SOURCE_PX_PER_CELL = 20  # frames are decoded larger than the encoders read them, so that crops stay sharp
SCENE_BATCHES = 32
OPPOSITE_VERBS = {"take": "put", "open": "close", "turn on": "turn off"}


class StarterSettings(CachedFeatureSettings, frozen=True):
    encoder: Literal["dinov2"] = "dinov2"
    weights: Path | None = Field(None, description="A `kernel` model file, whose tuned blocks are used.")
    rows: int = Field(12, ge=4, description="The encoders read frames of rows x columns patches.")
    columns: int = Field(16, ge=4)
    time_steps: int = Field(3, ge=2, le=8, description="Steps of three frames in each window.")
    other_actions: tuple[str, ...] = Field((), description="Filled in from --other-actions.")
    batch_size: int = Field(32, ge=2, description="Over all processes.")
    unfreeze: int = Field(0, ge=0, le=24, description="How many of each encoder's last blocks are tuned.")
    adapter_rank: int = Field(16, ge=1)
    tuning_epochs: float = Field(6.5, gt=0)
    encoder_learning_rate: float = Field(5e-4, gt=0)
    learning_rate: float = Field(2e-3, gt=0)
    flip: bool = Field(False, description="Mirror half of the augmented views.")
    workers: int | None = Field(None, ge=0, description="Processes that decode the tuning samples.")
    acted_on_epochs: float = Field(5, ge=0, description="Only images with boxes take part.")
    motion_epochs: float = Field(10, ge=0, description="For all heads together.")
    gaze_epochs: float = Field(2, ge=0, description="For the gaze heads alone.")
    least_steps: int = Field(100, ge=1, description="A head with little data still takes this many steps.")

    def for_dataset(self, dataset: Dataset) -> Self:
        """Lists the other actions whose verb and noun are both frequent enough to learn."""
        actions = [example.action for example in dataset.split("train") if example.action]
        if not actions:
            return self
        words = {
            action: (parts.verb, parts.nouns[0]) for action in set(actions) if (parts := split_label(action))
        }
        counts = Counter(word for action in actions for word in words.get(action, ()))
        others = (
            action
            for action in set(actions).difference(dataset.labels)
            if all(counts[word] >= MIN_WORD_EXAMPLES for word in words.get(action, ()))
        )
        return self.model_copy(update={"other_actions": tuple(sorted(others))})


def _use_channels_last(network: nn.Module) -> None:
    """Changes the memory layout of the 3D convolutions, which saves about 30% of a step on a CPU."""
    for module in network.modules():
        if isinstance(module, nn.Conv3d):
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last_3d)


SettingsT = TypeVar("SettingsT", bound=StarterSettings)


class StarterRecipe(Recipe[SettingsT, TemporalMCN]):
    name = "starter"
    settings_type: ClassVar[type[StarterSettings]] = StarterSettings
    architecture_settings: ClassVar[tuple[str, ...]] = (
        "rows",
        "columns",
        "time_steps",
        "other_actions",
        "tiny_encoder",
    )

    def __init__(self, labels: Sequence[str], settings: SettingsT) -> None:
        super().__init__(labels, settings)
        self.vocabulary = ActionVocabulary(labels, settings.other_actions)
        self.verbs, self.nouns = self.vocabulary.verbs, self.vocabulary.nouns
        actions = self.vocabulary.actions
        opposites = find_opposite_labels(actions, OPPOSITE_VERBS).items()
        self.augmentation = ViewAugmentation(settings.flip, {actions[a]: actions[b] for a, b in opposites})
        self.grid = (settings.rows, settings.columns)
        self.image_size = dinov2.TINY if settings.tiny_encoder else dinov2.SMALL

    def get_class_axes(self) -> dict[str, ClassAxis]:
        words = [*(("verb", verb) for verb in self.verbs), *(("noun", noun) for noun in self.nouns)]
        return super().get_class_axes() | {
            "recognition.classify.weight": ClassAxis(0, [*self.labels, *words]),
            "recognition.log_prior": ClassAxis(0, [*self.vocabulary.actions, *words]),
        }

    @property
    def geometry(self) -> Geometry:
        return self._build_geometry(self.image_size.patch_px)

    def _build_source_geometry(self) -> Geometry:
        return self.geometry if self.settings.tiny_encoder else self._build_geometry(SOURCE_PX_PER_CELL)

    def _build_geometry(self, px_per_cell: int) -> Geometry:
        frame_count = FRAMES_PER_STEP * self.settings.time_steps
        positions = tuple(int((index + 0.5) * WINDOW_FRAMES / frame_count) for index in range(frame_count))
        return Geometry(
            width=self.grid[1] * px_per_cell, height=self.grid[0] * px_per_cell, positions=positions
        )

    def build(self) -> TemporalMCN:
        settings = self.settings
        image, video = dinov2.Dinov2Encoder(self.grid, self.image_size), self._build_video_encoder()
        if settings.unfreeze:
            tuned: list[nn.Module] = [image.blocks[-settings.unfreeze :]]
            if video:
                tuned += [video.blocks[-settings.unfreeze :], video.pooler_blocks, video.pooler]
            for layer in find_adaptable_layers(nn.ModuleList(tuned)):
                layer.add_adapter(settings.adapter_rank)
        return TemporalMCN(MultiStreamEncoder(image, video), self.vocabulary, self.geometry.positions)

    def _build_video_encoder(self) -> VjepaEncoder | None:
        return None

    def load_pretrained(self, network: TemporalMCN) -> None:
        self.settings.check_published_weights()
        network.encoder.image.load_published_weights()
        if self.settings.weights:
            modules = {
                "encoder.blocks.": network.encoder.image.blocks,
                "familiarity.hand.": network.scene_detector.hand,
            }
            load_kernel_weights(self.settings.weights, modules)

    def stages(self, network: TemporalMCN, job: TrainingJob) -> Iterator[Stage]:
        settings, examples = self.settings, job.dataset.split("train")
        if job.device.type == "cpu":
            _use_channels_last(network)
        loss = JointLoss(network, self.vocabulary, self.geometry, examples)
        gaze_heads: list[nn.Module] = [network.saliency, network.action_gaze, network.fusion]
        # An inherited head reads the shared context as it is, so that stays frozen beside it.
        heads: list[nn.Module] = [] if job.kept else [network.context]
        if filter_labeled("gaze", examples):
            heads += gaze_heads
        if filter_labeled("action", examples):
            heads.append(network.recognition)
            network.recognition.log_prior.copy_(compute_log_prior(examples, self.vocabulary))
        object_classes = list_object_classes(examples, OBJECT_PROBE_OUTPUTS)
        if settings.unfreeze and not job.kept:
            yield self._build_tuning_stage(network, heads, loss, object_classes, job)
            copy_hand_probe(network.scene_detector, network.probes["objects"], object_classes)
        if "action" not in job.kept:
            if "hand" not in object_classes:
                network.scene_detector.disable_hand_detection()
            self._fit_scene_prototypes(network, examples, job)
        if not (settings.acted_on_epochs or settings.motion_epochs or settings.gaze_epochs):
            return

        clips = self._encode_clips(network, job)
        boxed, tracked = clips.filter_examples(has_acted_on_box), clips.filter_examples(lambda e: e.gaze)
        context: list[nn.Module] = [network.context]
        for name, epochs, samples, modules in [
            ("acted-on", 0 if job.kept else settings.acted_on_epochs, boxed, context),
            ("motion", settings.motion_epochs, clips, heads),
            ("gaze", settings.gaze_epochs, tracked, gaze_heads),
        ]:
            steps = samples.count_steps(epochs, settings.batch_size)
            yield Stage(
                name,
                steps and max(steps, settings.least_steps),
                settings.batch_size,
                samples,
                modules,
                self._build_optimizer(modules),
                loss.compute_from_grid_cache,
                schedule=warm_cosine,
            )

    def _build_optimizer(
        self, heads: Sequence[nn.Module], adapters: Sequence[nn.Module] = ()
    ) -> torch.optim.Optimizer:
        groups: list[dict[str, Any]] = [
            {"params": nn.ModuleList(heads).parameters(), "lr": self.settings.learning_rate},
            {"params": nn.ModuleList(adapters).parameters(), "lr": self.settings.encoder_learning_rate},
        ]
        return torch.optim.AdamW(groups, weight_decay=0.05, fused=True)

    def _build_tuning_stage(
        self,
        network: TemporalMCN,
        heads: Sequence[nn.Module],
        loss: JointLoss,
        object_classes: tuple[str, ...],
        job: TrainingJob,
    ) -> Stage:
        """Builds a stage in which each step takes one batch of videos and one of images."""
        settings, examples = self.settings, job.dataset.split("train")
        geometry = self._build_source_geometry()
        builder = TargetBuilder(self.vocabulary.actions, self.grid, object_classes)
        sources = []
        for is_image in (False, True):
            if group := [example for example in examples if isinstance(example, ImageExample) == is_image]:
                use_cache = job.device.type != "cpu" and not job.max_steps
                cache_paths = cache_frames(group, geometry, settings.cache_gb) if use_cache else {}
                sources.append(RandomViews(group, geometry, builder, self.augmentation, cache_paths))
        adapters = [layer.adapter for layer in find_adaptable_layers(network.encoder) if layer.adapter]
        return Stage(
            "tuning",
            math.ceil(
                settings.tuning_epochs * max(len(each.examples) for each in sources) / settings.batch_size
            ),
            settings.batch_size,
            ZippedSamples(sources),
            [*heads, network.probes, *adapters],
            self._build_optimizer([*heads, network.probes], adapters),
            loss.compute_from_views,
            schedule=warm_cosine,
            max_grad_norm=5.0,
            workers=job.count_workers(settings.workers),
            bfloat16_on_cpu=True,
        )

    @torch.no_grad()
    def _fit_scene_prototypes(
        self, network: TemporalMCN, examples: Sequence[Example], job: TrainingJob
    ) -> None:
        geometry = self._build_geometry(self.image_size.patch_px).model_copy(update={"positions": (0,)})
        batch_size = min(self.settings.batch_size, len(examples))
        batch_count = min(SCENE_BATCHES, job.max_steps or math.ceil(len(examples) / batch_size))
        batches = BatchSampler(RandomClips(examples, geometry, ()), job.seed, batch_size).read(
            range(batch_count)
        )
        frames: Iterator[Tensor] = (send_to_device(batch.frames, job.device) for batch in batches)
        descriptors = [network.encoder.image(batch).mean((2, 3, 4)) for batch in frames]
        fit_prototypes(network.scene_detector.scenes, torch.cat(descriptors))

    def _encode_clips(self, network: TemporalMCN, job: TrainingJob) -> EncodedClips:
        settings, encoder = self.settings, network.encoder
        shape = (settings.time_steps, *self.grid, encoder.grid_channels)
        weights = list(encoder.image.parameters())
        extractor = FeatureExtractor(partial(encode_frames, network), weights, shape, self._render_frames)
        cache = FeatureCache(extractor, self.geometry, settings.cache_gb, settings.mixed_precision)
        builder = TargetBuilder(self.vocabulary.actions, self.grid)
        slots = self.geometry.positions[1::FRAMES_PER_STEP]
        return settings.encode_clips(cache, job, self._list_windows, builder, slots)

    def _list_windows(self, example: Example, fingerprint: str) -> list[WindowReference]:
        """Lists the unmodified windows, and then `shots` - 1 augmented views."""
        windows = (
            list_tiled_windows(example, fingerprint)
            if isinstance(example, VideoExample)
            else [WindowReference((fingerprint,), ViewPlan(example))]
        )
        for shot in range(1, self.settings.shots):
            rng = np.random.default_rng((int(fingerprint, 16), shot, round(1000 * windows[0].plan.start_s)))
            plan = self.augmentation.draw_plan(example, rng)
            key = (*windows[0].key, shot, plan.is_reversed, self.settings.flip)
            windows.append(WindowReference(key, plan))
        return windows

    def _render_frames(self, plan: ViewPlan) -> tuple[NDArray[np.float32], NDArray[np.float64]]:
        view, slot_times_s = plan.read_view(self._build_source_geometry())
        batch = View(*(field.unsqueeze(0) for field in view))
        return render_views(batch, self.geometry.width, self.geometry.height)[0].numpy(), slot_times_s
