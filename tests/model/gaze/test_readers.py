import shutil
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mcn.model.errors import InputError
from mcn.model.gaze import GazeTrack, read_gaze, read_plain_csv
from mcn.model.gaze.alignment import Scene
from mcn.model.gaze.readers.begaze import read_session, select_clip
from mcn.model.gaze.recording_directory import find_video_parts
from mcn.model.video import Video, read_frame_times
from tests.support import trackers
from tests.support.media import find_mark, get_mark_position, write_video
from tests.support.trackers import write_lines, write_recording

FRAMES_S = np.arange(48) / 24
BLINK, SACCADE = [23, 24, 25], [35, 36, 37]
CLEAR = [*range(21), *range(28, 48)]
MARKS_SACCADES = {trackers.plain, trackers.begaze, trackers.begaze_34, trackers.pupil_cloud, trackers.neon}
MARKS_SACCADES |= {trackers.tobii_pro_lab, trackers.begaze_raw_data}


def find_marks(video):
    with Video(video) as opened:
        frames = [(frame.time_s, find_mark(frame.to_rgb(192, 144))) for frame in opened.frames()]
    return (np.array(column) for column in zip(*frames, strict=True))


def assert_on_mark(track, video):
    times_s, marked = find_marks(video)
    xy, valid = track.sample_at(times_s)
    assert valid[CLEAR].all()
    assert not valid[BLINK].any()
    errors = {late: np.abs(xy[2:19] - marked[2 + late : 19 + late]).mean() for late in (-1, 0, 1)}
    assert min(errors, key=errors.get) == 0
    assert np.abs(xy - marked)[valid].max() < 0.022


@pytest.mark.parametrize("tracker", [*trackers.VIDEO_NAMES, trackers.tobii_pro_lab, trackers.begaze_raw_data])
def test_formats_align_gaze_with_frames(tracker, tmp_path):
    video, gaze = write_recording(tracker, tmp_path)
    track = read_gaze(gaze, video)
    assert_on_mark(track, video)
    assert np.array_equal(read_gaze(tmp_path, video).xy, track.xy, equal_nan=True)
    fixating = track.sample_at(FRAMES_S, fixations_only=True)[1]
    assert fixating[:20].all()
    assert fixating[SACCADE].tolist() == [tracker not in MARKS_SACCADES] * 3


def test_tobii_times_follow_late_video_start(tmp_path):
    video = write_video(tmp_path / "scenevideo.mp4", 48, size=(96, 72), start_s=0.25)
    assert_on_mark(read_gaze(trackers.tobii_3(tmp_path, FRAMES_S, origin_s=0.25), video), video)


def test_pupil_core_partial_export_matches_exported_video(tmp_path):
    video, gaze = write_recording(trackers.pupil_core, tmp_path, first_frame=417)
    assert_on_mark(read_gaze(gaze, video), video)
    with pytest.raises(InputError, match=r"frames 417 to 464, but other\.mp4 has 30"):
        read_gaze(gaze, write_video(tmp_path / "other.mp4", 30, size=(32, 24)))


def test_pupil_core_partial_export_matches_full_video(tmp_path):
    video = write_video(tmp_path / "world.mp4", 72, size=(32, 24))
    xy, valid = read_gaze(trackers.pupil_core(tmp_path, FRAMES_S, first_frame=24), video).sample_at(
        [0.5, 1.5]
    )
    assert valid.tolist() == [False, True]
    assert xy[1] == pytest.approx(get_mark_position(0.5), abs=0.005)


def test_pupil_cloud_dropped_frames_do_not_shift_gaze(tmp_path):
    taken_s = np.r_[FRAMES_S[:6], FRAMES_S[30:]]
    video = write_video(
        tmp_path / "scene.mp4", 24, size=(96, 72), mark=lambda t: get_mark_position(taken_s[round(t * 24)])
    )
    times_s, marked = find_marks(video)
    xy, valid = read_gaze(trackers.pupil_cloud(tmp_path, taken_s), video).sample_at(times_s)
    assert valid.all()
    assert np.abs(xy - marked).max() < 0.01


def test_pupil_cloud_pixels_scaled_with_video(tmp_path):
    video, gaze = write_recording(trackers.pupil_cloud, tmp_path, size=(96, 72))
    assert_on_mark(read_gaze(gaze, video), video)


def test_neon_prefers_200_hz_and_drops_unworn_samples(tmp_path):
    video, gaze = write_recording(trackers.neon, tmp_path)
    for suffix in (".raw", ".time"):
        shutil.copy(gaze.with_suffix(suffix), tmp_path / f"gaze_200hz{suffix}")
    np.repeat(np.uint8([0, 255]), [100, 300]).tofile(tmp_path / "worn_200hz.raw")
    assert read_gaze(tmp_path, video).sample_at([0.25, 0.75])[1].tolist() == [False, True]


def test_begaze_invalid_samples_are_lost(tmp_path):
    rows = [
        (640, 480, 0, "Fixation"),
        (0, 0, 1, "Fixation"),
        ("NaN", "NaN", 2, "Fixation"),
        (1500, 480, 3, "Fixation"),
        (640, 480, 4, "-"),
        (100, 100, 5, "Saccade"),
        (320, 240, 5, "Fixation"),
        (10, 10, 1, "Fixation"),  # the counter ran backwards
    ]
    lines = ["Time\tType\tL POR X [px]\tL POR Y [px]\tFrame\tAux1\tL Event Info"]
    lines += [f"0\tSMP\t{x}\t{y}\t{frame}\t\t{event}" for x, y, frame, event in rows] + ["0\tSMP\t64"]
    xy, valid = select_clip(read_session(write_lines(tmp_path / "g.txt", lines)), 0, 5).sample_at(
        np.arange(6) / 24
    )
    assert valid.tolist() == [True, False, False, False, False, True]
    assert xy[valid].tolist() == [[0.5, 0.5], [0.25, 0.25]]


def test_begaze_ignores_letter_case_quotes_and_padding(tmp_path):
    video, path = write_recording(trackers.begaze_34, tmp_path)
    expected = read_gaze(path, video)
    rows = (
        line.upper().replace("EVENT INFO", "EVENT\xa0INFO").split("\t")
        for line in path.read_text().splitlines()
    )
    write_lines(path, (" \t ".join(f'"{cell}"' for cell in row) for row in rows))
    np.testing.assert_array_equal(read_gaze(path, video).xy, expected.xy)


def write_begaze_rows(path, rows):
    header = [
        "## Calibration Area:\t1280\t960",
        "Time\tType\tB POR X [px]\tB POR Y [px]\tFrame\tB Event Info",
    ]
    lines = (f"0\t{marker}\t640\t480\t{frame}\t{event}" for frame, (marker, event) in enumerate(rows))
    return write_lines(path, [*header, "0\tMSG\t1\t# Message: start", *lines, "", "End of export"])


def test_begaze_markers_ignore_punctuation(tmp_path):
    rows = [("SMP", "Visual Intake"), ("SMP.", "Fixation"), ("SMP", "Fixation."), ("SMP", "Saccade.")]
    track = read_session(write_begaze_rows(tmp_path / "g.txt", rows))
    assert track.valid.tolist() == [True] * 4
    assert track.fixation.tolist() == [True, True, True, False]


@pytest.mark.parametrize("marker", ["SNP", ""])
def test_begaze_point_with_unknown_type_raises_error(marker, tmp_path):
    path = write_begaze_rows(tmp_path / "g.txt", [("SMP", "Fixation"), (marker, "Fixation")])
    with pytest.raises(InputError, match=f"line 5: .* its Type is '{marker.lower()}'"):
        read_session(path)


def test_begaze_egtea_clip_selects_session_range(tmp_path):
    video = write_video(tmp_path / "P01-R01-Salad-1-2-F090000-F090047.mp4", 48, size=(96, 72))
    assert_on_mark(read_gaze(trackers.begaze(tmp_path, FRAMES_S, "B", first_frame=90000), video), video)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["time,x,y", "60,0.5,0.5", "61,0.5,0.5"], "60.00 to 61.00 s, which does not match"),
        (["time,x,y", *(f"{frame},0.5,0.5" for frame in range(24))], "frame numbers"),
        (["time,x,y", *(f"{ms},0.5,0.5" for ms in range(0, 999, 33))], "time_ms"),
        (["time,x,y", "0,900,700"], "few or no points on the image"),
        (["time,x,y", ",0.5,0.5"], "row 2: the point has no time"),
        (["participant,time,x,y", "P1,0,0.2,0.2", "P2,0,0.8,0.8"], "'participant' has 2 values"),
        (["time,x,y", *(f"{t / 30},{x},0.5" for x in (0.2, 0.25) for t in range(30))], "several recordings"),
        (["time,x,y", *(f"{t / 30},{x},0.5" for t in range(30) for x in (0.2, 0.8))], "several recordings"),
        (["time,x,y,validity", "0,0.5,0.5,4"], "neither 1 nor 0"),
        (["time,x,y", "0,52,71"], "percentages or pixels"),
        (["world_index,norm_pos_x,norm_pos_y,diameter_3d", "0,0.5,0.5,3"], "eye cameras"),
        (["RecordingTime [ms],Point of Regard Right X [px]", "0,1"], "'Video Time'"),
        (["time,x,y"], "no gaze samples"),
        (["when,left,top", "0,0.5,0.5"], "time, x and y.*when,left,top"),
        (["timestamp [ns],gaze detected on surface", "1,true"], "surface coordinates"),
        (["tracking_timestamp_us,yaw_rads_cpf", "1,0.1"], "Project Aria"),
        (["timestamp [ns],gaze x [px],gaze y [px]", "1,2,3"], "world_timestamps.csv"),
        (['{"ts":1,"s":0,"gp":[0.5,0.5]}'], "'vts'"),
        (['{"timestamp":1,"data":{"gaze2d":[0.5'], "damaged"),
        (['{"timestamp":0.5,"data":{}}'], "only blinks"),
    ],
)
def test_invalid_gaze_error_names_cause(lines, message, tmp_path):
    scene = Scene(tmp_path / "scene.mp4", 160, 120, duration_s=1, origin_s=0)
    with pytest.raises(InputError, match=message):
        read_gaze(write_lines(tmp_path / "gaze.csv", lines), scene)


def test_pupil_cloud_trimmed_video_or_rounded_timestamps_raise_error(tmp_path):
    video, gaze = write_recording(trackers.pupil_cloud, tmp_path)
    with pytest.raises(InputError, match="has 24 frames"):
        read_gaze(gaze, write_video(tmp_path / "trimmed.mp4", 24, size=(32, 24)))
    write_lines(gaze, ["timestamp [ns],gaze x [px],gaze y [px]", *["1.68509E+18,800,600"] * 5])
    with pytest.raises(InputError, match="rounded"):
        read_gaze(gaze, video)


def test_plain_pixels_and_milliseconds():
    track = read_plain_csv(b"Time (ms),Gaze X,Gaze Y,valid\n500,160,360,1\n520,170,360,0\n", 640, 480)
    xy, valid = track.sample_at([0.5, 0.52])
    assert (xy[0].tolist(), valid.tolist()) == ([0.25, 0.75], [True, False])
    with pytest.raises(InputError, match="percentages or pixels"):
        read_plain_csv(b"time,x,y\n0,52,71\n", 640, 480)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.integers(0, 300), unique=True, max_size=20), st.integers(-20, 320))
def test_sample_at_returns_nearest_sample_within_range(ticks, query):
    track = GazeTrack.from_samples(np.divide(ticks, 100), [(tick / 300, 0.5) for tick in ticks])
    xy, valid = track.sample_at([(query + 0.25) / 100])
    nearest = min(ticks, key=lambda tick: abs(tick - query - 0.25), default=1000)
    assert valid[0] == (abs(nearest - query - 0.25) < 6)
    assert xy[0, 0] == pytest.approx(nearest / 300 if valid[0] else 0)


@pytest.mark.parametrize("name", ["late.mp4", "late.mkv", "late.ts"])
def test_packet_times_equal_decoded_times(name, tmp_path):
    video = write_video(tmp_path / name, size=(32, 24), times_s=[0, 0.03, 0.1, 0.12, 0.3, 0.35], start_s=2)
    assert Scene.from_path(video).frame_times_s == pytest.approx(read_frame_times(video))


@pytest.mark.parametrize(
    ("export", "frames"),
    [("pupil-cloud", 516), ("pupil-core", 208), ("tobii-g2", 500)],
)
def test_real_exports_cover_their_video(export, frames, shared_data, tmp_path):
    scene = Scene(tmp_path / "scene.mp4", 1088, 1080, frames / 30, 0)
    scene.frame_times_s = np.arange(frames) / 30
    xy, valid = read_gaze(shared_data / "gaze-exports" / export, scene).sample_at(scene.frame_times_s)
    assert valid.mean() > 0.85
    assert np.abs(xy[valid].mean(axis=0) - 0.5).max() < 0.15


def assert_valid_gaze_on_mark(track, video, min_valid_count):
    times_s, marked = find_marks(video)
    xy, valid = track.sample_at(times_s)
    assert valid.sum() >= min_valid_count
    assert np.abs(xy - marked)[valid].max() < 0.022


def test_plain_validity_column_marks_lost_samples():
    track = read_plain_csv(b"time,x,y,Validity\n0,0.3,0.7,0\n0.033,0.3,0.7,1\n", 640, 480)
    assert track.valid.tolist() == [False, True]


def test_begaze_counter_includes_frames_before_first_keyframe(tmp_path):
    complete = write_video(
        tmp_path / "complete.avi",
        60,
        size=(96, 72),
        codec="libx264",
        codec_options={"g": "14", "bf": "0", "sc_threshold": "0"},
    )
    with av.open(complete) as source, av.open(video := tmp_path / "1-recording.avi", "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in [packet for packet in source.demux() if packet.size][4:]:
            packet.stream, packet.dts, packet.pts = stream, packet.dts - 4, packet.dts - 4
            target.mux(packet)
    gaze = trackers.begaze(tmp_path, np.arange(4, 60) / 24)
    assert read_frame_times(video)[0] == pytest.approx(10 / 24)
    assert_valid_gaze_on_mark(read_gaze(gaze, video), video, 38)


@pytest.mark.parametrize("name", ["1-export.avi", "renamed.mp4"])
def test_begaze_exported_video_starts_at_first_counter(name, tmp_path):
    video = write_video(tmp_path / name, 48, size=(96, 72))
    assert_on_mark(read_gaze(trackers.begaze(tmp_path, FRAMES_S, "B", first_frame=20), video), video)


def test_pupil_core_dropped_frames_need_world_timestamps(tmp_path):
    captured_s = np.r_[FRAMES_S[:6], FRAMES_S[30:]]
    video = write_video(tmp_path / "world.mp4", size=(96, 72), times_s=captured_s.tolist())
    gaze = trackers.pupil_core(tmp_path, FRAMES_S)  # Its index counts the frames that were dropped.
    with pytest.raises(InputError, match=r"dropped frames.*world_timestamps\.npy"):
        read_gaze(gaze, video)
    np.save(tmp_path / "world_timestamps.npy", 329367 + captured_s)
    assert_valid_gaze_on_mark(read_gaze(gaze, video), video, 24)


def test_pupil_core_parts_are_placed_by_timestamps(tmp_path):
    for name, start_s in (("world", 100), ("world_001", 103.5)):
        write_video(tmp_path / f"{name}.mp4", 2, size=(32, 24))
        np.save(tmp_path / f"{name}_timestamps.npy", start_s + FRAMES_S[:2])
    assert [(part.video.stem, part.start_s) for part in find_video_parts(tmp_path)] == [
        ("world", 0),
        ("world_001", 3.5),
    ]


@pytest.mark.parametrize("names", ["timestamp,index", "world_timestamp,world_frame_idx"])
def test_pupil_core_older_headers(names, tmp_path):
    video, gaze = write_recording(trackers.pupil_core, tmp_path)
    gaze.write_text(gaze.read_text().replace("gaze_timestamp,world_index", names))
    assert_on_mark(read_gaze(gaze, video), video)


def test_neon_timestamps_of_unwritten_frames_are_ignored(tmp_path):
    video = write_video(tmp_path / trackers.VIDEO_NAMES[trackers.neon], 48, size=(96, 72))
    assert_on_mark(read_gaze(trackers.neon(tmp_path, np.arange(58) / 24), video), video)


def test_neon_player_export_prefers_video_without_gaze_marker(tmp_path, caplog):
    trackers.pupil_cloud(tmp_path, FRAMES_S)
    rendered = write_video(tmp_path / "world.mp4", 48, size=(96, 72))
    read_gaze(tmp_path, rendered)
    assert "gaze marker may be drawn in" in caplog.text
    clean = Path(shutil.copy(rendered, tmp_path / "scene.mp4"))
    assert [part.video for part in find_video_parts(tmp_path)] == [clean]
    (tmp_path / "world_timestamps.csv").rename(tmp_path / "scene_timestamps.csv")
    assert_on_mark(read_gaze(tmp_path, clean), clean)


@pytest.mark.parametrize("per_second", [1e3, 1e6])
def test_pro_lab_time_unit_is_inferred_from_sample_interval(per_second, tmp_path):
    video, gaze = write_recording(
        trackers.tobii_pro_lab, tmp_path, header="Recording timestamp", per_second=per_second
    )
    assert_on_mark(read_gaze(gaze, video), video)


def test_pro_lab_pixels_are_the_camera_s_for_a_resized_video(tmp_path):
    lines = ["Recording timestamp [ms]\tGaze point X\tGaze point Y", "0\t480\t810", "20\t1440\t270"]
    track = read_gaze(write_lines(tmp_path / "a.tsv", lines), Scene(tmp_path / "a.mp4", 640, 360, 1, 0))
    assert track.xy.tolist() == [[0.25, 0.75], [0.75, 0.25]]
