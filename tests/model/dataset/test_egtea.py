import shutil

import numpy as np
import pytest

from mcn.model.data_options import DataOptions
from mcn.model.dataset.loading import load_and_validate_dataset, load_dataset
from mcn.model.errors import InputError
from tests.support import trackers
from tests.support.media import get_mark_position, truncate_file
from tests.support.trackers import write_lines

SESSIONS = ["OP01-R01-PastaSalad", "P02-R01-PastaSalad", "P03-R02-Pizza"]
LABELS = ("Inspect/Read recipe", "Transfer cucumber,cutting_board,bowl", "Cut tomato")


def clip(session, first):
    return f"{session}-100-900-F{first:06}-F{first + 11:06}"


def write_egtea(root, video, annotations="action_annotation", gaze="gaze_data/gaze_data/{}.txt"):
    write_lines(root / annotations / "action_idx.txt", [f"{x} {n}" for n, x in enumerate(LABELS, 1)], "\r\n")
    early, late = (
        [f"{clip(s, first)} {action} 1 1 2" for s in SESSIONS] for first, action in [(6, 2), (36, 3)]
    )
    for name, lines in {
        "train_split1": early,
        "test_split1": late,
        "train_split2": late,
        "test_split2": early,
    }.items():
        write_lines(root / annotations / f"{name}.txt", lines)
    for session in SESSIONS:
        (root / "cropped_clips" / session).mkdir(parents=True)
        for first in (6, 36):
            shutil.copy(video, root / "cropped_clips" / session / f"{clip(session, first)}.mp4")
    for session, eye in zip(SESSIONS, "LB", strict=False):
        trackers.begaze(root, np.arange(48) / 24, eye, gaze.format(session))


@pytest.mark.parametrize(
    "layout", [{}, {"annotations": ".", "gaze": "gaze_data/{}.txt"}, {"gaze": "gaze_data/{}-GazeData.txt"}]
)
def test_egtea_layouts_give_clips_with_gaze(layout, media_directory, tmp_path):
    write_egtea(tmp_path, media_directory / "a.mp4", **layout)
    dataset = load_dataset(tmp_path)
    assert dataset.labels == LABELS
    assert [(e.wearer, e.action) for e in dataset.split("test")] == [
        (w, LABELS[2]) for w in ("OP01", "P02", "P03")
    ]
    assert (len(dataset.split("train")), len(dataset.split("val"))) == (2, 1)
    assert [example.gaze is not None for example in dataset.examples] == [True, True, False] * 2
    for span in dataset.examples[:2]:
        assert (span.start_s, span.end_s) == (0, 0.5)
        expected = np.array([get_mark_position(frame / 24) for frame in (6, 17)])
        assert span.gaze.sample_at([0, 11 / 24])[0] == pytest.approx(expected, abs=0.008)


def test_egtea_split_option_and_missing_clip_count(media_directory, tmp_path):
    write_egtea(tmp_path, media_directory / "a.mp4")
    first, second = sorted(tmp_path.glob("cropped_clips/P03*/*"))
    first.unlink()
    truncate_file(second)
    dataset, problems = load_and_validate_dataset(tmp_path, DataOptions(egtea_split=2))
    assert [example.action for example in dataset.split("test")] == [LABELS[1]] * 2
    assert problems.warnings[0].startswith("2 of the 6 clips of split 2 are missing")
    with pytest.raises(InputError, match=r"no train_split3\.txt"):
        load_dataset(tmp_path, DataOptions(egtea_split=3))


@pytest.mark.parametrize("split", [1, 2, 3])
def test_egtea_real_annotations(split, shared_data):
    dataset, problems = load_and_validate_dataset(shared_data / "egtea", DataOptions(egtea_split=split))
    assert (len(dataset.labels), dataset.labels[3]) == (106, "Cut tomato")
    clips = set((shared_data / "egtea").rglob("*.mp4"))
    assert {example.path for example in dataset.examples} == clips
    assert any(example.gaze for example in dataset.examples)
    assert f"{10_321 - len(clips):,} of the 10,321" in problems.warnings[0]  # the published clip count
