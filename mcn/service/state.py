"""The components that all requests of one process share."""

from collections import deque
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Annotated

from fastapi import Depends
from fastapi.requests import HTTPConnection

from mcn.model.errors import ModelError
from mcn.service.api.admission import Admission
from mcn.service.decoding.pool import DecoderPool
from mcn.service.decoding.session import DecodingService
from mcn.service.inference.engine import Engine, ServedModel
from mcn.service.live import StreamResources
from mcn.service.settings import ServerSettings


class ServiceState:
    def __init__(
        self,
        settings: ServerSettings,
        pool: DecoderPool,
        engines: Sequence[Engine],
        shared_directory: Path | None = None,
    ) -> None:
        """`shared_directory` holds the state that a server's workers share."""
        self.settings, self.engines = settings, engines
        self.admission = Admission(settings.max_requests, shared_directory)
        self.decoders = DecodingService(pool, settings)
        self.streams = StreamResources(settings, shared_directory)
        self.gaze_reader = ThreadPoolExecutor(1, "gaze")  # Parsing takes ten times the file size in memory.
        self._rotation = deque(engines)

    def get_model(self) -> ServedModel:
        """Return the current model on the least busy device. Raises ModelError if it fails on all."""
        self._rotation.rotate()  # Equally busy devices take turns.
        engine = min(self._rotation, key=lambda each: (bool(each.get_failure()), each.pending_count))
        if failure := engine.get_failure():
            raise ModelError(failure)
        return engine.model

    @asynccontextmanager
    async def lifespan(self, _: object) -> AsyncIterator[dict[str, "ServiceState"]]:
        async with AsyncExitStack() as stack:
            stack.callback(self.streams.close)
            for engine in self.engines:
                await stack.enter_async_context(engine.open())
            yield {"service": self}


async def _get_service(connection: HTTPConnection) -> ServiceState:
    return connection.state.service


async def _open_exit_stack() -> AsyncIterator[AsyncExitStack]:
    """Provide a stack that is closed after the response has been sent."""
    async with AsyncExitStack() as stack:
        yield stack


ExitStackDependency = Annotated[AsyncExitStack, Depends(_open_exit_stack)]
ServiceDependency = Annotated[ServiceState, Depends(_get_service)]
