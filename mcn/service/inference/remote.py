"""Both ends of the connection between a worker process and the engine in an inference process.

A call leases two blocks of shared memory until its reply: one for its arguments, the next for its result.
"""

import asyncio
import itertools
import logging
import os
import socket
import weakref
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple, TypeVar

from mcn.model.errors import MCNError, ModelError
from mcn.model.runtime.base import NetworkInput, NetworkOutput, Runtime
from mcn.service.inference.channel import BLOCK_COUNT, Channel, create_shared_memory
from mcn.service.inference.engine import LocalEngine, LocalModel, ServedModel

STATUS_INTERVAL_S = 0.1
_NOTIFICATION = -1  # the call ID of a message that has no reply
_DISCONNECTED = "The inference process has stopped; see the server's log."

T = TypeVar("T")
log = logging.getLogger(__name__)


class _ModelHandle(NamedTuple):
    model_id: int
    field_values: list[Any]  # of `ServedModel`


class _Status(NamedTuple):
    model: _ModelHandle | None  # None if it is unchanged
    failure: str | None


class _Call(NamedTuple):
    model_id: int
    method: str
    arguments: tuple[Any, ...]


class _Cancellation(NamedTuple):
    call_id: int


class _Release(NamedTuple):
    model_id: int


class RemoteEngine(Channel):
    """An `Engine` in another process, which reads the other end of `address` with `accept_worker`."""

    model: ServedModel

    def __init__(self, address: socket.socket) -> None:
        self._socket, other_end = socket.socketpair()
        descriptor = create_shared_memory()
        super().__init__(descriptor, copies_arrays=True)
        with other_end:
            socket.send_fds(address, [b"\0"], [other_end.fileno(), descriptor])
        os.close(descriptor)
        self._free_blocks = list(range(0, BLOCK_COUNT, 2))  # a stack, so that few pages are ever touched
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._call_ids = itertools.count()
        self._failure: str | None = None
        self._has_status = asyncio.Event()

    @property
    def pending_count(self) -> int:
        return len(self._calls)

    def get_failure(self) -> str | None:
        return self._failure

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        self._loop = asyncio.get_running_loop()
        await self._loop.connect_accepted_socket(lambda: self, self._socket)
        await self._has_status.wait()
        try:
            yield
        finally:
            self._transport.close()

    def start_call(self, model_id: int, method: str, *arguments: Any) -> asyncio.Future[Any]:
        call = _Call(model_id, method, arguments)
        call_id, result = next(self._call_ids), self._loop.create_future()
        if self._transport.is_closing():
            result.set_exception(ModelError(_DISCONNECTED))
            return result
        self.send(call_id, call, self._free_blocks[-1] if self._free_blocks else None)
        del self._free_blocks[-1:]
        self._calls[call_id] = result
        result.add_done_callback(partial(self._forward_cancellation, call_id))
        return result

    def release_model(self, model_id: int) -> None:
        with suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(self.send, _NOTIFICATION, _Release(model_id))

    def handle_message(self, call_id: int, block: int | None, message: Any) -> None:
        if isinstance(message, _Status):
            self.model = RemoteModel(self, message.model) if message.model else self.model
            self._failure = message.failure
            self._has_status.set()
            return
        if block is not None:
            self._free_blocks.append(block - 1)
        if isinstance(message, _ModelHandle):  # It is released even if the call was canceled.
            message = RemoteModel(self, message)
        if not (result := self._calls.pop(call_id)).cancelled():
            (result.set_exception if isinstance(message, Exception) else result.set_result)(message)

    def connection_lost(self, error: Exception | None) -> None:
        self._failure = _DISCONNECTED
        for call_id in list(self._calls):
            self.handle_message(call_id, None, ModelError(_DISCONNECTED))

    def _forward_cancellation(self, call_id: int, result: asyncio.Future[Any]) -> None:
        if result.cancelled():
            self.send(_NOTIFICATION, _Cancellation(call_id))


class RemoteModel(ServedModel):
    """A `ServedModel` in another process."""

    def __init__(self, engine: RemoteEngine, handle: _ModelHandle) -> None:
        super().__init__(*handle.field_values)
        self._engine, self._model_id = engine, handle.model_id
        weakref.finalize(self, engine.release_model, handle.model_id)

    def run(self, window: NetworkInput, priority_offset_s: float = 0) -> asyncio.Future[NetworkOutput]:
        return self._engine.start_call(self._model_id, "run", window, priority_offset_s)

    def call_in_thread(self, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        return self._engine.start_call(self._model_id, "call_in_thread", function, *arguments)

    def derive(self, function: Callable[..., Runtime], *arguments: Any) -> asyncio.Future[ServedModel]:
        return self._engine.start_call(self._model_id, "derive", function, *arguments)


async def accept_worker(engine: LocalEngine, address: socket.socket) -> None:
    """Wait for the next `RemoteEngine` on `address`, and serve its calls until it disconnects."""
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(address, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(address)
    connection_descriptor, memory_descriptor = socket.recv_fds(address, 1, 2)[1]
    connection = _WorkerConnection(engine, memory_descriptor)
    os.close(memory_descriptor)
    await loop.connect_accepted_socket(lambda: connection, socket.socket(fileno=connection_descriptor))


class _WorkerConnection(Channel):
    """Runs one worker's calls, and keeps the models that it references loaded."""

    def __init__(self, engine: LocalEngine, memory_descriptor: int) -> None:
        super().__init__(memory_descriptor, copies_arrays=False)
        self._engine = engine
        self._models: dict[int, LocalModel] = {}
        self._model_ids = itertools.count()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._sent_status: tuple[LocalModel | None, str | None] = None, None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._status_task = asyncio.create_task(self._send_status_changes())

    def connection_lost(self, error: Exception | None) -> None:
        for task in [self._status_task, *self._calls.values()]:
            task.cancel()
        self._models.clear()
        self._sent_status = None, None

    def handle_message(self, call_id: int, block: int | None, message: Any) -> None:
        reply_block = None if block is None else block + 1
        match message:
            case _Call(model_id, method, arguments):
                result = self._calls[call_id] = getattr(self._models[model_id], method)(*arguments)
                result.add_done_callback(partial(self._send_reply, call_id, reply_block))
            case _Cancellation(canceled_id):
                if canceled_id in self._calls:
                    self._calls[canceled_id].cancel()
            case _Release(model_id):
                del self._models[model_id]
            case _:
                self.send(call_id, message, reply_block)

    def _send_reply(self, call_id: int, block: int | None, result: asyncio.Future[Any]) -> None:
        del self._calls[call_id]
        reply = None if result.cancelled() else result.exception() or result.result()
        if isinstance(reply, MCNError):
            self._send_status()  # so that /ready agrees with the response
        elif isinstance(reply, Exception):
            log.error("A call in the inference process failed", exc_info=reply)
        try:
            self.send(call_id, self._register_model(reply) if isinstance(reply, LocalModel) else reply, block)
        except Exception as error:  # It cannot be pickled.
            self.send(call_id, error, block)

    def _register_model(self, model: LocalModel) -> _ModelHandle:
        self._models[model_id := next(self._model_ids)] = model
        return _ModelHandle(model_id, [getattr(model, each.name) for each in fields(ServedModel)])

    def _send_status(self) -> None:
        model, failure = status = self._engine.model, self._engine.get_failure()
        if status != self._sent_status:
            handle = None if model is self._sent_status[0] else self._register_model(model)
            self._sent_status = status
            self.send(_NOTIFICATION, _Status(handle, failure))

    async def _send_status_changes(self) -> None:
        while True:
            self._send_status()
            await asyncio.sleep(STATUS_INTERVAL_S)
