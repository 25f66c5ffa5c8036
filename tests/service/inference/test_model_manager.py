import asyncio
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import pytest

from mcn.model.errors import ModelError
from mcn.model.runtime import open_runtime
from mcn.model.spec import FORMAT_VERSION, Provenance
from mcn.model.storage.files import compute_digest
from mcn.service.inference.model_manager import ModelManager
from mcn.service.settings import ServerSettings
from tests.support.http_client import NDJSON, get, get_metric, get_top_label, parse_lines, post_predict
from tests.support.server import run_in_event_loop, start_server, wait_until
from tests.support.tiny_model import write_tiny_model

SWAPS = int(os.environ.get("SWAPS", 3))


def write_generation(path, number, **fields):
    labels = [f"{color} {number}" for color in ("red", "green", "blue")]
    return write_tiny_model(path, labels, number, name=str(number), **fields)


def test_reload_under_load_fails_no_request_and_mixes_no_models(tmp_path, clips):
    path = write_generation(tmp_path / "model.onnx", 0)
    stop = threading.Event()

    def run_client():
        names = []
        while not stop.is_set():
            start, *chunks, end = parse_lines(post_predict(server, clips["changing"], NDJSON, heatmap="none"))
            name = start["model"]["name"]
            assert end["complete"]
            assert [chunk["label"] for chunk in chunks] == [f"red {name}"] * 3 + [f"blue {name}"] * 3
            names.append(name)
        return names

    with start_server(path) as server, ThreadPoolExecutor() as pool:
        clients = [pool.submit(run_client) for _ in range(3)]
        try:
            for number in range(1, SWAPS + 1):
                if number % 2:
                    write_generation(tmp_path / "next.onnx", number).replace(path)
                else:
                    write_generation(path, number)
                served = f"outcome=ok model={compute_digest(path)[:8]}"
                wait_until(lambda served=served: served in server.log())
        finally:
            stop.set()
        names = [name for each in clients for name in each.result()]
        print(f"{len(names)} requests, answered by {len(set(names))} models")
        assert set(names) >= {str(number) for number in range(1, SWAPS + 1)}


def test_invalid_file_keeps_last_good_model_across_restart(tmp_path, clips):
    path = write_generation(tmp_path / "model.onnx", 0)
    valid = write_generation(tmp_path / "next.onnx", 1).read_bytes()
    too_new = write_generation(tmp_path / "new.onnx", 2, format_version=FORMAT_VERSION + 1).read_bytes()
    with start_server(path) as server:
        for content, cause in [
            (too_new, "Upgrade mcn"),
            (b"", "not an MCN model"),
            (valid[:5000], "truncated"),
        ]:
            path.write_bytes(content)
            wait_until(lambda cause=cause: cause in (get(server, "/model").json()["warning"] or ""))
            assert cause in server.log()
            assert get_top_label(post_predict(server, clips["red"])) == "red 0"
        assert get_metric(server, "mcn_model_loads_total", outcome="refused") >= 3

    with start_server(path) as server:
        assert "Serving the last model that worked" in server.log()
        assert get(server, "/model").json()["source"] == "last_good"
        assert get_top_label(post_predict(server, clips["red"])) == "red 0"
        path.write_bytes(valid)
        wait_until(lambda: get(server, "/model").json()["source"] == "file")
        assert get_top_label(post_predict(server, clips["red"])) == "red 1"


def create_manager(tiny_model, model, **settings):
    """Create a manager that loads `tiny_model` in place of the pretrained models."""

    def load_test_model(path, *args, **kwargs):
        return open_runtime(path if isinstance(path, Path) else tiny_model, *args, **kwargs)

    return ModelManager(ServerSettings(str(model), device="cpu", **settings), load_test_model)


def test_pretrained_name_is_passed_to_loader(tiny_model):
    loader = Mock(return_value=open_runtime(tiny_model, "cpu"))
    assert ModelManager(ServerSettings("starter"), loader).current[1:] == ("starter", None)
    assert loader.call_args.args[0] == "starter"


@run_in_event_loop
async def test_starter_is_served_until_model_file_exists(tmp_path, tiny_model):
    path = tmp_path / "model.onnx"
    manager = create_manager(tiny_model, path, starter_until_model=True)
    assert (manager.current.source, manager.current.warning) == ("starter", None)
    watcher = asyncio.create_task(manager.watch_file())
    write_tiny_model(path, provenance=Provenance(trial=True))
    await asyncio.to_thread(wait_until, lambda: "is a trial" in (manager.current.warning or ""))
    assert manager.current.source == "starter"
    write_generation(path, 7)
    await asyncio.to_thread(wait_until, lambda: manager.current.source == "file")
    watcher.cancel()
    assert manager.current.runtime.spec.name == "7"


@contextmanager
def deny_access(directory):
    """Make `directory` unsearchable. Root ignores permissions, so it temporarily becomes another user."""
    user_id = os.geteuid()
    directory.chmod(0)
    os.seteuid(user_id or 65534)
    try:
        yield
    finally:
        os.seteuid(user_id)
        directory.chmod(0o750)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
@run_in_event_loop
async def test_unreadable_model_directory_is_reported_and_retried(tmp_path, tiny_model):
    path = write_generation(tmp_path / "model.onnx", 7)
    starter = open_runtime(tiny_model, "cpu")

    def load_test_model(model, *args, **kwargs):
        return open_runtime(model, *args, **kwargs) if model == path else starter

    with deny_access(tmp_path):
        with pytest.raises(ModelError, match="Permission denied"):
            ModelManager(ServerSettings(str(path)), load_test_model)
        manager = ModelManager(ServerSettings(str(path), starter_until_model=True), load_test_model)
    assert manager.current.source == "starter"
    assert "Permission denied" in manager.current.warning
    watcher = asyncio.create_task(manager.watch_file())
    await asyncio.to_thread(wait_until, lambda: manager.current.source == "file")
    watcher.cancel()
