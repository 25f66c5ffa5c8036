"""Draws the report's figures as data URLs."""

import base64
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from matplotlib.figure import Figure

from mcn.model.exporters.overlay.drawing import GREEN, WHITE, draw_heatmap, draw_point
from mcn.model.exporters.overlay.text import register_fonts
from mcn.model.spec import ModelSpec
from mcn.model.video import Video
from mcn.training.evaluation.evaluator import ExampleResult, FramePreview, collect_example_predictions
from mcn.training.evaluation.metrics import Array, ClassPredictions

GALLERY_SIZE = 6
MAX_CONFUSION_LABELS = 20
_ACCENT_COLOR = "#0b7a75"


class GalleryItem(NamedTuple):
    url: str
    name: str
    error_deg: float
    target: str | None
    predicted: str


def draw_galleries(results: Sequence[ExampleResult], spec: ModelSpec) -> list[list[GalleryItem]]:
    """Draw the examples with the smallest gaze errors, and those with the largest."""
    pairs = sorted(((r, r.preview) for r in results if r.preview), key=lambda pair: pair[1].error_deg)
    count = min(GALLERY_SIZE, len(pairs) // 2)
    return [[_draw_example(*pair, spec) for pair in ordered[:count]] for ordered in (pairs, pairs[::-1])]


def draw_reliability(predictions: ClassPredictions) -> str:
    counts, confidence, accuracy = predictions.compute_reliability()
    figure = Figure((4.6, 4.2), layout="constrained")
    axes = figure.add_subplot(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03), xlabel="Probability", ylabel="Accuracy")
    axes.plot([0, 1], [0, 1], color="0.7", linestyle="--")
    axes.plot(confidence, accuracy, color=_ACCENT_COLOR, linewidth=1)
    areas = 15 + 500 * counts / counts.sum()
    axes.scatter(confidence, accuracy, areas, _ACCENT_COLOR, clip_on=False, zorder=3)
    axes.spines[["top", "right"]].set_visible(False)
    return _encode_figure(figure)


def draw_confusion(
    predictions: ClassPredictions, labels: Sequence[str], max_labels: int | None = None
) -> str:
    """Draw the row-normalized matrix of the labels that occur, or of the `max_labels` most frequent."""
    counts = predictions.compute_confusion_matrix()
    totals = counts.sum(axis=1)
    indices = np.flatnonzero(totals + counts.sum(axis=0))
    if max_labels:
        indices = np.sort(np.argsort(-totals, kind="stable")[:max_labels])
    fractions = (counts / np.maximum(totals, 1)[:, None])[np.ix_(indices, indices)]
    return draw_matrix(fractions, [labels[i] for i in indices.tolist()], "True action", "Predicted action")


def draw_matrix(values: Array, labels: Sequence[str], y_label: str, x_label: str) -> str:
    side = min(4 + 0.2 * len(labels), 14)
    figure = Figure((side + 0.8, side), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
    figure.colorbar(axes.imshow(values, "GnBu", vmin=0, vmax=1), shrink=0.5)
    names = [label if len(label) <= 32 else f"{label[:31]}…" for label in labels]
    font_size = min(9, 620 / len(labels))
    text: dict[str, Any] = {"fontsize": font_size, "fontfamily": register_fonts(), "parse_math": False}
    axes.set_xticks(range(len(names)), names, rotation=90, **text)
    axes.set_yticks(range(len(names)), names, **text)
    return _encode_figure(figure)


def _draw_example(result: ExampleResult, preview: FramePreview, spec: ModelSpec) -> GalleryItem:
    with Video(result.example.path) as video:
        scale = 400 / max(video.width, video.height)
        size = max(round(video.width * scale), 1), max(round(video.height * scale), 1)
        rgb = next(iter(video.frames(preview.time_s))).to_rgb(*size).copy()
    draw_heatmap(rgb, preview.heatmap.astype(np.float32))
    for (x, y), color in ((preview.measured, GREEN), (preview.predicted, WHITE)):
        draw_point(rgb, x, y, color)
    url = _encode_data_url("jpeg", cv2.imencode(".jpg", rgb[..., ::-1])[1].tobytes())
    predicted = spec.labels[collect_example_predictions([result], spec.calibration).probabilities.argmax()]
    name = result.example.path.name + (f" at {preview.time_s:.1f} s" if preview.time_s else "")
    return GalleryItem(url, name, preview.error_deg, result.example.action, predicted)


def _encode_figure(figure: Figure) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=130)
    return _encode_data_url("png", png.getvalue())


def _encode_data_url(image_format: str, data: bytes) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(data).decode()}"
