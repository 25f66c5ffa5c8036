"""The network of `starter` and `large`: MCN with heads that read motion as well as appearance."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mcn.model.network import maps
from mcn.model.network.encoders.flow import CONTRAST_CHANNEL, FLOW_CHANNELS
from mcn.model.network.encoders.streams import MultiStreamEncoder, Streams
from mcn.model.network.encoders.transformer import Mlp
from mcn.model.network.gaze_heads import (
    ActionGaze,
    ConvSpec,
    KernelGenerator,
    LateFusion,
    build_grid_decoder,
    build_spatial_layers,
)
from mcn.model.network.mcn import MCN, ForwardOutput, LoopLogits, compute_likelihoods, merge_measured_gaze
from mcn.model.network.recognition import narrow_to_object
from mcn.model.network.scenes import OBJECT_PROBE_OUTPUTS, OutOfDistributionDetector, flatten_likelihoods
from mcn.model.network.vocabulary import ActionVocabulary
from mcn.model.spec import FRAMES_PER_STEP, WINDOW_FRAMES

CONTEXT_CHANNELS, GAZE_CHANNELS, MOTION_CHANNELS = 128, 32, 256
MOTION_REGIONS = 3
CHANNEL_DROPOUT, EMBEDDING_DROPOUT = 0.2, 0.3
EMBEDDING_NORM = 16.0
STREAM_WEIGHT = 0.5  # of the image stream's logits and of the video stream's, where a network has both


class Context(NamedTuple):
    """What the heads compute once for a window, before the loop."""

    tokens: Tensor  # (batch, steps, rows, columns, channels): each cell mixed with its neighbors
    acted_on: Tensor  # (batch, steps, rows, columns) logits of the object acted on
    gaze_features: Tensor  # (batch, channels, frames, rows, columns)


class ContextEncoder(nn.Module):
    """Mixes appearance and flow across space and time, in few channels."""

    def __init__(self, token_channels: int, step_count: int) -> None:
        super().__init__()
        width = CONTEXT_CHANNELS
        self.project_tokens = nn.Linear(token_channels, width)
        self.project_flow = nn.Linear(FRAMES_PER_STEP * FLOW_CHANNELS, width)
        self.input_norm, self.local_norm, self.output_norm = (nn.LayerNorm(width) for _ in range(3))
        self.step_embedding = nn.Parameter(0.2 * torch.randn(step_count, 1, 1, width))
        self.local_mixing = nn.Conv3d(width, width, 3, padding=1, groups=width)
        self.local_mlp = Mlp(width, expansion=2)
        self.acted_on = nn.Linear(width, 1)
        self.project_gaze = nn.Linear(width, GAZE_CHANNELS)

    def forward(self, streams: Streams) -> Context:
        flow = streams.flow.unflatten(1, (-1, FRAMES_PER_STEP)).flatten(2, 3).permute(0, 1, 3, 4, 2)
        kept_channels = F.dropout(torch.ones_like(streams.tokens[:, :1, :1, :1]), CHANNEL_DROPOUT)
        appearance = self.project_tokens(streams.tokens * kept_channels if self.training else streams.tokens)
        tokens = self.input_norm(appearance) + self.project_flow(flow) + self.step_embedding
        local = self.local_mixing(tokens.permute(0, 4, 1, 2, 3).contiguous()).permute(0, 2, 3, 4, 1)
        tokens = tokens + self.local_mlp(self.local_norm(local))
        tokens = self.output_norm(tokens)
        per_frame = maps.resize_in_time(self.project_gaze(tokens), streams.flow.shape[1])
        gaze_features = torch.cat([per_frame.permute(0, 4, 1, 2, 3), streams.flow.transpose(1, 2)], 1)
        return Context(tokens, self.acted_on(tokens).squeeze(4).float(), gaze_features)


class Recognition(NamedTuple):
    """The logits are those of the vocabulary's actions, then its verbs, then its nouns."""

    logits: Tensor  # without the class frequencies
    embedding: Tensor


class FactoredRecognition(nn.Module):
    """Equations 7 to 11, with the gaze region's change over time, and a score for each verb and noun.

    Class frequencies differ between video and images, so the logits leave them out. `log_prior` holds those
    of all the training data.
    """

    composition: Tensor
    log_prior: Tensor
    slope_weights: Tensor

    def __init__(self, encoder: MultiStreamEncoder, step_count: int, vocabulary: ActionVocabulary) -> None:
        super().__init__()
        self.group_sizes = [len(group) for group in (vocabulary.actions, vocabulary.verbs, vocabulary.nouns)]
        self.label_count = len(vocabulary.labels)
        score_count = self.label_count + sum(self.group_sizes[1:])
        self.regions = nn.Linear(CONTEXT_CHANNELS, MOTION_REGIONS)
        self.motion = nn.Linear(step_count * (1 + MOTION_REGIONS) * CONTEXT_CHANNELS, MOTION_CHANNELS)
        self.norm, self.classify = _build_classifier(
            3 * encoder.image.channels + MOTION_CHANNELS, score_count
        )
        if encoder.video:
            self.video_norm, self.classify_video = _build_classifier(encoder.video.channels, score_count)
        self.register_buffer("log_prior", torch.zeros(sum(self.group_sizes)))
        self.register_buffer("composition", vocabulary.build_composition(), persistent=False)
        self.register_buffer("slope_weights", torch.linspace(-1, 1, step_count), persistent=False)

    def pool_regions(self, streams: Streams, context: Context, attention: Tensor) -> Tensor:
        region = narrow_to_object(attention, context.acted_on).flatten(2).unsqueeze(2)  # (batch, steps, 1, n)
        outside = F.normalize(1 - region / region.amax(3, keepdim=True), p=1, dim=3)
        gaze, non_gaze = (torch.cat([region, outside], 2) @ streams.tokens.flatten(2, 3)).unbind(2)
        cells = context.tokens.flatten(2, 3)
        regions = torch.cat([region, self.regions(cells).transpose(2, 3).softmax(3)], 2)
        motion = F.gelu(self.motion((regions @ cells).flatten(1)))
        change = (gaze * self.slope_weights.unsqueeze(1)).sum(1)
        return torch.cat([gaze.mean(1), non_gaze.mean(1), change, motion], 1)

    def forward(self, streams: Streams, context: Context, attention: Tensor) -> Recognition:
        """Classifies each stream separately, and fuses their logits if `streams` has a video summary."""
        image = self._classify(self.pool_regions(streams, context, attention), self.norm, self.classify)
        if not streams.summary.shape[1]:
            return image
        video = self.recognize_video(streams.summary)
        return Recognition(
            STREAM_WEIGHT * (image.logits + video.logits), torch.cat([image.embedding, video.embedding], 1)
        )

    def recognize_video(self, summary: Tensor) -> Recognition:
        return self._classify(summary, self.video_norm, self.classify_video)

    def compute_word_likelihoods(self, logits: Tensor) -> list[Tensor]:
        """Returns the verbs' and the nouns' likelihoods, or an empty list if the labels have neither.

        Each is the mean of the word's own classifier, which generalizes to unseen combinations, and of the
        summed probability of the actions with that word, which is more accurate for the seen ones.
        """
        if not len(self.composition):
            return []
        actions, *words = (group.softmax(1) for group in logits.split(self.group_sizes, 1))
        marginals = (actions @ self.composition.floor().T).split(self.group_sizes[1:], 1)  # first nouns only
        return [F.normalize(own + marginal, p=1) for own, marginal in zip(words, marginals, strict=True)]

    def _classify(self, vector: Tensor, norm: nn.BatchNorm1d, classify: nn.Linear) -> Recognition:
        embedding = norm(vector.float()) * (EMBEDDING_NORM / norm.num_features**0.5)
        scores = classify(F.dropout(embedding, EMBEDDING_DROPOUT, self.training)).float()
        actions = F.pad(scores[:, : self.label_count], (0, self.group_sizes[0] - self.label_count))
        if not len(self.composition):
            return Recognition(actions, embedding)
        words = scores[:, self.label_count :]
        return Recognition(torch.cat([actions + words @ self.composition, words], 1), embedding)


def _build_classifier(channels: int, score_count: int) -> tuple[nn.BatchNorm1d, nn.Linear]:
    classify = nn.Linear(channels, score_count, bias=False)
    nn.init.zeros_(classify.weight)
    return nn.BatchNorm1d(channels, eps=1e-3, affine=False), classify


class TemporalMCN(MCN):
    encoder: MultiStreamEncoder
    recognition: FactoredRecognition

    def __init__(
        self, encoder: MultiStreamEncoder, vocabulary: ActionVocabulary, positions: Sequence[int]
    ) -> None:
        step_count, channels = len(positions) // FRAMES_PER_STEP, GAZE_CHANNELS + FLOW_CHANNELS
        generator = KernelGenerator(len(vocabulary.labels), channels, 16, (1, 1, 1), hidden=32, depth=4)
        temporal = ConvSpec(32, (3, 1, 1))
        first, second, third = build_spatial_layers(32, (1, 2, 1))
        super().__init__(
            encoder,
            build_grid_decoder(channels, 32, [temporal, first, temporal, second, temporal, third]),
            FactoredRecognition(encoder, step_count, vocabulary),
            ActionGaze(generator, build_grid_decoder(generator.count, 16, build_spatial_layers(16, (1, 2)))),
            LateFusion(4),
        )
        self.positions, self.step_count = positions, step_count
        self.context = ContextEncoder(encoder.image.channels, step_count)
        self.scene_detector = OutOfDistributionDetector(encoder.image.channels)
        # Only the tuning of the encoder reads this, so a model file does not hold it.
        self.probes = nn.ModuleDict({"objects": nn.Linear(encoder.image.channels, OBJECT_PROBE_OUTPUTS)})
        for parameter in self.probes.parameters():
            nn.init.zeros_(parameter)

    def to_map(self, logits: Tensor) -> Tensor:
        return maps.spatial_softmax(logits)

    def run_heads(
        self, streams: Streams, gaze: Tensor, gaze_mask: Tensor, action: Tensor, allowed: Tensor
    ) -> tuple[LoopLogits, Context, Recognition]:
        """Runs the loop, and also returns its context and its last recognition."""
        context, recognitions = self.context(streams), []

        def recognize(logits: Tensor) -> Tensor:
            grid = context.acted_on.unsqueeze(1)
            attention = merge_measured_gaze(grid, self.to_map(logits), gaze, gaze_mask)
            recognitions.append(self.recognition(streams, context, attention))
            return recognitions[-1].logits + self.recognition.log_prior

        return self.run_loop(context.gaze_features, recognize, action, allowed), context, recognitions[-1]

    def forward(
        self, frames: Tensor, gaze: Tensor, gaze_mask: Tensor, action: Tensor, allowed: Tensor
    ) -> ForwardOutput:
        streams = self.encoder.split_streams(self.encoder(frames))
        logits, _, recognition = self.run_heads(streams, gaze, gaze_mask, action, allowed)
        has_content = (4 * streams.flow[:, :, CONTRAST_CHANNEL, :1, :1] - 1).clamp(0, 1)
        gaze_weight = maps.interpolate_to_frames(has_content, self.positions, WINDOW_FRAMES)
        tokens = streams.tokens.permute(0, 4, 1, 2, 3)
        familiarity = self.scene_detector(tokens)
        confidence_scale = self.scene_detector.compute_confidence_scale(tokens)
        scene_weight = familiarity * confidence_scale * has_content.mean(1).flatten(1)
        # The training data's gaze positions may not hold in an unfamiliar scene, so a central prior applies.
        prior = maps.create_prior_map(*self.encoder.image.grid, frames).log()
        gaze_logits = [each + (1 - familiarity[..., None, None]) * prior for each in logits[1:]]

        actions = logits.actions[:, : self.recognition.group_sizes[0]]
        # The other actions' probability is spread evenly over the labels, which makes the segment null.
        labeled_mass = actions.softmax(1)[:, : allowed.shape[1]].sum(1, keepdim=True)
        return ForwardOutput(
            flatten_likelihoods(compute_likelihoods(actions, allowed), scene_weight * labeled_mass, allowed),
            *(maps.upsample_logits(each, self.positions, WINDOW_FRAMES, gaze_weight) for each in gaze_logits),
            *(
                flatten_likelihoods(each, scene_weight, torch.ones_like(each))
                for each in self.recognition.compute_word_likelihoods(logits.actions)
            ),
        )._replace(embedding=recognition.embedding)
