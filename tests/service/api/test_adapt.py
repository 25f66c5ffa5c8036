import json

import pytest

import mcn
from mcn.model.adaptation.workflow import load_examples
from mcn.model.data_options import DataOptions
from mcn.model.modelfile import read_model, write_model
from mcn.service.api.adapt import MAX_BODY_MB, MAX_JSON_VALUES
from tests.support.http_client import HTTP, NDJSON, connect, get, parse_lines, parse_problem, post_predict
from tests.support.server import start_server, wait_until
from tests.support.tiny_model import write_tiny_model
from tests.support.tiny_siglip import write_tiny_siglip

KEY = {"Authorization": "Bearer key"}
EXAMPLES = [{"label": "=stop", "start": 0.5, "end": 1.5}, {"label": "sky <é>", "start": 4, "end": 5}]


def read_windows(server, video, **params):
    _, *chunks, _ = parse_lines(post_predict(server, video, NDJSON | KEY, embeddings=True, **params))
    return [
        {key: chunk.get(key) for key in ("start", "end", "embedding", "prompt_embedding")} for chunk in chunks
    ]


def post_adapt(server, body, path="", headers=None, **params):
    return HTTP.post(f"{server.url}/adapt{path}", content=json.dumps(body), params=params, headers=headers)


@pytest.fixture(scope="module")
def body(server, clips):
    return {
        "examples": EXAMPLES,
        "windows": read_windows(server, clips["changing"]),
        "video": {"name": "a.mp4"},
    }


def test_adapt_labels_the_rest_as_the_downloaded_model_does(server, clips, body, tmp_path):
    before = get(server, "/model").json()
    result = post_adapt(server, body).json()
    borders = [(each["start"], each["label"]) for each in result["segments"]]
    assert borders == [(s, "=stop") for s in (0, 0.5, 1.5)] + [(s, "sky <é>") for s in (3, 4, 5)]

    (tmp_path / "new.onnx").write_bytes(post_adapt(server, body, "/model").content)
    prediction = mcn.load_model(tmp_path / "new.onnx").predict(clips["changing"])
    assert [(each.start, each.label) for each in prediction.segments] == [(0, "=stop"), (3, "sky <é>")]
    probabilities = [chunk.actions[0].probability for chunk in prediction.chunks]
    assert probabilities == pytest.approx(list(map(max, result["probabilities"])), abs=0.01)
    assert get(server, "/model").json() == before
    assert before["adaptable"]
    assert "embedding" not in parse_lines(post_predict(server, clips["red"], NDJSON))[1]


@pytest.mark.parametrize(
    ("file_format", "name", "starts_s"),
    [
        ("manifest", "a.csv", [0.5, 4]),
        ("csv", "a.csv", [0, 0.5, 1.5, 3, 4, 5]),
        ("eaf", "a.eaf", [0, 0.5, 1.5, 3, 4, 5]),
        ("boris", "a.boris", [0, 0.5, 1.5, 3, 4, 5]),
    ],
)
def test_adapt_annotations_read_back_as_data(server, clips, body, tmp_path, file_format, name, starts_s):
    (tmp_path / "a.mp4").write_bytes(clips["changing"])
    (tmp_path / name).write_bytes(post_adapt(server, body, "/annotations", format=file_format).content)
    examples = load_examples(
        [tmp_path / name], DataOptions(video=tmp_path / "a.mp4" if file_format == "csv" else None)
    )
    expected = [(start_s, "=stop" if start_s < 3 else "sky <é>") for start_s in starts_s]
    assert [(each.start_s, each.action) for each in examples] == expected


@pytest.mark.parametrize(
    ("fields", "code", "detail"),
    [
        ({"examples": []}, "no_examples", "at least one label"),
        ({"examples": [{"label": "a", "start": 7, "end": 8}]}, "invalid_option", "overlaps none"),
        ({"examples": [{"label": "a", "start": 2, "end": 1}]}, "invalid_option", "`examples.0`: `end` (1)"),
        ({"examples": [{"label": "a", "start": 0, "end": float("nan")}]}, "invalid_option", "examples.0.end"),
        ({"labels": ["a\0"]}, "invalid_option", "control characters"),
        ({"labels": [str(n) for n in range(200)]}, "invalid_option", "over 200 labels"),
        ({"window": []}, "invalid_option", "`window`"),
        ({"windows": [{"start": 0, "end": 6, "embedding": ""}] * 2}, "invalid_option", "must not overlap"),
        ({"windows": [{"start": 0, "end": 6, "embedding": "é"}]}, "invalid_embedding", "malformed"),
        ({"windows": [{"start": 0, "end": 6, "embedding": "00000000:AAAA"}]}, "model_mismatch", "'00000000'"),
    ],
)
def test_adapt_invalid_body_names_the_cause(server, body, fields, code, detail):
    response = post_adapt(server, body | fields)
    assert parse_problem(response) == (422, code)
    assert detail in response.json()["detail"]


def test_adapt_model_needs_an_example_of_every_label(server, body):
    assert post_adapt(server, body | {"labels": ["typed"]}).json()["needs_prompts"]
    response = post_adapt(server, body | {"labels": ["typed"]}, "/model")
    assert parse_problem(response) == (422, "label_without_examples")


def test_adapt_limits_and_foreign_origin_are_refused(server, body):
    assert parse_problem(post_adapt(server, [0] * (MAX_JSON_VALUES + 1))) == (413, "upload_too_large")
    assert parse_problem(post_adapt(server, body, headers={"Origin": "http://example.org"}))[0] == 403
    with connect(server) as connection:
        headers = (
            f"POST /adapt HTTP/1.1\r\nHost: localhost\r\nContent-Length: {MAX_BODY_MB + 1}000000\r\n\r\n"
        )
        connection.sendall(headers.encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.fixture(scope="module")
def keyed_server(tmp_path_factory):
    """A server with an API key, prompts, and a model file that the last test replaces."""
    directory = tmp_path_factory.mktemp("served")
    path = write_tiny_model(directory / "model.onnx")
    env = {"MCN_API_KEY": "key", "MCN_ENCODER_DIR": str(write_tiny_siglip(directory))}
    with start_server(path, env) as running:
        running.model_path = path
        yield running


def test_adapt_typed_label_needs_no_example(keyed_server, clips):
    wait_until(lambda: post_predict(keyed_server, clips["red"], KEY, prompts="red").status_code == 200)
    windows = read_windows(keyed_server, clips["changing"], prompt_embeddings=True)
    body = {"labels": ["blue"], "examples": EXAMPLES[:1], "windows": windows}
    segments = post_adapt(keyed_server, body, headers=KEY).json()["segments"]
    assert [(each["start"], each["label"]) for each in segments[-2:]] == [(1.5, "=stop"), (3, "blue")]
    assert post_adapt(keyed_server, body).status_code == 401


def test_adapt_follows_the_served_file(keyed_server, clips):
    server, file = keyed_server, read_model(keyed_server.model_path)
    body = {
        "examples": [{"label": "stop", "start": 0, "end": 1, "windows": read_windows(server, clips["red"])}]
    }
    file.path.write_bytes(b"damaged")  # The server keeps its last model.
    assert post_adapt(server, body, "/model", KEY).status_code == 200

    del file.model.graph.output[-1]
    write_model(file.path, file.model)
    wait_until(lambda: not get(server, "/model", headers=KEY).json()["adaptable"])
    for response in (post_adapt(server, body, "", KEY), post_predict(server, b"", KEY, embeddings=True)):
        assert parse_problem(response) == (422, "adaptation_not_supported")
