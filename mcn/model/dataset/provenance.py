"""Records a model's training data, so that the model is never scored on it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mcn.model.dataset.examples import (
    Dataset,
    Example,
    ImageExample,
    VideoExample,
    compute_fingerprints,
    get_labeled_tasks,
    sample_gaze,
)
from mcn.model.spec import Provenance, TimeRanges

_GAZE_STEP_S = 1 / 24
_OVERLAP_TOLERANCE_S = 1e-3


def build_provenance(dataset: Dataset, inherited: Provenance | None, trial: bool) -> Provenance:
    """Describe a model that is trained on the `train` split. `inherited` is the provenance of --init."""
    examples = dataset.split("train")
    inherited = inherited or Provenance()
    wearers = {example.wearer for example in examples if example.wearer}
    fingerprints = compute_fingerprints(dataset.examples)
    tasks = get_labeled_tasks(examples)
    description = _describe_examples(examples, len(wearers)) + _describe_actions(examples, dataset)
    fields = {
        "description": description + (f", after {inherited.description}" if inherited.description else ""),
        "files": tuple(sorted({*inherited.files, *(fingerprints[example.path] for example in examples)})),
        "time_ranges": _collect_time_ranges(dataset, fingerprints, inherited),
        "tasks": tuple(sorted(tasks)),
        "kept": tuple(sorted({*inherited.tasks, *inherited.kept} - tasks)),
        "mean_gaze": _compute_mean_gaze(examples) or inherited.mean_gaze,
        "trial": trial,
    }
    return inherited.add_wearers(wearers).model_copy(update=fields)


def filter_unseen(examples: Sequence[Example], provenance: Provenance) -> list[Example]:
    """Return the examples from files that the model did not train on, under any name.

    For a task that those lack, the held-out time ranges of its training videos are included too.
    """
    fingerprints, trained = compute_fingerprints(examples), set(provenance.files)
    covered_tasks = get_labeled_tasks([e for e in examples if fingerprints[e.path] not in trained])

    def is_held_out(example: Example) -> bool:
        ranges = provenance.time_ranges.get(fingerprints[example.path])
        if not ranges or isinstance(example, ImageExample) or get_labeled_tasks([example]) <= covered_tasks:
            return False
        overlap_s = max(min(end, example.end_s) - max(start, example.start_s) for start, end in ranges)
        return overlap_s < _OVERLAP_TOLERANCE_S

    return [e for e in examples if fingerprints[e.path] not in trained or is_held_out(e)]


def count_from_training_files(examples: Sequence[Example], provenance: Provenance) -> int:
    fingerprints, trained = compute_fingerprints(examples), set(provenance.files)
    return sum(fingerprints[example.path] in trained for example in examples)


def _collect_time_ranges(
    dataset: Dataset, fingerprints: dict[Path, str], inherited: Provenance
) -> dict[str, TimeRanges]:
    """Return the training time ranges of each video of which other time is held out."""
    held_out = {fingerprints[example.path] for example in dataset.examples if example.split != "train"}
    partly_trained = held_out.difference(inherited.files).union(inherited.time_ranges)
    ranges = defaultdict(set, {file: set(each) for file, each in inherited.time_ranges.items()})
    for example in dataset.split("train"):
        if isinstance(example, VideoExample) and fingerprints[example.path] in partly_trained:
            ranges[fingerprints[example.path]].add((example.start_s, example.end_s))
    return {file: tuple(sorted(each)) for file, each in ranges.items()}


def _compute_mean_gaze(examples: Sequence[Example]) -> tuple[float, float] | None:
    total, count = np.zeros(2), 0
    for example in examples:
        times_s = np.zeros(1)
        if isinstance(example, VideoExample):
            times_s = np.arange(example.start_s, example.end_s, _GAZE_STEP_S)
        points, valid = sample_gaze(example, times_s, fixations_only=True)
        total += points[valid].sum(axis=0)
        count += int(valid.sum())
    return (round(float(total[0]) / count, 4), round(float(total[1]) / count, 4)) if count else None


def _describe_examples(examples: Sequence[Example], wearer_count: int) -> str:
    counts = Counter("image" if isinstance(example, ImageExample) else "video clip" for example in examples)
    amount = " and ".join(_format_count(count, noun) for noun, count in sorted(counts.items())) or "nothing"
    return f"{amount} of {_format_count(wearer_count, 'wearer')}" if wearer_count else amount


def _describe_actions(examples: Sequence[Example], dataset: Dataset) -> str:
    labels = set(dataset.labels) - {dataset.none_label}
    counts = Counter(example.action for example in examples if example.action in labels)
    most_common = " and ".join(f"“{action}”" for action, _ in counts.most_common(2))
    return f" (actions such as {most_common})" if most_common else ""


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
