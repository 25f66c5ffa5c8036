"""Caches files derived from a model across process starts.

An entry is named `<key>-<CRC-32 of its content>` and appears by a rename. So corruption is detected, and
processes share the directory without a lock.
"""

import atexit
import logging
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from isal import isal_zlib

from mcn.model.storage.files import compute_digest, evict_oldest_files, get_cache_directory, write_file

LIMIT_BYTES = 8 * 1024**3
MIN_IDLE_S = 24 * 3600  # An entry used more recently may belong to a running model, and is never evicted.

log = logging.getLogger(__name__)


def get_cached_file(depends_on: Sequence[object], suffix: str, derive: Callable[[], bytes]) -> Path:
    """Returns the file that holds `derive()`, which runs only if no valid entry matches `depends_on`."""
    directory = get_cache_directory() / "derived"
    # The key names the checksum, because a version that expects another would delete the entry as corrupt.
    key = compute_digest(repr(("crc32", *depends_on)).encode())
    if entry := _find_valid_entry(directory, key):
        return entry
    content = derive()
    name = f"{key}-{isal_zlib.crc32(content):08x}{suffix}"
    try:
        _store_entry(directory / name, content)
    except OSError as error:
        log.warning("Starts will be slow until MCN_CACHE names a writable directory: %s", error)
        directory = Path(tempfile.mkdtemp(prefix="mcn-"))
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
        _store_entry(directory / name, content)
    return directory / name


def _find_valid_entry(directory: Path, key: str) -> Path | None:
    with suppress(OSError):
        for entry in directory.glob(f"{key}-*"):
            if entry.stem == f"{key}-{_compute_checksum(entry):08x}":
                with suppress(OSError):  # A cache that cannot be written is still read.
                    entry.touch()
                return entry
            entry.unlink()
    return None


def _compute_checksum(entry: Path) -> int:
    """Returns the file's CRC-32, which is ten times as fast as SHA-256 on a CPU without SHA instructions."""
    checksum = 0
    with entry.open("rb") as file:
        while block := file.read(1 << 18):
            checksum = isal_zlib.crc32(block, checksum)
    return checksum


def _store_entry(entry: Path, content: bytes) -> None:
    write_file(entry, content)
    with suppress(OSError):  # Another process may be evicting too.
        stats = {path: path.stat() for path in entry.parent.iterdir()}
        idle = {path for path, stat in stats.items() if stat.st_mtime < time.time() - MIN_IDLE_S}
        evict_oldest_files(idle, LIMIT_BYTES - sum(stats[path].st_size for path in stats.keys() - idle))
