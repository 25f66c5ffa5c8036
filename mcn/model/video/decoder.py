"""Decodes one pass over a video stream, and flags corrupt frames."""

import errno
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import av
from av.container import InputContainer

from mcn.model.video.container import DecodeLimits
from mcn.model.video.demuxer import Demuxer

_MAX_CONSECUTIVE_FAILURES = 2000


class DecodedFrame(NamedTuple):
    av_frame: av.VideoFrame
    timestamp_s: float | None
    duration_s: float
    remaining_s: float
    damaged: bool  # this frame, or a packet since the previous frame


class Decoder:
    def __init__(self, container: InputContainer, stream: av.VideoStream, limits: DecodeLimits) -> None:
        self.demuxer = Demuxer(container, stream)
        self._decoder, self._limits = stream.cctx, limits
        self._frame_count = 0
        self.failed = False  # since the last frame

    def __iter__(self) -> Iterator[DecodedFrame]:
        failures = 0
        for packet in chain(self.demuxer, [None]):  # None drains the decoder.
            try:
                av_frames = self._decoder.decode(packet)
            except av.FFmpegError as error:
                self._check_size_error(error)
                # A stream may begin between keyframes. Errors before its first frame are not corruption.
                self.failed, av_frames, failures = self._frame_count > 0, [], failures + 1
                if failures > _MAX_CONSECUTIVE_FAILURES:
                    return
            for av_frame in av_frames:
                self._limits.check_size(av_frame.width, av_frame.height)
                failures = 0
                timestamp = av_frame.dts if self.demuxer.in_decoding_order else av_frame.best_effort_timestamp
                yield self._add_timing(av_frame, timestamp)
        self._limits.check_size(self._decoder.width, self._decoder.height)

    def _check_size_error(self, error: av.FFmpegError) -> None:
        """Raises `LimitError` if the decoder rejected the frame for its size."""
        self._limits.check_size(self._decoder.width, self._decoder.height)
        is_size_unset = error.errno == errno.EINVAL and not self._decoder.width
        if self._limits.pixels and (error.errno == errno.ERANGE or is_size_unset):
            raise self._limits.create_pixel_limit_error() from error

    def _add_timing(self, av_frame: av.VideoFrame, timestamp: int | None) -> DecodedFrame:
        demuxer = self.demuxer
        duration_s = max(av_frame.duration, 0) * demuxer.time_base_s or demuxer.frame_interval_s
        timestamp_s = None if timestamp is None else timestamp * demuxer.time_base_s
        if timestamp_s is not None and demuxer.in_decoding_order:
            timestamp_s -= self._decoder.reorder_depth * demuxer.frame_interval_s
        if timestamp_s is None or demuxer.end_s is None or demuxer.end_s <= timestamp_s:
            remaining_s = max(demuxer.frame_count - self._frame_count, 1) * duration_s
        else:
            remaining_s = demuxer.end_s - timestamp_s
        damaged = self.failed or av_frame.is_corrupt
        self.failed, self._frame_count = False, self._frame_count + 1
        return DecodedFrame(av_frame, timestamp_s, duration_s, remaining_s, damaged)


class FrameClock:
    """Assigns strictly increasing times to frames whose timestamps may be missing, repeat or restart."""

    def __init__(self, origin_s: float) -> None:
        self._origin_s = origin_s  # the timestamp that is time 0
        self._last: tuple[float, float] | None = None

    def next_time_s(self, timestamp_s: float | None, duration_s: float) -> float:
        """Returns the time of the next frame in display order."""
        last_s, frame_interval_s = self._last or (-duration_s, duration_s)
        time_s = last_s + frame_interval_s if timestamp_s is None else timestamp_s - self._origin_s
        is_backward = time_s < 0 if self._last is None else time_s <= last_s - frame_interval_s
        if timestamp_s is not None and is_backward:
            # The timestamps restarted, as they do where two recordings were joined.
            time_s = last_s + frame_interval_s
            self._origin_s = timestamp_s - time_s
        elif time_s <= last_s + 1e-5:
            time_s = last_s + frame_interval_s / 2  # A repeated timestamp must not delay every later frame.
        self._last = time_s, duration_s
        return time_s
