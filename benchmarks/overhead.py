"""Measures the CPU time that the service itself spends on a request, with a runtime that only sleeps.

    python benchmarks/overhead.py [--workers 1 2] [--checkout DIRECTORY ...] [--model NAME_OR_FILE]

The checkouts, by default only this one, are measured in alternation.
"""

import argparse
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from clips import write_clip
from processes import BENCHMARK_DIRECTORY, CHECKOUT, ServerProcess, read_entry_point

from mcn.model.pretrained import resolve_model_path


def start_sleeping_server(checkout: Path, model: Path, worker_count: int) -> ServerProcess:
    command = BENCHMARK_DIRECTORY / "sleeping_server.py", read_entry_point(checkout), "serve"
    settings = {"MCN_DEVICE": "cpu", "MCN_DECODERS": "2", "MCN_WORKERS": str(worker_count)}
    environment = settings | {"PYTHONPATH": str(checkout.resolve())}
    return ServerProcess(*command, "--model", model, probe="/ready", environment=environment)


def read_cpu_times(server: ServerProcess) -> Counter[str]:
    """Return the CPU seconds of the decoder processes, of the others together, and of each other one."""
    times: Counter[str] = Counter()
    for process in server.list_processes():
        is_decoder = "mcn.service.decoding" in process.cmdline()[-1]
        for name in ["decoders"] if is_decoder else ["service", str(process.pid)]:
            times[name] += sum(process.cpu_times()[:2])
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--checkout", nargs="+", type=Path, default=[CHECKOUT])
    parser.add_argument("--model", default="starter", help="a name or a file that every checkout can read")
    parser.add_argument("--workers", nargs="+", type=int, default=[1], help="for the last checkout")
    parser.add_argument("--requests", type=int, default=50, help="in a round")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--clients", type=int, default=8)
    options = parser.parse_args()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        clip = write_clip(directory / "clip.mp4", (640, 480))
        pool = stack.enter_context(ThreadPoolExecutor(options.clients))
        servers = {}
        for checkout in options.checkout:
            for worker_count in options.workers if checkout == options.checkout[-1] else [1]:
                server = start_sleeping_server(checkout, resolve_model_path(options.model), worker_count)
                servers[f"{checkout}, {worker_count} workers"] = stack.enter_context(server)
                list(pool.map(server.post, [clip] * 2 * options.clients))
        totals: dict[str, Counter[str]] = {name: Counter() for name in servers}
        for _ in range(options.rounds):
            for name, server in servers.items():
                totals[name].subtract(read_cpu_times(server))
                list(pool.map(server.post, [clip] * options.requests))
                totals[name].update(read_cpu_times(server))
    print("| CPU ms for a request | Service | Its busiest process | Decoders |\n|---|---|---|---|")
    for name, times in totals.items():
        service, decoders = times.pop("service"), times.pop("decoders")
        scale = 1000 / options.rounds / options.requests
        print(f"| {name} |", *(f"{each * scale:.1f} |" for each in (service, max(times.values()), decoders)))


if __name__ == "__main__":
    main()
