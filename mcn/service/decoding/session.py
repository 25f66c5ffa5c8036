"""Decodes an upload on the worker pool, one window per lease and only on demand."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mcn.model.errors import MCNError
from mcn.model.inference.windowing import Window
from mcn.model.schemas import VideoMetadata
from mcn.model.spec import Geometry
from mcn.model.system import get_cpu_count
from mcn.model.video import DecodeLimits
from mcn.model.video.image_sequence import ImageSequence
from mcn.service import metrics
from mcn.service.decoding.memory_budget import DecoderMemoryBudget, MemoryReservation, count_buffered_windows
from mcn.service.decoding.pool import DecoderPool, DecoderWorker
from mcn.service.decoding.worker import DecodedItem, DecodeRequest, WorkerRequest, WorkerResponse
from mcn.service.settings import MB, ServerSettings

MAX_MEAN_FRAME_RATE = 120  # over a video of `max_duration_s`
MAX_DECODER_THREADS = 8
LARGE_UPLOAD_BYTES = 64 * MB  # Decoding this much outlasts a burst of requests.

Step = Callable[[DecoderWorker], Coroutine[Any, Any, list[DecodedItem]]]

_video_ids = itertools.count()


class DecodingService:
    """Creates decode sessions that share one pool, one memory budget and the server's limits."""

    def __init__(self, pool: DecoderPool, settings: ServerSettings) -> None:
        self._pool, self._timeout_s, self._cpu_count = pool, settings.window_timeout_s, get_cpu_count()
        self._budget = DecoderMemoryBudget(pool.size * settings.decoder_pixels, settings.decoder_time_slice_s)
        duration_s = settings.max_duration_s
        self._limits = DecodeLimits(
            settings.max_megapixels * 10**6, duration_s * MAX_MEAN_FRAME_RATE, duration_s
        )

    def decode(
        self, source: bytes | Path | ImageSequence, rotate: int | None, geometry: Geometry, request_count: int
    ) -> AsyncGenerator[VideoMetadata | Window, None]:
        """Yield the metadata, then each window. `request_count` requests share the cores."""
        is_large = isinstance(source, Path) and source.stat().st_size > LARGE_UPLOAD_BYTES
        # Threads cost memory and start-up time, which pays off only on idle cores.
        core_count = self._cpu_count // (1 if is_large else max(request_count, 1))
        thread_count = min(max(core_count, 1), MAX_DECODER_THREADS)
        request = DecodeRequest(source, rotate, geometry, self._limits, thread_count)
        return DecodeSession(self._pool, self._budget, request, self._timeout_s).iter_items()


class DecodeSession:
    """One video's position in the pool.

    The video is closed early if it is preempted or if another video crashes its worker. It then resumes by
    seeking to its last window. If that window does not decode identically, it restarts from the beginning
    and skips the items that were already delivered.
    """

    def __init__(
        self, pool: DecoderPool, budget: DecoderMemoryBudget, request: DecodeRequest, timeout_s: float
    ) -> None:
        self._pool, self._budget, self._request, self._timeout_s = pool, budget, request, timeout_s
        self._video_id = next(_video_ids)
        self._worker: DecoderWorker | None = None  # where the video is open

        self._pixel_count = 0
        self._buffered_window_count: int | None = None
        self._reservation = MemoryReservation()
        self._suspension: asyncio.Task[None] | None = None

        self._delivered_count = 0
        self._resume_window: Window | None = None
        self._skip_count = 0  # after a restart
        self._frame_index_offset = 0  # after a seek

    async def iter_items(self) -> AsyncGenerator[VideoMetadata | Window, None]:
        """Yield the metadata, then each window."""
        try:
            step = self._read_first_items
            while True:
                if items := await self._run_step(step):
                    self._budget.allow_preemption(self._reservation, self._suspend)
                for item in items:
                    if item is None:
                        return
                    if isinstance(item, MCNError):
                        raise item
                    assert isinstance(item, VideoMetadata | Window)
                    yield item
                if not self._reservation.pixel_count:
                    await self._renew_reservation()
                step = self._read_next_items
        finally:
            self._budget.release(self._reservation)
            if self._worker:
                await asyncio.shield(self._close_video())

    def _suspend(self) -> None:
        self._suspension = asyncio.create_task(self._close_video())

    async def _renew_reservation(self) -> None:
        self._budget.release(self._reservation)
        if self._suspension:
            await self._suspension
        self._reservation = await self._budget.reserve(
            self._pixel_count, self._buffered_window_count, is_resuming=self._suspension is not None
        )

    async def _close_video(self) -> None:
        if self._worker:
            with suppress(MCNError):
                await self._run_step(self._send_close)

    async def _run_step(self, step: Step) -> list[DecodedItem]:
        async with self._pool.acquire_worker(self._worker) as worker:
            task = asyncio.create_task(step(worker))
            try:
                return await asyncio.shield(task)
            finally:  # Even after cancellation, the worker is busy until it has responded.
                await asyncio.wait([task])

    async def _read_first_items(self, worker: DecoderWorker) -> list[DecodedItem]:
        items = await self._read_item(worker)
        if not isinstance(metadata := items[0], VideoMetadata):
            return items
        self._pixel_count = metadata.width * metadata.height
        self._buffered_window_count = count_buffered_windows(metadata.duration)
        if reservation := self._budget.try_reserve(self._pixel_count, self._buffered_window_count):
            self._reservation = reservation
        return items + await self._read_next_items(worker)

    async def _read_next_items(self, worker: DecoderWorker) -> list[DecodedItem]:
        """Read one window if the video may stay open. Otherwise fill the reserved buffer and close it."""
        if self._reservation.pixel_count:
            return await self._read_item(worker)
        items: list[DecodedItem] = []
        while len(items) < self._reservation.window_count:
            self._buffered_window_count = None  # If the buffer is too small, the video counts as long.
            items += await self._read_item(worker)
            if not self._worker:
                break
        return items + await self._send_close(worker)

    async def _read_item(self, worker: DecoderWorker) -> list[DecodedItem]:
        """Return the next item, and None after the last window. A reopened video first catches up."""
        request: WorkerRequest = "next"
        if worker is not self._worker:
            self._worker = worker
            worker.open_video_count += 1
            if self._resume_window:
                await self._seek(worker, self._resume_window)
                return []
            request, self._skip_count, self._frame_index_offset = self._request, self._delivered_count, 0
        item, is_resumable, is_last = await self._send_request(worker, request)
        end: list[DecodedItem] = [None] if is_last else []
        if self._skip_count and (self._worker or is_last):
            self._skip_count -= 1
            return end
        if isinstance(item, Window):
            item = replace(item, first_index=item.first_index + self._frame_index_offset)
            self._resume_window = item if is_resumable else None
        self._delivered_count += 1
        return [item, *end]

    async def _seek(self, worker: DecoderWorker, expected: Window) -> None:
        actual = (await self._send_request(worker, self._request._replace(start_s=expected.start_s))).item
        if (
            self._worker
            and isinstance(actual, Window)
            and np.array_equal(actual.times_s, expected.times_s)
            and np.array_equal(actual.frames, expected.frames)
        ):
            self._frame_index_offset = expected.first_index - actual.first_index
        else:
            self._resume_window = None
            await self._send_close(worker)

    async def _send_close(self, worker: DecoderWorker) -> list[DecodedItem]:
        if worker is self._worker:
            await self._send_request(worker, "close")
        return []

    async def _send_request(self, worker: DecoderWorker, request: WorkerRequest) -> WorkerResponse:
        try:
            with metrics.STAGE_SECONDS.labels("decode").time():
                response = await worker.send_request(self._video_id, request, self._timeout_s)
        except MCNError as error:
            response = WorkerResponse(error)
        if response.closes_video:
            self._worker = None
            worker.open_video_count -= 1
        return response
