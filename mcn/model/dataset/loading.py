"""Loads a command's DATA as a data set, and checks it as a whole. Those checks only give warnings."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from mcn.model.annotations.manifest import read_annotations
from mcn.model.annotations.problems import MAX_LINES, Problems, summarize_messages
from mcn.model.annotations.resolver import TIME_TOLERANCE_S
from mcn.model.data_options import DataOptions
from mcn.model.dataset.conversion import build_examples
from mcn.model.dataset.egtea import read_egtea
from mcn.model.dataset.examples import (
    Dataset,
    Example,
    ImageExample,
    VideoExample,
    get_labeled_tasks,
    group_by_video,
)
from mcn.model.dataset.splits import hold_out_validation, inherit_splits
from mcn.model.dataset.synchronization import describe_gaze_offsets, synchronize_examples
from mcn.model.gaze.alignment import Scene
from mcn.model.gaze.synchronization import OffsetEstimate
from mcn.model.grouping import group_by
from mcn.model.labels import NONE_LABEL
from mcn.model.table_reader import to_key

GAP_MARGIN_S = 0.25  # an action begins a little before its annotation, and ends a little after
MIN_GAP_S = 1.0

MIN_CLASS_EXAMPLES = 5

log = logging.getLogger(__name__)


def load_dataset(data: Path | Sequence[Path], options: DataOptions | None = None) -> Dataset:
    """Loads the data and logs its warnings. Raises `InputError` if any of it would be misread."""
    dataset, problems = load_and_validate_dataset(data, options or DataOptions())
    report_problems(problems)
    return dataset


def report_problems(problems: Problems) -> None:
    """Logs the notes and warnings, and raises the errors as one `InputError`."""
    for line in summarize_messages(problems.notes) + summarize_messages(problems.warnings, MAX_LINES):
        log.warning("%s", line)
    problems.raise_errors()


def load_and_validate_dataset(data: Path | Sequence[Path], options: DataOptions) -> tuple[Dataset, Problems]:
    """Returns the union of what could be read from each path, and every problem found."""
    sources = DataSources(data, options)
    return sources.build_dataset(), sources.problems


class DataSources:
    """The examples of one or more paths as they state them, before any validation data is held out."""

    def __init__(self, data: Path | Sequence[Path], options: DataOptions) -> None:
        self.problems, self._options = Problems(), options
        self.offset_estimates: dict[Path, OffsetEstimate] = {}  # by video, or by a session's gaze file
        self.paths = _resolve_paths([data] if isinstance(data, Path) else data)
        self.other_paths = _resolve_paths([*self.paths, *options.other_actions])[len(self.paths) :]
        sources = {path: self._read_source(path) for path in self.paths}
        labels = dict.fromkeys(label for _, source_labels in sources.values() for label in source_labels)
        # EGTEA's labels keep the order of their ids.
        self.labels = tuple(labels if any(map(Path.is_dir, self.paths)) else sorted(labels))
        stated = [example for examples, _ in sources.values() for example in examples]
        self.examples = [e for examples, _ in sources.values() for e in inherit_splits(examples, stated)]
        self._annotated_videos = {e.path for path in sources if path.is_file() for e in sources[path][0]}

    def build_dataset(self) -> Dataset:
        """Holds out validation data, adds the other actions and the `none` class, and checks the result."""
        labels, none_label = self.labels, None
        root = os.path.commonpath([(path if path.is_dir() else path.parent).resolve() for path in self.paths])
        examples = hold_out_validation(self.examples, Path(root), self.problems)
        for path in self.other_paths:
            examples = examples + inherit_splits(self._read_source(path)[0], examples)
        if self._options.none_class:
            none_label = next((label for label in labels if label.casefold() == NONE_LABEL), NONE_LABEL)
            annotated = [example for example in examples if example.path in self._annotated_videos]
            gaps = find_unannotated_ranges(annotated, none_label)
            examples = [*examples, *gaps]
            if gaps and none_label not in labels:
                labels += (none_label,)
            if none_label not in labels:
                self.problems.warnings.append(
                    "No video has an unannotated second, so there is no 'none' class."
                )
                none_label = None
        dataset = Dataset(tuple(examples), labels, none_label)
        self.problems.notes += describe_gaze_offsets(dataset.examples)
        for check in (_check_tasks, _check_labels, _check_overlaps, _check_wearer_leakage):
            self.problems.warnings += check(dataset)
        return dataset

    def _read_source(self, path: Path) -> tuple[list[Example], tuple[str, ...]]:
        """Returns the examples and labels of an annotation file, EGTEA or a directory of recordings."""
        options, problems, warning_count = self._options, self.problems, len(self.problems.warnings)
        if egtea := path.is_dir() and read_egtea(path, options.egtea_split, problems, options.gaze_offset_s):
            examples, labels = egtea
        else:
            annotations = read_annotations(path, options, problems)
            directory = path if path.is_dir() else path.parent
            examples = build_examples(annotations, directory, problems, options.gaze_offset_s)
            labels = tuple(sorted({example.action for example in examples if example.action is not None}))
        if not examples and not problems.errors:
            warnings = problems.warnings[warning_count:]
            causes = [text for text in warnings if re.search("left out|no gaze|missing", text)]
            problems.errors.append(" ".join([f"{path} has no usable examples.", *causes[:1]]))
        examples, estimates = synchronize_examples(examples)
        self.offset_estimates |= estimates
        return examples, labels


def _resolve_paths(paths: Sequence[Path]) -> list[Path]:
    """Replaces each directory that has a manifest.csv with that file, and drops duplicates."""
    resolved = (path / "manifest.csv" if (path / "manifest.csv").is_file() else path for path in paths)
    return list({path.resolve(): path for path in resolved}.values())


def find_unannotated_ranges(examples: list[Example], label: str) -> list[VideoExample]:
    """Returns each gap, with the wearer and split of the previous annotation, or else of the next."""
    gaps = []
    for path, spans in group_by_video(examples).items():
        if not (annotated := [span for span in spans if span.action is not None]):
            continue
        gaze = next((span.gaze for span in spans if span.gaze), None)
        starts_s = [span.start_s - GAP_MARGIN_S for span in annotated] + [Scene.from_path(path).duration_s]
        gap_start_s = 0.0
        for previous, gap_end_s in zip([None, *annotated], starts_s, strict=True):
            gap_start_s = max(gap_start_s, previous.end_s + GAP_MARGIN_S) if previous else 0.0
            if gap_end_s - gap_start_s >= MIN_GAP_S:
                template = previous or annotated[0]
                gaps.append(replace(template, action=label, start_s=gap_start_s, end_s=gap_end_s, gaze=gaze))
    return gaps


def _check_tasks(dataset: Dataset) -> Iterator[str]:
    trained, validated = get_labeled_tasks(dataset.split("train")), get_labeled_tasks(dataset.split("val"))
    for task, label in (("action", "an action"), ("gaze", "gaze")):
        if trained and task not in trained:
            yield f"No training example has {label}, so that is not learned."
        elif validated and task in trained and task not in validated:
            yield (
                f"No validation example has {label}, so that is neither scored nor calibrated, "
                "and a later fit needs --force to replace the model."
            )


def _check_labels(dataset: Dataset) -> Iterator[str]:
    if len(dataset.labels) == 1:
        yield f"'{dataset.labels[0]}' is the only action, so it is always predicted. See --none-class."
    for variants in group_by(dataset.labels, lambda label: to_key(label) or label).values():
        if len(variants) > 1:
            yield f"{' and '.join(map(repr, variants))} differ only in case or punctuation: each is a class."

    counts = Counter(example.action for example in dataset.split("train"))
    if counts and (rare := [label for label in dataset.labels if counts[label] < MIN_CLASS_EXAMPLES]):
        listed = "; ".join(f"{label} ({counts[label]})" for label in sorted(rare, key=counts.__getitem__))
        yield f"Classes with too few training examples, under {MIN_CLASS_EXAMPLES}: {listed}."


def _check_overlaps(dataset: Dataset) -> Iterator[str]:
    for path, spans in group_by_video(dataset.examples).items():
        latest = None
        for span in (span for span in spans if span.action is not None):
            if latest and span.start_s < latest.end_s - TIME_TOLERANCE_S:
                first, second = (f"'{s.action}' ({s.start_s:g} to {s.end_s:g} s)" for s in (latest, span))
                yield f"In {path.parent.name}/{path.name}, {first} overlaps {second}."
            if latest is None or span.end_s > latest.end_s:
                latest = span
    images = Counter(example.path for example in dataset.examples if isinstance(example, ImageExample))
    yield from (f"{path.name} is listed {count} times." for path, count in images.items() if count > 1)


def _check_wearer_leakage(dataset: Dataset) -> Iterator[str]:
    trained = {example.wearer.casefold() for example in dataset.split("train") if example.wearer}
    for split in ("val", "test"):
        shared = {e.wearer for e in dataset.split(split) if e.wearer and e.wearer.casefold() in trained}
        if shared:
            names = ", ".join(sorted(shared))
            yield f"Wearers in both train and {split}, so its scores are optimistic: {names}."
