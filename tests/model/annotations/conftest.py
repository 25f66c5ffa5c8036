import shutil

import pytest

from mcn.model.annotations.manifest import read_annotations
from mcn.model.annotations.problems import Problems
from mcn.model.data_options import DataOptions
from tests.support.media import write_video
from tests.support.spreadsheets import encode_csv


@pytest.fixture(scope="session")
def ten_second_video(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("annotations") / "a.mp4", 100, 10, (32, 24))


@pytest.fixture
def add_videos(ten_second_video, tmp_path):
    """Copies a video of 10 s at 10 fps to each of the names, and returns the first path."""

    def add_videos(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ten_second_video, tmp_path / name)
        return tmp_path / names[0]

    return add_videos


@pytest.fixture
def problems():
    return Problems()


@pytest.fixture
def read_ranges(tmp_path, problems):
    """Reads rows, bytes or a file, and returns each annotation's file name, action, start, end and wearer."""

    def read_ranges(source, **options):
        if isinstance(source, list | bytes):
            content, source = source, tmp_path / "table.txt"
            source.write_bytes(content if isinstance(content, bytes) else encode_csv(content, "\t"))
        annotations = read_annotations(source, DataOptions(**options), problems)
        problems.raise_errors()
        return [
            (a.path.name, a.action, round(a.start_s, 3), round(a.end_s, 3), *filter(None, [a.wearer]))
            for a in annotations
        ]

    return read_ranges
