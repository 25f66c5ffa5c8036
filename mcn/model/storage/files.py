"""Atomic writes, content hashes, and the cache's location and eviction."""

import hashlib
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import platformdirs

SAMPLED_BLOCKS = 16
BLOCK_BYTES = 16 * 1024


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path beside `path`, which replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{secrets.token_hex(6)}{path.suffix}")
    try:
        yield partial
        sync_file(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sync_file(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def write_file(path: Path, content: bytes) -> None:
    """Creates or replaces `path` atomically."""
    with write_atomically(path) as partial:
        partial.write_bytes(content)


def rename_with_number(path: Path, stem: str, suffix: str = "") -> Path:
    """Renames `path` to `<stem>-<number><suffix>`, with the first unused number. Returns the new path."""
    candidates = (path.with_name(f"{stem}-{number}{suffix}") for number in count(1))
    return path.rename(next(candidate for candidate in candidates if not candidate.exists()))


def compute_fingerprint(path: Path) -> str:
    """Hashes a file's size and evenly spaced blocks, which identifies a copy of an image or video."""
    size = path.stat().st_size
    sampled = [str(size).encode()]
    with path.open("rb") as file:
        for block in range(SAMPLED_BLOCKS):
            file.seek(max(size - BLOCK_BYTES, 0) * block // (SAMPLED_BLOCKS - 1))
            sampled.append(file.read(BLOCK_BYTES))
    return compute_digest(b"".join(sampled))


def compute_digest(source: Path | bytes) -> str:
    """Hashes every byte, as model files require: two can differ in a single weight."""
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()[:16]
    with source.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def evict_oldest_files(paths: Iterable[Path], budget_bytes: float) -> int:
    """Removes the oldest files until the rest fit in `budget_bytes`. Returns the size of the rest."""
    stats, kept_bytes = {path: path.stat() for path in paths}, 0
    for path in sorted(stats, key=lambda path: stats[path].st_mtime, reverse=True):
        budget_bytes -= stats[path].st_size
        if budget_bytes < 0:
            path.unlink()
        else:
            kept_bytes += stats[path].st_size
    return kept_bytes


def get_cache_directory() -> Path:
    return Path(os.environ.get("MCN_CACHE") or platformdirs.user_cache_path("mcn", appauthor=False))
