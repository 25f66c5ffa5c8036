"""Encodes heatmaps as PNG. ISA-L compresses them ten times as fast as OpenCV's zlib, to a similar size."""

import struct

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_UP_FILTER = 2  # Each row is stored as its difference from the row above.


def encode_grayscale_pngs(images: NDArray[np.uint8]) -> list[bytes]:
    """Returns a PNG file for each of (count, rows, columns) images."""
    count, rows, columns = images.shape
    padded = np.zeros((count, 1 + rows, 1 + columns), np.uint8)
    padded[:, 1:, 1:] = images
    scanlines = padded[:, 1:] - padded[:, :-1]
    scanlines[:, :, 0] = _UP_FILTER
    head = _SIGNATURE + _build_chunk(b"IHDR", struct.pack(">IIB4x", columns, rows, 8))
    tail = _build_chunk(b"IEND", b"")
    return [head + _build_chunk(b"IDAT", isal_zlib.compress(image.data, 0)) + tail for image in scanlines]


def _build_chunk(name: bytes, content: bytes) -> bytes:
    return len(content).to_bytes(4) + name + content + isal_zlib.crc32(name + content).to_bytes(4)
