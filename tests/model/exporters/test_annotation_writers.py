import csv
import json
import shutil

import numpy as np
import pyarrow.parquet
import pytest
from pympi.Elan import Eaf

import mcn
from mcn.model.annotations.manifest import read_annotations
from mcn.model.annotations.problems import Problems
from mcn.model.data_options import DataOptions
from tests.support import trackers
from tests.support.media import BLUE, GRAY, GREEN, RED, write_video
from tests.support.tiny_model import write_tiny_model

LABELS = ("Pour oil,pan", '=切る <b> & "it"', "start engine")
FPS = 30000 / 1001


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """A Neon recording with three actions, and a pause before the last."""
    directory = tmp_path_factory.mktemp("study") / "día 1 #50%25"
    frames_s = np.arange(240) / FPS
    trackers.neon(directory, frames_s + np.random.default_rng(0).uniform(0, 0.004, 240))
    path, colors = directory / trackers.VIDEO_NAMES[trackers.neon], [RED, GREEN, GRAY, BLUE]
    return write_video(path, 240, FPS, (32, 24), color=lambda time_s: colors[int(time_s // 2)])


@pytest.fixture(scope="module")
def prediction(recording):
    model = write_tiny_model(recording.parent.with_name("tiny.onnx"), LABELS)
    prediction = mcn.load_model(model, "cpu", precision="fp32", threads=1).predict(recording, heatmaps=False)
    assert [segment.label for segment in prediction.segments] == [*LABELS[:2], None, LABELS[2]]
    return prediction


def read_back(path, **options):
    problems = Problems()
    annotations = read_annotations(path, DataOptions(**options), problems)
    assert problems.errors + problems.warnings == []
    return annotations


@pytest.mark.parametrize("format_name", ["eaf", "boris", "neon-events"])
def test_annotations_survive_round_trip(format_name, prediction, recording, tmp_path):
    [path] = prediction.save(tmp_path / "results", format_name)
    annotations = read_back(path, video=recording.parent if format_name == "neon-events" else None)
    assert [(each.path.resolve(), each.action) for each in annotations] == [(recording, x) for x in LABELS]
    expected = [time_s for each in prediction.segments if each.label for time_s in (each.start, each.end)]
    assert [t for each in annotations for t in (each.start_s, each.end_s)] == pytest.approx(
        expected, abs=1e-3
    )
    assert prediction.save(tmp_path / "results", format_name) == [path]


@pytest.mark.parametrize("format_name", ["eaf", "boris"])
def test_video_link_survives_moving_study(format_name, predictor, tmp_path):
    video = write_video(tmp_path / "old/videos/a b.mp4", color=RED)
    [path] = predictor.predict(video).save(tmp_path / "old/results/p1", format_name)
    shutil.move(tmp_path / "old", tmp_path / "new")
    [annotation] = read_back(tmp_path / "new/results/p1" / path.name)
    assert annotation.path.resolve() == tmp_path / "new/videos/a b.mp4"


def test_eaf_corrected_with_pympi_trains(prediction, tmp_path):
    [path] = prediction.save(tmp_path, "eaf")
    document = Eaf(path)
    assert document.get_annotation_data_for_tier("actions")[0] == (0, 2002, LABELS[0])
    assert document.media_descriptors[0]["MEDIA_URL"] == f"file://{prediction.source}"
    document.remove_annotation("actions", 1000)
    document.add_annotation("actions", 500, 1500, "Stir")
    document.add_tier("notes")
    document.add_annotation("notes", 0, 100, "checked")
    document.to_file(path)
    assert {each.action for each in read_back(path)} == {"Stir", *LABELS[1:]}


def test_boris_project_is_ascii_and_defines_its_behaviors(prediction, tmp_path):
    project = json.loads(prediction.save(tmp_path, "boris")[0].read_bytes().decode("ascii"))
    assert {(each["code"], each["type"]) for each in project["behaviors_conf"].values()} == {
        (label, "State event") for label in LABELS
    }


def test_neon_events_have_frame_timestamps_of_recording(prediction, recording, tmp_path):
    with prediction.save(tmp_path, "neon-events")[0].open(encoding="utf-8") as file:
        timestamps_ns = [int(row["timestamp [ns]"]) for row in csv.DictReader(file)]
    frames_ns = np.fromfile(recording.with_suffix(".time"), "<i8")
    assert timestamps_ns[:5] == frames_ns[[0, 60, 60, 120, 180]].tolist()
    assert timestamps_ns[5] - frames_ns[-1] == pytest.approx(1e9 / FPS, abs=1e4)


def test_neon_events_without_timestamps_raise_error(predictor, red_green_video, tmp_path):
    prediction = predictor.predict(red_green_video)
    with pytest.raises(mcn.InputError, match="needs a Neon or Invisible recording"):
        prediction.save(tmp_path, ["csv", "neon-events"])
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "walk.events.csv").touch()
    assert prediction.save(tmp_path)[0].name == "walk-2.gaze.csv"


def test_parquet_tables_match_dataframes(prediction, tmp_path):
    for path, table in zip(prediction.save(tmp_path, "parquet"), ["frames", "segments"], strict=True):
        assert pyarrow.parquet.read_table(path).to_pandas().equals(prediction.to_dataframe(table))
        assert json.loads(pyarrow.parquet.read_metadata(path).metadata[b"mcn.model"])["name"] == "tiny"
