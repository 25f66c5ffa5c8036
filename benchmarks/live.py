"""Measures the causal mode: its latency through /stream, and its accuracy against the offline mode.

    python benchmarks/live.py latency [--duration 600] [--model NAME_OR_FILE] [--device cpu|cuda]
    python benchmarks/live.py accuracy MANIFEST [--wearer OP02] [--count N] [--model NAME_OR_FILE]

`latency` starts `mcn serve`, and sends it 640x480 JPEG frames at 30 a second, whether or not it has answered.
A frame's latency runs from the time at which it was due to be sent until its result has been parsed.

`accuracy` plays each clip as a stream of its own. The clock is simulated, so load does not change the result.
"""

import argparse
import csv
import json
import random
import threading
import time
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from processes import ServerProcess, start_mcn_server
from websockets.sync.client import connect

import mcn
from mcn.model.gaze import read_gaze
from mcn.model.live.events import FrameEvent, LiveEvent
from mcn.model.live.session import LiveSession
from mcn.model.live.windowing import LiveFrame
from mcn.model.options import PredictionOptions
from mcn.model.runtime.base import Runtime
from mcn.model.video import Video
from mcn.training.evaluation.metrics import compute_angular_errors

FPS, WIDTH, HEIGHT = 30, 640, 480
IMAGE_COUNT = 901  # Many more than the runtime's cache holds, so that a repeated image is encoded again.
REPORT_INTERVAL_S = 60
LEAD_IN_S = 1.5  # of another action, before a clip whose label's delay is measured


class LatencySample(NamedTuple):
    latency_ms: float
    age_ms: float
    skipped_windows: int
    skipped_frames: int
    memory_mb: float


def create_images() -> list[bytes]:
    """Returns JPEG frames of a pan over a random texture."""
    noise = np.random.default_rng(0).integers(0, 256, (HEIGHT // 4, WIDTH // 4, 3), np.uint8)
    scene = cv2.resize(noise, (2 * WIDTH, 2 * HEIGHT), interpolation=cv2.INTER_CUBIC)
    angles = np.linspace(0, 2 * np.pi, IMAGE_COUNT, endpoint=False)
    corners = ((1 + np.column_stack([np.sin(5 * angles), np.cos(7 * angles)])) / 2 * (WIDTH, HEIGHT)).astype(
        int
    )
    crops = (scene[y : y + HEIGHT, x : x + WIDTH] for x, y in corners)
    return [cv2.imencode(".jpg", crop, [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes() for crop in crops]


def iter_latency_samples(server: ServerProcess, images: list[bytes], count: int) -> Iterator[LatencySample]:
    with connect(f"ws://127.0.0.1:{server.port}/stream", proxy=None, compression=None) as stream:
        start_time, memory_mb = time.perf_counter(), 0.0

        def send_frames() -> None:
            for index in range(count):
                time.sleep(max(start_time + index / FPS - time.perf_counter(), 0))
                stream.send(images[index % len(images)])

        threading.Thread(target=send_frames, daemon=True).start()
        for index in range(count):
            frame = json.loads(stream.recv(60))
            latency_ms = 1000 * (time.perf_counter() - start_time - index / FPS)
            assert (frame["type"], frame["index"]) == ("frame", index), frame
            if index % (5 * FPS) == 0:
                memory_mb = sum(process.memory_info().rss for process in server.list_processes()) / 1e6
            counts = frame["skipped_windows"], frame["skipped_frames"]
            yield LatencySample(latency_ms, 1000 * frame["age"], *counts, memory_mb)


def format_latency_row(name: str, samples: Sequence[LatencySample]) -> str:
    latencies_ms, ages_ms, skipped_windows, skipped_frames, memory_mb = np.array(samples).T
    times_ms = *np.percentile(latencies_ms, [50, 95, 100]), np.median(ages_ms)
    cells = [f"{(latencies_ms <= 100).mean():.1%}", *(f"{value:.0f}" for value in times_ms)]
    cells += [f"{value:.0f}" for value in (skipped_windows[-1], skipped_frames[-1], memory_mb.max())]
    return f"| {name} | {' | '.join(cells)} |"


def measure_latency(arguments: argparse.Namespace) -> None:
    images, samples = create_images(), []
    print(
        f"{np.mean(list(map(len, images))) / 1000:.0f} kB a frame. The skipped counts are running totals.\n"
    )
    columns = (
        "Within 100 ms | Median, ms | p95, ms | Max, ms | Median age, ms | Skipped windows | Skipped frames"
    )
    print(f"| From, s | {columns} | Server MB |\n{'|---' * 9}|")
    with start_mcn_server(arguments.model, arguments.device) as server:
        numbered = enumerate(iter_latency_samples(server, images, round(arguments.duration * FPS)))
        for interval, group in groupby(numbered, lambda pair: pair[0] // (REPORT_INTERVAL_S * FPS)):
            samples += (part := [sample for _, sample in group])
            print(format_latency_row(str(interval * REPORT_INTERVAL_S), part), flush=True)
    print(format_latency_row("All", samples))


def read_frames(path: Path, runtime: Runtime) -> list[LiveFrame]:
    geometry = runtime.spec.geometry
    with Video(path) as video:
        return [
            LiveFrame(each.time_s, each.to_rgb(geometry.width, geometry.height)) for each in video.frames()
        ]


def simulate_stream(runtime: Runtime, frames: list[LiveFrame], network_s: float) -> list[LiveEvent]:
    """Returns the events of a stream on which each output arrives `network_s` after its window's end."""
    session = LiveSession(runtime.spec, runtime.version, PredictionOptions(heatmap="none"), (0, 0))
    events: list[LiveEvent] = []
    output, ready_s = None, 0.0
    for index, frame in enumerate(frames):
        if output and frame.time_s >= ready_s - 1e-6:
            session.add_output(output)
            output = None
        if network_input := session.push(frame):
            output, ready_s = runtime.run([network_input])[0], frame.time_s + network_s
        if output and session.needs_output:
            session.add_output(output)
            output = None
        events += session.build_events(index)
    return events + session.end()


def measure_accuracy(arguments: argparse.Namespace) -> None:
    predictor, root = mcn.load_model(arguments.model, arguments.device), arguments.manifest.parent
    runtime, network_s = predictor.runtime, arguments.network_ms / 1000
    assert not runtime.spec.provenance.has_wearer(arguments.wearer), "The model was trained on this wearer."
    with arguments.manifest.open(newline="", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["wearer"] == arguments.wearer]
    rows = random.Random(0).sample(rows, min(arguments.count or len(rows), len(rows)))

    clip_hits, frame_hits, errors, delays_s = [], [], [], []  # The first three have (offline, causal) pairs.
    for row, other in zip(rows, [rows[-1], *rows], strict=False):
        path, action = root / row["path"], row["action"]
        offline, frames = predictor.predict(path, heatmaps=False), read_frames(path, runtime)
        *events, end = simulate_stream(runtime, frames, network_s)
        causal = [event for event in events if isinstance(event, FrameEvent)]
        clip_hits.append([each.actions[0].label == action for each in (offline, end)])
        chunks = [chunk for chunk in offline.chunks for _ in range(len(chunk))]
        frame_hits += [
            [each.actions[0].label == action for each in pair] for pair in zip(chunks, causal, strict=True)
        ]
        if row["gaze"]:
            times_s = np.array([frame.time_s for frame in frames])
            measured, is_fixation = read_gaze(root / row["gaze"], path).sample_at(
                times_s, fixations_only=True
            )
            points = [
                np.array([(each.gaze.x, each.gaze.y) for each in mode]) for mode in (offline.frames, causal)
            ]
            columns = [*(compute_angular_errors(each, measured) for each in points), times_s]
            errors += np.column_stack(columns)[is_fixation].tolist()
        # Long clips were cut to their middle, and then their file's first frame is not the action's.
        starts_with_action = path.stem.split("-")[-2] == row["clip"].split("-")[-2]
        if starts_with_action and clip_hits[-1][0] and other["action"] != action:
            lead_in = read_frames(root / other["path"], runtime)
            delays_s.append(measure_delays_s(runtime, lead_in, frames, action, network_s))

    print(
        f"{len(rows)} clips of {arguments.wearer}, {runtime.device}, {arguments.network_ms:g} ms a window\n"
    )
    print("| Metric | Offline | Causal |\n|---|---|---|")
    table = np.array(errors)
    for name, part in (("all", table), ("after a clip's first second", table[table[:, 2] >= 1])):
        offline_deg, causal_deg, _ = part.mean(axis=0)
        change = f"{causal_deg / offline_deg - 1:+.1%}"
        print(f"| AAE, {name} ({len(part):,} frames) | {offline_deg:.2f}° | {causal_deg:.2f}° ({change}) |")
    for name, hits in (("a whole clip", clip_hits), ("a frame", frame_hits)):
        print("| Top-1 for {} | {:.1%} | {:.1%} |".format(name, *np.mean(hits, axis=0)))
    print(
        f"\nDelay from the action's start, in {len(delays_s)} uncut clips that the offline mode gets right:"
    )
    for name, delays in zip(
        ("first in `actions`", "the segment's label"), np.array(delays_s).T, strict=False
    ):
        found_s = delays[~np.isnan(delays)]
        quantiles = (
            "median {:.2f} s, p90 {:.2f} s".format(*np.quantile(found_s, [0.5, 0.9])) if len(found_s) else "-"
        )
        print(f"- Until it is {name}: {quantiles}; {len(found_s)} get there before the clip ends")


def measure_delays_s(
    runtime: Runtime, lead_in: list[LiveFrame], frames: list[LiveFrame], action: str, network_s: float
) -> tuple[float, float]:
    """Returns the times at which `action` first leads, and is first the label, after the end of `lead_in`."""
    start_s = 2 * lead_in[-1].time_s - lead_in[-2].time_s
    before = [
        each._replace(time_s=each.time_s - start_s) for each in lead_in if each.time_s >= start_s - LEAD_IN_S
    ]
    events = simulate_stream(runtime, before + frames, network_s)
    results = [event for event in events if isinstance(event, FrameEvent) and event.time >= 0]
    return (
        next((each.time for each in results if each.actions[0].label == action), np.nan),
        next((each.time for each in results if each.label == action), np.nan),
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    latency, accuracy = commands.add_parser("latency"), commands.add_parser("accuracy")
    latency.add_argument("--duration", type=float, default=600, help="in seconds")
    accuracy.add_argument("manifest", type=Path, metavar="MANIFEST", help="of EGTEA Gaze+ clips")
    accuracy.add_argument("--wearer", default="OP02")
    accuracy.add_argument("--count", type=int, help="a random sample of the clips; by default all")
    accuracy.add_argument("--network-ms", type=float, default=100, help="the simulated time for a window")
    for command, measure in ((latency, measure_latency), (accuracy, measure_accuracy)):
        command.add_argument("--model", default="starter")
        command.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda"])
        command.set_defaults(measure=measure)
    arguments = parser.parse_args()
    arguments.measure(arguments)


if __name__ == "__main__":
    main()
