"""Converts the network's 24 gaze maps per window into a heatmap, point and confidence per frame."""

from functools import cache
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mcn.model.gaze import GazeTrack
from mcn.model.runtime.base import FloatArray
from mcn.model.spec import PRIOR_SIGMA

CONFIDENCE_RADIUS = 0.1  # as a fraction of the frame's width and height, on each side of the point
MAX_BLINK_S = 0.6  # between two valid samples: a long blink, plus the tracker's recovery time
_BLEND_SLOTS = 4  # the distance from a window boundary within which adjacent windows are blended


class GazeSamples(NamedTuple):
    """Gaze at evenly spaced times."""

    times_s: NDArray[np.float64]  # (n,)
    maps: FloatArray  # (n, rows, columns)
    points: FloatArray  # (n, 2)


def compute_gaze_points(maps: FloatArray, point: Literal["centre", "peak"]) -> FloatArray:
    """Reduces (..., rows, columns) maps to (..., 2) points: x and y from 0 to 1 from the top left."""
    *leading, rows, columns = maps.shape
    if point == "peak":
        y, x = np.divmod(maps.reshape(*leading, rows * columns).argmax(axis=-1), columns)
    else:
        column_sums, row_sums = maps.sum(axis=-2), maps.sum(axis=-1)
        x = (column_sums * np.arange(columns)).sum(axis=-1) / column_sums.sum(axis=-1)
        y = (row_sums * np.arange(rows)).sum(axis=-1) / row_sums.sum(axis=-1)
    return np.stack([(x + 0.5) / columns, (y + 0.5) / rows], axis=-1).astype(np.float32)


def compute_gaze_confidence(maps: FloatArray, points: FloatArray) -> FloatArray:
    """Returns the fraction of each of (n, rows, columns) maps within CONFIDENCE_RADIUS of its point."""

    def compute_coverage(centers: FloatArray, cell_count: int) -> FloatArray:
        low = np.maximum((centers[:, None] - CONFIDENCE_RADIUS) * cell_count, np.arange(cell_count))
        high = np.minimum((centers[:, None] + CONFIDENCE_RADIUS) * cell_count, np.arange(cell_count) + 1)
        return np.maximum(high - low, 0).astype(np.float32)

    by_row = np.einsum("nrc,nc->nr", maps, compute_coverage(points[:, 0], maps.shape[2]))
    return np.minimum((by_row * compute_coverage(points[:, 1], maps.shape[1])).sum(axis=1), 1)


def interpolate_gaze(
    times_s: NDArray[np.float64],
    window: GazeSamples,
    previous: GazeSamples | None,
    following: GazeSamples | None,
) -> tuple[FloatArray, FloatArray]:
    """Returns the maps and points at `times_s`, interpolated between the slots of `window`.

    The triangular kernel widens toward a boundary with an adjacent window, which spreads a discontinuity
    over several frames. It stays centered on the frame, so it adds no lag.
    """
    step_s = window.times_s[1] - window.times_s[0]
    parts, radius = [window], np.ones(len(times_s))  # in slots
    for first, second in ((previous, window), (window, following)):
        if first is None or second is None or second.times_s[0] - first.times_s[-1] > 3 * step_s:
            continue  # the video's start or end, or a gap in it
        boundary_s = (first.times_s[-1] + second.times_s[0]) / 2
        radius = np.maximum(radius, 1 + _BLEND_SLOTS - np.abs(times_s - boundary_s) / step_s)
        neighbor, slots = (
            (first, slice(-_BLEND_SLOTS, None)) if second is window else (second, slice(_BLEND_SLOTS))
        )
        parts.append(GazeSamples(neighbor.times_s[slots], neighbor.maps[slots], neighbor.points[slots]))

    slot_times_s = np.concatenate([part.times_s for part in parts])
    clipped_s = np.clip(times_s, slot_times_s.min(), slot_times_s.max())
    weights = np.maximum(1 - np.abs(clipped_s[:, None] - slot_times_s) / (radius[:, None] * step_s), 0)
    weights = (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)

    # The weights are sparse. A matrix product would start BLAS threads, which then busy-wait.
    slot_maps = [slot_map for part in parts for slot_map in part.maps]
    maps = np.zeros((len(times_s), *window.maps.shape[1:]), np.float32)
    for frame, slot in np.argwhere(weights > 1e-6).tolist():
        maps[frame] += weights[frame, slot] * slot_maps[slot]
    return maps, np.einsum("fs,sp->fp", weights, np.concatenate([part.points for part in parts]))


def detect_prior(maps: FloatArray, likelihoods: FloatArray, recipe: str) -> NDArray[np.bool_]:
    """Returns which of a window's (n, rows, columns) maps are the network's fixed fallback.

    Model files have no output for this. A map that contains the fallback Gaussian with weight w is at least
    w times that Gaussian in every cell, so the minimum ratio bounds w. A map counts if it is nearly all
    fallback. If `recipe` is `kernel`, a whole window also counts if at least half of every map is, and half
    of `likelihoods` is uniform, which is how those networks attenuate an unfamiliar scene.
    """
    region, gaussian = _build_prior(*maps.shape[1:])
    weights = (maps[:, *region] / gaussian).min(axis=(1, 2))
    is_attenuated = recipe == "kernel" and min(weights.min(), len(likelihoods) * likelihoods.min()) >= 0.5
    return (weights >= 0.9) | is_attenuated


@cache
def _build_prior(rows: int, columns: int) -> tuple[list[slice], FloatArray]:
    """Returns the cells within 2 sigma of the center, where fp16 cannot underflow, and the Gaussian there."""
    region, factors = [], []
    for size in (rows, columns):
        distances = (np.arange(size) + 0.5 - size / 2) / (PRIOR_SIGMA * rows)
        density = np.exp(-0.5 * distances**2)
        margin = min(int((distances < -2).sum()), (size - 1) // 2)
        region.append(slice(margin, size - margin))
        factors.append((density / density.sum())[region[-1]])
    return region, np.outer(*factors).astype(np.float32)


class BlinkInterpolator:
    """Fills short gaps in measured gaze from the valid samples on both sides."""

    def __init__(self, track: GazeTrack) -> None:
        self._times_s, self._xy = track.times_s[track.valid], track.xy[track.valid].T.astype(np.float64, "C")
        # A blink at either end of the track holds the nearest valid sample.
        self._bounds_s = np.concatenate([track.times_s[:1], self._times_s, track.times_s[-1:]])

    def interpolate(self, times_s: NDArray[np.float64]) -> tuple[FloatArray, NDArray[np.bool_]]:
        """Returns a point for each time, and whether the time lies in a gap of at most MAX_BLINK_S."""
        if not len(self._times_s):
            return np.zeros((len(times_s), 2), np.float32), np.zeros(len(times_s), bool)
        after = np.searchsorted(self._bounds_s, times_s, "right").clip(1, len(self._bounds_s) - 1)
        start_s, end_s = self._bounds_s[after - 1], self._bounds_s[after]
        in_blink = (start_s <= times_s) & (times_s <= end_s) & (end_s - start_s <= MAX_BLINK_S)
        points = np.stack([np.interp(times_s, self._times_s, values) for values in self._xy], axis=1)
        return points.astype(np.float32), in_blink


def to_grayscale(maps: FloatArray) -> NDArray[np.uint8]:
    """Scales each of (n, rows, columns) maps so that its peak is 255."""
    peaks = maps.max(axis=(1, 2), keepdims=True)
    return (maps * (255 / peaks) + 0.5).astype(np.uint8)
