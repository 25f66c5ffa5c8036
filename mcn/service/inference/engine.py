"""The interface between requests and inference, and its implementation in the model's own process."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from mcn.model.errors import ModelError
from mcn.model.runtime.base import NetworkInput, NetworkOutput, Runtime, create_dummy_input
from mcn.model.spec import ModelSpec
from mcn.service.inference.batcher import Batcher
from mcn.service.inference.model_manager import LoadedModel, ModelManager
from mcn.service.settings import ServerSettings

T = TypeVar("T")
log = logging.getLogger(__name__)


@dataclass(eq=False)
class ServedModel(ABC):
    """A loaded model, which a reload does not unload while this object is referenced.

    It may run in another process. So `function` is a module-level function, arguments and results are
    picklable, and `function` copies any array that it keeps. Canceling a call dequeues it.
    """

    spec: ModelSpec
    version: str
    device: str
    path: Path  # where it was read from, which may hold another model by now
    output_names: Sequence[str]
    source: str  # "file", "last_good" or the name of a pretrained model
    warning: str | None

    @abstractmethod
    def run(self, window: NetworkInput, priority_offset_s: float = 0) -> asyncio.Future[NetworkOutput]:
        """Queue `window` for a batch, as if it arrived `priority_offset_s` later."""

    @abstractmethod
    def call_in_thread(self, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        """Start `function(runtime, *arguments)` on another thread, for loading and other slow work."""

    @abstractmethod
    def derive(self, function: Callable[..., Runtime], *arguments: Any) -> "asyncio.Future[ServedModel]":
        """Like `call_in_thread`, for a `function` that returns a runtime. That stays with the model."""


def discard_output(output: asyncio.Future[NetworkOutput]) -> None:
    """Cancel a result of `ServedModel.run` that nothing will await."""
    if not output.cancel() and not output.cancelled():
        output.exception()  # Otherwise asyncio logs it as never retrieved.


class Engine(Protocol):
    """The model on one device."""

    @property
    def model(self) -> ServedModel: ...

    @property
    def pending_count(self) -> int:
        """The number of this process's calls that have not returned."""

    def get_failure(self) -> str | None:
        """Return the reason why `model` cannot run, or None."""

    def open(self) -> AbstractAsyncContextManager[None]:
        """Keep `model` and the failure up to date, in the running event loop."""


class LocalEngine:
    """Runs the current model, and detects that it has stopped working.

    It calls `on_persistent_failure` once the model has failed for `model_failure_timeout_s`: only a new
    process recovers from a GPU fault.
    """

    def __init__(
        self, settings: ServerSettings, models: ModelManager, on_persistent_failure: Callable[[], None]
    ) -> None:
        self._settings, self._models, self._on_persistent_failure = settings, models, on_persistent_failure
        self._batcher = Batcher()
        self._failures: dict[str, str] = {}  # by model version, so that a reload clears the failure
        self._model = LocalModel(self, models.current)
        self.pending_count = 0

    @property
    def model(self) -> "LocalModel":
        if self._model.loaded is not self._models.current:
            self._model = LocalModel(self, self._models.current)
        return self._model

    def get_failure(self) -> str | None:
        if self._batcher.get_batch_elapsed_s() > self._settings.window_timeout_s:
            return f"The model has hung for over {self._settings.window_timeout_s} s (MCN_WINDOW_TIMEOUT_S)."
        return self._failures.get(self._models.current.runtime.version)

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        loops = self._models.watch_file, self._run_periodic_tests, self._report_persistent_failure
        tasks = [asyncio.create_task(loop()) for loop in loops]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()

    def close(self) -> None:
        self._batcher.close(self._settings.window_timeout_s)

    def submit(
        self, runtime: Runtime, window: NetworkInput, priority_offset_s: float
    ) -> asyncio.Future[NetworkOutput]:
        output = self._batcher.submit(runtime, window, priority_offset_s)

        def finish(_: object) -> None:
            self.pending_count -= 1
            output.cancel()

        self.pending_count += 1
        task = asyncio.create_task(self._wait_for_output(output))
        task.add_done_callback(finish)
        return task

    async def _wait_for_output(self, output: asyncio.Future[T]) -> T:
        """Await `output`, and raise ModelError as soon as the model is reported as failed."""
        while not (await asyncio.wait([output], timeout=1))[0]:
            if failure := self.get_failure():
                raise ModelError(failure)
        if isinstance(output.exception(), ModelError):
            await self._run_self_test()
        return output.result()

    async def _run_self_test(self) -> None:
        """Run a gray window, to distinguish a broken model from a failure on one input."""
        runtime = self._models.current.runtime
        try:
            await self._batcher.submit(runtime, create_dummy_input(runtime.spec))
            self._failures = {}
        except ModelError as error:
            self._failures = {runtime.version: str(error)}

    async def _run_periodic_tests(self) -> None:
        """Test a failing or idle model. A busy one is not tested, as its requests show that it works."""
        while True:
            await asyncio.sleep(1)
            idle_s = time.monotonic() - self._batcher.last_success_time
            if self._failures or idle_s > self._settings.self_test_interval_s:
                await self._run_self_test()

    async def _report_persistent_failure(self) -> None:
        failing_s = 0
        while failing_s < self._settings.model_failure_timeout_s:
            await asyncio.sleep(1)
            failing_s = failing_s + 1 if self.get_failure() else 0
        log.error("Stopping, because the model has failed for %d s", failing_s)
        self._on_persistent_failure()


class LocalModel(ServedModel):
    """A `ServedModel` in this process."""

    def __init__(self, engine: LocalEngine, loaded: LoadedModel) -> None:
        runtime, source, warning = loaded
        super().__init__(
            runtime.spec, runtime.version, runtime.device, runtime.path, runtime.output_names, source, warning
        )
        self._engine, self._runtime, self.loaded = engine, runtime, loaded

    def run(self, window: NetworkInput, priority_offset_s: float = 0) -> asyncio.Future[NetworkOutput]:
        return self._engine.submit(self._runtime, window, priority_offset_s)

    def call_in_thread(self, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(None, function, self._runtime, *arguments)

    def derive(self, function: Callable[..., Runtime], *arguments: Any) -> asyncio.Future[ServedModel]:
        def create_model(runtime: Runtime) -> ServedModel:
            return LocalModel(self._engine, self.loaded._replace(runtime=function(runtime, *arguments)))

        return self.call_in_thread(create_model)
