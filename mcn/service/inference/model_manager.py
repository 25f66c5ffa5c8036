"""Loads the served model, reloads it when its file changes, and falls back to the last one that worked."""

import asyncio
import filecmp
import logging
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mcn.model.errors import ModelError
from mcn.model.pretrained import PRETRAINED_NAMES
from mcn.model.runtime import open_runtime
from mcn.model.runtime.base import Runtime
from mcn.model.storage.files import compute_digest, get_cache_directory, write_atomically
from mcn.service import metrics
from mcn.service.settings import ServerSettings

POLL_INTERVAL_S = 0.2  # Polling, unlike inotify, works on bind mounts and network volumes.

log = logging.getLogger(__name__)


class LoadedModel(NamedTuple):
    runtime: Runtime
    source: str  # "file", "last_good" or the name of a pretrained model
    warning: str | None = None


class WatchedFile:
    """The file that `--model` names, and a backup of its last content that loaded."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.backup_path = get_cache_directory() / "served" / f"{compute_digest(bytes(path.absolute()))}.onnx"

    def read_signature(self) -> tuple[int, ...] | None:
        """Return a value that changes with the file, or None if the file does not exist."""
        try:
            stat = self.path.stat()
        except FileNotFoundError:
            return None
        except OSError as error:
            return (error.errno or 0,)
        return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns

    def has_backup(self) -> bool:
        with suppress(OSError):
            return self.backup_path.exists()
        return False

    def write_backup(self, version: str) -> None:
        """Copy the file to `backup_path` if its content is still that of `version`."""
        filecmp.clear_cache()
        try:
            if self.has_backup() and filecmp.cmp(self.path, self.backup_path, shallow=False):
                return
            with write_atomically(self.backup_path) as copy:
                shutil.copyfile(self.path, copy)
                if not compute_digest(copy).startswith(version):
                    raise OSError("the file was replaced after it was loaded")
        except OSError as error:
            log.warning("Cannot back up %s as a fallback for the next start: %s", self.path, error)


class ModelManager:
    """Holds the `current` model. A request reads it once, so that no response mixes two models."""

    def __init__(self, settings: ServerSettings, open_runtime: Callable[..., Runtime] = open_runtime) -> None:
        self._settings, self._open_runtime = settings, open_runtime
        self._device = settings.device
        self._file = None if settings.model in PRETRAINED_NAMES else WatchedFile(Path(settings.model))
        self._loaded_signature = self._file.read_signature() if self._file else None
        self._set_current(self._load_initial_model())

    async def watch_file(self) -> None:
        """Reload the file whenever it has changed and then stayed the same for one poll."""
        previous_signature = self._loaded_signature
        while self._file:
            await asyncio.sleep(POLL_INTERVAL_S)
            signature = self._file.read_signature()
            if signature == previous_signature != self._loaded_signature:
                self._loaded_signature = signature
                await self._reload_file(self._file)
            previous_signature = signature

    async def _reload_file(self, file: WatchedFile) -> None:
        try:
            runtime = await asyncio.to_thread(self._load_file, file)
        except Exception as error:  # Whatever a runtime raises for the new file, keep the old model.
            metrics.MODEL_LOADS.labels("refused").inc()
            source = "starter" if self.current.source == "starter" else "last_good"
            self._set_current(LoadedModel(self.current.runtime, source, str(error)))
        else:
            metrics.MODEL_LOADS.labels("loaded").inc()
            self._set_current(LoadedModel(runtime, "file"))

    def _load_initial_model(self) -> LoadedModel:
        settings, file = self._settings, self._file
        if file is None:
            return self._load_pretrained(settings.model)
        if settings.starter_until_model and self._loaded_signature is None:
            return self._load_pretrained("starter")
        try:
            return LoadedModel(self._load_file(file), "file")
        except ModelError as error:
            if file.has_backup():
                with suppress(ModelError):
                    return LoadedModel(self._load_runtime(file.backup_path), "last_good", str(error))
            if settings.starter_until_model:
                return self._load_pretrained("starter", str(error))
            raise

    def _load_pretrained(self, name: str, warning: str | None = None) -> LoadedModel:
        return LoadedModel(self._load_runtime(name), name, warning)

    def _load_file(self, file: WatchedFile) -> Runtime:
        runtime = self._load_runtime(file.path)
        # `fit` does not overwrite a model with a trial, but cannot know that the starter is being served.
        if runtime.spec.provenance.trial and self._settings.starter_until_model and not file.has_backup():
            raise ModelError(
                f"{file.path} is a trial, cut short by --max-steps, and does not replace the starter."
            )
        file.write_backup(runtime.version)
        return runtime

    def _load_runtime(self, model: str | Path) -> Runtime:
        precision, threads = self._settings.precision, self._settings.threads
        runtime = self._open_runtime(model, self._device, precision=precision, threads=threads)
        # Pin the device, so that a reload cannot silently move from the GPU to the CPU.
        self._device = "cuda" if runtime.device.startswith("cuda") else "cpu"
        return runtime

    def _set_current(self, model: LoadedModel) -> None:
        self.current = model
        name, version = model.runtime.spec.name, model.runtime.version
        if model.warning:
            log.warning("%s Serving the last model that worked: %s (%s).", model.warning, name, version)
        else:
            log.info("Serving %s", self._settings.model if model.source == "file" else model.source)
