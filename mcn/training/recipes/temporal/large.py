"""The `large` recipe: the starter with a video stream, whose classifier is trained on cached summaries."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Literal

from pydantic import Field
from torch import nn

from mcn.model.dataset.examples import Example, VideoExample
from mcn.model.network.encoders import vjepa
from mcn.model.network.temporal import TemporalMCN
from mcn.model.spec import Geometry
from mcn.training.data.cache.features import EncodedClips, FeatureCache, FeatureExtractor, WindowReference
from mcn.training.data.clips import TargetBuilder
from mcn.training.data.views import ViewPlan
from mcn.training.recipes.dinov2 import limit_trial_examples, read_plan_frames
from mcn.training.recipes.recipe import ClassAxis, Stage, TrainingJob, warm_cosine
from mcn.training.recipes.temporal.losses import JointLoss
from mcn.training.recipes.temporal.recipe import StarterRecipe, StarterSettings


class LargeSettings(StarterSettings, frozen=True):
    encoder: Literal["vjepa2"] = "vjepa2"  # type: ignore[assignment]
    video_rows: int = Field(8, ge=2, description="V-JEPA reads frames of video_rows x video_columns patches.")
    video_columns: int = Field(10, ge=2)
    video_windows: int = Field(4, ge=1, description="The most windows of one example that V-JEPA encodes.")
    video_epochs: float = Field(10, ge=0, description="For the video stream's classifier.")
    adapter_rank: int = Field(4, ge=1)


class LargeRecipe(StarterRecipe[LargeSettings]):
    name = "large"
    extends = "starter"
    settings_type = LargeSettings
    architecture_settings = (*StarterRecipe.architecture_settings, "video_rows", "video_columns")

    def __init__(self, labels: Sequence[str], settings: LargeSettings) -> None:
        super().__init__(labels, settings)
        self.video_grid = (settings.video_rows, settings.video_columns)
        self.video_size = vjepa.TINY if settings.tiny_encoder else vjepa.LARGE

    def get_class_axes(self) -> dict[str, ClassAxis]:
        axes = super().get_class_axes()
        return axes | {"recognition.classify_video.weight": axes["recognition.classify.weight"]}

    def _build_geometry(self, px_per_cell: int) -> Geometry:
        geometry = super()._build_geometry(px_per_cell)
        height, width = (cell_count * self.video_size.patch_px for cell_count in self.video_grid)
        return geometry.model_copy(
            update={"width": max(width, geometry.width), "height": max(height, geometry.height)}
        )

    def _build_video_encoder(self) -> vjepa.VjepaEncoder:
        return vjepa.VjepaEncoder(self.video_grid, self.settings.time_steps, self.video_size)

    def load_pretrained(self, network: TemporalMCN) -> None:
        super().load_pretrained(network)
        assert network.encoder.video is not None
        network.encoder.video.load_published_weights()

    def stages(self, network: TemporalMCN, job: TrainingJob) -> Iterator[Stage]:
        yield from super().stages(network, job)
        settings, examples = self.settings, job.dataset.split("train")
        videos = [e for e in examples if isinstance(e, VideoExample) and e.action in self.labels]
        if not (videos and settings.video_epochs):
            return
        clips = self._summarize_clips(network, limit_trial_examples(videos, job))
        modules: list[nn.Module] = [network.recognition.video_norm, network.recognition.classify_video]
        yield Stage(
            "video",
            max(clips.count_steps(settings.video_epochs, settings.batch_size), settings.least_steps),
            settings.batch_size,
            clips,
            modules,
            self._build_optimizer(modules),
            JointLoss(network, self.vocabulary, self.geometry, videos).compute_from_summary_cache,
            schedule=warm_cosine,
        )

    def _summarize_clips(self, network: TemporalMCN, videos: Sequence[Example]) -> EncodedClips:
        settings, encoder = self.settings, network.encoder
        assert encoder.video is not None
        extractor = FeatureExtractor(
            lambda frames: encoder.summarize_video(frames).unsqueeze(1),
            [*encoder.video.parameters(), encoder.video.rotate.sin],  # The angles identify the input size.
            (1, encoder.video.channels),
            partial(read_plan_frames, self.geometry),
        )
        cache = FeatureCache(extractor, self.geometry, settings.cache_gb, settings.mixed_precision)
        windows = cache.prepare_windows(videos, self._list_spread_windows)
        return EncodedClips(cache, windows, TargetBuilder(self.vocabulary.actions, self.grid), [0])

    def _list_spread_windows(self, example: Example, fingerprint: str) -> list[WindowReference]:
        """Divides the example into at most `video_windows` parts, and lists each part's middle second."""
        assert isinstance(example, VideoExample)
        duration_s = example.end_s - example.start_s
        count = min(max(round(duration_s), 1), self.settings.video_windows)
        middles_s = (example.start_s + (index + 0.5) * duration_s / count for index in range(count))
        starts_s = (max(middle_s - 0.5, example.start_s) for middle_s in middles_s)
        return [
            WindowReference((fingerprint, start_s, example.end_s), ViewPlan(example, start_s=start_s))
            for start_s in starts_s
        ]
