import pytest

from mcn.model.data_options import DataOptions
from mcn.model.dataset.loading import load_and_validate_dataset


@pytest.fixture
def read(media_directory):
    """Loads a manifest, given as its bytes or its lines."""

    def read(*lines, **options):
        data = lines[0] if isinstance(lines[0], bytes) else "\n".join(lines).encode()
        (media_directory / "manifest.csv").write_bytes(data)
        return load_and_validate_dataset(media_directory / "manifest.csv", DataOptions(**options))

    return read
