from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mcn.model.annotations.problems import Problems
from mcn.model.dataset.examples import Dataset, ImageExample, VideoExample, get_labeled_tasks
from mcn.model.dataset.splits import hold_out_validation


def split(rows, root=Path("/data")):
    """Rows are a wearer, a file and an action."""
    spans = [
        VideoExample(root / file, action, who, "train", n, n + 1)
        for n, (who, file, action) in enumerate(rows)
    ]
    return [example.split for example in hold_out_validation(spans, root, Problems())]


def build_rows(wearers):
    return [(f"P{n}", f"{n}-{action}.mp4", action) for n in wearers for action in ("Cut", "Stir")]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.integers(0, 99), min_size=2, max_size=12, unique=True))
def test_wearer_is_in_one_split(wearers):
    splits = split(build_rows(wearers))
    assert splits[::2] == splits[1::2]
    assert set(splits) == {"train", "val"}
    assert split(build_rows(wearers)[::-1]) == splits[::-1]
    assert split(build_rows(wearers) + build_rows(wearers[:1]) * 3)[: len(splits)] == splits


def test_new_wearers_keep_existing_splits():
    splits = split(build_rows(range(100)))
    assert 0.1 < splits.count("val") / len(splits) < 0.3
    for count in range(10, 100, 7):
        assert split(build_rows(range(count))) == splits[: 2 * count]


def test_files_are_held_out_independent_of_root():
    rows = [(None, f"{n}.mp4", action) for n in range(20) for action in ("Cut", "Stir")]
    splits = split(rows)
    assert splits[::2] == splits[1::2]
    assert "val" in splits
    assert split(rows, Path("/elsewhere")) == splits


def test_only_file_of_action_stays_in_training():
    rows = [(None, f"{action}.mp4", action) for action in ("Cut", "Stir", "Pour") for _ in range(5)]
    splits = split(rows)
    assert "val" in splits
    assert {row[2] for row, side in zip(rows, splits, strict=True) if side == "train"} == {
        "Cut",
        "Stir",
        "Pour",
    }


def test_empty_split_follows_wearer(read):
    dataset, _ = read("path,action,wearer,split", "a.png,Cut,P1,val", "a.png,Cut,p1,", "a.png,Cut,P2,")
    assert [example.split for example in dataset.examples] == ["val", "val", "train"]


def test_stated_val_rows_leave_others_in_training(read):
    dataset, _ = read("path,start,end,action,split", "a.mp4,0,1,Cut,", "a.mp4,2,3,Cut,val")
    assert [example.split for example in dataset.examples] == ["train", "val"]


def get_split_tasks(rows, wearers=True):
    """Each row is a name, an action and whether it has gaze. Returns the tasks of train and of val."""
    spans = [
        VideoExample(Path(f"/{name}.mp4"), action, name if wearers else None, "train", n, n + 1, gaze or None)
        for n, (name, action, gaze) in enumerate(rows)
    ]
    dataset = Dataset(tuple(hold_out_validation(spans, Path("/"), Problems())), ())
    return get_labeled_tasks(dataset.split("train")), get_labeled_tasks(dataset.split("val"))


NAMES = st.lists(st.integers(0, 999).map("P{}".format), min_size=6, max_size=12, unique=True)
BOTH = {"action", "gaze"}


@settings(derandomize=True, max_examples=60, deadline=None)
@given(NAMES)
def test_only_wearer_with_gaze_stays_in_training(names):
    assert get_split_tasks([(name, "Cut", name == names[0]) for name in names]) == (BOTH, {"action"})


@settings(derandomize=True, max_examples=60, deadline=None)
@given(NAMES, st.booleans())
def test_task_with_two_wearers_is_trained_and_validated(names, gaze_is_rare):
    rare = [(name in names[:2]) == gaze_is_rare for name in names]
    rows = [(name, None if gaze else "Cut", gaze) for name, gaze in zip(names, rare, strict=True)]
    assert get_split_tasks(rows) == (BOTH, BOTH)


def test_rows_validate_actions_when_files_cannot():
    rows = [(action, action, False) for action in ("Cut", "Stir") for _ in range(5)]
    assert get_split_tasks([*rows, ("walk", None, True), ("shop", None, True)], wearers=False) == (BOTH, BOTH)


@pytest.mark.parametrize(
    ("train", "val", "warning"),
    [
        ("Cut,0.5,0.5", "Cut,,", "No validation example has gaze"),
        ("Cut,0.5,0.5", ",0.5,0.5", "No validation example has an action"),
        ("Cut,,", "Cut,0.5,0.5", "No training example has gaze"),
        (",0.5,0.5", "Cut,0.5,0.5", "No training example has an action"),
    ],
)
def test_stated_split_without_task_warns(read, train, val, warning):
    _, problems = read("path,action,gaze_x,gaze_y,split", f"a.png,{train},train", f"a.png,{val},val")
    assert [line.split(",")[0] for line in problems.warnings if " example has " in line] == [warning]


def test_wearer_in_two_splits_warns(read):
    _, problems = read("path,action,wearer,split", "a.png,Cut,P1,train", "a.png,Cut,p1,val")
    assert "Wearers in both train and val, so its scores are optimistic: p1." in problems.warnings


@pytest.mark.parametrize("wearers", [[None] * 3, ["P1", "P2", "P3"]])
def test_time_ranges_are_held_out_when_no_file_can_be_spared(wearers):
    problems, actions = Problems(), ["Cut", "Stir", "Pour"]
    examples = [
        VideoExample(Path(f"/{a}.mp4"), a, w, "train", 0, 10) for a, w in zip(actions, wearers, strict=True)
    ]
    parts = hold_out_validation(examples, Path("/"), problems)
    expected = [(action, *part) for action in actions for part in (("train", 0, 8), ("val", 8, 10))]
    assert [(e.action, e.split, e.start_s, e.end_s) for e in parts] == expected
    assert "optimistic" in problems.warnings[0]


def test_single_image_cannot_be_held_out():
    problems, examples = Problems(), [ImageExample(Path("/a.png"), "Cut", None, "train")]
    assert hold_out_validation(examples, Path("/"), problems) == examples
    assert "no scores" in problems.warnings[0]
