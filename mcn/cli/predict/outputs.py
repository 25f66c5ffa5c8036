"""Names and commits each video's output files, without overwriting other results or edited files.

Files are written to a temporary directory. They get their names under a lock on the output directory, so
parallel jobs give the same files as sequential ones. A hidden record lists what each name holds.
"""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Self

import orjson
from filelock import BaseFileLock, FileLock
from pydantic import BaseModel

from mcn.model.errors import MCNError
from mcn.model.exporters.provenance import PARTIAL_PREFIX, ResultProvenance, get_record_path
from mcn.model.storage.files import compute_digest, compute_fingerprint, sync_file
from mcn.model.video.image_sequence import list_images

_TEMPORARY_PREFIX = ".mcn-tmp-"
_BLOCK_BYTES = 1 << 20


class FileState(BaseModel, frozen=True):
    size: int
    mtime_ns: int
    fingerprint: str
    sha256: str

    @classmethod
    def from_path(cls, path: Path, on_block: Callable[[], None] = lambda: None) -> Self:
        """Describe a file, or the images in a directory."""
        size, mtime_ns, fingerprint = _summarize_content(path)
        sha256 = _hash_prefix(path, size, on_block)
        return cls(size=size, mtime_ns=mtime_ns, fingerprint=fingerprint, sha256=sha256)

    def matches(self, path: Path) -> bool:
        """Return whether `path` has this content. It is read in full only if its mtime has changed."""
        if not (path.is_file() or path.is_dir()):
            return False
        _, mtime_ns, fingerprint = _summarize_content(path)
        return fingerprint == self.fingerprint and (mtime_ns == self.mtime_ns or self.is_prefix_of(path))

    def is_prefix_of(self, path: Path) -> bool:
        return _hash_prefix(path, self.size) == self.sha256


class CompletionRecord(ResultProvenance):
    source: str  # a digest of the video's path: results are shared, and paths are private
    video: FileState
    settings: str  # a digest of the prediction options
    files: dict[str, FileState]  # by suffix


@dataclass(frozen=True)
class OutputName:
    """The files `<directory>/<name>.<suffix>` of one video, and their record."""

    directory: Path
    name: str

    def get_path(self, suffix: str) -> Path:
        return self.directory / f"{self.name}.{suffix}"

    @property
    def record_path(self) -> Path:
        return get_record_path(self.directory, self.name)


@dataclass(frozen=True)
class OutputPlan:
    target: OutputName
    record: CompletionRecord | None  # of this video's earlier results under that name
    suffixes: frozenset[str]  # the files to write; empty if they are up to date


@dataclass(frozen=True)
class VideoOutputs:
    """The requested files of one video."""

    video: Path
    directory: Path
    suffixes: frozenset[str]
    settings: str
    has_unique_stem: bool  # among this run's videos in `directory`

    def plan(self, model_version: str) -> OutputPlan:
        """Choose the name of this video's earlier results if unedited, or else the first free one."""
        free_name = None
        for target in self._iter_names():
            record = self._read_record(target)
            recorded = record.files if record else {}
            existing = {suffix for suffix in recorded if os.path.lexists(target.get_path(suffix))}
            # Earlier formats are written again, so that a video's files are always consistent.
            suffixes = self.suffixes | {suffix.removeprefix(PARTIAL_PREFIX) for suffix in existing}
            unrecorded = {*suffixes, *(PARTIAL_PREFIX + suffix for suffix in suffixes)} - existing
            is_blocked = any(os.path.lexists(target.get_path(suffix)) for suffix in unrecorded)
            if record and existing and self._is_same_video(record):
                unedited = {
                    suffix for suffix in existing if recorded[suffix].matches(target.get_path(suffix))
                }
                is_current = (record.settings, record.model_version) == (self.settings, model_version)
                if is_current and self.suffixes <= unedited:
                    return OutputPlan(target, record, frozenset())
                if unedited == existing and not is_blocked:
                    return OutputPlan(target, record, suffixes)
            is_reserved = target.name == self.video.stem and not self.has_unique_stem
            if not (existing or is_blocked or is_reserved or target.name.endswith(".partial")):
                free_name = free_name or target
            if free_name and not record and target.name != self.video.stem:
                break
        assert free_name
        return OutputPlan(free_name, None, self.suffixes)

    def commit(
        self, paths: dict[str, Path], video_state: FileState, provenance: ResultProvenance, complete: bool
    ) -> OutputName:
        """Move the temporary `paths`, given by suffix, to their final names.

        Raises:
            MCNError: Another job has meanwhile added a format that `paths` lacks. Nothing is moved.
        """
        prefix = "" if complete else PARTIAL_PREFIX
        for path in paths.values():
            sync_file(path)
        states = {prefix + suffix: FileState.from_path(path) for suffix, path in paths.items()}
        with _create_lock(self.directory):
            plan = self.plan(provenance.model_version)
            if not plan.suffixes:
                return plan.target
            if not plan.suffixes <= paths.keys():
                raise MCNError(f"Another job changed {plan.target.get_path('*')}.", "results_changed")
            earlier = plan.record.files if plan.record else {}
            # A partial result does not replace a complete one.
            kept = {suffix: state for suffix, state in earlier.items() if not suffix.startswith(prefix)}
            origin = plan.record if kept else None
            record = CompletionRecord(
                source=_hash_source(self.video),
                video=video_state,
                settings=origin.settings if origin else self.settings,
                **(origin or provenance).model_dump(include=set(ResultProvenance.model_fields)),
                files=kept | states,
            )
            record_path = next(iter(paths.values())).with_name("record")
            record_path.write_bytes(record.model_dump_json().encode())
            sync_file(record_path)
            # In this order, a crash leaves files missing, but none that the record misdescribes.
            for suffix in earlier.keys() - kept.keys():
                plan.target.get_path(suffix).unlink(missing_ok=True)
            record_path.replace(plan.target.record_path)
            for suffix, path in paths.items():
                path.replace(plan.target.get_path(prefix + suffix))
            return plan.target

    def _iter_names(self) -> Iterator[OutputName]:
        stem = self.video.stem
        names = chain([stem, self.video.name], (f"{stem}-{number}" for number in count(2)))
        return (OutputName(self.directory, name) for name in names)

    def _is_same_video(self, record: CompletionRecord) -> bool:
        # A copy at another path with other options, such as another wearer's gaze, is another recording.
        if record.source != _hash_source(self.video) and record.settings != self.settings:
            return False
        was_truncated = all(suffix.startswith(PARTIAL_PREFIX) for suffix in record.files)
        return record.video.matches(self.video) or (was_truncated and record.video.is_prefix_of(self.video))

    def _read_record(self, target: OutputName) -> CompletionRecord | None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            fields = orjson.loads(target.record_path.read_bytes())
            if "sizes" not in fields:
                return CompletionRecord.model_validate(fields)
            # Version 0.1.0 stored only a fingerprint and sizes. It wrote the record after the files.
            paths = {suffix: target.get_path(suffix) for suffix in fields["sizes"]}
            record_mtime = target.record_path.stat().st_mtime
            if fields["content"] == compute_fingerprint(self.video) and all(
                path.stat().st_size == fields["sizes"][suffix] and path.stat().st_mtime <= record_mtime
                for suffix, path in paths.items()
            ):
                files = {suffix: FileState.from_path(path) for suffix, path in paths.items()}
                return CompletionRecord(**fields, video=FileState.from_path(self.video), files=files)
        return None


@contextmanager
def create_temporary_directory(parent: Path) -> Iterator[Path]:
    """Create a directory in `parent` that is locked while this process lives, and remove it on exit."""
    parent.mkdir(parents=True, exist_ok=True)
    with _create_lock(parent):  # so that no other job finds it before it is locked
        directory = Path(tempfile.mkdtemp(prefix=_TEMPORARY_PREFIX, dir=parent))
        lock = _create_lock(directory)
        lock.acquire()
    try:
        yield directory
    finally:
        lock.release()
        shutil.rmtree(directory, ignore_errors=True)


def remove_stale_directories(parents: Collection[Path]) -> None:
    """Remove the temporary directories that killed runs left in `parents`."""
    for directory in (path for parent in parents for path in parent.glob(f"{_TEMPORARY_PREFIX}*")):
        with suppress(OSError), _create_lock(directory.parent):  # filelock's Timeout is an OSError
            with _create_lock(directory).acquire(blocking=False):
                pass
            shutil.rmtree(directory)


def _create_lock(directory: Path) -> BaseFileLock:
    return FileLock(directory / ".mcn.lock", mode=0o666)  # several users may share the directory


def _summarize_content(path: Path) -> tuple[int, int, str]:
    """Return the size, the modification time and a fingerprint, without reading all of the content."""
    if not path.is_dir():
        stat = path.stat()
        return stat.st_size, stat.st_mtime_ns, compute_fingerprint(path)
    stats = {image.name: image.stat() for image in list_images(path)}
    sizes = {name: stat.st_size for name, stat in stats.items()}
    # The sum changes with any image's time, also where an older file replaces it.
    mtime_ns = sum(stat.st_mtime_ns for stat in stats.values()) % 2**63
    return sum(sizes.values()), mtime_ns, compute_digest(ascii(sizes).encode())


def _hash_prefix(path: Path, size: int, on_block: Callable[[], None] = lambda: None) -> str:
    """Return the SHA-256 of the first `size` bytes. `on_block` may raise to cancel a long read."""
    digest = hashlib.sha256()
    for part in list_images(path) if path.is_dir() else [path]:
        with part.open("rb") as file:
            while block := file.read(min(_BLOCK_BYTES, size)):
                digest.update(block)
                size -= len(block)
                on_block()
    return digest.hexdigest()


def _hash_source(video: Path) -> str:
    return hashlib.sha256(os.fsencode(os.path.realpath(video))).hexdigest()
