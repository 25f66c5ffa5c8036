import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from mcn.model.dataset.examples import Dataset, ImageExample, VideoExample
from mcn.model.errors import InputError
from mcn.model.spec import Geometry
from mcn.training.data.cache import directory as cache
from mcn.training.data.cache.frames import cache_frames
from mcn.training.data.clips import RandomClips, get_window_starts, read_window
from mcn.training.data.sampling import BatchSampler
from mcn.training.recipes.paper import PaperSettings
from mcn.training.recipes.recipe import TrainingJob
from tests.support.media import write_video

GEOMETRY = Geometry(width=64, height=48, positions=tuple(range(24)))


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MCN_CACHE", str(tmp_path / "cache"))


def get_color(time_s):
    return (round(time_s * 700) % 200, 120, 30)


def write_examples(path, count):
    write_video(path, frames=24 * count, color=get_color)
    return [VideoExample(path, "a", None, "train", start_s, start_s + 1) for start_s in range(count)]


def get_cache_size():
    return sum(path.stat().st_size for path in cache.get_directory().iterdir())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("steady.mp4", {"frames": 150, "fps": 30}),
        ("turned.mp4", {"frames": 50, "fps": 10, "rotation": 90}),
        ("uneven.mkv", {"times_s": np.cumsum(np.random.default_rng(0).uniform(0.01, 0.1, 100)).tolist()}),
    ],
)
def test_cached_window_matches_decoded_window(name, options, tmp_path):
    path, rng = write_video(tmp_path / name, color=get_color, **options), np.random.default_rng(1)
    videos = [
        VideoExample(path, "a", None, "train", *np.sort(rng.uniform(0, 4.9, 2)).tolist()) for _ in range(4)
    ]
    videos.append(VideoExample(path, "a", None, "train", 0, 5))
    stored = cache_frames(videos, GEOMETRY, 1)
    for video, frames in zip(videos, stored.values(), strict=True):
        starts_s = get_window_starts(video)
        for start_s in [*starts_s, *rng.uniform(starts_s[0], starts_s[-1], 3)]:
            decoded = read_window(video, GEOMETRY, start_s)
            cached = read_window(replace(video, path=tmp_path / "gone.mp4"), GEOMETRY, start_s, frames)
            np.testing.assert_array_equal(cached.times_s, decoded.times_s)
            np.testing.assert_array_equal(cached.slot_times_s, decoded.slot_times_s)
            assert np.abs(cached.frames.astype(int) - decoded.frames).mean((1, 2, 3)).max() < 1.5


def test_cache_paths_follow_example_indices(tmp_path):
    examples = [
        ImageExample(write_video(tmp_path / "b.mp4"), "a", None, "train"),
        *write_examples(tmp_path / "a.mp4", 3),
    ]
    clips = RandomClips(examples, GEOMETRY, ("a",), crop_px=32, flip=True)
    decoded = [clips(0, number).frames for number in range(4)]
    clips = replace(clips, cache_paths=cache_frames(examples, GEOMETRY, 1))
    (tmp_path / "a.mp4").unlink()
    for number, frames in enumerate(decoded):
        assert np.abs(clips(0, number).frames.astype(int) - frames).mean() < 1.5


def test_cache_key_depends_on_content_and_size(tmp_path):
    [video] = write_examples(tmp_path / "a.mp4", 1)
    first = cache_frames([video], GEOMETRY, 1)[0]
    written = first.stat().st_ino
    assert cache_frames([replace(video, path=shutil.copy(video.path, tmp_path / "b.mp4"))], GEOMETRY, 1) == {
        0: first
    }
    assert first.stat().st_ino == written
    assert cache_frames([video], GEOMETRY.model_copy(update={"width": 32}), 1) != {0: first}
    write_video(video.path)
    assert cache_frames([video], GEOMETRY, 1) != {0: first}


def test_cache_limit_evicts_old_entries_and_falls_back_to_decoding(tmp_path, caplog):
    older = cache_frames(write_examples(tmp_path / "old.mp4", 5), GEOMETRY, 1)
    limit = get_cache_size()
    videos = write_examples(tmp_path / "new.mp4", 30)
    stored = cache_frames(videos, GEOMETRY, limit / 1e9)
    assert 0 < get_cache_size() <= limit
    assert not any(path.exists() for path in older.values())
    assert "are decoded at every epoch" in caplog.text
    assert not stored[29].exists()
    assert read_window(videos[-1], GEOMETRY, 29, stored[29]).start_s == pytest.approx(29)


def test_corrupt_video_is_named_on_read(tmp_path):
    (tmp_path / "broken.mp4").write_bytes(b"not a video")
    broken = VideoExample(tmp_path / "broken.mp4", None, None, "train", 0, 1)
    beyond = replace(write_examples(tmp_path / "short.mp4", 1)[0], start_s=7, end_s=8)
    for video, stored in zip(
        [broken, beyond], cache_frames([broken, beyond], GEOMETRY, 1).values(), strict=True
    ):
        with pytest.raises(InputError, match=video.path.name):
            read_window(video, GEOMETRY, video.start_s, stored)


def test_frames_are_cached_only_for_full_gpu_runs(tmp_path):
    videos = write_examples(tmp_path / "a.mp4", 2)
    settings, dataset = PaperSettings(width=64, height=48, crop=32), Dataset(tuple(videos), ("a",))
    for job in (
        TrainingJob(dataset, 0, torch.device("cpu")),
        TrainingJob(dataset, 0, torch.device("cuda"), max_steps=1),
    ):
        settings.build_cached_clip_source(videos, dataset.labels, job)
        assert not cache.get_directory().exists()
    clips = settings.build_cached_clip_source(
        videos, dataset.labels, TrainingJob(dataset, 0, torch.device("cuda"))
    )
    (tmp_path / "a.mp4").unlink()
    [batch] = BatchSampler(clips, 0, 2).read(range(1), workers=1)
    assert batch.frames.shape == (2, 24, 32, 32, 3)
