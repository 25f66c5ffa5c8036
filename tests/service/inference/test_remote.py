import asyncio
import socket
import sys
import threading
import weakref
from contextlib import asynccontextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from mcn.model.errors import InputError, ModelError
from mcn.model.runtime.base import NetworkOutput
from mcn.service.inference import channel
from mcn.service.inference.engine import LocalEngine
from mcn.service.inference.model_manager import ModelManager
from mcn.service.inference.remote import RemoteEngine, accept_worker
from mcn.service.settings import ServerSettings
from tests.support.server import run_in_event_loop, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs memfd_create")
UNBLOCKED, CALLS, DERIVED = threading.Event(), [], weakref.WeakSet()


class StubRuntime:
    spec, version, device, max_batch = SimpleNamespace(name="stub"), "00000000", "cpu", 1
    path, output_names = None, ()

    def run(self, windows):
        UNBLOCKED.wait(60)
        CALLS.extend(windows)
        return [NetworkOutput(np.ones(1), np.ones(1))]


@asynccontextmanager
async def connect_engine():
    models = ModelManager(ServerSettings(), lambda *_, **__: StubRuntime())
    local = LocalEngine(ServerSettings(), models, None)
    address, engine_address = socket.socketpair(type=socket.SOCK_DGRAM)
    with address, engine_address:
        remote = RemoteEngine(address)
        await accept_worker(local, engine_address)
    async with remote.open():
        yield remote
    local.close()


def echo_arrays(runtime, arrays):
    return arrays


def raise_error(runtime, error):
    raise error


def create_runtime(runtime):
    DERIVED.add(derived := StubRuntime())
    return derived


@run_in_event_loop
async def test_call_preserves_arrays_beyond_block_size_and_count():
    rng = np.random.default_rng(0)
    sizes = [rng.integers(0, 3 * channel.MIN_SHARED_BYTES, 3) for _ in range(channel.BLOCK_COUNT)]
    sizes[0][1] = channel.BLOCK_BYTES
    messages = [[rng.integers(0, 256, size, np.uint8) for size in row] for row in sizes]
    async with connect_engine() as engine:
        for _ in range(2):  # The second round reuses the blocks.
            results = await asyncio.gather(
                *(engine.model.call_in_thread(echo_arrays, each) for each in messages)
            )
            await engine.model.call_in_thread(echo_arrays, messages[-1])
            np.testing.assert_equal(results, messages)


@run_in_event_loop
async def test_window_canceled_while_queued_does_not_run():
    async with connect_engine() as engine:
        first, canceled, last = (engine.model.run(name) for name in ("first", "canceled", "last"))
        canceled.cancel()
        await asyncio.to_thread(wait_until, lambda: engine.pending_count == 2)
        UNBLOCKED.set()
        await asyncio.gather(first, last)
    assert CALLS == ["first", "last"]


@run_in_event_loop
async def test_call_error_keeps_type_and_code():
    async with connect_engine() as engine:
        with pytest.raises(InputError, match="cause") as caught:
            await engine.model.call_in_thread(raise_error, InputError("cause", "some_code"))
        assert caught.value.code == "some_code"
        assert engine.get_failure() is None


@run_in_event_loop
async def test_derived_model_is_unloaded_with_last_reference():
    async with connect_engine() as engine:
        model = await engine.model.derive(create_runtime)
        assert await model.call_in_thread(echo_arrays, 1) == len(DERIVED) == 1
        del model
        await asyncio.to_thread(wait_until, lambda: not DERIVED, 10)


@run_in_event_loop
async def test_call_after_disconnect_raises_error():
    async with connect_engine() as engine:
        pending = engine.model.call_in_thread(echo_arrays, 1)
    for call in (pending, engine.model.call_in_thread(echo_arrays, 1)):
        with pytest.raises(ModelError, match="has stopped"):
            await call
