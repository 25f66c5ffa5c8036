"""Times `mcn serve`, the baselines, and decoding and inference alone, on the same generated clips.

    pip install litserve
    python benchmarks/serving.py [--model NAME_OR_FILE] [--device cpu|cuda]

Latency is with one client, and clips a second with several. Each request opens its own connection.
A baseline runs in several configurations, and the final ratios use its best. Peak memory sums the
resident memory of a process and its children. Startup time is with warm caches. MCN's stage times come
from /metrics, and overlap in a long clip.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import onnx
from clips import decode_windows, write_clip
from measurement import BenchmarkCase, run_benchmark
from processes import ServerProcess, read_stage_totals, start_litserve, start_mcn_server, start_pytorch_script

from mcn.model.modelfile import FEATURES, read_model, read_spec
from mcn.model.pretrained import resolve_model_path
from mcn.model.runtime import open_runtime
from mcn.model.runtime.base import NetworkInput
from mcn.model.spec import Geometry
from mcn.model.system import get_cpu_count

NDJSON = "application/x-ndjson"
CASE_GROUPS = ["mcn", "formats", "sizes", "floor", "peer", "encoder", "pytorch"]


def extract_encoder(model_path: Path, out: Path) -> Path:
    model = read_model(model_path).model
    encoder = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(model)).extract_model(
        list(NetworkInput._fields), [FEATURES]
    )
    encoder.metadata_props.extend(model.metadata_props)
    onnx.save(encoder, out)
    return out


def decode_on_one_core(clip: Path, geometry: Geometry) -> None:
    decode_windows(clip, geometry, threads=1)


def create_mcn_cases(
    options: argparse.Namespace, clips: dict[str, list[Path]], stack: ExitStack
) -> Iterator[BenchmarkCase]:
    with start_mcn_server(options.model, options.device):  # the first start fills the cache
        pass
    cases = [("mcn", "mcn", "640x480", {})]
    cases += [
        ("formats", f"mcn, heatmap={heatmap}", "640x480", {"query": f"?heatmap={heatmap}"})
        for heatmap in ("none", "array")
    ]
    cases += [
        ("formats", f"mcn, {media_type}", "640x480", {"accept": media_type})
        for media_type in (NDJSON, "text/csv")
    ]
    cases += [("sizes", f"mcn, {size}", size, {}) for size in clips if size != "640x480"]
    cases += [("sizes", "mcn, long, streamed", "long", {"accept": NDJSON})]
    servers: dict[str, ServerProcess] = {}  # one for each size, so that its memory is its own
    for group, name, size, arguments in cases:
        if group in options.only:
            if size not in servers:
                servers[size] = stack.enter_context(start_mcn_server(options.model, options.device))
            server, clients = servers[size], options.clients if group == "mcn" else 1
            post, totals = partial(server.post, **arguments), partial(read_stage_totals, server)
            yield BenchmarkCase(
                name,
                post,
                clips[size],
                get_requests_per_round(size, options),
                clients,
                server,
                server.ready_s,
                totals,
            )
    for checkout in options.checkout:
        with start_mcn_server(options.model, options.device, checkout=checkout):
            pass
        server = stack.enter_context(start_mcn_server(options.model, options.device, checkout=checkout))
        load = clips["640x480"], options.requests, options.clients
        yield BenchmarkCase(f"mcn of {checkout}", server.post, *load, server, server.ready_s)


def create_component_cases(
    options: argparse.Namespace, clips: dict[str, list[Path]], stack: ExitStack
) -> Iterator[BenchmarkCase]:
    runtime = open_runtime(options.model, options.device)
    geometry = runtime.spec.geometry
    frames = [decode_windows(clip, geometry)[0].frames for clip in clips["640x480"]]
    windows = [[NetworkInput.from_frames(each, len(runtime.spec.labels))] for each in frames]
    name = f"component: network, {runtime.device}"
    yield BenchmarkCase(name, lambda batch: runtime.run(batch) and None, windows, options.requests)
    for size, paths in clips.items():
        name = f"component: decoding {size}"
        yield BenchmarkCase(
            name,
            lambda clip: decode_windows(clip, geometry) and None,
            paths,
            get_requests_per_round(size, options),
        )
    pool = stack.enter_context(ProcessPoolExecutor(get_cpu_count(), get_context("spawn")))
    list(pool.map(partial(decode_on_one_core, geometry=geometry), clips["640x480"] * options.requests))
    yield BenchmarkCase(
        "component: a decoder process on each core",
        lambda clip: pool.submit(decode_on_one_core, clip, geometry).result(),
        clips["640x480"],
        options.requests,
        options.clients,
    )


def create_litserve_cases(
    name: str, model: Path, options: argparse.Namespace, clips: list[Path], stack: ExitStack
) -> Iterator[BenchmarkCase]:
    """Yield a case for each configuration that could be the fastest."""
    cores = get_cpu_count()
    max_workers = min(cores, 8) if options.device == "cuda" else 2
    for workers, batch in [(1, 1), (1, options.clients), (max_workers, 1)]:
        server = stack.enter_context(
            start_litserve(model, options.device, workers, max(cores // workers, 1), batch)
        )
        label = f"{name}, workers={workers} batch={batch}"
        yield BenchmarkCase(
            label, server.post, clips, options.requests, options.clients, server, server.ready_s
        )


def get_requests_per_round(size: str, options: argparse.Namespace) -> int:
    return 1 if size == "long" else max(options.requests // (1 if size == "640x480" else 5), 1)


def create_cases(options: argparse.Namespace, stack: ExitStack) -> Iterator[BenchmarkCase]:
    directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    small = [write_clip(directory / f"{seed}.mp4", (640, 480), seed=seed) for seed in range(4)]
    clips = {"640x480": small}
    if "sizes" in options.only:
        clips["1080p"] = [write_clip(directory / "1080p.mp4", (1920, 1080))]
        clips["4K"] = [write_clip(directory / "4k.mp4", (3840, 2160))]
        clips["long"] = [write_clip(directory / "long.mp4", (640, 480), 24 * options.long_s)]
    if {"mcn", "formats", "sizes"} & set(options.only):
        yield from create_mcn_cases(options, clips, stack)
    if "floor" in options.only:
        yield from create_component_cases(options, clips, stack)
    if "peer" in options.only:
        yield from create_litserve_cases("LitServe", options.model, options, small, stack)
    if "encoder" in options.only:
        encoder = extract_encoder(options.model, directory / "encoder.onnx")
        yield from create_litserve_cases("LitServe on the encoder alone", encoder, options, small, stack)
    if "pytorch" in options.only:
        process, call = stack.enter_context(start_pytorch_script(options.model, options.device))
        call(small[0])
        ready_s = time.perf_counter() - process.start_time
        yield BenchmarkCase("PyTorch script", call, small, options.requests, 1, process, ready_s)


def print_ratios(table: list[BenchmarkCase], long_s: int) -> None:
    def find_cases(prefix: str) -> list[BenchmarkCase]:
        return [row for row in table if row.name.startswith(prefix)]

    if table[0].name != "mcn":
        return
    mcn = table[0]
    for baseline in ("LitServe,", "LitServe on the encoder alone,", "PyTorch script"):
        if configurations := find_cases(baseline):
            latency = min(row.median_ms for row in configurations) / mcn.median_ms
            throughput = mcn.clips_per_s / max(row.clips_per_s for row in configurations)
            print(
                f"Against {baseline.rstrip(',')}: {latency:.2f}x in latency, {throughput:.2f}x in throughput"
            )
    for network in find_cases("component: network"):
        for size in ("640x480", "1080p", "4K", "long"):
            for decoding in find_cases(f"component: decoding {size}"):
                [row] = [mcn] if size == "640x480" else [row for row in table if row.name == f"mcn, {size}"]
                component_ms = decoding.median_ms + network.median_ms * (long_s if size == "long" else 1)
                print(f"Against decoding plus network, {size}: {row.median_ms / component_ms - 1:+.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="starter", help="a pretrained model's name, or a file")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=8, help="each round times every case")
    parser.add_argument("--requests", type=int, default=12, help="in a round; fewer for large clips")
    parser.add_argument("--clients", type=int, default=4, help="at once, for throughput")
    parser.add_argument("--long-s", type=int, default=60, help="the length of the long 640x480 clip")
    parser.add_argument("--only", nargs="+", choices=CASE_GROUPS, default=CASE_GROUPS)
    parser.add_argument("--checkout", nargs="+", type=Path, default=[], help="other versions of `mcn serve`")
    options = parser.parse_args()
    options.model = resolve_model_path(options.model)

    print(f"Model {read_spec(options.model).name} on {options.device}, with {get_cpu_count()} cores\n")
    with ExitStack() as stack:
        table = list(create_cases(options, stack))
        run_benchmark(table, options.rounds)
    print()
    print_ratios(table, options.long_s)


if __name__ == "__main__":
    main()
