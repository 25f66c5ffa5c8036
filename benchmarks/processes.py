"""Starts the processes that the benchmarks time, and measures their memory."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import psutil

BENCHMARK_DIRECTORY = Path(__file__).parent
CHECKOUT = BENCHMARK_DIRECTORY.parent
StageTimes = dict[str, float]  # milliseconds
TimedCall = Callable[[Any], StageTimes | None]


class MonitoredProcess:
    """A process and its children. `peak_mb` sums their resident memory, so shared pages count in each."""

    def __init__(self, *command: object, environment: Mapping[str, str] | None = None) -> None:
        self.start_time = time.perf_counter()
        self.process = psutil.Popen(
            [sys.executable, *map(str, command)], stdin=subprocess.PIPE, stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT, text=True, env={**os.environ, **(environment or {})},
        )  # fmt: skip
        self.peak_mb = 0.0
        self._suspended: list[psutil.Process] = []

    def __enter__(self) -> "MonitoredProcess":
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(psutil.NoSuchProcess):
            tree = self.list_processes()
            for process in self._suspended:
                process.resume()
            self.process.terminate()
            for process in psutil.wait_procs(tree, timeout=5)[1]:
                process.kill()

    def suspend_tree(self) -> None:
        """Suspend the process tree, so that it runs only inside `measure`."""
        self._suspended = self.list_processes()
        for process in self._suspended:
            process.suspend()

    @contextmanager
    def measure(self) -> Iterator[None]:
        """Resume the process tree for this block, and set `peak_mb` to its peak memory there."""
        for process in self._suspended:
            process.resume()
        self.peak_mb, stopped = 0.0, threading.Event()
        threading.Thread(target=self._watch_memory, args=[stopped], daemon=True).start()
        try:
            yield
        finally:
            stopped.set()
            for process in self._suspended:
                process.suspend()

    def list_processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def _watch_memory(self, stopped: threading.Event) -> None:
        while not stopped.wait(0.25):
            with suppress(psutil.Error):
                self.peak_mb = max(
                    self.peak_mb, sum(each.memory_info().rss for each in self.list_processes()) / 1e6
                )


class ServerProcess(MonitoredProcess):
    def __init__(self, *command: object, probe: str, environment: Mapping[str, str] | None = None) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        super().__init__(*command, "--port", self.port, environment=environment)
        self.output: list[str] = []
        reader = threading.Thread(target=self.output.extend, args=[self.process.stdout], daemon=True)
        reader.start()
        while self.process.poll() is None:
            with suppress(OSError):
                self.get(probe)
                self.ready_s = time.perf_counter() - self.start_time
                return
            time.sleep(0.02)
        reader.join(5)
        raise RuntimeError("".join(self.output))

    def get(self, path: str) -> str:
        return self._send_request("GET", path)[0].decode()

    def post(self, clip: Path, query: str = "", accept: str = "application/json") -> StageTimes:
        head = b"--boundary-of-the-form\r\n"
        head += b'Content-Disposition: form-data; name="video"; filename="a.mp4"\r\n\r\n'
        body = head + clip.read_bytes() + b"\r\n--boundary-of-the-form--\r\n"
        headers = {"Content-Type": "multipart/form-data; boundary=boundary-of-the-form", "Accept": accept}
        timing = self._send_request("POST", f"/predict{query}", body=body, headers=headers)[1]
        return {stage: float(ms) for stage, ms in re.findall(r"(\w+);dur=([\d.]+)", timing)}

    def _send_request(self, method: str, path: str, **options: Any) -> tuple[bytes, str]:
        connection = HTTPConnection("127.0.0.1", self.port)
        try:
            connection.request(method, path, **options)
            response = connection.getresponse()
            body = response.read()
        finally:
            connection.close()
        if response.status != 200:
            raise ConnectionError(f"{path} returned {response.status}: {body[:300]!r}")
        return body, response.getheader("Server-Timing", "")


def read_entry_point(checkout: Path) -> str:
    return tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["scripts"]["mcn"]


def build_mcn_command(checkout: Path = CHECKOUT) -> list[str]:
    """Return Python's arguments for the `mcn` command of `checkout`, which PYTHONPATH must name."""
    return ["-P", "-c", f"import pkgutil; pkgutil.resolve_name({read_entry_point(checkout)!r})()"]


def start_mcn_server(
    model: Path, device: str, environment: Mapping[str, str] | None = None, checkout: Path = CHECKOUT
) -> ServerProcess:
    command = *build_mcn_command(checkout), "serve", "--model", model, "--device", device
    environment = {"PYTHONPATH": str(checkout.resolve()), **(environment or {})}
    return ServerProcess(*command, probe="/ready", environment=environment)


def start_litserve(model: Path, device: str, workers: int, threads: int, batch: int) -> ServerProcess:
    arguments = (
        "--workers",
        workers,
        "--threads",
        threads,
        "--batch",
        batch,
        "--api-servers",
        -(-workers // 4),
    )
    server = ServerProcess(
        BENCHMARK_DIRECTORY / "litserve_baseline.py",
        "--model",
        model,
        "--device",
        device,
        *arguments,
        probe="/health",
    )
    server.suspend_tree()  # When batching, it takes a tenth of a core while idle.
    return server


@contextmanager
def start_pytorch_script(model: Path, device: str) -> Iterator[tuple[MonitoredProcess, TimedCall]]:
    with MonitoredProcess(BENCHMARK_DIRECTORY / "pytorch_baseline.py", model, device) as program:

        def predict_clip(clip: Path) -> StageTimes:
            print(clip, file=program.process.stdin, flush=True)
            output = ""
            for line in program.process.stdout:
                if line.startswith("{"):
                    return json.loads(line)
                output += line
            raise RuntimeError(output)

        yield program, predict_clip


def read_stage_totals(server: ServerProcess) -> StageTimes:
    matches = re.findall(r'mcn_stage_seconds_sum{stage="(\w+)"} (\S+)', server.get("/metrics"))
    return {stage: float(seconds) * 1000 for stage, seconds in matches}
