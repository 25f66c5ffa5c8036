"""Times each feature through Python, HTTP, the WebSocket and the command line.

    python benchmarks/features.py [VIDEO...] [--only REGEX] [--model NAME_OR_FILE] [--device cpu|cuda]

The default videos are generated: 2 s at 640x480, and 10 s at 1080p. A video must last at least 2 s.
The floor is decoding alone plus the network alone, one after the other, each with every core. It is measured
again beside each case, because a shared machine's speed drifts. A command's time includes its start-up.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np
import psutil
from clips import decode_windows, write_clip, write_recording
from processes import CHECKOUT, ServerProcess, build_mcn_command, start_mcn_server
from websockets.sync.client import connect

import mcn
from mcn.model.pretrained import resolve_model_path
from mcn.model.runtime.base import NetworkInput
from mcn.model.system import get_cpu_count, get_video_thread_count
from mcn.model.video import Video

PROMPTS = ["cut a tomato", "wash a cup", "open the fridge"]
NDJSON = "application/x-ndjson"
TABLE_FORMATS = ["csv", "json", "heatmaps", "eaf", "boris", "parquet"]


class Case(NamedTuple):
    name: str
    run: Callable[[], object]
    video_count: int = 1  # how often it predicts the whole video; 0 if it has no floor
    prepare: Callable[[], object] = lambda: None  # not timed


@dataclass
class Interfaces:
    options: argparse.Namespace
    predictor: mcn.Predictor
    server: ServerProcess
    output_directory: Path

    def run_command(self, *arguments: object, checkout: Path = CHECKOUT) -> None:
        command = [sys.executable, *build_mcn_command(checkout), *map(str, arguments)]
        environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
        result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if result.returncode:
            raise RuntimeError(result.stderr)

    def run_local_command(self, *arguments: object, checkout: Path = CHECKOUT) -> None:
        model_options = "--model", self.options.model, "--device", self.options.device
        self.run_command(*arguments, *model_options, checkout=checkout)


def list_startup_cases(interfaces: Interfaces, directory: Path) -> Iterator[Case]:
    options, still = interfaces.options, write_clip(directory / "still.mp4", (320, 240), 1)
    yield Case("mcn --help", partial(interfaces.run_command, "--help"), 0)
    for checkout in [CHECKOUT, *options.checkout]:
        predict = partial(interfaces.run_local_command, "predict", still, checkout=checkout)
        yield Case(f"mcn predict{describe_checkout(checkout)}", predict, 0, cache(predict))
    predict = partial(interfaces.run_local_command, "predict", still, "--prompt", PROMPTS[0])
    yield Case("mcn predict --prompt", predict, 0, cache(predict))


def list_python_cases(interfaces: Interfaces, video: Path) -> Iterator[Case]:
    predict = partial(interfaces.predictor.predict, video)
    yield Case("Python: predict", predict)
    load_prompts = cache(
        partial(interfaces.predictor.predict, np.zeros((8, 8, 3), np.uint8), prompts=PROMPTS)
    )
    yield Case("Python: predict, prompts", partial(predict, prompts=PROMPTS), 1, load_prompts)
    get_prediction = cache(predict)

    def save_prediction(formats: list[str]) -> None:
        get_prediction().save(interfaces.output_directory, formats)

    for formats in (TABLE_FORMATS, ["fixations"], ["overlay"]):
        yield Case(f"Python: save {', '.join(formats)}", partial(save_prediction, formats), 0, get_prediction)


def list_server_cases(interfaces: Interfaces, video: Path) -> Iterator[Case]:
    post, port = partial(interfaces.server.post, video), interfaces.server.port
    yield Case("HTTP: JSON", post)
    yield Case("HTTP: JSON, heatmap=array", partial(post, "?heatmap=array"))
    yield Case("HTTP: NDJSON, tables, embeddings", partial(post, "?tables=true&embeddings=true", NDJSON))
    yield Case("HTTP: CSV", partial(post, accept="text/csv"))
    client = mcn.Client(f"127.0.0.1:{port}")
    yield Case("HTTP: mcn.Client", partial(client.predict, video))
    load_prompts = cache(partial(client.predict, np.zeros((8, 8, 3), np.uint8), prompts=PROMPTS))
    yield Case("HTTP: mcn.Client, prompts", partial(client.predict, video, prompts=PROMPTS), 1, load_prompts)
    get_frames = cache(partial(encode_jpeg_frames, video))
    start_decoders = cache(lambda: stream_frames(port, get_frames()[:1]))
    yield Case("WebSocket: JPEG frames", lambda: stream_frames(port, get_frames()), 1, start_decoders)


def list_command_cases(interfaces: Interfaces, video: Path, directory: Path) -> Iterator[Case]:
    out, copy_count = interfaces.output_directory, interfaces.options.copies
    predict = partial(interfaces.run_local_command, "predict", "--out", out)
    yield Case("mcn predict", partial(predict, video))
    yield Case("mcn predict --overlay", partial(predict, video, "--overlay"))
    server_options = "--server", f"127.0.0.1:{interfaces.server.port}", "--out", out
    yield Case("mcn predict --server", partial(interfaces.run_command, "predict", video, *server_options))

    copies = Path(tempfile.mkdtemp(dir=directory))
    for index in range(copy_count):
        shutil.copyfile(video, copies / f"{index}{video.suffix}")
    for checkout in [CHECKOUT, *interfaces.options.checkout]:
        name = f"mcn predict, directory of {copy_count}{describe_checkout(checkout)}"
        yield Case(name, partial(predict, copies, checkout=checkout), copy_count)

    def save_results() -> None:
        prediction = interfaces.predictor.predict(video)
        for index in range(copy_count):
            prediction.save(out, name=str(index))

    summarize = partial(interfaces.run_command, "summarize", out)
    yield Case(f"mcn summarize, {copy_count} results", summarize, 0, save_results)

    manifest = copies.with_suffix(".csv")
    windows = decode_windows(video, interfaces.predictor.runtime.spec.geometry)
    rows = [f'"{video}",{each.start_s},{each.end_s},{"ab"[index % 2]}' for index, each in enumerate(windows)]
    manifest.write_text("\n".join(["path,start,end,action", *rows]))
    adapt = partial(interfaces.run_local_command, "adapt", manifest, "--out", out / "adapted.onnx")
    yield Case("mcn adapt, an example a second", adapt)


def describe_checkout(checkout: Path) -> str:
    return "" if checkout == CHECKOUT else f" ({checkout})"


def encode_jpeg_frames(path: Path) -> list[tuple[float, bytes]]:
    with Video(path) as video:
        frames = ((frame.time_s, frame.to_rgb(640, 480)) for frame in video.frames())
        return [(time_s, cv2.imencode(".jpg", rgb[..., ::-1])[1].tobytes()) for time_s, rgb in frames]


def stream_frames(port: int, frames: list[tuple[float, bytes]]) -> None:
    """Send each frame once the previous one is answered."""
    with connect(f"ws://127.0.0.1:{port}/stream", proxy=None) as stream:
        for time_s, jpeg in frames:
            stream.send(json.dumps({"time": time_s}))
            stream.send(jpeg)
            if (message := json.loads(stream.recv()))["type"] != "frame":
                raise RuntimeError(message)


def decode_video(video: Path) -> None:
    with av.open(video) as container:
        decoder = container.streams.video[0].cctx
        decoder.thread_count, decoder.thread_type = get_video_thread_count(), "AUTO"
        for _ in container.decode(video=0):
            pass


def measure_times(function: Callable[[], object]) -> np.ndarray:
    """Return the wall and CPU seconds of a call, the latter with those of every child process."""

    def read_clocks() -> np.ndarray:
        children_s = sum(sum(each.cpu_times()[:4]) for each in psutil.Process().children(recursive=True))
        return np.array([time.perf_counter(), time.process_time() + sum(os.times()[2:4]) + children_s])

    start_times = read_clocks()
    function()
    return read_clocks() - start_times


def run_cases(interfaces: Interfaces, cases: list[Case], video: Path | None) -> None:
    """Print each case's median times, and their ratios to the floor of `video`."""
    options, runtime = interfaces.options, interfaces.predictor.runtime
    cases = [case for case in cases if re.search(options.only, case.name)]
    windows = decode_windows(video, runtime.spec.geometry) if video else []
    frames = [each.frames.copy() for each in islice(cycle(windows), max(runtime.max_batch, 2))]
    batch = [NetworkInput.from_frames(each, len(runtime.spec.labels)) for each in frames]
    samples = defaultdict(list)
    for case in cases * options.rounds:
        shutil.rmtree(interfaces.output_directory, ignore_errors=True)
        case.prepare()
        samples[case.name].append(measure_times(case.run))
        if video:
            samples["window"].append(measure_times(partial(runtime.run, batch)) / len(batch))
            samples["decoding"].append(measure_times(partial(decode_video, video)))
    times = {name: np.median(values, axis=0) for name, values in samples.items()}
    if video and cases:
        network = times["window"] * len(windows)
        floor = times["decoding"] + network
        print(
            f"| Floor: decoding {times['decoding'][0]:.2f} s, network {network[0]:.2f} s | {floor[0]:.2f} | |"
        )
    for name, _, video_count, _ in cases:
        ratios = (times[name] / floor / video_count).round(2) if video_count else ("", "")
        cells = (f"{seconds:.2f} | {ratio}" for seconds, ratio in zip(times[name], ratios, strict=True))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("videos", nargs="*", type=Path, metavar="VIDEO")
    parser.add_argument("--model", default="starter", help="a pretrained model's name, or a file")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", default="", metavar="REGEX", help="selects cases by name")
    parser.add_argument("--rounds", type=int, default=3, help="each round times every case")
    parser.add_argument("--copies", type=int, default=4, help="of each video, for a directory")
    parser.add_argument(
        "--checkout", nargs="+", type=Path, default=[], help="other versions of `mcn predict`"
    )
    options = parser.parse_args()
    predictor = mcn.load_model(options.model, options.device)
    print(f"{predictor}, with {get_cpu_count()} cores")
    if options.checkout:
        options.model = resolve_model_path(options.model)  # Their shipped models may differ.

    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(start_mcn_server(options.model, options.device))
        interfaces = Interfaces(options, predictor, server, directory / "results")
        videos = [video.resolve() for video in options.videos] or [
            write_recording(directory / "640x480.mp4", (640, 480), 2),
            write_recording(directory / "1080p.mp4", (1920, 1080), 10),
        ]
        header = "\n| {} | Wall, s | Of the floor | CPU, s | Of the floor |\n|---|---|---|---|---|"
        print(header.format("Start-up, with one frame"), f"| mcn serve | {server.ready_s:.2f} | |", sep="\n")
        run_cases(interfaces, list(list_startup_cases(interfaces, directory)), None)
        for video in videos:
            print(header.format(video.name))
            cases = [*list_python_cases(interfaces, video), *list_server_cases(interfaces, video)]
            run_cases(interfaces, [*cases, *list_command_cases(interfaces, video, directory)], video)


if __name__ == "__main__":
    main()
