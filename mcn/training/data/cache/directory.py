"""The directory where training keeps what it would otherwise compute in every epoch."""

import shutil
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from rich.console import Console
from rich.progress import track

from mcn.model.storage.files import compute_digest, evict_oldest_files, get_cache_directory
from mcn.model.system import get_cpu_count

ENTRY_VERSION = 2  # part of every key: raise it when the same file would give other pixels
MAX_THREADS = 16

Work = TypeVar("Work")


def get_directory() -> Path:
    return get_cache_directory() / "training"


def build_entry_name(key: object, suffix: str) -> str:
    return f"{compute_digest(repr((ENTRY_VERSION, key)).encode())}{suffix}"


def evict_entries(needed: Collection[Path], limit_bytes: float) -> int:
    """Shrinks the entries that are not `needed` to `limit_bytes`, oldest first, and returns their size."""
    get_directory().mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):  # another run may be evicting too
        return evict_oldest_files(set(get_directory().glob("[!.]*")).difference(needed), limit_bytes)
    return 0


def get_free_bytes() -> int:
    return shutil.disk_usage(get_directory()).free


def store_entries(name: str, store: Callable[[Work], None], work: Sequence[Work], in_parallel: bool) -> None:
    with ThreadPoolExecutor(min(get_cpu_count(), MAX_THREADS)) as pool:
        try:
            stored = (pool.map if in_parallel else map)(store, work)
            list(track(stored, name, len(work), console=Console(stderr=True), disable=not work))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
