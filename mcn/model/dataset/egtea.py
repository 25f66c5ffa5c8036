"""Reads EGTEA Gaze+ as it is downloaded and unpacked."""

from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path

from mcn.model.annotations.problems import Problems
from mcn.model.annotations.resolver import iter_files
from mcn.model.data_options import Split
from mcn.model.dataset.examples import Example, VideoExample
from mcn.model.errors import InputError
from mcn.model.gaze.readers.begaze import CLIP_FRAMES, GLASSES_FPS, read_session, select_clip
from mcn.model.gaze.track import GazeTrack
from mcn.model.table_reader import decode_text
from mcn.model.video.container_validation import find_corruption_offset


def read_egtea(
    root: Path, split: int, problems: Problems, gaze_offset_s: float | None = None
) -> tuple[list[Example], tuple[str, ...]] | None:
    """Returns the clips that are present and all labels by id, or None if `root` is not EGTEA."""
    # EGTEA's file names are unique, so they are found by name wherever its archives were unpacked.
    paths = [path for path in iter_files(root.absolute()) if path.suffix in (".txt", ".mp4")]
    files = {path.name: path for path in reversed(paths)}
    if "action_idx.txt" not in files and not any(CLIP_FRAMES.search(path.stem) for path in files.values()):
        return None
    lists: dict[Split, str] = {"train": f"train_split{split}.txt", "test": f"test_split{split}.txt"}
    if absent := [name for name in ("action_idx.txt", *lists.values()) if name not in files]:
        advice = "Unpack action_annotation.zip into it"
        raise InputError(f"{root} is not a complete EGTEA directory: it has no {absent[0]}. {advice}.")
    labels = _read_labels(files["action_idx.txt"])

    @cache
    def read_session_gaze(path: Path) -> GazeTrack | None:
        try:
            return read_session(path)
        except InputError as error:
            problems.warnings.append(f"{path.stem} has no gaze: {error}")
            return None

    examples: list[Example] = []
    missing: Counter[str] = Counter()
    listed_count = 0
    for name, file in lists.items():
        for clip, action, first, last in _read_split(files[file], labels):
            listed_count += 1
            session = clip.rsplit("-", 4)[0]
            if (path := files.get(f"{clip}.mp4")) is None or not _is_complete(path):
                missing[session] += 1
                continue
            gaze_path = files.get(f"{session}.txt") or files.get(f"{session}-GazeData.txt")
            session_gaze = read_session_gaze(gaze_path) if gaze_path else None
            track = select_clip(session_gaze, first, last) if session_gaze else None
            if track and gaze_offset_s is not None:
                track = track.apply_offset(gaze_offset_s)
            track = replace(track, source=gaze_path) if track and track.valid.any() else None
            length_s = (last - first + 1) / GLASSES_FPS
            examples.append(VideoExample(path, action, session.partition("-")[0], name, 0.0, length_s, track))

    if missing:
        problems.warnings.append(
            f"{missing.total():,} of the {listed_count:,} clips of split {split} are missing or cut off, in "
            f"{len(missing)} sessions such as {min(missing)}. They belong in cropped_clips/<session>/."
        )
    if gazeless_count := sum(example.gaze is None for example in examples):
        remedy = " Unpack gaze_data.zip into the directory." if gazeless_count == len(examples) else ""
        problems.warnings.append(
            f"{gazeless_count:,} clips have no gaze, and count for actions only.{remedy}"
        )
    return examples, tuple(labels[number] for number in sorted(labels))


def _is_complete(clip: Path) -> bool:
    """Detects an interrupted download without the cost of decoding."""
    try:
        with clip.open("rb") as file:
            return bool(file.peek(1)) and find_corruption_offset(file) is None
    except OSError:
        return False


def _read_lines(path: Path) -> list[tuple[int, str]]:
    lines = enumerate(decode_text(path.read_bytes(), path.name)[0].splitlines(), 1)
    return [(number, line.strip()) for number, line in lines if line.strip()]


def _read_labels(path: Path) -> dict[int, str]:
    labels = {}
    for number, line in _read_lines(path):
        label, _, digits = line.rpartition(" ")
        if not digits.isdecimal():
            raise InputError(f"{path.name}, line {number}: expected a name and its id, not '{line}'.")
        labels[int(digits)] = label.strip()
    return labels


def _read_split(path: Path, labels: dict[int, str]) -> list[tuple[str, str, int, int]]:
    """Returns each clip's name, action, and first and last frame in its session."""
    clips = []
    for number, line in _read_lines(path):
        clip, action, *_ = [*line.split(), ""]
        frames = CLIP_FRAMES.search(clip)
        if not frames or not action.isdecimal() or int(action) not in labels:
            raise InputError(f"{path.name}, line {number}: expected a clip and an action's id, not '{line}'.")
        clips.append((clip, labels[int(action)], int(frames[1]), int(frames[2])))
    return clips
