"""Measured gaze on a video's clock, independent of its file format."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mcn.model.errors import InputError

# A sample is used up to this far from its time: enough for a 10 Hz tracker, and less than a blink.
MAX_SAMPLE_DISTANCE_S = 0.06


class GazeFileError(InputError):
    code = "invalid_gaze"


class GazeMismatchError(InputError):
    """Gaze that is readable, but cannot belong to the video."""

    code = "gaze_mismatch"


@dataclass(frozen=True, eq=False)
class GazeTrack:
    """Samples in order of time. Lost ones are kept, so that their neighbors do not replace them."""

    times_s: NDArray[np.float64]  # (n,)
    xy: NDArray[np.float32]  # (n, 2), from 0 to 1 from the top left; NaN where lost
    fixation: NDArray[np.bool_]  # (n,), false where the tracker says that the eye was moving
    source: Path | None = None  # the file that it was read from
    offset_s: float | None = None  # that was subtracted from the file's times; None if it is undetermined
    # The times of samples that start a fixation, where the preceding saccade has no sample of its own.
    fixation_onsets_s: NDArray[np.float64] = field(default_factory=lambda: np.zeros(0))
    cropped_from: "ClipRange | None" = field(default=None, repr=False)

    @classmethod
    def from_samples(
        cls, times_s: ArrayLike, xy: ArrayLike, valid: ArrayLike = True, fixation: ArrayLike = True
    ) -> "GazeTrack":
        """Sorts samples by time. Points off the image are lost, as is (0, 0), trackers' missing value."""
        times = np.asarray(times_s, np.float64)
        points = np.asarray(xy, np.float64).reshape(-1, 2)
        is_valid = np.asarray(valid, bool) & ((points >= 0) & (points <= 1)).all(axis=1) & points.any(axis=1)
        order = np.argsort(times, kind="stable")
        order = order[np.isfinite(times[order])]
        kept = np.where(is_valid[:, None], points, np.nan).astype(np.float32)
        return cls(times[order], kept[order], (is_valid & np.asarray(fixation, bool))[order])

    @property
    def valid(self) -> NDArray[np.bool_]:
        return ~np.isnan(self.xy[:, 0])

    @property
    def marks_saccades(self) -> bool:
        """Whether the tracker classified the samples. Otherwise every valid sample counts as a fixation."""
        return bool((self.valid & ~self.fixation).any())

    @property
    def duration_s(self) -> float:
        return float(self.times_s[-1] - self.times_s[0]) if len(self.times_s) else 0.0

    def apply_offset(self, offset_s: float) -> "GazeTrack":
        """Returns the track for a file whose clock is `offset_s` ahead of the video's."""
        shift_s = offset_s - (self.offset_s or 0)
        if not np.isfinite(shift_s):
            raise InputError(
                f"The gaze offset must be a number of seconds, not {offset_s}.", "invalid_option"
            )
        if clip := self.cropped_from:
            track = clip._replace(start_s=clip.start_s + shift_s).crop()
        else:
            track = self.subtract_time(shift_s) if shift_s else self
        return replace(track, source=self.source, offset_s=offset_s)

    def get_uncropped(self) -> "GazeTrack":
        """Returns this track, or for a clip its whole recording's, on this track's clock."""
        return clip.recording.subtract_time(clip.start_s) if (clip := self.cropped_from) else self

    def subtract_time(self, time_s: float) -> "GazeTrack":
        return replace(self, times_s=self.times_s - time_s, fixation_onsets_s=self.fixation_onsets_s - time_s)

    def sample_at(
        self, times_s: ArrayLike, fixations_only: bool = False
    ) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """Returns the nearest sample to each time, and whether it is valid. Invalid points are 0."""
        times = np.asarray(times_s, np.float64)
        if not len(self.times_s):
            return np.zeros((len(times), 2), np.float32), np.zeros(len(times), bool)
        after = np.minimum(np.searchsorted(self.times_s, times), len(self.times_s) - 1)
        before = np.maximum(after - 1, 0)
        nearest = np.where(times - self.times_s[before] < self.times_s[after] - times, before, after)
        xy = self.xy[nearest]
        valid = (np.abs(self.times_s[nearest] - times) <= MAX_SAMPLE_DISTANCE_S) & ~np.isnan(xy[:, 0])
        if fixations_only:
            valid &= self.fixation[nearest]
        return np.where(valid[:, None], xy, np.float32(0)), valid

    def select_range(self, start_s: float, end_s: float) -> "GazeTrack":
        """Returns the samples from `start_s` to `end_s`, both included, on the same clock."""
        part = slice(np.searchsorted(self.times_s, start_s), np.searchsorted(self.times_s, end_s, "right"))
        onsets_s = self.fixation_onsets_s
        onsets_s = onsets_s[np.searchsorted(onsets_s, start_s) : np.searchsorted(onsets_s, end_s, "right")]
        return GazeTrack(self.times_s[part], self.xy[part], self.fixation[part], fixation_onsets_s=onsets_s)

    def require_overlap(self, duration_s: float, name: str = "The gaze") -> None:
        """Raises `InputError` if the gaze cannot belong to a video of `duration_s`."""
        if not len(self.times_s):
            raise GazeMismatchError(f"{name} has no samples within its video.")
        first, last = self.times_s[[0, -1]]
        counts_frames = last > 10 * max(duration_s, 1) and np.median(np.diff(self.times_s, prepend=0)) >= 1
        overlap = self.select_range(-MAX_SAMPLE_DISTANCE_S, duration_s + MAX_SAMPLE_DISTANCE_S)
        if counts_frames or not len(overlap.times_s):
            raise GazeMismatchError(
                f"{name} runs from {first:.2f} to {last:.2f} s, which does not match the video's 0 to "
                f"{duration_s:.2f} s. Check that they belong together, and that times are seconds from the "
                "video's start."
            )


class ClipRange(NamedTuple):
    """The part of a recording's gaze that belongs to a clip."""

    recording: GazeTrack
    start_s: float  # the time in `recording` of the clip's first frame
    frame_count: int
    frame_rate: float

    def crop(self) -> GazeTrack:
        """Returns the samples within half a frame of the clip's frames, on the clip's clock."""
        bounds_s = self.start_s + np.array([-0.5, self.frame_count - 0.5]) / self.frame_rate
        return replace(self.recording.select_range(*bounds_s).subtract_time(self.start_s), cropped_from=self)


class FrameGaze(NamedTuple):
    """One point for each frame that has samples."""

    frames: NDArray[np.int64]  # (n,), ascending
    xy: NDArray[np.float64]  # (n, 2); NaN where no sample is valid
    fixation: NDArray[np.bool_]  # (n,)
    is_onset: NDArray[np.bool_]  # (n,), true where a fixation starts

    def to_track(self, times_s: NDArray[np.float64]) -> GazeTrack:
        """Returns the track in which the frames have the times `times_s`."""
        track = GazeTrack.from_samples(times_s, self.xy, fixation=self.fixation)
        return replace(track, fixation_onsets_s=np.sort(times_s[self.is_onset]))


def average_by_frame(
    frames: NDArray[np.int64], xy: ArrayLike, valid: ArrayLike, fixation: ArrayLike = True
) -> FrameGaze:
    """Averages each frame's fixation samples, or else its other valid samples."""
    samples = GazeTrack.from_samples(np.arange(len(frames)), xy, valid, fixation)
    numbers, group = np.unique(frames, return_inverse=True)
    has_fixation = np.bincount(group, samples.fixation, len(numbers)) > 0
    used = np.where(has_fixation[group], samples.fixation, samples.valid)
    sums = [np.bincount(group[used], axis, len(numbers)) for axis in samples.xy[used].T]
    counts = np.bincount(group[used], minlength=len(numbers))
    means = np.column_stack(sums) / np.where(counts, counts, np.nan)[:, None]
    is_onset = samples.fixation & ~np.append(False, samples.fixation[:-1])
    return FrameGaze(numbers, means, has_fixation, np.bincount(group, is_onset, len(numbers)) > 0)
