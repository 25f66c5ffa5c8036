"""Starts the service: its socket and logging, and either one process or a supervisor of several."""

import ipaddress
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from mcn.model.errors import MCNError, ModelError
from mcn.model.system import get_cpu_count, list_gpus
from mcn.service.settings import ServerSettings

if TYPE_CHECKING:
    from mcn.service.decoding.pool import DecoderPool

CORES_PER_WORKER = 4
MAX_DEFAULT_WORKERS = 16
MAX_DEFAULT_DECODERS = 16  # of a single process
DECODERS_PER_WORKER = 6  # more than its cores, because connections do not spread evenly over workers

log = logging.getLogger(__name__)


class ProcessPlan(NamedTuple):
    decoder_counts: list[int]  # for each worker
    gpus: list[str]  # as in CUDA_VISIBLE_DEVICES

    def create_pool(self, worker_index: int, hardware_decoders: int) -> "DecoderPool":
        """Start a worker's decoders, with its share of the `hardware_decoders` of each GPU."""
        from mcn.service.decoding.pool import DecoderPool, WorkerFactory

        gpus = sorted(self.gpus * hardware_decoders)[worker_index :: len(self.decoder_counts)]
        return DecoderPool(self.decoder_counts[worker_index], WorkerFactory(gpus))


def run_server(settings: ServerSettings) -> None:
    """Serve until SIGTERM or SIGINT."""
    configure_logging()
    plan = plan_processes(settings, get_cpu_count(), [] if settings.device == "cpu" else list_gpus())
    with _bind_socket(settings.host, settings.port) as listener:
        on_ready = partial(_log_address, settings, *listener.getsockname()[:2])
        if len(plan.decoder_counts) == 1 and len(plan.gpus) <= 1:
            _run_single_process(settings, listener, plan, on_ready)
        else:
            from mcn.service.supervisor import Supervisor

            Supervisor(settings, listener, plan).run(on_ready)
    log.info("Stopped")


def plan_processes(settings: ServerSettings, cpu_count: int, gpus: list[str]) -> ProcessPlan:
    """Choose the number of workers, and divide the decoders among them."""
    worker_count = settings.workers or min(max(cpu_count // CORES_PER_WORKER, 1), MAX_DEFAULT_WORKERS)
    if sys.platform != "linux":
        if (settings.workers or 1) > 1:
            raise MCNError("--workers above 1 needs Linux. Omit it, or run several servers.")
        worker_count, gpus = 1, []
    if worker_count == 1:
        return ProcessPlan([settings.decoders or min(max(cpu_count, 2), MAX_DEFAULT_DECODERS)], gpus)
    default_count = max(min(DECODERS_PER_WORKER * worker_count, cpu_count * 3 // 2), worker_count)
    decoder_count = settings.decoders or default_count
    worker_count = min(worker_count, decoder_count)
    return ProcessPlan([(decoder_count + index) // worker_count for index in range(worker_count)], gpus)


def configure_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("mcn").setLevel(logging.INFO)
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # It logs malformed requests.


def _run_single_process(
    settings: ServerSettings, listener: socket.socket, plan: ProcessPlan, on_ready: Callable[[], None]
) -> None:
    with plan.create_pool(0, settings.hardware_decoders) as pool:
        # These slow imports overlap with the start of the decoder processes.
        from mcn.service.app import serve_http
        from mcn.service.inference.engine import LocalEngine
        from mcn.service.inference.model_manager import ModelManager
        from mcn.service.state import ServiceState

        engine = LocalEngine(settings, ModelManager(settings), partial(signal.raise_signal, signal.SIGTERM))
        pool.wait_until_started()
        serve_http(ServiceState(settings, pool, [engine]), listener, on_ready)
        engine.close()
        if failure := engine.get_failure():
            raise ModelError(failure)


def _log_address(settings: ServerSettings, host: str, port: int) -> None:
    if not settings.api_key and not ipaddress.ip_address(host).is_loopback:
        log.warning("MCN_API_KEY is not set, so anyone who can reach this port can use the service.")
    log.info("Ready at http://%s:%d", f"[{host}]" if ":" in host else host, port)


def _bind_socket(host: str, port: int) -> socket.socket:
    """Bind without listening, so that a port conflict is reported before the model loads."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    if os.name == "posix":  # On Windows, this would let two servers share the port.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise MCNError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Change --port or --host."
        ) from error
    return listener
