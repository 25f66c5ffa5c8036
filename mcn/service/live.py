"""The asynchronous driver of the causal mode, and the resources that a process's streams share."""

import asyncio
import time
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mcn.model.errors import InputError, MCNError
from mcn.model.live.events import LiveEvent
from mcn.model.live.pacing import MAX_FRAME_WAIT_S, Pacer
from mcn.model.live.session import LiveSession
from mcn.model.live.windowing import LiveFrame
from mcn.model.options import PredictionOptions
from mcn.model.prompts import apply_prompts
from mcn.model.runtime.base import NetworkOutput
from mcn.model.schemas import EndEvent, VideoMetadata
from mcn.model.spec import Geometry
from mcn.model.system import get_cpu_count
from mcn.model.video import DecodeLimits
from mcn.model.video.image import require_image_signature
from mcn.service import metrics
from mcn.service.api.admission import Admission
from mcn.service.decoding.pool import DecoderPool
from mcn.service.decoding.worker import ImageRequest, ScaledImage
from mcn.service.inference.engine import discard_output
from mcn.service.settings import ServerSettings

if TYPE_CHECKING:
    from mcn.service.state import ServiceState

MAX_FRAME_DECODERS = 4  # processes


class StreamResources:
    """The streams' own slots and decoder processes, so that uploads cannot occupy them, nor the reverse."""

    def __init__(self, settings: ServerSettings, shared_directory: Path | None) -> None:
        self.admission = Admission(settings.max_streams, shared_directory, "streams", metrics.STREAMS_OPEN)
        self._limits = DecodeLimits(pixels=settings.max_megapixels * 10**6)
        self._timeout_s = settings.window_timeout_s
        self._pool: DecoderPool | None = None  # until the first stream
        self._stack = ExitStack()

    async def start_decoders(self) -> None:
        if self._pool is None:
            self._pool = self._stack.enter_context(
                DecoderPool(min(max(get_cpu_count() // 2, 1), MAX_FRAME_DECODERS))
            )
        async with self._pool.acquire_worker(None) as worker:
            await asyncio.wait([asyncio.wrap_future(worker.started)])

    async def decode_image(self, content: bytes, rotate: int | None, geometry: Geometry) -> ScaledImage:
        assert self._pool
        request = ImageRequest(content, rotate, geometry, self._limits)
        async with self._pool.acquire_worker(None) as worker:
            image = (await worker.send_request(-1, request, self._timeout_s)).item
        if isinstance(image, MCNError):
            raise image
        assert isinstance(image, ScaledImage)
        return image

    def close(self) -> None:
        self._stack.close()


class ReceivedFrame(NamedTuple):
    index: int  # type: ignore[assignment]
    content: bytes
    arrival_time: float  # of `time.monotonic`
    time_s: float | None  # from the client
    gaze: tuple[float, float] | None


class LiveJob:
    """One stream's prediction. It moves to a new model when the server has loaded one."""

    def __init__(self, service: "ServiceState") -> None:
        self._service, self.model, self.options = (
            service,
            service.get_model(),
            PredictionOptions(heatmap="png"),
        )
        self._runner = self.model  # or one that also scores the prompts
        self._session: LiveSession | None = None
        self._pending: asyncio.Future[NetworkOutput] | None = None
        self._pacer = Pacer()
        self._previous: LiveFrame | None = None
        self._previous_arrival_time = 0.0
        self._earlier_events: list[LiveEvent] = []  # of the previous model
        self._skipped_frame_count = 0

    async def set_options(self, options: PredictionOptions) -> None:
        """Raises an MCNError if the model cannot serve `options`."""
        options.build_masks(self.model.spec)
        self._runner = (
            await self.model.derive(apply_prompts, options, False) if options.prompts else self.model
        )
        self.options = options

    async def update_model(self) -> None:
        """Switch to the current model if it was replaced. Raises an MCNError if the options do not fit it."""
        if all(engine.model.version != self.model.version for engine in self._service.engines):
            self.model = self._service.get_model()
            await self.set_options(self.options)
            self._earlier_events, self._session = self.end()[:-1], None

    async def process_frame(self, received: ReceivedFrame, has_newer_frame: bool) -> list[LiveEvent]:
        """Return the events up to this frame. After an InputError or LimitError, the stream can go on."""
        require_image_signature(received.content, "The frame")
        time_s, previous = self._resolve_time_s(received), self._previous
        is_late = time.monotonic() - received.arrival_time > MAX_FRAME_WAIT_S
        if self._session and previous and is_late and has_newer_frame and not self._pacer.get_lead_s(time_s):
            session, pixels = self._session, previous.pixels
            self._skipped_frame_count += 1
            metrics.STREAM_FRAMES.labels("skipped").inc()
        else:
            spec, streams = self.model.spec, self._service.streams
            size, pixels = await streams.decode_image(received.content, self.options.rotate, spec.geometry)
            session = self._session or LiveSession(spec, self.model.version, self.options, size)
            metrics.STREAM_FRAMES.labels("ok").inc()
        self._session, self._previous_arrival_time = session, received.arrival_time
        self._previous = LiveFrame(time_s, pixels, received.gaze)

        await self._collect_output(session, 0)
        skipped_window_count = session.skipped_window_count
        if network_input := session.push(self._previous):
            self.cancel()
            self._pending = self._runner.run(network_input)
            metrics.STREAM_WINDOWS.labels("run").inc()
        metrics.STREAM_WINDOWS.labels("skipped").inc(session.skipped_window_count - skipped_window_count)
        if session.needs_output:
            start_time = time.monotonic()
            await self._collect_output(session, None)
            session.blocked_s = time.monotonic() - start_time
            self._pacer.restart(time_s)
        await self._collect_output(session, self._pacer.get_lead_s(time_s))
        earlier_events, self._earlier_events = self._earlier_events, []
        return [*earlier_events, *session.build_events(received.index, self._skipped_frame_count)]

    def end(self) -> list[LiveEvent]:
        """Return the events that close the stream."""
        self.cancel()
        no_video = VideoMetadata(width=0, height=0, frames=0, duration=0)
        events = (
            self._session.end()
            if self._session
            else [EndEvent(complete=True, video=no_video, actions=[], error=None)]
        )
        return [*self._earlier_events, *events]

    def cancel(self) -> None:
        """Discard the pending window, if any."""
        pending, self._pending = self._pending, None
        if pending:
            discard_output(pending)

    def _resolve_time_s(self, received: ReceivedFrame) -> float:
        previous_s = self._previous.time_s if self._previous else None
        if received.time_s is None:
            elapsed_s = max(received.arrival_time - self._previous_arrival_time, 1e-5)
            return 0 if previous_s is None else previous_s + elapsed_s
        if previous_s is not None and received.time_s <= previous_s:
            raise InputError(
                f"The frame's `time`, {received.time_s}, is not after the previous frame's, {previous_s}.",
                "invalid_time",
            )
        return received.time_s

    async def _collect_output(self, session: LiveSession, timeout_s: float | None) -> None:
        if self._pending and timeout_s != 0:
            await asyncio.wait([self._pending], timeout=timeout_s)
        if self._pending and self._pending.done():
            pending, self._pending = self._pending, None
            session.add_output(pending.result())
