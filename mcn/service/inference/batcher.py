"""Dynamic batching: a priority queue of windows, and the thread that runs inference on them."""

import asyncio
import heapq
import logging
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field

from mcn.model.errors import MCNError, ModelError
from mcn.model.runtime.base import NetworkInput, NetworkOutput, Runtime
from mcn.model.runtime.token_cache import OverlappingInput
from mcn.service import metrics

log = logging.getLogger(__name__)


@dataclass(order=True)
class _QueueEntry:
    priority: float
    enqueue_time: float = field(compare=False)
    runtime: Runtime = field(compare=False)
    window: NetworkInput = field(compare=False)
    future: Future[NetworkOutput] = field(compare=False, default_factory=Future)


class Batcher:
    """Batches the windows that were queued during the previous batch, so a single window never waits.

    Windows of live streams have their own queue, and the two queues take turns, so neither starves the other.
    """

    def __init__(self) -> None:
        self._queue: list[_QueueEntry] = []
        self._live_queue: list[_QueueEntry] = []
        self._was_last_batch_live = False
        self._condition = threading.Condition()
        self._batch_start_time: float | None = None
        self.last_success_time = time.monotonic()
        self._closed = False
        self._thread = threading.Thread(target=self._process_queue, name="inference", daemon=True)
        self._thread.start()

    def submit(
        self, runtime: Runtime, window: NetworkInput, priority_offset_s: float = 0
    ) -> asyncio.Future[NetworkOutput]:
        """Queue `window` as if it arrived `priority_offset_s` later. Canceling the future dequeues it."""
        now = time.monotonic()
        entry = _QueueEntry(now + priority_offset_s, now, runtime, window)
        with self._condition:
            heapq.heappush(self._live_queue if isinstance(window, OverlappingInput) else self._queue, entry)
            metrics.QUEUE_DEPTH.set(len(self._queue) + len(self._live_queue))
            self._condition.notify()
        return asyncio.wrap_future(entry.future)

    def get_batch_elapsed_s(self) -> float:
        start_time = self._batch_start_time
        return 0 if start_time is None else time.monotonic() - start_time

    def close(self, timeout_s: float) -> None:
        """Wait for the running batch: a runtime aborts the process if Python exits during inference."""
        with self._condition:
            self._closed = True
            self._condition.notify()
        self._thread.join(timeout_s)

    def _process_queue(self) -> None:
        while not self._closed:
            self._run_batch(self._dequeue_batch())

    def _dequeue_batch(self) -> list[_QueueEntry]:
        batch: list[_QueueEntry] = []
        with self._condition:
            while not batch:
                self._condition.wait_for(lambda: self._queue or self._live_queue or self._closed)
                if self._closed:
                    break
                is_live = bool(self._live_queue) and not (self._was_last_batch_live and self._queue)
                queue, self._was_last_batch_live = self._live_queue if is_live else self._queue, is_live
                while queue and _can_join_batch(queue[0], batch):
                    entry = heapq.heappop(queue)
                    if entry.future.set_running_or_notify_cancel():
                        metrics.STAGE_SECONDS.labels("queue").observe(time.monotonic() - entry.enqueue_time)
                        batch.append(entry)
                metrics.QUEUE_DEPTH.set(len(self._queue) + len(self._live_queue))
        return batch

    def _run_batch(self, batch: list[_QueueEntry]) -> None:
        if not batch:
            return
        self._batch_start_time = time.monotonic()
        metrics.BATCH_SIZE.observe(len(batch))
        try:
            with metrics.STAGE_SECONDS.labels("network").time():
                outputs = batch[0].runtime.run([entry.window for entry in batch])
            if not all(output.is_finite() for output in outputs):
                raise FloatingPointError("its output is not finite")
        except Exception as error:
            if len(batch) > 1:
                for entry in batch:  # Retry separately, so that only the faulty window fails.
                    self._run_batch([entry])
            elif isinstance(error, MCNError):
                batch[0].future.set_exception(error)
            else:
                log.error("Inference failed: %s", error)
                batch[0].future.set_exception(ModelError(f"The model failed to run: {error}"))
        else:
            self.last_success_time = time.monotonic()
            for entry, output in zip(batch, outputs, strict=True):
                entry.future.set_result(output)
        finally:
            self._batch_start_time = None


def _can_join_batch(entry: _QueueEntry, batch: list[_QueueEntry]) -> bool:
    return not batch or (entry.runtime is batch[0].runtime and len(batch) < entry.runtime.max_batch)
