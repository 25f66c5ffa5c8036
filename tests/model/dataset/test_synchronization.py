import csv

import numpy as np
import pytest

from mcn.model.data_options import DataOptions
from mcn.model.dataset.loading import DataSources, load_and_validate_dataset
from mcn.model.gaze import synchronization
from mcn.model.spec import ModelSpec
from mcn.training.evaluation.report import select_examples
from tests.support.panning import get_gaze, write_panning_gaze, write_panning_video
from tests.support.tiny_model import GEOMETRY
from tests.support.trackers import write_lines
from tests.training.data.test_inspect import run


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    write_panning_video(directory / "a.mp4")
    write_panning_gaze(directory / "a.csv", 0.6)
    return directory


def write_manifest(study, offset_cell=""):
    lines = [
        "path,start,end,action,gaze,gaze_offset",
        f"a.mp4,2,4,Cut,a.csv,{offset_cell}",
        "a.mp4,5,7,Mix,a.csv,",
    ]
    return write_lines(study / "table.csv", lines)


@pytest.mark.parametrize(
    ("cell", "option_s", "expected_s"), [("", None, 0.6), ("0", None, 0), ("-0.3", None, -0.3), ("0.6", 0, 0)]
)
def test_offset_is_option_or_column_or_estimate(study, cell, option_s, expected_s):
    dataset, problems = load_and_validate_dataset(
        write_manifest(study, cell), DataOptions(gaze_offset_s=option_s)
    )
    for example in dataset.examples:
        time_s = example.start_s + 0.25
        assert example.gaze.sample_at([time_s])[0][0] == pytest.approx(
            get_gaze(time_s + expected_s - 0.6), abs=0.01
        )
    assert any(f"{expected_s:+.2f} s is applied" in note for note in problems.notes) == bool(expected_s)


def test_stated_offset_applies_before_overlap_check(study):
    write_panning_gaze(study / "late.csv", 500)
    lines = ["path,gaze,gaze_offset_ms", "a.mp4,late.csv,500000"]
    [example] = DataSources(write_lines(study / "late-table.csv", lines), DataOptions()).examples
    assert example.gaze.sample_at([1.25])[0][0] == pytest.approx(get_gaze(1.25), abs=1e-3)


def test_inspect_reports_and_writes_offset(study, tmp_path):
    result = run(write_manifest(study), "--out", tmp_path / "a.png", "--write-manifest", tmp_path / "out.csv")
    [line] = [line.split() for line in result.stdout.splitlines() if line.split()[:1] == ["a.mp4"]]
    assert (line[1], line[3]) == ("+0.600", "applied")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        assert [float(row["gaze_offset"]) for row in csv.DictReader(file)] == [0.6, 0.6]


def test_separate_short_clips_are_not_decoded(tmp_path, monkeypatch):
    monkeypatch.setattr(synchronization, "iter_scene_shifts", None)
    for index in range(3):
        write_panning_video(tmp_path / f"{index}.mp4", 4, fps=2)
        write_panning_gaze(tmp_path / f"{index}.csv", 0.5, 4)
    manifest = write_lines(tmp_path / "manifest.csv", ["path,gaze", *(f"{n}.mp4,{n}.csv" for n in range(3))])
    assert [example.gaze.times_s[0] for example in DataSources(manifest, DataOptions()).examples] == [0.5] * 3


def test_egtea_offset_is_estimated_from_all_clips(tmp_path):
    session, names = "OP01-R01-Pizza", []
    lines = ["## [BeGaze]", "Time\tType\tL POR X [px]\tL POR Y [px]\tFrame\tL Event Info"]
    for frame in range(600):
        x, y = get_gaze((frame - 14) / 24) * (1280, 960)
        lines.append(f"{frame}\tSMP\t{x}\t{y}\t{frame}\tFixation")
    write_lines(tmp_path / f"{session}.txt", lines)
    for first in range(30, 530, 100):
        names.append(f"{session}-0-0-F{first:06}-F{first + 47:06}")
        write_panning_video(tmp_path / f"{names[-1]}.mp4", 2, first / 24)
    write_lines(tmp_path / "action_idx.txt", ["Cut 1"])
    write_lines(tmp_path / "train_split1.txt", [f"{name} 1" for name in names[:-1]])
    write_lines(tmp_path / "test_split1.txt", [f"{names[-1]} 1"])

    run(tmp_path, "--out", tmp_path / "a.png", "--write-manifest", tmp_path / "out.csv")
    for data, offset_s, first in ((tmp_path, None, 30), (tmp_path / "out.csv", None, 30), (tmp_path, 0, 16)):
        xy, valid = (
            DataSources(data, DataOptions(gaze_offset_s=offset_s)).examples[0].gaze.sample_at([0, 47 / 24])
        )
        assert valid.all()
        assert xy == pytest.approx(np.array([get_gaze(first / 24), get_gaze((first + 47) / 24)]), abs=1e-4)


def test_egtea_real_offsets_are_within_two_frames(shared_data):
    with (shared_data / "clips/gaze-offsets.csv").open() as file:
        expected = {row["session"]: int(row["offset_frames"]) for row in csv.DictReader(file)}
    estimates = DataSources(shared_data / "egtea", DataOptions()).offset_estimates
    assert estimates
    for path, estimate in estimates.items():
        assert estimate.correction_s * 24 == pytest.approx(expected[path.stem], abs=2)


def test_evaluation_report_states_applied_offset(study):
    spec = ModelSpec(name="a", recipe="starter", encoder="none", labels=("Cut", "Mix"), geometry=GEOMETRY)
    dataset, _ = load_and_validate_dataset(write_manifest(study), DataOptions())
    assert "+0.60 s is applied" in select_examples(dataset, spec).notes[0]
