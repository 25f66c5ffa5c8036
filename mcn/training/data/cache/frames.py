"""Caches training videos' frames as scaled JPEGs, as a GPU consumes clips faster than its host decodes them.

An entry holds the JPEGs, then a row of INDEX for each, then their count in eight bytes.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from mcn.model.dataset.examples import Example, VideoExample, compute_fingerprints
from mcn.model.errors import InputError
from mcn.model.spec import Geometry
from mcn.model.storage.files import write_atomically
from mcn.model.video import Frame, Video
from mcn.model.video.reader import TIMESTAMP_TOLERANCE_S
from mcn.training.data.cache import directory

JPEG_QUALITY = cv2.IMWRITE_JPEG_QUALITY, 95
FULL_CHROMA = cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444
INDEX = np.dtype([("time_s", "<f8"), ("duration_s", "<f8"), ("remaining_s", "<f8"), ("bytes", "<i8", 2)])
TYPICAL_BYTES_PER_PIXEL_SECOND = 18  # at 30 frames a second
RESERVED_DISK_BYTES = 2e9  # for checkpoints

log = logging.getLogger(__name__)


def write_frames(
    example: VideoExample, geometry: Geometry, path: Path, reserve: Callable[[int], None]
) -> None:
    """Writes one entry. `reserve` gets each frame's size beforehand; if it raises, no file is left."""
    rows = []
    with Video(example.path) as video, write_atomically(path) as temporary, temporary.open("wb") as file:
        for frame in video.frames(example.start_s):
            pixels = cv2.cvtColor(frame.to_rgb(geometry.width, geometry.height), cv2.COLOR_RGB2BGR)
            jpeg, start = cv2.imencode(".jpg", pixels, JPEG_QUALITY + FULL_CHROMA)[1], file.tell()
            reserve(jpeg.size + INDEX.itemsize + 8)
            file.write(jpeg.data)
            rows.append((frame.time_s, frame.duration_s, frame.remaining_s, (start, file.tell())))
            if frame.time_s >= example.end_s:
                break
        file.write(np.array(rows, INDEX).tobytes() + len(rows).to_bytes(8, "little"))


class CachedFrames:
    """A frame source for one entry, at the size that was stored."""

    def __init__(self, path: Path) -> None:
        self._content = np.memmap(path, np.uint8, "r").view(np.ndarray)
        count = int.from_bytes(self._content[-8:].tobytes(), "little")
        self._index = self._content[-8 - count * INDEX.itemsize : -8].view(INDEX)

    def frames(self, start_s: float | None = None) -> Iterator[Frame]:
        first = np.searchsorted(self._index["time_s"], (start_s or 0) + TIMESTAMP_TOLERANCE_S, "right") - 1
        for index, row in enumerate(self._index[max(first, 0) :]):
            time_s, duration_s, remaining_s, (start, end) = row.item()
            to_rgb = partial(_decode_jpeg, self._content[start:end])
            yield Frame(index, time_s, duration_s, remaining_s, to_rgb)


def _decode_jpeg(jpeg: NDArray[np.uint8], width: int, height: int) -> NDArray[np.uint8]:
    return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR_RGB), np.uint8).reshape(height, width, 3)


class _CacheFullError(Exception):
    pass


class _DiskBudget:
    def __init__(self, limit_bytes: float) -> None:
        self._remaining_bytes, self._lock = limit_bytes, threading.Lock()

    def reserve_bytes(self, byte_count: int) -> None:
        with self._lock:
            self._remaining_bytes -= byte_count
            if self._remaining_bytes < 0:
                raise _CacheFullError


def cache_frames(examples: Sequence[Example], geometry: Geometry, limit_gb: float) -> dict[int, Path]:
    """Stores the video examples' frames as far as they fit, and returns their paths by example index."""
    spans = {index: example for index, example in enumerate(examples) if isinstance(example, VideoExample)}
    fingerprints, cache_directory = compute_fingerprints(spans.values()), directory.get_directory()
    paths, videos = {}, {}
    for index, example in spans.items():
        key = (fingerprints[example.path], example.start_s, example.end_s, geometry.width, geometry.height)
        paths[index] = cache_directory / directory.build_entry_name(key, ".frames")
        videos[paths[index]] = example
    missing = [path for path in videos if not path.exists()]
    missing_s = sum(videos[path].end_s - videos[path].start_s for path in missing)
    expected_bytes = missing_s * geometry.width * geometry.height * TYPICAL_BYTES_PER_PIXEL_SECOND
    if missing:
        expected_gb = expected_bytes / 1e9
        log.info(
            "The frames of %d clips need about %.1f GB in %s.", len(missing), expected_gb, cache_directory
        )
    unused_bytes = limit_gb * 1e9 - sum(path.stat().st_size for path in videos.keys() - missing)
    unused_bytes -= directory.evict_entries(videos, unused_bytes - 2 * expected_bytes)
    budget = _DiskBudget(min(unused_bytes, directory.get_free_bytes() - RESERVED_DISK_BYTES))

    def store_entry(path: Path) -> None:
        with suppress(_CacheFullError, InputError):  # A corrupt video is reported when a clip is read.
            budget.reserve_bytes(0)
            write_frames(videos[path], geometry, path, budget.reserve_bytes)

    directory.store_entries("frames", store_entry, missing, in_parallel=True)
    if uncached_count := sum(not path.exists() for path in missing):
        log.warning(
            "%d clips are decoded at every epoch. Raise --set cache_gb or free the disk.", uncached_count
        )
    return paths
