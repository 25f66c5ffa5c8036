"""Measures the CPU time to read training data, on one core.

Run from the repository's root: python -m benchmarks.loading [VIDEO...]
Generated video is cheap to decode, so name real videos too: each gets its own rate of clips.
"""

import argparse
import contextlib
import io
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import av
import cv2
import numpy as np
import torch

from mcn.model.data_options import DataOptions
from mcn.model.dataset.examples import VideoExample
from mcn.model.dataset.loading import load_and_validate_dataset
from mcn.model.gaze import read_gaze
from mcn.model.gaze.alignment import Scene
from mcn.model.network.encoders.dinov2 import Dinov2Encoder
from mcn.training.cli import inspect
from mcn.training.data.cache.frames import write_frames
from mcn.training.data.clips import get_window_starts, read_clip
from mcn.training.recipes.dinov2 import GEOMETRY
from mcn.training.recipes.paper import PaperSettings
from tests.support import trackers
from tests.support.media import draw_mark, write_video

IMAGE_COUNT, BOXES_PER_IMAGE = 2045, 6
LOOP_S, HOUR_S, FPS = 10, 3600, 24


def measure_cpu_s(function: Callable[[], object], repeats: int = 1) -> float:
    times_s = []
    for _ in range(repeats):
        started_s = time.process_time()
        function()
        times_s.append(time.process_time() - started_s)
    return min(times_s)


def write_looped_video(short: Path, out: Path) -> Path:
    with av.open(short) as source, av.open(out, "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        time_base = source.streams.video[0].time_base
        for loop in range(HOUR_S // LOOP_S):
            source.seek(0)
            for packet in source.demux(video=0):
                if packet.size:
                    packet.pts += round(loop * LOOP_S / time_base)
                    packet.dts += round(loop * LOOP_S / time_base)
                    packet.stream = stream
                    target.mux(packet)
    return out


def benchmark_clips(videos: list[Path]) -> None:
    torch.set_num_threads(1)
    encoder = Dinov2Encoder((14, 18)).eval()
    frames = torch.zeros(1, len(GEOMETRY.positions), GEOMETRY.height, GEOMETRY.width, 3, dtype=torch.uint8)
    with torch.inference_mode():
        encoder_s = measure_cpu_s(lambda: encoder(frames), 2)
    print(f"The frozen encoder, the least that training does with a clip: {1 / encoder_s:.1f} clips/s")
    for video in videos:
        scene = Scene.from_path(video)
        example = VideoExample(video, None, None, "train", 0, scene.duration_s)
        starts_s = get_window_starts(example)[:10]
        clip_s = np.mean(
            [measure_cpu_s(partial(read_clip, example, GEOMETRY, (), start_s)) for start_s in starts_s]
        )
        name = f"{video.name} ({scene.width}x{scene.height})"
        print(f"  {name}: {1 / clip_s:.1f} clips/s, {encoder_s / clip_s:.1f} times the encoder")


def benchmark_cached_clips(videos: list[Path], directory: Path) -> None:
    print("One clip for I3D, from within the first three seconds: decoded, and from cached frames")
    geometry, stored = PaperSettings().get_i3d_geometry(), directory / "cached.frames"
    for video in videos:
        example = VideoExample(video, None, None, "train", 0, min(Scene.from_path(video).duration_s, 3))
        write_frames(example, geometry, stored, lambda _: None)
        starts_s = np.linspace(0, get_window_starts(example)[-1], 8)
        decoded_ms, cached_ms = (
            np.mean(
                [
                    measure_cpu_s(partial(read_clip, example, geometry, (), s, cache_path=path))
                    for s in starts_s
                ]
            )
            * 1e3
            for path in (None, stored)
        )
        print(f"  {video.name}: {decoded_ms:.0f} ms, {cached_ms:.0f} ms")


def benchmark_seeks(short: Path, hour: Path) -> None:
    print("One clip, at the same distance from a keyframe")
    for name, video, start_s in [
        ("10 s video", short, 5),
        ("start of an hour", hour, 5),
        ("end of an hour", hour, HOUR_S - 5),
    ]:
        example = VideoExample(video, None, None, "train", start_s, start_s + 1)
        print(
            f"  {name}: {measure_cpu_s(partial(read_clip, example, GEOMETRY, (), start_s), 3) * 1e3:.0f} ms"
        )


def benchmark_gaze_readers(directory: Path, short: Path, hour: Path) -> None:
    print("Gaze readers, with opening the video: 10 s, an hour")
    for tracker in trackers.VIDEO_NAMES:
        times_s = []
        for video, length_s in [(short, LOOP_S), (hour, HOUR_S)]:
            subdirectory = directory / f"{tracker.__name__}-{length_s}"
            gaze = tracker(subdirectory, np.arange(length_s * FPS) / FPS)
            linked = subdirectory / f"{Path(trackers.VIDEO_NAMES[tracker]).stem}.mp4"
            linked.hardlink_to(video)
            times_s.append(measure_cpu_s(partial(read_gaze, gaze, linked)))
        print(f"  {tracker.__name__}: {times_s[0] * 1e3:.0f} ms, {times_s[1]:.2f} s")


def benchmark_manifests(directory: Path) -> None:
    print("A manifest of images with boxes")
    image = cv2.imencode(".jpg", draw_mark((0.5, 0.5), (640, 480)))[1].tobytes()
    for count in (IMAGE_COUNT, 10 * IMAGE_COUNT):
        subdirectory = directory / f"stills-{count}"
        subdirectory.mkdir()
        for number in range(count):
            (subdirectory / f"{number}.jpg").write_bytes(image)
        rows = [f"{n}.jpg,Action {n % 106},0.5,0.5,P{n % 26}" for n in range(count)]
        boxes = [f"{n}.jpg,pot,0,0.1,0.2,0.3,0.4" for n in range(count) for _ in range(BOXES_PER_IMAGE)]
        manifest = trackers.write_lines(
            subdirectory / "manifest.csv", ["path,action,gaze_x,gaze_y,wearer", *rows]
        )
        trackers.write_lines(subdirectory / "boxes.csv", ["path,label,acted_on,x0,y0,x1,y1", *boxes])

        load_s = measure_cpu_s(partial(load_and_validate_dataset, manifest, DataOptions()))
        tracemalloc.start()
        dataset, _ = load_and_validate_dataset(manifest, DataOptions())
        held, peak = np.divide(tracemalloc.get_traced_memory(), 1e6)
        tracemalloc.stop()
        with contextlib.redirect_stdout(io.StringIO()):
            inspect_s = measure_cpu_s(partial(inspect, manifest, subdirectory / "sheet.jpg"))
        print(
            f"  {len(dataset.examples):,} rows: load {load_s:.2f} s, {held:.0f} MB held, {peak:.0f} MB "
            f"peak; inspect {inspect_s:.1f} s"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="*", type=Path)
    videos = parser.parse_args().videos
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        short = write_video(directory / "generated.mp4", LOOP_S * FPS, FPS, (640, 480))
        hour = write_looped_video(short, directory / "hour.mp4")
        benchmark_clips([short, *videos])
        benchmark_cached_clips([short, *videos], directory)
        benchmark_seeks(short, hour)
        benchmark_gaze_readers(directory, short, hour)
        benchmark_manifests(directory)


if __name__ == "__main__":
    main()
