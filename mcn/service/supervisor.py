"""Runs a large server: worker processes that share the listening socket, and an inference process per GPU.

A worker that exits is replaced. If an inference process exits, the server stops, as a single process does
when its model keeps failing. The libraries are imported in the children, after their environment is set.
"""

import asyncio
import gc
import logging
import multiprocessing
import os
import shutil
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from mcn.model.errors import MCNError, ModelError
from mcn.service.server import ProcessPlan, configure_logging
from mcn.service.settings import ServerSettings

POLL_INTERVAL_S = 0.1
HEARTBEAT_INTERVAL_S = 1
RESTART_INTERVAL_S = 1  # between two starts of one worker, in case it fails at once
MEMORY_DIRECTORY = "/dev/shm"  # for the metrics and the admission table: about 200 kB for each process

log = logging.getLogger(__name__)


class _Child:
    """A process that sends a string when it is ready and as a heartbeat, and an MCNError if it fails."""

    def __init__(self, name: str, function: Callable[..., None], *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self.name, self.start_time = name, time.monotonic()
        self.connection, child_connection = context.Pipe()
        self.process = context.Process(target=_run_child, args=(function, child_connection, *arguments))
        with child_connection:
            self.process.start()
        self.status: str | None = None
        self.error: MCNError | None = None
        self.silent_s = 0.0  # counted in polls, so that the time in a paused container does not count

    def poll(self) -> bool:
        """Read the child's messages, and return whether it is alive."""
        is_alive = self.process.is_alive()
        self.silent_s += POLL_INTERVAL_S
        try:
            while self.connection.poll():
                message, self.silent_s = self.connection.recv(), 0
                if isinstance(message, MCNError):
                    self.error = message
                else:
                    self.status = message
        except (EOFError, OSError):
            pass  # It is exiting.
        return is_alive

    def get_exit_error(self) -> MCNError:
        return self.error or ModelError(f"{self.name} exited with status {self.process.exitcode}.")

    def close(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()


class Supervisor:
    def __init__(self, settings: ServerSettings, listener: socket.socket, plan: ProcessPlan) -> None:
        self._settings, self._listener, self._plan = settings, listener, plan
        self._engines: list[_Child] = []
        self._engine_addresses: list[socket.socket] = []
        self._workers: list[_Child] = []
        self._is_stopping = self._is_aborting = False

    def run(self, on_ready: Callable[[], None]) -> None:
        """Serve until SIGTERM or SIGINT. Raises MCNError if a process cannot start or the model fails."""
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, self._handle_signal)
        parent_directory = MEMORY_DIRECTORY if os.access(MEMORY_DIRECTORY, os.W_OK) else None
        with tempfile.TemporaryDirectory(prefix="mcn-", dir=parent_directory) as directory:
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = directory  # read when prometheus_client is imported
            self._shared_directory = Path(directory)
            try:
                self._start_engines()
                self._workers = [self._start_worker(index) for index in range(len(self._plan.decoder_counts))]
                if self._wait_until_ready():
                    on_ready()
                    self._supervise()
            finally:
                for child in self._workers + self._engines:
                    child.close()

    def _handle_signal(self, signal_number: int, _: object) -> None:
        self._is_aborting |= self._is_stopping and signal_number == signal.SIGINT
        self._is_stopping = True

    def _start_engines(self) -> None:
        first_gpu, *other_gpus = self._plan.gpus or [""]
        self._start_engine(self._settings, first_gpu)
        # The first one fills the caches, and shows whether device "auto" uses CUDA.
        if other_gpus and self._wait_until_ready() and str(self._engines[0].status).startswith("cuda"):
            for gpu in other_gpus:
                self._start_engine(replace(self._settings, device="cuda"), gpu)

    def _start_engine(self, settings: ServerSettings, gpu: str) -> None:
        address, engine_address = socket.socketpair(type=socket.SOCK_DGRAM)
        name = f"The inference process of GPU {gpu}" if gpu else "The inference process"
        with engine_address:
            self._engines.append(_Child(name, _run_engine, settings, engine_address, gpu))
        self._engine_addresses.append(address)

    def _start_worker(self, index: int) -> _Child:
        shared = self._listener, self._engine_addresses, self._shared_directory
        return _Child("A worker process", _run_worker, self._settings, self._plan, index, *shared)

    def _wait_until_ready(self) -> bool:
        """Return True once every child is ready, or False after a signal."""
        children = self._engines + self._workers
        while not self._is_stopping and not all(child.status for child in children):
            time.sleep(POLL_INTERVAL_S)
            for child in children:
                if not child.poll():
                    raise child.get_exit_error()
        return not self._is_stopping

    def _supervise(self) -> None:
        try:
            while not self._is_stopping:
                self._check_engines()
                self._replace_exited_workers()
                time.sleep(POLL_INTERVAL_S)
        finally:
            self._listener.close()
            for worker in self._workers:
                worker.process.terminate()
            while not self._is_aborting and any(worker.poll() for worker in self._workers):
                time.sleep(POLL_INTERVAL_S)

    def _check_engines(self) -> None:
        timeout_s = self._settings.window_timeout_s + self._settings.model_failure_timeout_s
        for engine in self._engines:
            if not engine.poll():
                raise engine.get_exit_error()
            if engine.silent_s > timeout_s:
                engine.close()
                raise ModelError(f"{engine.name} has not responded for {timeout_s:g} s.")

    def _replace_exited_workers(self) -> None:
        for index, worker in enumerate(self._workers):
            if (
                worker.poll()
                or self._is_stopping
                or time.monotonic() < worker.start_time + RESTART_INTERVAL_S
            ):
                continue
            from mcn.service import metrics
            from mcn.service.api.admission_table import remove_process_rows

            log.warning("%s Replacing it.", worker.get_exit_error())
            assert worker.process.pid
            remove_process_rows(self._shared_directory, worker.process.pid)
            metrics.record_worker_exit(worker.process.pid)
            self._workers[index] = self._start_worker(index)
            worker.close()


def _run_child(function: Callable[..., None], connection: Connection, *arguments: Any) -> None:
    os.setsid()  # The supervisor handles the terminal's signals.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    configure_logging()
    try:
        function(connection, *arguments)
    except MCNError as error:
        connection.send(MCNError(str(error), error.code))
        os._exit(1)  # A hung inference thread would block or abort an ordinary exit.


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    wait([parent.sentinel])
    shutil.rmtree(os.environ["PROMETHEUS_MULTIPROC_DIR"], ignore_errors=True)  # The supervisor was killed.
    os._exit(1)


def _run_worker(
    connection: Connection,
    settings: ServerSettings,
    plan: ProcessPlan,
    index: int,
    listener: socket.socket,
    engine_addresses: Sequence[socket.socket],
    shared_directory: Path,
) -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with plan.create_pool(index, settings.hardware_decoders) as pool:
        from mcn.service.app import serve_http
        from mcn.service.inference.remote import RemoteEngine
        from mcn.service.state import ServiceState

        engines = [RemoteEngine(address) for address in engine_addresses]
        service = ServiceState(settings, pool, engines, shared_directory)
        pool.wait_until_started()
        serve_http(service, listener, lambda: connection.send("ready"))


def _run_engine(connection: Connection, settings: ServerSettings, address: socket.socket, gpu: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd signals every process, but workers still need it.
    if gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    import uvloop

    from mcn.service.inference.engine import LocalEngine
    from mcn.service.inference.model_manager import ModelManager
    from mcn.service.inference.remote import accept_worker

    def exit_with_failure() -> None:
        connection.send(ModelError(engine.get_failure() or "The model keeps failing."))
        os._exit(1)

    async def send_heartbeats() -> None:
        while True:
            connection.send(engine.model.device)
            await asyncio.sleep(HEARTBEAT_INTERVAL_S)

    async def serve_workers() -> None:
        async with engine.open(), asyncio.TaskGroup() as tasks:
            tasks.create_task(send_heartbeats())
            while True:
                await accept_worker(engine, address)

    gc.freeze()
    engine = LocalEngine(settings, ModelManager(settings), exit_with_failure)
    uvloop.run(serve_workers())
