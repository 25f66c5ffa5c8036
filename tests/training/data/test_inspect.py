import cv2
import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from mcn.model.data_options import DataOptions
from mcn.model.dataset.loading import DataSources
from mcn.training.cli import inspect
from tests.support import trackers
from tests.support.media import find_mark

app = typer.Typer()
app.command()(inspect)


def run(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def test_contact_sheet_draws_gaze_on_mark(tmp_path):
    trackers.write_recording(trackers.pupil_core, tmp_path / "walk")
    trackers.write_lines(tmp_path / "table.csv", ["File,Task", "walk,[bold]Look"])
    result = run(
        tmp_path / "table.csv",
        "--column",
        "path=File",
        "--column",
        "action=Task",
        "--out",
        tmp_path / "sheet.png",
    )
    assert result.exit_code == 0
    assert "[bold]Look" in result.output
    for tile in np.hsplit(cv2.imread(str(tmp_path / "sheet.png"))[:240], 6):
        image = tile[:, :320]
        rows, columns = np.nonzero((image[..., 2] > 200) & (image[..., 0] < 60))
        assert (columns.mean() / 320, rows.mean() / 240) == pytest.approx(find_mark(image), abs=0.02)


def test_inspect_prints_all_problems_and_fails_on_errors(media_directory, tmp_path):
    (media_directory / "broken.png").write_bytes((media_directory / "a.png").read_bytes()[:40])
    rows = ["path,start,end,action", "a.mp4,2,1,Cut", "a.mp4,0,2,Cut", "a.mp4,1,3,CUT", "broken.png,,,Cut"]
    result = run(
        trackers.write_lines(media_directory / "manifest.csv", rows), "--out", tmp_path / "sheet.jpg"
    )
    assert result.exit_code == 1
    for expected in ("row 2", "overlaps", "only in case", "broken.png"):
        assert expected in result.output
    assert (tmp_path / "sheet.jpg").exists()


def test_contact_sheet_never_replaces_input_image(media_directory):
    before = (media_directory / "a.png").read_bytes()
    result = run(
        trackers.write_lines(media_directory / "manifest.csv", ["path,action", "a.png,Cut"]),
        "--out",
        media_directory / "a.png",
    )
    assert result.exit_code == 2
    assert (media_directory / "a.png").read_bytes() == before


def test_contact_sheet_draws_non_latin_labels(media_directory, tmp_path):
    def draw_caption(label):
        run(
            trackers.write_lines(media_directory / "manifest.csv", ["path,action", f"a.png,{label}"]),
            "--out",
            tmp_path / "a.png",
        )
        return cv2.imread(str(tmp_path / "a.png"))[240:].tobytes()

    labels = ["??", "자르", "기다", "कम", "पल"]  # Missing glyphs would make a script's two labels equal.
    assert len(set(map(draw_caption, labels))) == len(labels)


def test_written_manifest_reads_back_as_the_same_examples(media_directory, tmp_path):
    trackers.write_recording(trackers.tobii_3, tmp_path / "walk")
    rows = [
        "File;From (ms);To (ms);action;gaze_x;gaze_y",
        "walk;250;1500;=Café;;",
        f"{media_directory}/a.png;;;Cut;0,25;0,75",
    ]
    table, output = trackers.write_lines(tmp_path / "table.csv", rows), tmp_path / "out" / "manifest.csv"
    trackers.write_lines(output, ["edited by hand"])
    columns = ["--column", "path=File", "--column", "start=From (ms)", "--column", "end=To (ms)"]
    assert run(table, *columns, "--out", tmp_path / "a.jpg", "--write-manifest", output).exit_code == 0
    assert output.with_stem("manifest.previous-1").read_text() == "edited by hand\n"
    assert "../walk/scenevideo.mp4,0.250000,1.500000,'=Café,../walk/gazedata.gz" in output.read_text("utf-8")
    video, image = DataSources(output, DataOptions()).examples
    assert (video.action, video.start_s, video.end_s, video.gaze.valid.any()) == ("=Café", 0.25, 1.5, True)
    assert (image.action, image.gaze) == ("Cut", (0.25, 0.75))
    assert run(output, "--out", tmp_path / "a.jpg", "--write-manifest", output).exit_code == 2


def test_equal_problems_are_printed_in_one_line(media_directory, tmp_path):
    rows = ["path,action", "a.png,Cut", *(f"missing/{number}.mp4,Cut" for number in range(1000))]
    output = run(
        trackers.write_lines(media_directory / "manifest.csv", rows), "--out", tmp_path / "a.jpg"
    ).output
    assert output.count("does not exist") == 1
    assert "999 more like this: rows 4, 5" in output
