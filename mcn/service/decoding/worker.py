"""The decoder worker process and its messages. It keeps videos open and decodes one window per request."""

import os
import pickle
import signal
import sys
import traceback
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mcn.model.errors import InputError, LimitError, MCNError
from mcn.model.inference.windowing import FrameSource, Window, read_windows
from mcn.model.schemas import VideoMetadata
from mcn.model.spec import Geometry
from mcn.model.video import DecodeLimits, Frame, Video
from mcn.model.video.hardware import HardwareVideo
from mcn.model.video.image import decode_image
from mcn.model.video.image_sequence import ImageSequence

MAX_FRAMES_PER_SECOND = 1000  # The server holds a heatmap for each frame of a window.


class DecodeRequest(NamedTuple):
    """Opens a video. With `start_s`, decoding seeks to that time and the metadata is omitted."""

    source: bytes | Path | ImageSequence
    rotate: int | None
    geometry: Geometry
    limits: DecodeLimits
    thread_count: int
    start_s: float | None = None


class ScaledImage(NamedTuple):
    size: tuple[int, int]  # the width and height as displayed, before scaling
    pixels: NDArray[np.uint8]


class ImageRequest(NamedTuple):
    """Decodes one frame of a live stream."""

    content: bytes
    rotate: int | None
    geometry: Geometry
    limits: DecodeLimits

    def decode(self) -> ScaledImage | MCNError:
        try:
            image = decode_image(self.content, "The frame", self.rotate, self.limits)
            return ScaledImage(image.size, image.to_rgb(self.geometry.width, self.geometry.height))
        except MCNError as error:
            return error
        except Exception as error:
            traceback.print_exc()
            return InputError(f"The decoder failed on this frame ({type(error).__name__}).", "decoder_failed")


WorkerRequest = DecodeRequest | ImageRequest | Literal["next", "close"]
# None is the end of the video. A ScaledImage answers an ImageRequest, which opens no video.
DecodedItem = VideoMetadata | Window | ScaledImage | MCNError | None


class WorkerResponse(NamedTuple):
    item: DecodedItem = None
    is_resumable: bool = False  # whether seeking to this window gives the same results as continuing
    is_last: bool = False  # whether this window completes the video, which saves the request for None

    @property
    def closes_video(self) -> bool:
        return self.is_last or self.item is None or isinstance(self.item, MCNError)


class _RateLimitedFrames:
    def __init__(self, source: FrameSource) -> None:
        self._source = source
        self.is_exhausted = False  # whether every frame was read without an error

    def frames(self, start_s: float | None = None) -> Iterator[Frame]:
        for _, frames in groupby(self._source.frames(start_s), lambda frame: frame.time_s // 1):
            for index, frame in enumerate(frames):
                if index == MAX_FRAMES_PER_SECOND:
                    raise LimitError(
                        f"The video is over the limit of {MAX_FRAMES_PER_SECOND:,} frames in one second. "
                        "Lower its frame rate, or run `mcn predict` on it without a server.",
                        "too_many_frames",
                    )
                yield frame
        self.is_exhausted = True


def _open_video(request: DecodeRequest) -> AbstractContextManager[Video | ImageSequence]:
    if isinstance(request.source, ImageSequence):
        return nullcontext(replace(request.source, rotate=request.rotate, limits=request.limits))
    video_type = HardwareVideo if os.environ.get("CUDA_VISIBLE_DEVICES") else Video
    return video_type(request.source, request.rotate, request.limits, request.thread_count)


def iter_responses(request: DecodeRequest) -> Generator[WorkerResponse, None, None]:
    """Yield the video's metadata, then each window, then the error if decoding fails."""
    try:
        with _open_video(request) as video:
            request.limits.check_length(0, video.duration_s or 0)
            if request.start_s is None:
                yield WorkerResponse(VideoMetadata.from_video(video))
            source = _RateLimitedFrames(video)
            for window in read_windows(source, request.geometry, request.start_s):
                yield WorkerResponse(window, video.is_resumable, source.is_exhausted)
    except MCNError as error:
        yield WorkerResponse(error)
    except Exception as error:
        traceback.print_exc()
        detail = f"The decoder failed on this video ({type(error).__name__}). Convert it to H.264."
        yield WorkerResponse(InputError(detail, "decoder_failed"))


def run_worker() -> None:
    """Answer pickled requests from stdin on stdout. The first response signals readiness."""
    # Ignore signals to the process group, so that the server can finish its accepted requests.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A library that prints to stdout must not corrupt a response.
    videos: dict[int, Generator[WorkerResponse, None, None]] = {}
    response = WorkerResponse()
    while True:
        try:
            pickle.dump(response, output, pickle.HIGHEST_PROTOCOL)
            output.flush()
            video_id, request = pickle.load(sys.stdin.buffer)
        except (EOFError, OSError, pickle.UnpicklingError):  # The server has exited.
            os._exit(0)
        if isinstance(request, ImageRequest):
            response = WorkerResponse(request.decode())
            continue
        if isinstance(request, DecodeRequest):
            videos[video_id] = iter_responses(request)
        response = WorkerResponse() if request == "close" else next(videos[video_id], WorkerResponse())
        if response.closes_video:
            videos.pop(video_id).close()
