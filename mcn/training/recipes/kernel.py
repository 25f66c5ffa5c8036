"""DINOv2 with its last blocks tuned, kernel ridge regression for actions, and small gaze heads."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from accelerate.utils import send_to_device
from pydantic import Field
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.metrics.pairwise import cosine_similarity
from torch import Tensor, nn

from mcn.model.adaptation.ridge import fit_kernel_ridge, fit_sharpness
from mcn.model.dataset.examples import VideoExample
from mcn.model.network.kernel import KernelMCN, KernelRecognition, apply_gaussian_kernel
from mcn.model.network.maps import create_gaussian_maps
from mcn.model.network.recognition import narrow_to_object
from mcn.model.network.scenes import OBJECT_PROBE_OUTPUTS
from mcn.model.spec import Geometry
from mcn.training.data.cache.features import EncodedClip, EncodedClips
from mcn.training.data.clips import TargetBuilder
from mcn.training.data.sampling import BatchSampler
from mcn.training.recipes.dinov2 import Dinov2Settings, to_feature_grid
from mcn.training.recipes.losses import (
    compute_action_loss,
    compute_grid_gaze_loss,
    compute_map_loss,
    compute_masked_mean,
    compute_object_loss,
)
from mcn.training.recipes.recipe import LossFunction, Recipe, Stage, TrainingJob, warm_cosine
from mcn.training.recipes.scenes import copy_hand_probe, fit_prototypes, has_acted_on_box, list_object_classes

CHANNEL_DROPOUT = 0.3
KEPT_TOKEN_FRACTION = 0.25

BATCH_SIZE = 32
MAX_SAMPLES = 16_000
RIDGE, JITTER = 0.1, 0.01
NON_GAZE_RIDGE = 10  # times the gaze region's: the rest of the frame says less
FOLD_COUNT = 5
TYPICAL_SHARPNESS = 20.0


class KernelSettings(Dinov2Settings, frozen=True):
    encoder: Literal["dinov2"] = "dinov2"
    batch_size: int = Field(32, ge=2, description="Over all processes.")
    unfreeze: int = Field(2, ge=0, le=12, description="How many of the encoder's last blocks are tuned.")
    tuning_epochs: float = Field(6.5, gt=0)
    encoder_learning_rate: float = Field(1e-4, gt=0)
    learning_rate: float = Field(5e-3, gt=0)
    acted_on_epochs: float = Field(10, ge=0, description="Only images with boxes take part.")
    gaze_epochs: float = Field(5, ge=0, description="For the saliency and the action-based stage, each.")
    motion_epochs: float = Field(10, ge=0, description="Only video takes part.")
    least_steps: int = Field(150, ge=1, description="A head with little data still takes this many steps.")


class KernelRecipe(Recipe[KernelSettings, KernelMCN]):
    name = "kernel"
    settings_type = KernelSettings
    label_axes: ClassVar[Mapping[str, int]] = {
        **Recipe.label_axes,
        **dict.fromkeys(["motion.classify.weight", "probes.action.weight", "probes.action.bias"], 0),
    }

    @property
    def geometry(self) -> Geometry:
        return self.settings.get_dinov2_geometry()

    def build(self) -> KernelMCN:
        return KernelMCN(self.settings.build_dinov2(), len(self.labels), self.geometry.positions)

    def load_pretrained(self, network: KernelMCN) -> None:
        self.settings.check_published_weights()
        network.encoder.load_published_weights()

    def stages(self, network: KernelMCN, job: TrainingJob) -> Iterator[Stage]:
        settings, losses, encoder = self.settings, HeadLosses(network), network.encoder
        is_tuned = settings.unfreeze and not job.kept
        depth = max(len(encoder.blocks) - settings.unfreeze, 0) if is_tuned else None
        cache = settings.open_token_cache(encoder, stop=depth)
        builder = TargetBuilder(self.labels, encoder.grid)
        clips = settings.encode_clips(cache, job, settings.list_windows, builder, self.geometry.positions)
        frames = replace(clips, one_frame=True)
        network.familiarity.disable_hand_detection()
        if depth is not None:
            classes = list_object_classes(frames.examples, OBJECT_PROBE_OUTPUTS - 1)
            boxed_frames = replace(frames, target_builder=replace(builder, object_classes=classes))
            yield self._build_tuning_stage(network, boxed_frames, depth)
            copy_hand_probe(network.familiarity, network.probes["things"], ("gaze", *classes))
            frames = replace(frames, cache=settings.open_token_cache(encoder, start=depth, source=cache))
            frames.cache.store_windows(frames.windows)
        batches = iter_batches(frames, max(frames.count_steps(1, 1), 256), job)
        descriptors = torch.cat([batch.features[:, 0, 1:].float().mean(1) for batch in batches])
        fit_prototypes(network.familiarity.scenes, descriptors)

        build_stage, boxed = self._build_head_stage, frames.filter_examples(has_acted_on_box)
        tracked = frames.filter_examples(lambda e: e.gaze)
        labeled = frames.filter_examples(lambda e: e.action in self.labels)
        yield build_stage(
            "acted-on", settings.acted_on_epochs, boxed, losses.compute_acted_on, network.acted_on
        )
        yield build_stage(
            "saliency", settings.gaze_epochs, tracked, losses.compute_saliency, network.saliency
        )

        has_video = any(isinstance(example, VideoExample) for example in labeled.examples)
        if labeled.windows:
            labeled = replace(labeled, one_frame=not has_video)
            loss = losses.build_motion_loss(fit_kernel_ridge_classifier(network, labeled, job))
            yield build_stage("motion", settings.motion_epochs * has_video, labeled, loss, network.motion)

        modules = [network.action_gaze, network.fusion]
        tracked = replace(tracked, one_frame=not has_video)  # A video's action may not show in one frame.
        yield build_stage("action-gaze", settings.gaze_epochs, tracked, losses.compute_action_gaze, *modules)

    def _build_tuning_stage(self, network: KernelMCN, frames: EncodedClips, depth: int) -> Stage:
        """Has no minimum step count, so that little data changes the encoder little."""
        settings, blocks = self.settings, network.encoder.blocks[depth:]
        groups: list[dict[str, Any]] = [
            {"params": blocks.parameters(), "lr": settings.encoder_learning_rate},
            {"params": network.probes.parameters(), "lr": settings.learning_rate},
        ]
        return Stage(
            "tuning",
            frames.count_steps(settings.tuning_epochs, settings.batch_size),
            settings.batch_size,
            frames,
            [blocks, network.probes],
            torch.optim.AdamW(groups, weight_decay=0.05),
            TuningLoss(network, depth, self.labels),
            schedule=warm_cosine,
            bfloat16_on_cpu=True,
        )

    def _build_head_stage(
        self, name: str, epochs: float, clips: EncodedClips, loss: LossFunction, *modules: nn.Module
    ) -> Stage:
        settings = self.settings
        steps = clips.count_steps(epochs, settings.batch_size)
        parameters = nn.ModuleList(modules).parameters()
        optimizer = torch.optim.AdamW(parameters, settings.learning_rate, weight_decay=0.1)
        steps = steps and max(steps, settings.least_steps)
        return Stage(name, steps, settings.batch_size, clips, modules, optimizer, loss, schedule=warm_cosine)


def _drop_channels(clips: EncodedClip) -> Tensor:
    return F.dropout3d(to_feature_grid(clips), CHANNEL_DROPOUT)


class HeadLosses:
    def __init__(self, network: KernelMCN) -> None:
        self.network = network

    def compute_acted_on(self, clips: EncodedClip) -> dict[str, Tensor]:
        logits = self.network.acted_on(_drop_channels(clips))
        return {"acted_on": compute_map_loss(logits, clips.targets.acted_on)}

    def compute_saliency(self, clips: EncodedClip) -> dict[str, Tensor]:
        logits = self.network.saliency(_drop_channels(clips))
        return {"saliency": compute_grid_gaze_loss(logits, clips.targets, self.network.positions)}

    def build_motion_loss(self, held_out_logits: Tensor) -> LossFunction:
        """Trains motion on the errors that the regression makes on examples that it was not fitted on."""

        def compute_loss(clips: EncodedClip) -> dict[str, Tensor]:
            logits = held_out_logits[clips.example_index] + self.network.motion(_drop_channels(clips))
            return {"motion": compute_action_loss(logits, clips.targets.action)}

        return compute_loss

    def compute_action_gaze(self, clips: EncodedClip) -> dict[str, Tensor]:
        network, features, targets = self.network, to_feature_grid(clips), clips.targets
        with torch.autocast(features.device.type, enabled=False):  # The kernel needs float32.
            recognize = network.build_recognizer(features, targets.gaze, torch.zeros_like(targets.gaze_mask))
            logits = recognize(network.saliency(features))
        features = _drop_channels(clips)
        action_based = network.action_gaze(features, logits.softmax(1))
        fused = network.fusion(network.saliency(features), action_based.detach())
        return {
            name: compute_grid_gaze_loss(each, targets, network.positions)
            for name, each in {"action_gaze": action_based, "fused": fused}.items()
        }


class TuningLoss:
    """Tunes the last blocks through linear probes, on a quarter of one frame's tokens at a time.

    The probes predict the action, and each token's objects or, without boxes, whether it is looked at.
    """

    def __init__(self, network: KernelMCN, depth: int, labels: Sequence[str]) -> None:
        self.network, self.depth, self.label_similarity = network, depth, compute_label_similarity(labels)

    def __call__(self, clips: EncodedClip) -> dict[str, Tensor]:
        targets = clips.targets
        probes, (rows, columns) = self.network.probes, targets.acted_on.shape[2:]
        tracked = targets.gaze_mask[:, :1]
        point = torch.where(tracked > 0, targets.gaze[:, 0], 0.5)
        gaze = create_gaussian_maps(point, rows, columns, 0.22 * rows).flatten(1)
        relevance = (F.normalize(targets.acted_on.flatten(1), p=1) + 0.15 * gaze + 1e-5).log()
        kept = (0.4 * relevance).softmax(1).multinomial(int(KEPT_TOKEN_FRACTION * rows * columns))

        tokens = clips.features[:, 0].take_along_dim(F.pad(kept + 1, (1, 0)).unsqueeze(2), 1)
        patches = self.network.encoder.forward_blocks(tokens.float(), self.depth)[:, 1:].float()
        pooled = (relevance.gather(1, kept).softmax(1).unsqueeze(2) * patches).sum(1)
        pooled = F.dropout((pooled - pooled.mean(0)) / (pooled.var(0, correction=0) + 1e-3).sqrt(), 0.2) / 2
        action_logits = probes["action"](pooled) @ self.label_similarity.to(pooled.device)

        looked_at = (gaze / gaze.amax(1, keepdim=True)) ** 8
        expected = torch.cat([looked_at.unsqueeze(1), targets.objects.flatten(2)], 1)
        losses = compute_object_loss(probes["things"], patches, expected.take_along_dim(kept.unsqueeze(1), 2))
        has_boxes = targets.objects.flatten(1).sum(1) > 0
        return {
            "action": compute_action_loss(action_logits, targets.action, smoothing=0.1),
            "objects": compute_masked_mean(losses[:, 1:].sum(1), has_boxes) / 2,
            "gaze": compute_masked_mean(losses[:, 0], tracked[:, 0] * ~has_boxes),
        }


def compute_label_similarity(labels: Sequence[str]) -> Tensor:
    """Returns (labels, labels): 1 for a label with itself, and up to 0.5 for the words that two share."""
    words = CountVectorizer(token_pattern=r"[^\s,]+|^", binary=True).fit_transform(labels)
    return (torch.eye(len(labels)) + torch.from_numpy(cosine_similarity(words)).float()) / 2


@torch.no_grad()
def fit_kernel_ridge_classifier(network: KernelMCN, clips: EncodedClips, job: TrainingJob) -> Tensor:
    """Fits the recognition by kernel ridge regression.

    Returns (examples, labels) logits, each from a regression that left its example out.
    """
    recognition, parts = network.recognition, []
    for batch in iter_batches(clips, clips.count_steps(6 if clips.one_frame else 2, 1), job):
        features = to_feature_grid(batch)
        region = narrow_to_object(network.to_map(network.saliency(features)), network.acted_on(features))
        parts.append((*recognition.pool(features, region), batch.example_index, batch.targets.action))
    gaze, non_gaze, example, action = map(torch.cat, zip(*parts, strict=True))
    penalty = _store_support_vectors(recognition, gaze, non_gaze, example).cpu().double()

    inputs, example, action = recognition.embed(gaze, non_gaze).cpu().double(), example.cpu(), action.cpu()
    weights = 1 / example.bincount().double()[example]  # each example counts once
    targets = compute_label_similarity(clips.target_builder.actions).double()[action]
    ranks = example.new_zeros(len(clips.windows)).scatter(0, example, action).argsort(stable=True).argsort()
    folds = ranks[example] % FOLD_COUNT  # stratified by action
    fit = fit_kernel_ridge(*(tensor.numpy() for tensor in (inputs, penalty, targets, weights, folds)))
    recognition.classify.weight.copy_(torch.from_numpy(fit.coefficients).T)

    scores, learnable = F.softsign(torch.from_numpy(fit.held_out)), torch.zeros_like(action, dtype=torch.bool)
    for fold in range(FOLD_COUNT):
        learnable[folds == fold] = torch.isin(action[folds == fold], action[folds != fold])
    sharpness = fit_sharpness(
        scores[learnable].numpy(), action[learnable].numpy(), weights[learnable].numpy(), TYPICAL_SHARPNESS
    )
    recognition.sharpness.fill_(sharpness)
    by_example = scores.new_zeros(len(clips.windows), scores.shape[1])
    return (sharpness * by_example.index_add(0, example, scores * weights[:, None])).to(gaze)


def iter_batches(clips: EncodedClips, samples: int, job: TrainingJob) -> Iterator[EncodedClip]:
    samples = max(min(samples, MAX_SAMPLES), len(clips.windows))
    for batch in BatchSampler(clips, job.seed, BATCH_SIZE).read(range(samples // BATCH_SIZE + 1)):
        yield send_to_device(batch, job.device)


def _store_support_vectors(
    recognition: KernelRecognition, gaze: Tensor, non_gaze: Tensor, example: Tensor
) -> Tensor:
    """Stores examples' mean vectors, and single samples in any rows left. Returns the ridge penalty."""
    assert recognition.non_gaze
    recognition.means.copy_(torch.stack([gaze.mean(0), non_gaze.mean(0)]))
    order, penalties = torch.randperm(int(example.max()) + 1), []
    layers = [(recognition.gaze, RIDGE), (recognition.non_gaze, RIDGE * NON_GAZE_RIDGE)]
    for (layer, ridge), samples in zip(layers, recognition.normalize_vectors(gaze, non_gaze), strict=True):
        means = F.normalize(samples.new_zeros(len(order), samples.shape[1]).index_add(0, example, samples))
        rows = torch.cat([means[order], samples])[: layer.out_features]
        layer.weight.zero_()[: len(rows)] = rows
        penalties.append(ridge * apply_gaussian_kernel(layer.weight @ layer.weight.T))
    penalty = torch.block_diag(*penalties)
    return penalty + JITTER * torch.eye(len(penalty), device=penalty.device)
