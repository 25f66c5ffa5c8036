import json

import numpy as np
import pytest

from mcn.model.annotations.manifest import format_manifest, read_annotations
from mcn.model.data_options import DataOptions
from mcn.model.errors import InputError
from tests.support import trackers
from tests.support.spreadsheets import CSV_VARIANTS

NEON_VIDEO = "Neon Scene Camera v1 ps{}.mp4"
FRAMES_S = np.arange(100) / 10


def build_events(*events):
    rows = [["r1", int(trackers.to_nanoseconds(time_s)), name, "cloud"] for time_s, name in events]
    return [["recording id", "timestamp [ns]", "name", "type"], *rows]


@pytest.fixture
def neon_recording(add_videos, tmp_path):
    """Two parts, 12 s apart. The device started 1.5 s before the first frame."""
    for part, delay_s in ((1, 0), (2, 12)):
        add_videos(NEON_VIDEO.format(part))
        trackers.neon(tmp_path, FRAMES_S, part, delay_s)
    (tmp_path / "info.json").write_text(json.dumps({"start_time": int(trackers.to_nanoseconds(-1.5))}))


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_event_pairs_become_ranges_on_video_clock(variant, read_ranges, add_videos, tmp_path, problems):
    add_videos("scene.mp4")
    trackers.pupil_cloud(tmp_path, FRAMES_S)
    events = [
        (-1.5, "recording.begin"),
        (1, "Cut.begin"),
        (3, "Cut.begin"),
        (3, "Cut.end"),
        (4, "Cut.end"),
        (5, "sneeze"),
    ]
    events += [(6, "start stir pot"), (7.5, "stop stir\N{NO-BREAK SPACE}pot"), (10, "recording.end")]
    assert read_ranges(CSV_VARIANTS[variant](build_events(*events))) == [
        ("scene.mp4", "Cut", 1, 3),
        ("scene.mp4", "Cut", 3, 4),
        ("scene.mp4", "stir pot", 6, 7.5),
    ]
    assert [warning for warning in problems.warnings if "pair" in warning] == [problems.warnings[-1]]
    assert "'sneeze'" in problems.warnings[-1]


def test_events_span_native_recording_parts(read_ranges, neon_recording):
    expected = [(NEON_VIDEO.format(1), "Cut", 9, 10), (NEON_VIDEO.format(2), "Cut", 0, 2)]
    assert read_ranges(build_events((9, "Cut_start"), (14, "Cut_end"))) == expected


def test_events_without_pairs_raise_error(read_ranges):
    with pytest.raises(InputError, match=r"'cut\.begin'"):
        read_ranges(build_events((0, "recording.begin"), (1, "Cut"), (2, "recording.end")))


@pytest.mark.parametrize(
    ("path", "clock", "expected_start_s"),
    [(".", "", 2), (".", "recording", 2), (".", "Video", 3.5), (NEON_VIDEO.format(1), "", 3.5)],
)
def test_neon_directory_defaults_to_player_clock(
    path, clock, expected_start_s, read_ranges, neon_recording, problems
):
    rows = [["path", "start", "end", "action", "clock"], [path, 3.5, 5.5, "Cut", clock]]
    assert read_ranges(rows) == [(NEON_VIDEO.format(1), "Cut", expected_start_s, expected_start_s + 2)]
    assert any("first frame at 1.50 s" in note for note in problems.notes) == ((path, clock) == (".", ""))
    assert not problems.warnings


@pytest.mark.parametrize(
    "rows",
    [
        [["start", "end", "action", "probability"], [3.5, 5.5, "Cut", 0.9]],
        [["Begin Time - ss.msec", "End Time - ss.msec", "actions"], [3.5, 5.5, "Cut"]],
        [["Behavior", "Behavior type", "Start (s)", "Stop (s)"], ["Cut", "STATE", 3.5, 5.5]],
    ],
    ids=["prediction", "elan", "boris"],
)
def test_video_based_tables_keep_video_clock(rows, read_ranges, neon_recording, tmp_path):
    assert read_ranges(rows, video=tmp_path) == [(NEON_VIDEO.format(1), "Cut", 3.5, 5.5)]


def test_written_neon_manifest_is_not_shifted_again(read_ranges, neon_recording, tmp_path, problems):
    expected = read_ranges([["path", "start", "end", "action"], [".", 10.5, 15.5, "Cut"]])
    annotations = read_annotations(tmp_path / "table.txt", DataOptions(), problems)
    assert expected == [(NEON_VIDEO.format(1), "Cut", 9, 10), (NEON_VIDEO.format(2), "Cut", 0, 2)]
    assert read_ranges(format_manifest(annotations, tmp_path)) == expected


def test_neon_directory_without_start_time_uses_video_clock(read_ranges, neon_recording, tmp_path, problems):
    (tmp_path / "info.json").unlink()
    assert read_ranges([["path", "start", "end", "action"], [".", 3.5, 5.5, "Cut"]])[0][2:] == (3.5, 5.5)
    assert "no info.json" in problems.warnings[0]
