"""Adapts a model to annotated files: reads and embeds the examples, fits a head, and writes the model."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console
from rich.progress import track

from mcn.model.adaptation.base_model import BaseModelInfo
from mcn.model.adaptation.graph import append_head
from mcn.model.adaptation.head import MAX_EXAMPLE_WINDOWS, ActionHead, EmbeddedExample, LabelSet, fit_head
from mcn.model.adaptation.report import AdaptationReport, build_report
from mcn.model.data_options import DataOptions
from mcn.model.dataset.examples import (
    Dataset,
    Example,
    VideoExample,
    compute_fingerprints,
    filter_labeled,
    get_gaze_track,
    get_time_range,
    open_example,
)
from mcn.model.dataset.loading import DataSources, find_unannotated_ranges, report_problems
from mcn.model.dataset.provenance import build_provenance, filter_unseen
from mcn.model.dataset.synchronization import describe_gaze_offsets
from mcn.model.errors import InputError
from mcn.model.inference.session import PredictionSession
from mcn.model.inference.windowing import WINDOW_S, read_windows
from mcn.model.labels import NONE_LABEL
from mcn.model.modelfile import ModelFile, read_model
from mcn.model.options import PredictionOptions
from mcn.model.predictor import run_network
from mcn.model.pretrained import resolve_model_path
from mcn.model.promotion import Decision, write_unless_worse
from mcn.model.runtime import Device, open_runtime
from mcn.model.runtime.base import FloatArray, Runtime
from mcn.model.spec import ModelSpec

PathInput = str | os.PathLike[str]


class Adaptation(NamedTuple):
    path: Path  # `out`, or the file beside it if the model there was kept
    report: AdaptationReport


def adapt_model(
    data: PathInput | Sequence[PathInput],
    out: PathInput,
    *,
    model: PathInput = "starter",
    device: Device = "auto",
    force: bool = False,
    **data_options: Any,
) -> Adaptation:
    """Writes a model for the labels in `data`, from a few examples of each. It needs no PyTorch.

    Args:
        data: Manifests, annotation files or recordings, as for `mcn-train fit`.
        out: The model file to write. A model there is replaced only by one that is no worse.
        model: The name of a shipped model, or a model file. An adapted model's head is replaced.
        device: "cpu", "cuda", or "auto" for a GPU if one is usable.
        force: Replace the model at `out` without comparing. It is still backed up.
        data_options: Fields of `DataOptions`, such as `none_class=True` or `tiers=("actions",)`.

    Raises:
        InputError: The data or `out` cannot be used, or the model has no embedding.
        ModelError: The model cannot be read, or the device cannot run it.
    """
    out = Path(out).expanduser()
    _check_output_path(out)
    paths = [Path(path).expanduser() for path in ([data] if isinstance(data, str | os.PathLike) else data)]
    examples = load_examples(paths, DataOptions(**data_options))
    file = read_model(resolve_model_path(model))
    base, runtime = BaseModelInfo.from_file(file), open_runtime(file, device)
    console = Console(stderr=True)
    progress = track(examples, "Reading", console=console, transient=True, disable=not console.is_terminal)
    head = fit_head([EmbeddedExample(e.action, run_example(runtime, e, "embedding")) for e in progress], base)
    del runtime  # The comparison may open another.

    spec = _add_provenance(head.build_spec(base.spec, out.stem), examples)
    append_head(file.model, head, spec)
    candidate = file._replace(spec=spec)
    path = write_unless_worse(
        candidate, out, force, lambda served: _compare_models(candidate, served, head, examples, device)
    )
    return Adaptation(path, build_report(head))


def load_examples(paths: Sequence[Path], options: DataOptions) -> list[Example]:
    """Returns the training examples, whose `action` is None for no action. Logs the data's warnings."""
    sources = DataSources(paths, options)
    problems, labeled = sources.problems, filter_labeled("action", sources.examples)
    if options.none_class:
        labeled += find_unannotated_ranges(labeled, NONE_LABEL)
    if sources.other_paths:
        others = DataSources(sources.other_paths, options)
        problems.errors += others.problems.errors
        problems.warnings += others.problems.warnings
        labeled += [
            example if example.action in sources.labels else replace(example, action=NONE_LABEL)
            for example in filter_labeled("action", others.examples)
        ]
    examples = [example for example in labeled if example.split == "train"]
    if unused_count := len(labeled) - len(examples):
        problems.notes.append(
            f"The {unused_count:,} val and test examples are left for `mcn-train evaluate`."
        )
    problems.notes += describe_gaze_offsets(examples)
    report_problems(problems)
    labels = LabelSet([example.action for example in examples])
    if not labels.actions:
        raise InputError("The data has no example of an action in the train split.", "no_examples")
    return [replace(example, action=labels.resolve(example.action)) for example in examples]


def run_example(runtime: Runtime, example: Example, output_name: str) -> FloatArray:
    """Returns one output of the network for each window of `example`, guided by its measured gaze.

    A long example is sampled at `MAX_EXAMPLE_WINDOWS` evenly spaced windows.
    """
    ranges = [get_time_range(example)]
    if isinstance(example, VideoExample) and example.end_s - example.start_s > MAX_EXAMPLE_WINDOWS * WINDOW_S:
        starts_s = np.linspace(example.start_s, example.end_s - WINDOW_S, MAX_EXAMPLE_WINDOWS).tolist()
        ranges = [(start_s, start_s + WINDOW_S) for start_s in starts_s]
    session = PredictionSession(runtime.spec, PredictionOptions(get_gaze_track(example)))
    with open_example(example) as video:
        windows = (each for span in ranges for each in read_windows(video, runtime.spec.geometry, *span))
        with closing(run_network(runtime, windows, [session])) as results:
            rows = [getattr(output, output_name) for _, (output,) in results]
        if not rows:
            raise InputError("There are no frames between the example's start and end.")
    return np.stack(rows)


def _check_output_path(out: Path) -> None:
    """Raises InputError before the examples are read, if the model could not be written after it."""
    if out.suffix != ".onnx" or out.is_dir():
        raise InputError(f"{out} must name a file that ends in .onnx.", "invalid_option")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise InputError(f"{out} cannot be written: {error.strerror}.", "invalid_option") from error


def _add_provenance(spec: ModelSpec, examples: Sequence[Example]) -> ModelSpec:
    """Records each example's time range, so that the rest of its video counts as unseen."""
    assert spec.base
    dataset, inherited = Dataset(tuple(examples), spec.labels, spec.none_label), spec.base.provenance
    fingerprints = compute_fingerprints(examples)
    ranges: defaultdict[str, set[tuple[float, float]]] = defaultdict(set)
    for example in examples:
        file = fingerprints[example.path]
        is_wholly_trained = file in inherited.files and file not in inherited.time_ranges
        if isinstance(example, VideoExample) and not is_wholly_trained:
            ranges[file] |= {(example.start_s, example.end_s), *inherited.time_ranges.get(file, ())}
    provenance = build_provenance(dataset, inherited, inherited.trial)
    fields = provenance.model_dump(include={"description", "wearers", "wearer_salt", "files"})
    time_ranges = inherited.time_ranges | {file: tuple(sorted(each)) for file, each in ranges.items()}
    provenance = spec.provenance.model_copy(update=fields | {"time_ranges": time_ranges})
    return spec.model_copy(update={"provenance": provenance})


def _compare_models(
    candidate: ModelFile, served: ModelFile, head: ActionHead, examples: Sequence[Example], device: Device
) -> Decision:
    """Compares the head's leave-one-out results with the old model's, on examples that it has not seen."""
    old = served.spec
    if (old.base or old) != candidate.spec.base:
        return Decision(False, "it is from another base model, so its gaze prediction would be lost")
    named = [replace(each, action=each.action or old.none_label or NONE_LABEL) for each in examples]
    unseen = set(map(id, filter_unseen(named, old.provenance)))
    cases = [
        (example, result)
        for example, result in zip(named, head.validation, strict=True)
        if id(example) in unseen and example.action in old.labels and result.is_scored
    ]
    if not cases:
        return Decision(False, "it has seen every example of its labels, so the two cannot be compared")
    runtime = open_runtime(served, device)
    old_accuracy = np.mean(
        [old.labels[run_example(runtime, e, "likelihoods").mean(0).argmax()] == e.action for e, _ in cases]
    )
    new_accuracy = np.mean([result.predicted == result.label for _, result in cases])
    is_no_worse = bool(new_accuracy >= old_accuracy)
    return Decision(
        is_no_worse,
        f"the new one is {'no worse' if is_no_worse else 'worse'} on {len(cases):,} held-out examples "
        f"(top-1 accuracy {new_accuracy:.1%} against {old_accuracy:.1%})",
    )
