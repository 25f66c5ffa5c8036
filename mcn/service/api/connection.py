"""Extends uvicorn's protocols: a header limit, timeouts, slow client detection and graceful shutdown."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from mcn.service.api.admission import ClientActivity
from mcn.service.api.stream import MAX_FRAME_MB, PATH, SHUTDOWN_MESSAGE
from mcn.service.settings import MB

MAX_HEADER_BYTES = 256 << 10
SHUTDOWN_TIMEOUT_S = 10  # for a stream, to answer the frames that have arrived


class LimitedHttpProtocol(HttpToolsProtocol):
    _header_bytes: int | None = None  # None unless a request's headers are being received
    _write_timer: asyncio.TimerHandle | None = None
    _client_activity: ClientActivity | None = None
    _is_upgraded = False  # The transport then belongs to another protocol.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_idle_timer()

    def data_received(self, data: bytes | memoryview) -> None:
        if self._header_bytes is not None:
            if self._header_bytes > MAX_HEADER_BYTES:
                self.send_400_response(f"The request's headers exceed {MAX_HEADER_BYTES:,} bytes.")
                return
            self._header_bytes += len(data)
        super().data_received(data)
        if self._client_activity:
            self._client_activity.received_bytes += len(data)
        self._start_idle_timer()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._header_bytes = 0

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        if self._client_activity is None or self._is_idle():  # Pipelined requests share one.
            self._client_activity = ClientActivity(self.transport.abort)
        self.scope["state"]["client_activity"] = self._client_activity
        self._set_blocked(True)
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._set_blocked(self.flow.write_paused)
        super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._set_blocked(True)
        self._write_timer = self.loop.call_later(self.timeout_keep_alive, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._set_blocked(False)
        if self._write_timer:
            self._write_timer.cancel()

    def handle_websocket_upgrade(self) -> None:
        self._is_upgraded = True
        super().handle_websocket_upgrade()

    def _should_upgrade(self) -> bool:
        """Upgrade requests for /stream only. The other routes ignore an `Upgrade` header."""
        return super()._should_upgrade() and self._is_idle() and self.url.partition(b"?")[0] == PATH.encode()

    def _set_blocked(self, is_blocked: bool) -> None:
        if self._client_activity:
            self._client_activity.set_blocked(is_blocked)

    def _is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _start_idle_timer(self) -> None:
        if self.timeout_keep_alive_task is None and self._is_idle() and not self._is_upgraded:
            self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.transport.close)


class StreamProtocol(WebSocketsSansIOProtocol):
    _write_timer: asyncio.TimerHandle | None = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer = self.loop.call_later(self.config.timeout_keep_alive, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()

    def shutdown(self) -> None:
        """Let the route end the stream. The base class closes the connection with frames unanswered."""
        self.queue.put_nowait(SHUTDOWN_MESSAGE)
        self.loop.call_later(SHUTDOWN_TIMEOUT_S, self.transport.abort)


UVICORN_OPTIONS: dict[str, Any] = {
    "http": LimitedHttpProtocol,
    "ws": StreamProtocol,
    "ws_max_size": 2 * MAX_FRAME_MB * MB,  # Up to here, an oversized frame does not close the connection.
    "ws_per_message_deflate": False,  # Images are already compressed.
    "ws_ping_interval": None,  # The idle timeout detects a lost client.
}
