"""Decode sessions on a real worker, under a memory budget that fits one open video."""

import asyncio
from contextlib import aclosing

import av
import pytest

from mcn.model.errors import MCNError
from mcn.model.inference.windowing import Window
from mcn.service.decoding.pool import DecoderPool, DecoderWorker
from mcn.service.decoding.session import DecodingService
from mcn.service.decoding.worker import DecodeRequest
from mcn.service.settings import ServerSettings
from tests.support import media
from tests.support.server import run_in_event_loop
from tests.support.tiny_model import GEOMETRY

SETTINGS = ServerSettings(decoder_pixels=1, decoder_time_slice_s=0.001)


class RecordingWorker(DecoderWorker):
    """Records the `start_s` of each open request, and counts all requests."""

    def reset(self):
        self.start_times_s, self.corrupt_seeks, self.request_count = [], False, 0

    async def send_request(self, video_id, request, timeout_s):
        self.request_count += 1
        if isinstance(request, DecodeRequest):
            self.start_times_s.append(request.start_s)
            if request.start_s and self.corrupt_seeks:
                request = request._replace(start_s=request.start_s + 0.5)
        return await super().send_request(video_id, request, timeout_s)


@pytest.fixture(scope="module")
def shared_worker():
    worker = RecordingWorker()
    yield worker
    worker.close()


@pytest.fixture
def worker(shared_worker):
    shared_worker.reset()
    yield shared_worker
    assert shared_worker.open_video_count == 0


@pytest.fixture
def decode(worker):
    decoders = DecodingService(DecoderPool(1, lambda: worker), SETTINGS)
    return lambda video: decoders.decode(video, None, GEOMETRY, 1)


def write_long_video(path, **options):
    """17 s, which is too long to be buffered, with a keyframe every 2.5 s."""
    return media.write_video(path, 17 * 4, 4, (64, 48), codec_options={"g": "10"}, **options).read_bytes()


async def collect_items(items, after_each=None):
    """Return a comparable summary of each item, and the error code if decoding fails."""
    summaries = []
    try:
        async for item in items:
            if isinstance(item, Window):
                item = item.first_index, item.times_s.tolist(), item.end_s, item.frames.tobytes()
            summaries.append(item)
            if after_each:
                await after_each(len(summaries))
    except MCNError as error:
        summaries.append(error.code)
    return summaries


async def collect_with_preemption(decode, video):
    async def preempt(item_count):
        if item_count in (5, 12, 13):
            async with aclosing(decode(video)) as other:
                await anext(other)
                await anext(other)

    return await collect_items(decode(video), preempt)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
@run_in_event_loop
async def test_session_resumes_by_seeking_with_identical_windows(decode, worker, tmp_path, suffix):
    video = write_long_video(tmp_path / f"a{suffix}")
    assert await collect_with_preemption(decode, video) == await collect_items(decode(video))
    assert [start_s for start_s in worker.start_times_s if start_s] == pytest.approx([3, 10, 11], abs=0.01)


@run_in_event_loop
async def test_session_inexact_seek_restarts_from_beginning(decode, worker, tmp_path):
    video, worker.corrupt_seeks = write_long_video(tmp_path / "a.mp4"), True
    assert await collect_with_preemption(decode, video) == await collect_items(decode(video))
    assert any(worker.start_times_s)


@run_in_event_loop
async def test_session_concatenated_recordings_resume_without_losing_frames(decode, tmp_path):
    video = write_long_video(tmp_path / "a.ts") * 2
    assert await collect_with_preemption(decode, video) == await collect_items(decode(video))


@run_in_event_loop
async def test_session_reports_corruption_that_precedes_preemption(decode, tmp_path):
    video = bytearray(write_long_video(tmp_path / "a.mp4"))
    with av.open(tmp_path / "a.mp4") as container:
        packet = list(container.demux(video=0))[5]
    video[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    expected = await collect_items(decode(bytes(video)))
    assert expected[-1] == "broken_video"
    assert await collect_with_preemption(decode, bytes(video)) == expected


@run_in_event_loop
async def test_sessions_competing_for_memory_all_complete(decode, tmp_path):
    video = write_long_video(tmp_path / "a.mp4")
    expected = await collect_items(decode(video))
    results = await asyncio.gather(
        *(collect_items(decode(video), lambda _: asyncio.sleep(0.002)) for _ in range(4))
    )
    assert results == [expected] * 4


@run_in_event_loop
async def test_session_last_window_closes_video_without_another_request(decode, worker, tmp_path):
    video = media.write_video(tmp_path / "clip.mp4", 8, 4, (64, 48)).read_bytes()
    assert len([item async for item in decode(video)]) == worker.request_count == 3
