"""The terminal output of `mcn predict`. Summaries go to standard output, and the rest to standard error."""

import time
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from mcn.model.prediction import Prediction
from mcn.model.results import Segment

LOG_INTERVAL_S = 10  # between progress lines, when standard error is not a terminal


class ProgressDisplay:
    """Shows progress in bytes of video, which are known without opening any file."""

    def __init__(self, videos: list[Path]) -> None:
        self._sizes = {video: 1 + (video.stat().st_size if video.is_file() else 0) for video in videos}
        self._fractions = dict.fromkeys(videos, 0.0)
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
        self.progress = Progress(
            *columns,
            TextColumn("left"),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=120,
            redirect_stdout=Console().is_terminal,
            disable=not self._console.is_terminal,
        )
        self._task_id = self.progress.add_task(f"0 of {len(videos)} videos", total=sum(self._sizes.values()))
        self._finished_count, self._logged_at = 0, time.monotonic()

    def update_video(self, video: Path, fraction: float) -> None:
        """Set the processed fraction of `video`. It decreases when the video is restarted."""
        fraction = min(fraction, 1)
        # Unlike `advance`, `update` keeps a decrease out of the speed estimate.
        self.progress.update(self._task_id, advance=(fraction - self._fractions[video]) * self._sizes[video])
        self._fractions[video] = fraction
        if self.progress.disable and time.monotonic() >= self._logged_at + LOG_INTERVAL_S:
            self._logged_at, task = time.monotonic(), self.progress.tasks[0]
            estimate = f", {TimeRemainingColumn().render(task)} left" if task.time_remaining else ""
            self.log(f"{task.description}, {task.percentage:.0f}%{estimate}")

    def finish_video(self, video: Path, was_processed: bool) -> None:
        """Count `video` as finished. Unprocessed bytes leave the total, to keep the estimate accurate."""
        self._finished_count += 1
        description = f"{self._finished_count} of {len(self._sizes)} videos"
        self.progress.update(self._task_id, description=description)
        if was_processed:
            self.update_video(video, 1)
        else:
            unread_bytes = (1 - self._fractions[video]) * self._sizes[video]
            self.progress.update(self._task_id, total=(self.progress.tasks[0].total or 0) - unread_bytes)

    def log(self, message: str) -> None:
        self._console.print(escape_control_characters(message))


def format_summary(path: Path, prediction: Prediction, mean_gaze: list[float]) -> str:
    video, (x, y) = prediction.video, mean_gaze
    actions = ", ".join(f"{action.label} {action.probability:.0%}" for action in prediction.actions[:3])
    sources = ", ".join(f"{count:,} {name}" for name, count in prediction.gaze_source_counts.most_common())
    lines = [
        f"{path}{'' if prediction.complete else ' (partial)'}",
        f"  {video.width}x{video.height}, {video.frames:,} frames, {video.duration:.1f} s",
        f"  Likeliest: {actions}",
        f"  Mean gaze: x {x:.2f}, y {y:.2f} (frames: {sources})",
    ]
    for segment in prediction.segments:
        times = f"{format_time(segment.start):>7} to {format_time(segment.end):>7}"
        lines.append(f"  {times}  {format_segment(segment)}")
    return "\n".join(map(escape_control_characters, lines))


def format_segment(segment: Segment) -> str:
    return "no clear action" if segment.label is None else f"{segment.label} {segment.probability:.0%}"


def escape_control_characters(text: str) -> str:
    """Escape non-printable characters, so that a file name or a label cannot control the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_time(time_s: float) -> str:
    minutes, tenths = divmod(round(time_s * 10), 600)
    return f"{minutes}:{tenths / 10:04.1f}"
