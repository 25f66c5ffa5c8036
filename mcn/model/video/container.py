"""Opens a container with no access to other files or the network, and selects its video stream."""

import io
import os
from dataclasses import dataclass
from typing import BinaryIO

import av
from av.container import InputContainer
from av.stream import Disposition

from mcn.model.errors import InputError, LimitError
from mcn.model.video.container_validation import find_corruption_offset

# No playlists (hls, concat, dash) and no image sequences: those refer to other files.
DEMUXERS = "mov,matroska,avi,asf,mpeg,mpegts,gif,h264,hevc,jpeg_pipe,png_pipe,apng"
_FORMAT_NAMES = "MP4, MOV, MKV, WebM, AVI, WMV, MPEG-PS, MPEG-TS, GIF, JPEG or PNG"
_TOO_LONG_REMEDY = "Send it in parts, or run `mcn predict` on it without a server."
VIDEO_SUFFIXES = ".mp4 .m4v .mov .avi .mkv .webm .mjpeg .wmv .mpg .mpeg .mts .ts".split()  # noqa: SIM905
SPHERICAL_SUFFIXES = (".360", ".insv", ".insp", ".osv")
_TILED_IMAGE_BRANDS = {"heic", "heix", "mif1", "avif"}


class CorruptVideoError(InputError):
    """A truncated or corrupt file. The frames read before it was raised are valid."""

    code = "broken_video"


@dataclass(frozen=True)
class DecodeLimits:
    """The maximum frame size and length to decode. None is no limit."""

    pixels: int | None = None  # in one frame
    frames: int | None = None
    duration_s: float | None = None

    def build_decoder_options(self) -> dict[str, str]:
        """Makes FFmpeg reject an oversized frame before allocating it. The margin allows for padding."""
        return {"max_pixels": str(min(self.pixels * 5 // 4 + 65536, 2**31 - 1))} if self.pixels else {}

    def check_size(self, width: int, height: int) -> None:
        if self.pixels and width * height > self.pixels:
            raise self.create_pixel_limit_error(f"A frame of {width}x{height}")

    def create_pixel_limit_error(self, subject: str = "A frame") -> LimitError:
        return LimitError(
            f"{subject} is over the limit of {self.pixels:,} pixels. "
            "Scale the video down, or run `mcn predict` on it without a server.",
            "too_many_pixels",
        )

    def check_length(self, frames: int, duration_s: float) -> None:
        if self.frames and frames > self.frames:
            raise LimitError(
                f"The video is over the limit of {self.frames:,} frames. {_TOO_LONG_REMEDY}", "too_long"
            )
        if self.duration_s and duration_s > self.duration_s:
            raise LimitError(
                f"The video is over the limit of {self.duration_s:g} s. {_TOO_LONG_REMEDY}", "too_long"
            )


def open_file(source: str | os.PathLike[str] | bytes) -> BinaryIO:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if os.fspath(source).lower().endswith(SPHERICAL_SUFFIXES):
        raise create_spherical_error()
    try:
        file = io.FileIO(source)
    except OSError as error:
        raise InputError(f"Cannot open {source}: {error.strerror}.", "unreadable_file") from error
    file.name = ""  # FFmpeg would take the name as a hint of the format.
    return io.BufferedReader(file)


def open_container(file: BinaryIO, limits: DecodeLimits, trust_header: bool = False) -> InputContainer:
    """With `trust_header`, FFmpeg decodes no frame of an MP4 or MOV file to probe its streams."""
    file.seek(0)
    if not (head := file.read(8)):
        raise InputError("The file is empty. Check that it was copied or uploaded completely.", "empty_video")
    file.seek(0)
    probe_options = {"codec_whitelist": "none"} if trust_header and head[4:] == b"ftyp" else {}
    try:
        return av.open(
            file,
            "r",
            "jpeg_pipe" if head[:3] == b"\xff\xd8\xff" else None,  # What phones append misleads the guess.
            options=limits.build_decoder_options(),
            container_options={"format_whitelist": DEMUXERS, "protocol_whitelist": "none", **probe_options},
        )
    except (av.FFmpegError, OSError, ValueError) as error:
        if find_corruption_offset(file) is not None:
            raise create_undecodable_error() from error
        raise InputError(
            f"This is not a video that can be read. Use {_FORMAT_NAMES}.", "not_a_video"
        ) from error


def select_video_stream(container: InputContainer, file: BinaryIO) -> av.VideoStream:
    if container.metadata.get("major_brand") in _TILED_IMAGE_BRANDS:
        raise InputError("HEIC and AVIF images cannot be read. Save it as JPEG or PNG.", "not_a_video")
    stream = container.streams.best("video")
    if not isinstance(stream, av.VideoStream):
        stream = next(iter(container.streams.video), None)
    if stream is None or stream.disposition & Disposition.attached_pic:
        if not container.streams.audio and find_corruption_offset(file) is not None:
            raise create_undecodable_error()
        holds = ", only sound" if container.streams.audio else ""
        raise InputError(
            f"The file has no video stream{holds}. Use a video or image file.", "no_video_stream"
        )
    if stream.cctx is None:
        raise InputError("The video's codec is unknown. Convert it to H.264.", "unsupported_codec")
    # GoPro and Insta360 store each lens as a track: a square fisheye image, or a strip of three cube faces.
    width, height = stream.cctx.width, stream.cctx.height
    sizes = [(other.cctx.width, other.cctx.height) for other in container.streams.video if other.cctx]
    if sizes == [(width, height)] * 2 and (width == height or width >= 3 * height):
        raise create_spherical_error(" with one lens in each of its 2 video tracks")
    return stream


def create_undecodable_error() -> CorruptVideoError:
    return CorruptVideoError(
        "The file is cut off or damaged, and no frame of it can be decoded. "
        "Copy or upload it again; if the recording was interrupted, repair it first."
    )


def create_spherical_error(detail: str = "") -> InputError:
    return InputError(
        f"This is 360° footage{detail}. Export a flat, forward-facing view with the camera's software.",
        "spherical_video",
    )
