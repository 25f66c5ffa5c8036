"""Protects an existing model file from a worse replacement, and keeps whichever model is not served."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from mcn.model.errors import ModelError
from mcn.model.modelfile import ModelFile, read_model, write_model
from mcn.model.storage.files import rename_with_number, write_atomically

log = logging.getLogger(__name__)


class Decision(NamedTuple):
    replace: bool
    reason: str


Comparison = Callable[[ModelFile], Decision]  # takes the existing model


def write_unless_worse(candidate: ModelFile, out: Path, force: bool, compare: Comparison) -> Path:
    """Write `candidate` to `out`, or beside it if the model there is kept. Return the path that was written.

    Without `force`, `compare` decides, unless `candidate` is a trial or lacks labels of the existing model.
    """
    if not out.exists():
        write_model(out, candidate.model, candidate.spec)
        return out
    decision = Decision(True, "--force was given") if force else _decide_replacement(candidate, out, compare)
    if not decision.replace:
        path = _rotate_file(out, "new")
        write_model(path, candidate.model, candidate.spec)
        log.warning("Kept the model at %s: %s.", out, decision.reason)
        log.warning("The new model is %s. To serve it anyway, use --force, or move it there.", path)
        return path
    # A copy, because the served path must never be missing. It is made newer than its replacement,
    # so that moving it back is a change to anything that watches modification times.
    backup = _rotate_file(out, "previous")
    with write_atomically(backup) as temporary_path:
        shutil.copyfile(out, temporary_path)
    write_model(out, candidate.model, candidate.spec)
    backup.touch()
    log.warning("Replaced the model at %s: %s.", out, decision.reason)
    log.warning("To go back, move %s there.", backup)
    return out


def _decide_replacement(candidate: ModelFile, served_path: Path, compare: Comparison) -> Decision:
    if candidate.spec.provenance.trial:
        return Decision(False, "the new one is a trial, from an unfinished run or --max-steps")
    try:
        served = read_model(served_path)
        if lost := [label for label in served.spec.labels if label not in candidate.spec.labels]:
            return Decision(False, f"the new one lacks {len(lost)} of its labels, such as '{lost[0]}'")
        return compare(served)
    except ModelError as error:
        return Decision(False, f"it cannot be compared. {str(error).rstrip('.')}")


def _rotate_file(out: Path, role: str) -> Path:
    """Return `<model>.<role>.onnx`, after renaming any file of that name with the first unused number."""
    path = out.with_stem(f"{out.stem}.{role}")
    if path.exists():
        rename_with_number(path, path.stem, path.suffix)
    return path
