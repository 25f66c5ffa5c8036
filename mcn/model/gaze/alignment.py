"""Maps an eye tracker's frames, timestamps and pixels onto its scene video."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mcn.model.gaze.track import GazeMismatchError
from mcn.model.video.container_validation import find_corruption_offset
from mcn.model.video.reader import Video, read_packet_times

DURATION_TOLERANCE_S = 0.25


@dataclass
class Scene:
    """The size and timing of a video that gaze or annotations refer to."""

    path: Path
    width: int
    height: int
    duration_s: float
    origin_s: float  # the timestamp that a player shows as 0
    is_truncated: bool = False
    counter_rate: float | None = None  # AVI only: it numbers frames at this rate, even undecodable ones

    @classmethod
    def from_path(cls, path: Path) -> "Scene":
        with Video(path) as video, path.open("rb") as file:
            scene = cls(path, video.width, video.height, video.duration_s or 0, video.origin_s)
            scene.is_truncated = find_corruption_offset(file) is not None
            scene.counter_rate = video.rate if video.format_name == "avi" else None
        if scene.is_truncated or not scene.duration_s:
            times_s = scene.frame_times_s
            scene.duration_s = float(times_s[-1] + (np.median(np.diff(times_s)) if len(times_s) > 1 else 1))
        return scene

    @cached_property
    def frame_times_s(self) -> NDArray[np.float64]:
        return read_packet_times(self.path, self.origin_s)

    def get_frame_times(self, indices: NDArray[np.int64]) -> NDArray[np.float64]:
        """Returns the time of each frame index, or NaN for one that the video lacks."""
        inside = (indices >= 0) & (indices < len(self.frame_times_s))
        return np.where(inside, self.frame_times_s[np.where(inside, indices, 0)], np.nan)

    def convert_device_times(
        self, times_ns: NDArray[np.int64], frames_ns: NDArray[np.int64]
    ) -> NDArray[np.float64]:
        """Converts `times_ns` to the video's clock, given each frame's timestamp on the device's clock."""
        display_s = self.frame_times_s
        if not len(frames_ns):
            raise GazeMismatchError(f"The frame timestamps of {self.path.name} are empty.")
        capture_s, times_s = (frames_ns - frames_ns[0]) / 1e9, (times_ns - frames_ns[0]) / 1e9
        if self.is_truncated:
            capture_s = capture_s[: len(display_s)]
        if len(capture_s) == len(display_s):
            return times_s + np.interp(times_s, capture_s, display_s - capture_s)
        if abs(capture_s[-1] - (length_s := display_s[-1] - display_s[0])) > DURATION_TOLERANCE_S:
            raise GazeMismatchError(
                f"{self.path.name} has {len(display_s)} frames over {length_s:.2f} s, but the tracker lists "
                f"{len(capture_s)} over {capture_s[-1]:.2f} s. Use the video as it was exported."
            )
        return times_s + display_s[0]

    def normalize_pixels(
        self, xy_px: NDArray[np.float64], camera_sizes: Sequence[tuple[int, int]]
    ) -> NDArray[np.float64]:
        """Normalizes pixels of the camera with the video's aspect ratio, even if the video was resized."""
        size = (self.width, self.height)
        outside_fraction = (xy_px > size).any(axis=1).sum() / max(np.isfinite(xy_px[:, 0]).sum(), 1)
        for camera in camera_sizes:
            if abs(self.width / self.height - camera[0] / camera[1]) < 0.01:
                # Gaze never stays in a camera's top left quarter, unless it was scaled with the video.
                is_scaled = self.width * 2 <= camera[0] and outside_fraction < 0.25
                return xy_px / (size if is_scaled else camera)
        if outside_fraction > 0.5:
            raise GazeMismatchError(
                f"Most of the gaze lies outside {self.path.name}, which at {self.width}x{self.height} does "
                "not have the scene camera's aspect ratio. Use the video as it was exported."
            )
        return xy_px / size
