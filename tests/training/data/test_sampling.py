import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mcn.model.dataset.examples import ImageExample, VideoExample
from mcn.model.errors import InputError
from mcn.model.spec import Geometry
from mcn.training.data.clips import Clip, RandomClips, crop_clip, flip_clip
from mcn.training.data.sampling import BatchSampler, draw_sample
from tests.support.media import draw_mark, find_mark

GEOMETRY = Geometry(width=80, height=64, positions=tuple(range(24)))


def test_draw_sample_visits_each_example_once_per_epoch():
    first, second = np.reshape([draw_sample(20, 7, index)[0] for index in range(40)], (2, 20)).tolist()
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second


def test_batch_sampler_splits_batch_across_processes():
    parts = [
        next(BatchSampler(lambda seed, index: index, 0, 4, rank, 2).read(range(3, 4))) for rank in (0, 1)
    ]
    assert [part.tolist() for part in parts] == [[12, 14], [13, 15]]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(0, 39), st.integers(0, 29), st.integers(0, 16), st.integers(0, 6), st.booleans())
def test_crop_and_flip_keep_gaze_on_its_pixel(x, y, left, top, flip):
    frames = np.zeros((24, 30, 40, 3), np.uint8)
    frames[:, y, x] = 255
    gaze = np.full((24, 2), ((x + 0.5) / 40, (y + 0.5) / 30), np.float32)
    clip = crop_clip(Clip(frames, gaze, np.ones(24, np.float32), 0), left, top, 24, 24)
    clip = flip_clip(clip) if flip else clip
    assert clip.gaze_mask[0] == clip.frames.any()
    expected = find_mark(clip.frames[0]) if clip.frames.any() else (0, 0)
    assert clip.gaze[0] == pytest.approx(expected, abs=1e-5)


def test_random_clips_from_image_keep_gaze_on_mark(tmp_path):
    cv2.imwrite(tmp_path / "still.png", draw_mark((0.42, 0.55)))
    image = ImageExample(tmp_path / "still.png", "Look", None, "train", gaze=(0.42, 0.55))
    clips = RandomClips([image], GEOMETRY, ("Look",), crop_px=64, flip=True)
    for clip in (clips(0, index) for index in range(6)):
        assert clip.frames.shape == (24, 64, 64, 3)
        assert clip.gaze[12] == pytest.approx(find_mark(clip.frames[12]), abs=0.02)


def test_batch_sampler_worker_error_has_no_traceback(tmp_path):
    (tmp_path / "broken.mp4").write_bytes(b"not a video")
    clips = RandomClips([VideoExample(tmp_path / "broken.mp4", None, None, "train", 0, 1)], GEOMETRY, ())
    with pytest.raises(InputError, match=r"broken\.mp4") as caught:
        next(BatchSampler(clips, 0, 1).read(range(1), workers=1))
    assert "Traceback" not in str(caught.value)
