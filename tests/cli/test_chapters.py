"""`mcn predict` on the chapters of a GoPro recording."""

import json
import shutil
from pathlib import Path

import av
import numpy as np
import pytest

from mcn.model.annotations.manifest import format_manifest
from mcn.model.data_options import DataOptions
from mcn.model.dataset.conversion import to_annotation
from mcn.model.dataset.loading import DataSources
from mcn.model.video.reader import read_frame_times
from tests.cli.results import list_files, read_rows
from tests.support.media import GREEN, RED, write_video

CHAPTERS = ("GX010127.MP4", "GX020127.MP4", "GX030127.MP4")


@pytest.fixture(scope="module")
def source_card(tmp_path_factory):
    """Three chapters of 4 s at 10 fps. The scene is red until 6 s and from 8 s, and otherwise green."""
    directory = tmp_path_factory.mktemp("card")
    for name, color in zip(CHAPTERS, (RED, lambda time_s: RED if time_s < 2 else GREEN, RED), strict=True):
        write_video(directory / name, 40, 10, (64, 48), color=color, sound="aac")
    return directory


@pytest.fixture(autouse=True)
def card(source_card, tmp_path):
    return shutil.copytree(source_card, tmp_path / "card")


def read_segments(path):
    return [(float(row["start"]), float(row["end"]), row["action"]) for row in read_rows(path)]


def test_chapters_give_one_continuous_result(predict_locally):
    formats = [f"--format={name}" for name in ("json", "heatmaps", "overlay", "eaf", "boris")]
    assert predict_locally("card", "--out", "out", *formats).exit_code == 0
    assert {name.partition(".")[0] for name in list_files("out")} == {"GX010127"}
    frames = read_rows("out/GX010127.gaze.csv")
    assert [int(row["frame"]) for row in frames] == list(range(120))
    assert [float(row["time"]) for row in frames] == pytest.approx(np.arange(120) / 10)
    assert read_segments("out/GX010127.actions.csv") == [(0, 6, "red"), (6, 8, "green"), (8, 12, "red")]
    response = json.loads(Path("out/GX010127.json").read_text())
    assert (response["video"]["frames"], response["video"]["duration"]) == (120, 12)
    assert [action["probability"] for action in response["actions"]] == pytest.approx([0.8, 0.2, 0], abs=0.04)
    assert len(np.load("out/GX010127.heatmaps.npy")) == 120

    assert read_frame_times(Path("out/GX010127.overlay.mp4")) == pytest.approx(np.arange(120) / 10, abs=1e-3)
    with av.open("out/GX010127.overlay.mp4") as overlay:
        beeps_s = [frame.time for frame in overlay.decode(audio=0) if np.abs(frame.to_ndarray()).max() > 0.2]
    assert {round(time_s - 0.6) for time_s in beeps_s} == {0, 4, 8}

    for suffix in ("eaf", "boris"):
        examples = DataSources(Path(f"out/GX010127.{suffix}"), DataOptions()).examples
        assert [(CHAPTERS.index(e.path.name), e.start_s, e.end_s, e.action) for e in examples] == [
            (0, 0, 4, "red"),
            (1, 0, 2, "red"),
            (1, 2, 4, "green"),
            (2, 0, 4, "red"),
        ]


def test_directory_gaze_runs_across_chapters_in_prediction_and_training(predict_locally, card):
    lines = [f"{time_s:.2f},{0.2 + 0.2 * (time_s // 3):.1f},0.5" for time_s in np.arange(600) / 50]
    (card / "gaze.csv").write_text("\n".join(["time,x,y", *lines]))
    assert predict_locally("card", "--own-gaze", "--gaze-offset=0", "--out", "out").exit_code == 0
    x = [float(row["x"]) for row in read_rows("out/GX010127.gaze.csv")]
    assert x == pytest.approx(np.repeat([0.2, 0.4, 0.6, 0.8], 30))
    assert [round(float(row["end"])) for row in read_rows("out/GX010127.fixations.csv")] == [3, 6, 9, 12]

    examples = DataSources(card, DataOptions(gaze_offset_s=0)).examples
    Path("written.csv").write_bytes(format_manifest(map(to_annotation, examples), Path()))
    for each in (examples, DataSources(Path("written.csv"), DataOptions()).examples):
        assert [e.gaze.sample_at([1.5])[0][0, 0] for e in each] == pytest.approx([0.2, 0.4, 0.8])


def test_unreadable_chapter_gives_partial_result_until_it_is_restored(predict_locally, card, source_card):
    (card / CHAPTERS[1]).write_bytes(b"")
    result = predict_locally("card", "--out", "out")
    assert result.exit_code == 1
    assert "GX020127.MP4: The file is empty" in result.stderr
    assert "leaves out GX030127.MP4" in result.stderr
    assert read_segments("out/GX010127.partial.actions.csv") == [(0, 4, "red")]
    shutil.copy(source_card / CHAPTERS[1], card)
    assert predict_locally("card", "--out", "out").exit_code == 0
    assert list_files("out") == ["GX010127.actions.csv", "GX010127.gaze.csv"]


def test_changed_later_chapter_is_predicted_again(predict_locally, card):
    predict_locally("card", "--out", "out")
    assert "1 done before" in predict_locally("card", "--out", "out").stderr
    shutil.copy(card / CHAPTERS[0], card / CHAPTERS[1])
    predict_locally("card", "--out", "out")
    assert read_segments("out/GX010127.actions.csv") == [(0, 12, "red")]


def test_missing_chapter_or_other_recording_is_not_joined(predict_locally, card):
    (card / CHAPTERS[1]).rename(card / "GX020128.MP4")
    assert "lacks the GoPro chapter before GX030127.MP4" in predict_locally("card", "--out", "out").stderr
    assert len(list_files("out")) == 6
