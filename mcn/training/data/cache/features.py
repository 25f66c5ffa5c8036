"""Caches a frozen encoder's features on disk, by content and weights, and serves them as samples."""

import hashlib
import logging
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mcn.model.dataset.examples import Example, ImageExample, VideoExample, compute_fingerprints
from mcn.model.errors import LimitError
from mcn.model.spec import WINDOW_FRAMES, Geometry
from mcn.model.storage.files import write_atomically
from mcn.training.data.cache import directory
from mcn.training.data.clips import TargetBuilder, Targets, get_window_starts
from mcn.training.data.sampling import draw_sample
from mcn.training.data.views import ViewPlan
from mcn.training.engine.devices import has_bfloat16

GPU_BATCH_SIZE = 8  # windows; on a CPU, one already keeps every core busy

log = logging.getLogger(__name__)


class FeatureExtractor(NamedTuple):
    extract: Callable[[Tensor], Tensor]  # a batch of frames, or of a source cache's features -> features
    weights: Sequence[Tensor]  # all that the features depend on
    shape: tuple[int, ...]  # of one window's features, with time first
    read_frames: Callable[[ViewPlan], tuple[NDArray[Any], NDArray[np.float64]]]  # and their slot times


class WindowReference(NamedTuple):
    key: tuple[object, ...]  # the file's content, and which view of it
    plan: ViewPlan


WindowLister = Callable[[Example, str], list[WindowReference]]  # takes the file's fingerprint


class CacheEntry(NamedTuple):
    features: NDArray[np.float16]  # mapped from disk
    slot_times_s: NDArray[np.float64]


class FeatureCache:
    """With a `source`, the extractor continues from that cache's features in place of frames."""

    def __init__(
        self,
        extractor: FeatureExtractor,
        geometry: Geometry,
        limit_gb: float,
        bfloat16: bool,
        source: "FeatureCache | None" = None,
    ) -> None:
        self.extractor, self.geometry, self.limit_gb, self.source = extractor, geometry, limit_gb, source
        self.device = extractor.weights[0].device
        self.bfloat16 = bfloat16 and has_bfloat16(self.device)
        self.batch_size = 1 if self.device.type == "cpu" else GPU_BATCH_SIZE
        self.directory = directory.get_directory()
        self._device_lock = threading.Lock()  # bounds the device's memory
        self.layout = np.dtype(
            [("slot_times_s", np.float64, WINDOW_FRAMES), ("features", np.float16, extractor.shape)]
        )
        digest = hashlib.sha256()
        for tensor in extractor.weights:
            digest.update(tensor.detach().cpu().numpy().tobytes())
        self.identity = repr((digest.hexdigest(), geometry, self.bfloat16))

    def prepare_windows(
        self, examples: Sequence[Example], list_windows: WindowLister
    ) -> list[list[WindowReference]]:
        """Stores and returns each example's windows."""
        fingerprints = compute_fingerprints(examples)
        windows = self._fit_to_limit([list_windows(e, fingerprints[e.path]) for e in examples])
        self.store_windows(windows)
        return windows

    def store_windows(self, windows: Sequence[Sequence[WindowReference]]) -> None:
        distinct = {window.key: window for group in windows for window in group}.values()
        missing = [window for window in distinct if not self._is_stored(window)]
        needed = {cache._get_path(window) for cache in (self, self.source or self) for window in distinct}
        directory.evict_entries(needed, self.limit_gb * 1e9 - len(needed) * self.layout.itemsize)
        if (new_bytes := len(missing) * self.layout.itemsize) > (free_bytes := directory.get_free_bytes()):
            raise LimitError(
                f"The features need {new_bytes / 1e9:.1f} GB more in {self.directory}, which has "
                f"{free_bytes / 1e9:.1f} GB free. Point MCN_CACHE at a larger disk, or lower cache_gb."
            )
        size = self.batch_size
        batches = [missing[start : start + size] for start in range(0, len(missing), size)]
        directory.store_entries("features", self._encode_windows, batches, in_parallel=size > 1)

    def read_entry(self, window: WindowReference) -> CacheEntry:
        if not self._is_stored(window):  # evicted by another run
            self._encode_windows([window])
        stored = np.memmap(self._get_path(window), self.layout, "r", shape=(1,))
        return CacheEntry(stored["features"][0], stored["slot_times_s"][0])

    def _get_path(self, window: WindowReference) -> Path:
        return self.directory / directory.build_entry_name((self.identity, window.key), ".features")

    def _is_stored(self, window: WindowReference) -> bool:
        path = self._get_path(window)
        return path.is_file() and path.stat().st_size == self.layout.itemsize

    def _fit_to_limit(self, windows: list[list[WindowReference]]) -> list[list[WindowReference]]:
        """Subsamples the longest examples evenly until the features fit in `limit_gb`."""
        entry_gb = self.layout.itemsize / 1e9
        capacity, counts = int(self.limit_gb / entry_gb), np.array([len(group) for group in windows])
        total = counts.sum()
        log.info("The features of %d windows need %.1f GB in %s.", total, total * entry_gb, self.directory)
        if total <= capacity:
            return windows
        if len(windows) > capacity:
            raise LimitError(
                f"One window from each of {len(windows)} examples needs {len(windows) * entry_gb:.2g} GB of "
                f"features, and the limit is {self.limit_gb:g} GB. Raise it with --set cache_gb=N."
            )
        limit = max(n for n in range(1, counts.max()) if np.minimum(counts, n).sum() <= capacity)
        log.warning("To stay within --set cache_gb, training uses at most %d from each example.", limit)
        sized_groups = zip(windows, np.minimum(counts, limit).tolist(), strict=True)
        return [[group[int((i + 0.5) * len(group) / n)] for i in range(n)] for group, n in sized_groups]

    @torch.no_grad()
    def _encode_windows(self, windows: Sequence[WindowReference]) -> None:
        inputs = [
            self.source.read_entry(w) if self.source else self.extractor.read_frames(w.plan) for w in windows
        ]
        batch = torch.from_numpy(np.stack(np.broadcast_arrays(*(array for array, _ in inputs))))
        with self._device_lock, torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16):
            features = self.extractor.extract(batch.to(self.device)).half().cpu()
        for window, (_, times_s), each in zip(windows, inputs, features, strict=True):
            with write_atomically(self._get_path(window)) as temporary:
                np.array((times_s, each.numpy()), self.layout).tofile(temporary)


def list_tiled_windows(example: VideoExample, fingerprint: str) -> list[WindowReference]:
    return [
        WindowReference((fingerprint, start_s, example.end_s), ViewPlan(example, start_s=start_s))
        for start_s in get_window_starts(example)
    ]


class EncodedClip(NamedTuple):
    """A window's cached features and labels. A batch has the same fields, stacked."""

    example_index: Tensor
    features: Tensor
    targets: Targets


@dataclass(frozen=True)
class EncodedClips:
    """A sample source. Each example is drawn once an epoch, in one of its windows.

    Attributes:
        step_slots: The slot of the window that each of the features' time steps shows.
        one_frame: Whether a sample is a single time step, which suffices for per-frame modules.
    """

    cache: FeatureCache
    windows: Sequence[Sequence[WindowReference]]
    target_builder: TargetBuilder
    step_slots: Sequence[int]
    one_frame: bool = False

    @property
    def examples(self) -> list[Example]:
        return [group[0].plan.example for group in self.windows]

    def count_steps(self, epochs: float, batch_size: int) -> int:
        """Counts each video window once an epoch, and each image once whatever its number of shots."""
        groups = zip(self.examples, self.windows, strict=True)
        sample_count = sum(1 if isinstance(example, ImageExample) else len(each) for example, each in groups)
        return math.ceil(epochs * sample_count / batch_size)

    def filter_examples(self, predicate: Callable[[Example], object]) -> Self:
        return replace(self, windows=[group for group in self.windows if predicate(group[0].plan.example)])

    def __call__(self, seed: int, sample_index: int) -> EncodedClip:
        index, rng = draw_sample(len(self.windows), seed, sample_index)
        window = self.windows[index][int(rng.integers(len(self.windows[index])))]
        entry, step_count = self.cache.read_entry(window), len(self.step_slots)
        steps = [int(rng.integers(step_count))] if self.one_frame else list(range(step_count))
        slots = [self.step_slots[step] for step in steps]
        plan = window.plan
        targets = self.target_builder.build(plan.example, plan.camera, entry.slot_times_s, slots)
        if self.one_frame:
            repeated = slots * WINDOW_FRAMES
            targets = targets._replace(gaze=targets.gaze[repeated], gaze_mask=targets.gaze_mask[repeated])
        return EncodedClip(torch.tensor(index), torch.as_tensor(entry.features[steps]), targets)
