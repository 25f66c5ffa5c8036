"""MCN as section 3.3 of the paper builds and trains it. docs/papers.md lists the choices made."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Literal

import torch
from pydantic import AfterValidator, Field
from torch import Tensor, nn

from mcn.model.dataset.examples import filter_labeled
from mcn.model.network.encoders.i3d import I3dEncoder, I3dFifthBlock
from mcn.model.network.gaze_heads import ActionGaze, ConvSpec, GazeDecoder, KernelGenerator, LateFusion
from mcn.model.network.mcn import MCN
from mcn.model.network.recognition import ActionRecognition, Regions
from mcn.model.spec import Geometry, Task
from mcn.training.data.sampling import ClipBatch
from mcn.training.recipes.i3d import I3dSettings, load_kinetics
from mcn.training.recipes.losses import compute_action_loss, compute_gaze_image_loss
from mcn.training.recipes.recipe import LossFunction, Recipe, Stage, TrainingJob, constant, tenfold_drops

DECODER_LAYERS = [
    ConvSpec(128, kernel=(4, 4, 4), stride=(2, 2, 2)),
    ConvSpec(64, kernel=(4, 4, 4), stride=(2, 2, 2)),
    ConvSpec(32, kernel=(3, 4, 4), stride=(1, 2, 2)),
    ConvSpec(16, kernel=(3, 4, 4), stride=(1, 2, 2)),
]
MIN_WIDTH = 4  # `shrink` stops here in the decoders and the fusion
REGIONS: dict[str, Regions] = {
    "none": "both",
    "no-gaze": "whole",
    "measured-gaze": "gaze",
    "gaze-region": "gaze",
}


def _check_odd(size: int) -> int:
    if size < 1 or size % 2 == 0:
        raise ValueError("a kernel's sizes are odd")
    return size


Odd = Annotated[int, AfterValidator(_check_odd)]


class PaperSettings(I3dSettings, frozen=True):
    encoder: Literal["i3d"] = "i3d"
    baseline: Literal["none", "no-gaze", "measured-gaze", "gaze-region"] = Field(
        "none", description="Recognise actions as one of Table 2's baselines does."
    )
    radius: int = Field(1, ge=0, description="r: the gaze region reaches this many cells from the gaze.")
    sigma_px: float = Field(18, gt=0, description="The width of the Gaussian in the target images.")
    kernel: tuple[Odd, Odd, Odd] = Field((3, 5, 5), description="The action kernels' time, rows, columns.")
    decoder_layers: int = Field(4, ge=2, le=4, description="Each one fewer halves the maps' sides.")
    action_learning_rate: float = Field(0.01, gt=0)
    gaze_learning_rate: float = Field(1e-3, gt=0, description="The paper gives 1e-7.")
    base_epochs: float = Field(60, ge=0)
    saliency_epochs: float = Field(20, ge=0)
    recognition_epochs: float = Field(20, ge=0)
    action_gaze_epochs: float = Field(20, ge=0)


class PaperRecipe(Recipe[PaperSettings, MCN]):
    name = "paper"
    settings_type = PaperSettings

    @property
    def geometry(self) -> Geometry:
        return self.settings.get_i3d_geometry()

    def build(self) -> MCN:
        settings, labels, shrink = self.settings, len(self.labels), self.settings.shrink
        encoder = I3dEncoder(shrink)
        block, regions = I3dFifthBlock(encoder), REGIONS[settings.baseline]
        generator = KernelGenerator(labels, encoder.channels, 64 // shrink, settings.kernel, 256 // shrink)
        return MCN(
            encoder,
            self._build_decoder(encoder.channels),
            ActionRecognition(
                block, block.channels, labels, 512 // shrink, settings.radius, regions, dropout=0.5 / shrink
            ),
            ActionGaze(generator, self._build_decoder(generator.count)),
            LateFusion(max(8 // shrink, MIN_WIDTH)),
        )

    def _build_decoder(self, channels: int) -> GazeDecoder:
        shrink = self.settings.shrink
        layers = [layer._replace(width=max(layer.width // shrink, MIN_WIDTH)) for layer in DECODER_LAYERS]
        decoder = GazeDecoder(channels, layers[: self.settings.decoder_layers])
        mean_target = 2 * math.pi * (self.settings.sigma_px / self.settings.crop) ** 2
        assert decoder.logit.bias is not None
        nn.init.constant_(decoder.logit.bias, math.log(mean_target))  # or the first epochs learn only this
        return decoder

    def load_pretrained(self, network: MCN) -> None:
        load_kinetics(network.encoder, network.recognition.get_submodule("block"), self.settings.weights)

    def stages(self, network: MCN, job: TrainingJob) -> Iterator[Stage]:
        settings, losses = self.settings, PaperLosses(network, self.settings)
        on_actions = partial(self._build_stage, job, "action")
        on_gaze = partial(self._build_stage, job, "gaze")
        base_epochs = 0 if job.kept else settings.base_epochs
        yield on_actions("base", base_epochs, losses.compute_base, network.encoder, network.recognition)
        yield on_gaze("saliency", settings.saliency_epochs, losses.compute_saliency, network.saliency)
        yield on_actions(
            "recognition", settings.recognition_epochs, losses.compute_recognition, network.recognition
        )
        modules = [network.action_gaze, network.fusion]
        yield on_gaze("action-gaze", settings.action_gaze_epochs, losses.compute_action_gaze, *modules)

    def _build_stage(
        self, job: TrainingJob, task: Task, name: str, epochs: float, loss: LossFunction, *modules: nn.Module
    ) -> Stage:
        settings, parameters = self.settings, nn.ModuleList(modules).parameters()
        train, val = (filter_labeled(task, job.dataset.split(split)) for split in ("train", "val"))
        optimizer: torch.optim.Optimizer
        if task == "action":
            optimizer = torch.optim.SGD(parameters, settings.action_learning_rate, 0.9, weight_decay=4e-5)
        else:
            optimizer = torch.optim.Adam(parameters, settings.gaze_learning_rate)
        return Stage(
            name,
            settings.count_steps(epochs, train),
            settings.batch_size,
            settings.build_cached_clip_source(train, self.labels, job),
            modules,
            optimizer,
            loss,
            schedule=tenfold_drops if task == "action" else constant,
            held_out=settings.build_clip_source(val, self.labels) if val else None,
            workers=job.count_workers(settings.workers),
        )


class PaperLosses:
    def __init__(self, network: MCN, settings: PaperSettings) -> None:
        self.network, self.settings = network, settings

    def compute_base(self, clips: ClipBatch) -> dict[str, Tensor]:
        """Trains plain I3D. Both regions' layers see the whole frame, which initializes them."""
        recognition = self.network.recognition
        assert isinstance(recognition, ActionRecognition)
        pooled = recognition.dropout(recognition.block(self.network.encoder(clips.frames)).mean((2, 3, 4)))
        vectors = [layer(pooled) for layer in (recognition.gaze, recognition.non_gaze) if layer is not None]
        return {"action": compute_action_loss(recognition.classify(torch.cat(vectors, 1)), clips.action)}

    def compute_saliency(self, clips: ClipBatch) -> dict[str, Tensor]:
        logits = self.network.saliency(self.network.encoder(clips.frames))
        return {"saliency": self._compute_gaze_loss(logits, clips)}

    def compute_recognition(self, clips: ClipBatch) -> dict[str, Tensor]:
        features = self.network.encoder(clips.frames)
        logits = self._recognize_actions(features, self.network.saliency(features), clips)
        return {"action": compute_action_loss(logits, clips.action)}

    def compute_action_gaze(self, clips: ClipBatch) -> dict[str, Tensor]:
        features = self.network.encoder(clips.frames)
        saliency = self.network.saliency(features)
        likelihoods = self._recognize_actions(features, saliency, clips).float().softmax(1)
        action_based = self.network.action_gaze(features, likelihoods)
        fused = self.network.fusion(saliency, action_based.detach())
        return {
            "action_gaze": self._compute_gaze_loss(action_based, clips),
            "fused": self._compute_gaze_loss(fused, clips),
        }

    def _recognize_actions(self, features: Tensor, saliency: Tensor, clips: ClipBatch) -> Tensor:
        measured = clips.gaze_mask * (self.settings.baseline == "measured-gaze")
        return self.network.build_recognizer(features, clips.gaze, measured)(saliency)

    def _compute_gaze_loss(self, logits: Tensor, clips: ClipBatch) -> Tensor:
        sigma = self.settings.sigma_px * logits.shape[-1] / self.settings.crop
        return compute_gaze_image_loss(logits, clips.gaze, clips.gaze_mask, sigma)
