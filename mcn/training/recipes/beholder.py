"""Li, Liu and Rehg's joint model of gaze and actions, on I3D or on a frozen DINOv2."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from mcn.model.dataset.examples import ImageExample
from mcn.model.network.beholder import Beholder
from mcn.model.network.encoders.dinov2 import Dinov2Encoder
from mcn.model.network.encoders.i3d import STEP_FRAMES, I3dEncoder, I3dFifthBlock
from mcn.model.network.gaze_heads import ConvSpec, GazeDecoder
from mcn.model.spec import Geometry, Task
from mcn.training.data.clips import TargetBuilder, Targets
from mcn.training.data.sampling import ClipBatch
from mcn.training.recipes.dinov2 import Dinov2Settings, load_kernel_weights, to_feature_grid
from mcn.training.recipes.i3d import I3dSettings, load_kinetics
from mcn.training.recipes.losses import compute_action_loss, compute_gaze_kl_loss
from mcn.training.recipes.recipe import Recipe, Stage, TrainingJob, warm_cosine

GAZE_LAYERS = [ConvSpec(48, (1, 1, 1)), ConvSpec(48, (1, 3, 3)), ConvSpec(48, (1, 3, 3))]


class BeholderSettings(I3dSettings, Dinov2Settings, frozen=True):
    encoder: Literal["i3d", "dinov2", "starter"] = "i3d"
    epochs: float = Field(40, gt=0)
    learning_rate: float = Field(1e-3, gt=0)
    encoder_learning_rate: float = Field(1e-4, gt=0, description="For I3D. DINOv2 stays frozen.")
    sigma: float = Field(0.12, gt=0, description="The Gaussian at the measured gaze, in frame heights.")
    temperature: float = Field(1.0, gt=0, description="Of the Gumbel-softmax.")
    dropout: float = Field(0.5, ge=0, lt=1, description="Before the classifier.")


class BeholderRecipe(Recipe[BeholderSettings, Beholder]):
    name = "beholder"
    settings_type = BeholderSettings
    takes_action = False
    label_axes: ClassVar[Mapping[str, int]] = {"classifier.1.weight": 0, "classifier.1.bias": 0}

    @property
    def geometry(self) -> Geometry:
        settings = self.settings
        return settings.get_i3d_geometry() if settings.encoder == "i3d" else settings.get_dinov2_geometry()

    def build(self) -> Beholder:
        if self.settings.encoder != "i3d":
            dinov2 = self.settings.build_dinov2()
            gaze = GazeDecoder(dinov2.channels, GAZE_LAYERS, coordinates=True)
            classifier = self._build_classifier(dinov2.channels)
            return Beholder(dinov2, gaze, nn.Identity(), classifier, self.geometry.positions)
        i3d = I3dEncoder(self.settings.shrink)
        gaze, block = GazeDecoder(i3d.channels, GAZE_LAYERS), I3dFifthBlock(i3d)
        return Beholder(i3d, gaze, block, self._build_classifier(block.channels), STEP_FRAMES)

    def _build_classifier(self, channels: int) -> nn.Module:
        return nn.Sequential(nn.Dropout(self.settings.dropout), nn.Linear(channels, len(self.labels)))

    def load_pretrained(self, network: Beholder) -> None:
        if isinstance(network.encoder, Dinov2Encoder):
            self.settings.check_published_weights()
            network.encoder.load_published_weights()
            if self.settings.encoder == "starter" and self.settings.weights:
                load_kernel_weights(self.settings.weights, {"encoder.blocks.": network.encoder.blocks})
        else:
            load_kinetics(network.encoder, network.block, self.settings.weights)

    def stages(self, network: Beholder, job: TrainingJob) -> Iterator[Stage]:
        if isinstance(network.encoder, Dinov2Encoder):
            yield self._build_frozen_stage(network, network.encoder, job)
        else:
            yield self._build_end_to_end_stage(network, job)

    def _build_end_to_end_stage(self, network: Beholder, job: TrainingJob) -> Stage:
        settings, train, val = self.settings, job.dataset.split("train"), job.dataset.split("val")
        heads = nn.ModuleList([network.gaze, network.classifier])
        i3d = nn.ModuleList([network.encoder, network.block])
        groups: list[dict[str, Any]] = [
            {"params": heads.parameters()},
            {"params": i3d.parameters(), "lr": settings.encoder_learning_rate},
        ]
        return Stage(
            "joint",
            settings.count_steps(settings.epochs, train),
            settings.batch_size,
            settings.build_cached_clip_source(train, self.labels, job),
            _select_trainable_heads(network, job) if job.kept else [network],
            torch.optim.AdamW(groups, settings.learning_rate),
            lambda clips: self._compute_losses(network, network.encoder(clips.frames), clips),
            schedule=warm_cosine,
            held_out=settings.build_clip_source(val, self.labels) if val else None,
            workers=job.count_workers(settings.workers),
        )

    def _build_frozen_stage(self, network: Beholder, encoder: Dinov2Encoder, job: TrainingJob) -> Stage:
        settings, train = self.settings, job.dataset.split("train")
        heads = nn.ModuleList([network.gaze, network.classifier])
        cache, builder = settings.open_token_cache(encoder), TargetBuilder(self.labels, encoder.grid)
        clips = settings.encode_clips(cache, job, settings.list_windows, builder, self.geometry.positions)
        only_images = all(isinstance(example, ImageExample) for example in train)
        return Stage(
            "joint",
            settings.count_steps(settings.epochs, train),
            settings.batch_size,
            replace(clips, one_frame=only_images),
            _select_trainable_heads(network, job),
            torch.optim.AdamW(heads.parameters(), settings.learning_rate, weight_decay=0.1),
            lambda batch: self._compute_losses(network, to_feature_grid(batch), batch.targets),
            schedule=warm_cosine,
        )

    def _compute_losses(
        self, network: Beholder, features: Tensor, clips: ClipBatch | Targets
    ) -> dict[str, Tensor]:
        """Computes the negative evidence lower bound, from one sample of the gaze at each time step."""
        logits = network.gaze(features).float()
        _, steps, rows, _ = logits.shape
        sample = F.gumbel_softmax(logits.flatten(2), self.settings.temperature).reshape(logits.shape)
        action_logits = network.recognize(features, sample, clips.gaze, torch.zeros_like(clips.gaze_mask))
        frames = network.step_frames[:steps]
        gaze, gaze_mask = clips.gaze[:, frames], clips.gaze_mask[:, frames]
        return {
            "action": compute_action_loss(action_logits, clips.action),
            "gaze": compute_gaze_kl_loss(logits, gaze, gaze_mask, self.settings.sigma * rows),
        }


def _select_trainable_heads(network: Beholder, job: TrainingJob) -> list[nn.Module]:
    """Leaves out inherited heads: without gaze labels, the loss would flatten the gaze head's map."""
    heads: dict[Task, list[nn.Module]] = {
        "gaze": [network.gaze],
        "action": [network.block, network.classifier],
    }
    return [module for task, modules in heads.items() if task not in job.kept for module in modules]
