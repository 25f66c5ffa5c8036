"""Measures the CPU time to read, synchronize and summarize a study, for an hour and for 100 participants.

Run from the repository's root: python -m benchmarks.study [--minutes N]
The video is generated H.264 at 640x480, which is cheaper to decode than a tracker's.
"""

import argparse
import contextlib
import io
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import av
import cv2
import numpy as np

from mcn.cli.summarize import summarize
from mcn.model.annotations.manifest import read_annotations
from mcn.model.annotations.problems import Problems
from mcn.model.data_options import DataOptions
from mcn.model.exporters import annotation_writers, csv_writer
from mcn.model.gaze import GazeTrack, read_gaze
from mcn.model.gaze.fixations import find_fixations
from mcn.model.gaze.synchronization import VideoGaze, estimate_offset
from mcn.model.options import PredictionOptions
from mcn.model.prediction import Prediction
from mcn.model.results import Segment
from mcn.model.schemas import ModelInfo, StartEvent, VideoMetadata
from mcn.model.video import Video
from tests.support import panning, trackers

HOUR_S, LOOP_S, FPS, SIZE = 3600, 10, 24, (640, 480)
PARTICIPANT_COUNT, LABEL_COUNT, SEGMENT_S = 100, 106, 3
TRACKERS = (trackers.neon, trackers.tobii_3, trackers.tobii_pro_lab, trackers.pupil_cloud)


@contextlib.contextmanager
def measure_cpu_time(name: str) -> Iterator[None]:
    started_s = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield
    print(f"  {name}: {time.process_time() - started_s:.2f} s", flush=True)


def write_hour_video(path: Path) -> Path:
    """Encodes LOOP_S of a panning scene, and repeats its packets for an hour."""
    loop = path.with_name("loop.mp4")
    with av.open(loop, "w") as container:
        stream = container.add_stream("libx264", rate=FPS, options={"preset": "veryfast", "g": "48"})
        stream.cctx.width, stream.cctx.height = SIZE
        for index in range(LOOP_S * FPS):
            rgb = cv2.resize(panning.draw_scene(panning.get_scene_position(index / FPS)), SIZE)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(rgb, "rgb24")))
        container.mux(stream.encode(None))
    with av.open(loop) as source, av.open(path, "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for start_s in range(0, HOUR_S, LOOP_S):
            source.seek(0)
            for packet in (packet for packet in source.demux(video=0) if packet.size):
                shift = round(start_s / source.streams.video[0].time_base)
                packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                target.mux(packet)
    return path


def generate_segments(duration_s: int, seed: int) -> list[Segment]:
    starts_s = range(0, duration_s, SEGMENT_S)
    numbers = np.random.default_rng(seed).zipf(1.3, len(starts_s)) % LABEL_COUNT
    return [
        Segment(start=start_s, end=start_s + SEGMENT_S, label=f"Action {number}", probability=0.5)
        for start_s, number in zip(starts_s, numbers, strict=True)
    ]


def benchmark_readers(directory: Path, video: Path) -> None:
    print(f"Readers, with opening the video: an hour, with {HOUR_S // SEGMENT_S} annotations")
    for tracker in TRACKERS:
        gaze = tracker(directory / tracker.__name__, np.arange(HOUR_S * FPS) / FPS)
        linked = gaze.with_name(trackers.VIDEO_NAMES.get(tracker, "scene.mp4"))
        linked.hardlink_to(video)
        with measure_cpu_time(tracker.__name__):
            read_gaze(gaze, linked)

    recording = directory / "neon" / trackers.VIDEO_NAMES[trackers.neon]
    metadata = VideoMetadata(width=SIZE[0], height=SIZE[1], frames=HOUR_S * FPS, duration=HOUR_S)
    start = StartEvent(model=ModelInfo(name="generated", version="0"), video=metadata)
    prediction = Prediction(start, recording, PredictionOptions())
    prediction.segments = generate_segments(HOUR_S, 0)
    for name in ("eaf", "boris", "neon-events"):
        [path] = prediction.save(recording.parent, name)
        with measure_cpu_time(name):
            assert len(read_annotations(path, DataOptions(), Problems())) == len(prediction.segments)

    paths = [directory / f"p{number}.eaf" for number in range(PARTICIPANT_COUNT)]
    for path in paths:
        path.with_suffix(".mp4").hardlink_to(video)
        media = annotation_writers.MediaLink.from_name(f"{path.stem}.mp4")
        path.write_text(annotation_writers.format_eaf(prediction, media), "utf-8")
    with measure_cpu_time(f"eaf, {PARTICIPANT_COUNT} participants"):
        for path in paths:
            assert len(read_annotations(path, DataOptions(), Problems())) == len(prediction.segments)


def benchmark_participant_gaze(directory: Path, video: Path) -> None:
    print(f"Gaze readers, with opening each video: {PARTICIPANT_COUNT} participants of {LOOP_S} s")
    for tracker in TRACKERS:
        gaze = tracker(directory / tracker.__name__ / "source", np.arange(LOOP_S * FPS) / FPS)
        name = trackers.VIDEO_NAMES.get(tracker, "scene.mp4")
        gaze.with_name(name).hardlink_to(video)
        copies = [gaze.parent.with_name(f"p{number}") for number in range(PARTICIPANT_COUNT)]
        for copy in copies:
            shutil.copytree(gaze.parent, copy, copy_function=os.link)
        with measure_cpu_time(tracker.__name__):
            for copy in copies:
                read_gaze(copy, copy / name)


def benchmark_offset(video: Path) -> None:
    print("Gaze offset of an hour")
    with measure_cpu_time("for comparison, decoding ten minutes"), Video(video) as source:
        next(frame for frame in source.frames() if frame.time_s >= 600)
    loop_xy = np.array([panning.get_gaze(index / 50) for index in range(LOOP_S * 50)])
    times_s, xy = np.arange(HOUR_S * 50) / 50 + 0.6, np.tile(loop_xy, (HOUR_S // LOOP_S, 1))
    matching, unrelated = (
        VideoGaze(video, GazeTrack.from_samples(times_s, each)) for each in (xy, xy[:, ::-1])
    )
    with measure_cpu_time("a clear offset"):
        assert estimate_offset([matching]).correction_s == 0.6
    with measure_cpu_time("no reliable offset, the worst case"):
        assert estimate_offset([unrelated]).correction_s is None
    with measure_cpu_time(f"cached, {PARTICIPANT_COUNT} times"):
        for _ in range(PARTICIPANT_COUNT):
            estimate_offset([matching])


def write_results(directory: Path, duration_s: int) -> Path:
    """Writes one recording's tables, with measured gaze that jumps three times a second."""
    times_s, segments = np.arange(duration_s * FPS) / FPS, generate_segments(duration_s, 0)
    xy = np.random.default_rng(0).normal(0.5, 0.1, (duration_s * 3, 2)).repeat(FPS // 3, axis=0)
    rows = [
        f"{index},{time_s:.6f},{x:.6f},{y:.6f},{x * SIZE[0]:.2f},{y * SIZE[1]:.2f},0.500000,Action 1,measured"
        for index, (time_s, (x, y)) in enumerate(zip(times_s.tolist(), xy.tolist(), strict=True))
    ]
    trackers.write_lines(directory / "a.gaze.csv", [",".join(csv_writer.GAZE_COLUMNS), *rows])
    actions = [",".join(csv_writer.ACTION_COLUMNS), csv_writer.format_action_rows(segments)]
    trackers.write_lines(directory / "a.actions.csv", actions)
    fixations = find_fixations(GazeTrack.from_samples(times_s, xy), "measured", segments, 0.75, [])
    trackers.write_lines(directory / "a.fixations.csv", [csv_writer.format_fixations_csv(fixations)])
    return directory


def benchmark_summary(directory: Path, minutes: int) -> None:
    print("mcn summarize")
    results = write_results(directory / "hour", HOUR_S)
    with measure_cpu_time("an hour"):
        summarize([results])
    results = write_results(directory / "one", minutes * 60)
    for number in range(PARTICIPANT_COUNT):
        shutil.copytree(results, directory / "study" / f"p{number}", copy_function=os.link)
    with measure_cpu_time(f"{PARTICIPANT_COUNT} participants of {minutes} minutes"):
        summarize([directory / "study"])
    print(f"  its report: {(directory / 'study/summary/report.html').stat().st_size / 1e6:.1f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=10, help="of each participant in the summary")
    minutes = parser.parse_args().minutes
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        os.environ["MCN_CACHE"] = str(directory / "cache")
        video = write_hour_video(directory / "hour.mp4")
        benchmark_readers(directory, video)
        benchmark_participant_gaze(directory / "participants", video.with_name("loop.mp4"))
        benchmark_offset(video)
        benchmark_summary(directory, minutes)


if __name__ == "__main__":
    main()
