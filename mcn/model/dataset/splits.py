"""Holds out validation data by a hash of each wearer's or file's name, so that new rows move no old ones."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from mcn.model.annotations.problems import Problems
from mcn.model.dataset.examples import Example, ImageExample, VideoExample, get_labeled_tasks
from mcn.model.grouping import group_by
from mcn.model.spec import Task

VALIDATION_FRACTION = 0.2
MIN_RANGE_S = 0.5


def inherit_splits(source: list[Example], reference: list[Example]) -> list[Example]:
    """Moves training examples of `source` to the split that holds out their wearer or file in `reference`.

    A split that `source` uses itself is left as stated.
    """

    def get_group(example: Example) -> str | Path:
        return (example.wearer or "").casefold() or example.path

    own = set(map(id, source))
    splits = defaultdict(set)
    for example in reference:
        if id(example) not in own:
            splits[get_group(example)].add(example.split)
    stated = {example.split for example in source} | {"train"}
    held_out = {group: min(names) for group, names in splits.items() if not names & stated}
    return [
        replace(e, split=held_out.get(get_group(e), e.split)) if e.split == "train" else e for e in source
    ]


def hold_out_validation(examples: list[Example], root: Path, problems: Problems) -> list[Example]:
    """Moves training examples to `val`, unless there are some already.

    It holds out the largest unit that can be spared: wearers, files, rows, or else the end of each example.
    """
    training = [example for example in examples if example.split == "train"]
    if not training or any(example.split == "val" for example in examples):
        return examples

    def get_file_key(example: Example) -> str:
        return example.path.as_posix().removeprefix(f"{root.as_posix()}/")

    def get_wearer_key(example: Example) -> str:
        return example.wearer.casefold() if example.wearer else get_file_key(example)

    def get_row_key(example: Example) -> str:
        start = f" {example.start_s:.3f}" if isinstance(example, VideoExample) else ""
        return get_file_key(example) + start

    units = {"wearers": get_wearer_key, "files": get_file_key, "rows": get_row_key}
    if len(set(map(get_wearer_key, training))) == 1 or not any(example.wearer for example in training):
        del units["wearers"]
    unvalidated = get_labeled_tasks(training)
    for unit, get_key in units.items():
        if unvalidated and (selected := _select_groups(training, get_key, unvalidated)):
            moved = [e for e in training if get_key(e) in selected]
            wearers = sorted({e.wearer or get_file_key(e) for e in moved})
            names = f": {', '.join(wearers)}" if unit == "wearers" else ""
            problems.notes.append(f"Validation holds out {len(selected)} of the {unit}{names}.")
            if unit == "rows":
                problems.warnings.append(
                    "Validation shares videos with training, so its scores are optimistic."
                )
            moved_ids = set(map(id, moved))
            examples = [replace(e, split="val") if id(e) in moved_ids else e for e in examples]
            training = [example for example in examples if example.split == "train"]
            unvalidated = set() if unit == "wearers" else unvalidated - get_labeled_tasks(moved)
    if any(example.split == "val" for example in examples):
        return examples
    parts = [part for example in examples for part in _hold_out_end(example)]
    problems.warnings.append(
        "No wearer, file or row can be spared, so validation holds out the last fifth of each video example. "
        "Its scores are optimistic."
        if len(parts) > len(examples)
        else "There is too little data to hold any out, so the model will have no scores."
    )
    return parts


def _hold_out_end(example: Example) -> list[Example]:
    """Splits a training example in time into `train` and `val`, if it is long enough."""
    if isinstance(example, ImageExample) or example.split != "train":
        return [example]
    boundary_s = example.end_s - max(VALIDATION_FRACTION * (example.end_s - example.start_s), MIN_RANGE_S)
    if boundary_s - example.start_s < MIN_RANGE_S:
        return [example]
    return [replace(example, end_s=boundary_s), replace(example, split="val", start_s=boundary_s)]


def _select_groups(training: list[Example], get_key: Callable[[Example], str], tasks: set[Task]) -> set[str]:
    """Returns the groups with one of `tasks` whose hash is low, and at least one for each task."""
    groups = group_by(training, get_key)
    tasks_left, actions_left = _count_labels(training)
    unvalidated = set(tasks)
    selected: set[str] = set()
    for group in sorted(groups, key=_hash_name):
        drawn = _hash_name(group) < VALIDATION_FRACTION and len(selected) + 1 <= len(groups) / 2
        if not (required := tasks if drawn else unvalidated):
            break
        group_tasks, group_actions = _count_labels(groups[group])
        # Keep a task's last group, and any in which a quarter of the examples have exclusive actions.
        lost = _count_exclusive(group_actions, actions_left)
        needed = _count_exclusive(group_tasks, tasks_left) or (lost and lost >= group_actions.total() / 4)
        if required.intersection(group_tasks) and not needed:
            selected.add(group)
            tasks_left.subtract(group_tasks)
            actions_left.subtract(group_actions)
            unvalidated.difference_update(group_tasks)
    return selected


def _count_labels(examples: list[Example]) -> tuple[Counter[str], Counter[str]]:
    """Counts the examples of each task, and of each action."""
    tasks: Counter[str] = Counter(task for example in examples for task in get_labeled_tasks([example]))
    return tasks, Counter(example.action for example in examples if example.action is not None)


def _count_exclusive(part: Counter[str], remaining: Counter[str]) -> int:
    """Counts the examples in `part` whose label occurs nowhere else in `remaining`."""
    return sum(count for label, count in part.items() if count == remaining[label])


def _hash_name(name: str) -> float:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:4]) / 2**32
