"""A byte buffer that moves to a temporary file when it grows, and that a decoder process can open."""

import asyncio
import io
import tempfile
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from mcn.service.api.errors import UnavailableError

IN_MEMORY_BYTES = 2 << 20
BLOCK_BYTES = 256 << 10
# On Linux, a decoder opens an unnamed file through this directory, so even SIGKILL leaves no upload on disk.
# Other systems need a named file, which SpooledTemporaryFile cannot create.
FD_DIRECTORY = Path("/proc/self/fd").resolve()


class Spool:
    def __init__(self) -> None:
        self.size = 0
        self._file: IO[bytes] = io.BytesIO()

    async def write(self, data: bytes) -> None:
        self.size += len(data)
        if self.size <= IN_MEMORY_BYTES:
            self._file.write(data)
            return
        try:
            if isinstance(self._file, io.BytesIO):
                data, self._file = self._file.getvalue() + data, _create_temporary_file()
            await asyncio.to_thread(self._write_to_disk, data)
        except OSError as error:
            raise UnavailableError(
                f"The server cannot write to its temporary directory: {error.strerror}. Try again later, "
                "or run `mcn predict` on the file.",
                "disk_full",
            ) from error

    def get_source(self) -> bytes | Path:
        """Return the content, or a path to it that another process can open."""
        if isinstance(self._file, io.BytesIO):
            return self._file.getvalue()
        return FD_DIRECTORY / str(self._file.fileno()) if FD_DIRECTORY.is_dir() else Path(self._file.name)

    async def iter_blocks(self) -> AsyncIterator[bytes]:
        self._file.seek(0)
        while block := await asyncio.to_thread(self._file.read, BLOCK_BYTES):
            yield block

    def close(self) -> None:
        with suppress(OSError):  # On a full disk the flush fails, but the file is still closed.
            self._file.close()
        if not isinstance(self._file, io.BytesIO) and not FD_DIRECTORY.is_dir():
            Path(self._file.name).unlink()

    def _write_to_disk(self, data: bytes) -> None:
        self._file.write(data)
        self._file.flush()


def _create_temporary_file() -> IO[bytes]:
    if FD_DIRECTORY.is_dir():
        return tempfile.TemporaryFile()
    return tempfile.NamedTemporaryFile(prefix="mcn-", delete=False)
