import hashlib
import os
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import torch

from mcn.model.errors import MCNError, ModelError
from mcn.model.network.encoders.i3d import I3dEncoder, I3dFifthBlock
from mcn.training.recipes.i3d import load_kinetics

UNITS = {  # output channels, input channels and kernel size, from the published model definition
    "Conv3d_1a_7x7": (64, 3, 7),
    "Conv3d_2b_1x1": (64, 64, 1),
    "Conv3d_2c_3x3": (192, 64, 3),
    "Mixed_3b.b2b": (32, 16, 3),
    "Mixed_3c.b0": (128, 256, 1),
    "Mixed_4b.b1a": (96, 480, 1),
    "Mixed_4f.b3b": (128, 528, 1),
    "Mixed_5b.b1b": (320, 160, 3),
    "Mixed_5c.b0": (384, 832, 1),
}


def i3d(shrink=16):
    encoder = I3dEncoder(shrink)
    return encoder, I3dFifthBlock(encoder)


def build_published_weights():
    encoder, block = i3d()
    weights = encoder.state_dict() | block.state_dict()
    weights = {key: torch.rand(value.shape) for key, value in weights.items() if "num_batches" not in key}
    return weights | {
        "logits.conv3d.weight": torch.rand(400, 64, 1, 1, 1),
        "logits.conv3d.bias": torch.rand(400),
    }


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Serves `tmp_path` on the loopback interface, in place of the real host."""
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(
        "mcn.training.recipes.i3d.KINETICS_URL", f"http://127.0.0.1:{server.server_port}/rgb.pt"
    )
    monkeypatch.setenv("MCN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield
    server.shutdown()
    server.server_close()


def test_i3d_layers_match_published_names_and_sizes():
    with torch.device("meta"):
        encoder, block = i3d(shrink=1)
    weights = encoder.state_dict() | block.state_dict()
    assert len([key for key in weights if key.endswith(".conv3d.weight")]) == 57
    for unit, (outputs, inputs, size) in UNITS.items():
        assert weights[f"{unit}.conv3d.weight"].shape == (outputs, inputs, size, size, size)
        assert weights[f"{unit}.bn.running_var"].shape == (outputs,)


def test_weights_are_downloaded_once_and_loaded(host, tmp_path, monkeypatch):
    published = build_published_weights()
    torch.save(published, tmp_path / "rgb.pt", _use_new_zipfile_serialization=False)  # the format of its time
    digest = hashlib.sha256((tmp_path / "rgb.pt").read_bytes()).hexdigest()
    monkeypatch.setattr("mcn.training.recipes.i3d.KINETICS_SHA256", digest)
    load_kinetics(*i3d(), None)
    (tmp_path / "rgb.pt").unlink()
    encoder, block = i3d()
    load_kinetics(encoder, block, None)
    loaded = encoder.state_dict() | block.state_dict()
    assert all(torch.equal(loaded[key], value) for key, value in published.items() if "logits" not in key)


def test_failed_or_corrupt_download_is_not_cached(host, tmp_path):
    with pytest.raises(MCNError, match=r"404.*--set weights=FILE.*--from-scratch"):
        load_kinetics(*i3d(), None)
    torch.save(build_published_weights(), tmp_path / "rgb.pt")
    with pytest.raises(MCNError, match="SHA-256"):
        load_kinetics(*i3d(), None)
    assert not list(tmp_path.glob("cache/*"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"Mixed_5c.b0.bn.bias": None}, r"1 missing \(such as Mixed_5c.b0.bn.bias"),
        ({"Mixed_6a.b0.bn.bias": torch.zeros(1)}, "1 unknown"),
        ({"Conv3d_1a_7x7.conv3d.weight": torch.zeros(4, 2, 7, 7, 7)}, "1 of another shape"),
        ({"epoch": 3}, "does not hold a state dict"),
    ],
)
def test_mismatched_keys_raise_error(tmp_path, change, cause):
    torch.save(
        {key: value for key, value in (build_published_weights() | change).items() if value is not None},
        tmp_path / "own.pt",
    )
    with pytest.raises(ModelError, match=cause):
        load_kinetics(*i3d(), tmp_path / "own.pt")


def test_pickled_code_is_not_run(tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": CreatesDirectory()}, tmp_path / "own.pt")
    with pytest.raises(ModelError, match="not a PyTorch file of plain weights"):
        load_kinetics(*i3d(), tmp_path / "own.pt")
    assert not (tmp_path / "ran").exists()
