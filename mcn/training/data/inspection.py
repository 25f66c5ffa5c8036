"""The outputs of `mcn-train inspect`: its report, its manifest, and a contact sheet of labeled frames."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import get_args

import cv2
import numpy as np
from numpy.typing import NDArray
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from mcn.model.annotations.manifest import format_manifest
from mcn.model.annotations.problems import Problems, summarize_messages
from mcn.model.data_options import Split
from mcn.model.dataset.conversion import to_annotation
from mcn.model.dataset.examples import Dataset, Example, ImageExample, VideoExample, open_example, sample_gaze
from mcn.model.dataset.synchronization import count_unchecked_recordings
from mcn.model.errors import InputError
from mcn.model.exporters.overlay.drawing import draw_point
from mcn.model.exporters.overlay.text import draw_text
from mcn.model.gaze.synchronization import MIN_DURATION_S, MIN_RELIABILITY, OffsetEstimate
from mcn.model.grouping import group_by
from mcn.model.storage.files import rename_with_number, write_atomically, write_file
from mcn.model.video import Video

TILE_COUNT, COLUMN_COUNT = 24, 6
TILE_PX, CAPTION_PX = (320, 240), 38
YELLOW, WHITE, GRAY = (255, 230, 0), (255, 255, 255), (170, 170, 170)


def find_unreadable_images(dataset: Dataset) -> Iterator[str]:
    """Yields an error for each image that does not decode. Loading does not check that."""
    for example in {e.path: e for e in dataset.examples if isinstance(e, ImageExample)}.values():
        try:
            with open_example(example) as image:
                next(image.frames())
        except InputError as error:
            yield str(error)


def print_report(dataset: Dataset, problems: Problems, estimates: Mapping[Path, OffsetEstimate]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    splits = {name: examples for name in get_args(Split) if (examples := dataset.split(name))}
    counts = [Counter(example.action for example in examples) for examples in splits.values()]
    if dataset.labels and splits:
        actions = _create_table("action", *splits)
        for label in dataset.labels:
            actions.add_row(Text(label), *(f"{counter[label]:,}" for counter in counts))
        console.print(actions)
    if splits:
        totals = _create_table("split", "examples", "images", "video (s)", "wearers", "actions", "with gaze")
        for name, examples in splits.items():
            totals.add_row(name, *_format_totals(examples))
        console.print(totals)
    if estimates:
        console.print(_create_offset_table(estimates))
    notes = [*problems.notes]
    if unchecked_count := count_unchecked_recordings(dataset.examples, estimates):
        notes.append(
            f"Recordings too short to estimate an offset (under {MIN_DURATION_S:g} s): {unchecked_count:,}."
        )

    levels = (
        ("Note", "dim", notes),
        ("Warning", "yellow", problems.warnings),
        ("Error", "red", problems.errors),
    )
    for level, style, lines in levels:
        for line in summarize_messages(lines):
            console.print(Text.assemble((f"{level}: ", style), line), soft_wrap=True)


def _create_table(first: str, *numbers: str) -> Table:
    columns = [Column(first, overflow="fold"), *(Column(name, justify="right") for name in numbers)]
    return Table(*columns, box=box.SIMPLE_HEAD)


def _create_offset_table(estimates: Mapping[Path, OffsetEstimate]) -> Table:
    table = _create_table("recording", "gaze offset (s)", "reliability", "result")
    table.caption = f"An estimate is reliable from {MIN_RELIABILITY:g}."
    results = {"offset": "applied", "synchronized": "synchronized", "unreliable": "not applied"}
    root = os.path.commonpath([path.absolute().parent for path in estimates])
    for path, estimate in sorted(estimates.items()):
        offset = "unknown" if estimate.status == "unreliable" else f"{estimate.offset_s:+.3f}"
        name = Text(os.path.relpath(path, root))
        table.add_row(name, offset, f"{estimate.reliability:.1f}", results[estimate.status])
    return table


def _format_totals(examples: list[Example]) -> list[str]:
    spans = [example for example in examples if isinstance(example, VideoExample)]
    return [
        f"{len(examples):,}",
        f"{len(examples) - len(spans):,}",
        f"{sum(span.end_s - span.start_s for span in spans):,.1f}",
        f"{len({example.wearer for example in examples} - {None}):,}",
        f"{len({example.action for example in examples} - {None}):,}",
        f"{sum(example.gaze is not None for example in examples):,}",
    ]


def save_manifest(examples: list[Example], path: Path) -> Path | None:
    """Writes `examples` as a manifest. Returns where a different file at `path` was moved to, if any."""
    backup = None
    content = format_manifest(map(to_annotation, examples), path.parent)
    with write_atomically(path) as partial:
        partial.write_bytes(content)
        if path.is_file() and path.read_bytes() != content:
            backup = rename_with_number(path, f"{path.stem}.previous", path.suffix)
    return backup


def write_contact_sheet(dataset: Dataset, path: Path) -> bool:
    """Returns whether there was anything to draw."""
    tiles = []
    for example, fraction in _select_samples(dataset):
        with suppress(InputError):  # what cannot be read is listed among the problems
            tiles.append(_draw_tile(example, fraction))
    if not tiles:
        return False
    column_count = min(COLUMN_COUNT, len(tiles))
    tiles += [np.zeros_like(tiles[0])] * (-len(tiles) % column_count)
    rows = [np.hstack(tiles[first : first + column_count]) for first in range(0, len(tiles), column_count)]
    write_file(path, cv2.imencode(path.suffix, np.vstack(rows)[..., ::-1])[1].tobytes())
    return True


def _select_samples(dataset: Dataset) -> Iterator[tuple[Example, float]]:
    """Yields examples and a fraction of their duration, taken from each wearer and directory in rotation."""
    shuffled = (dataset.examples[i] for i in np.random.default_rng(0).permutation(len(dataset.examples)))
    sources = group_by(shuffled, lambda example: (example.wearer, example.path.parent))
    with_gaze_first = (sorted(examples, key=lambda e: e.gaze is None) for examples in sources.values())
    interleaved = (example for group in zip_longest(*with_gaze_first) for example in group if example)
    selected = list(islice(interleaved, TILE_COUNT))
    for example in sorted(selected, key=lambda example: example.path):
        is_image = isinstance(example, ImageExample)
        sample_count = 1 if is_image else min(COLUMN_COUNT, TILE_COUNT // len(selected))
        yield from ((example, (index + 0.5) / sample_count) for index in range(sample_count))


def _draw_tile(example: Example, fraction: float) -> NDArray[np.uint8]:
    with Video(example.path) as video:
        frame = next(video.frames(_select_time_s(example, fraction)), None)
        if frame is None:
            raise InputError(f"{example.path} ends too soon.")
        scale = min(TILE_PX[0] / video.width, TILE_PX[1] / video.height)
        width, height = max(1, int(video.width * scale)), max(1, int(video.height * scale))
        image = frame.to_rgb(width, height)

    source = f"{example.path.parent.name}/{example.path.name}"
    source += "" if isinstance(example, ImageExample) else f" {frame.time_s:.1f} s"
    [(x, y)], [has_gaze] = sample_gaze(example, np.array([frame.time_s]))
    if has_gaze:
        draw_point(image, x, y, YELLOW)

    tile = np.zeros((TILE_PX[1] + CAPTION_PX, TILE_PX[0] + 4, 3), np.uint8)
    tile[TILE_PX[1] - height : TILE_PX[1], :width] = image
    title = (example.action or "(no action)") + ("" if has_gaze else "  (no gaze)")
    draw_text(tile, title, 2, TILE_PX[1] + 15, 14, WHITE)
    draw_text(tile, source[-48:], 2, TILE_PX[1] + 30, 11, GRAY)
    return tile


def _select_time_s(example: Example, fraction: float) -> float | None:
    """Returns the time at `fraction` of the example's valid gaze samples, or else of its duration."""
    if isinstance(example, ImageExample):
        return None
    track = example.gaze and example.gaze.select_range(example.start_s, example.end_s - 1e-3)
    if track and track.valid.any():
        return float(np.quantile(track.times_s[track.valid], fraction, method="nearest"))
    return example.start_s + fraction * (example.end_s - example.start_s)
