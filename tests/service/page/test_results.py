"""Segments, labels, downloads, error messages and the API key."""

import csv
import io
import json
import shlex
import shutil
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from playwright.sync_api import expect

from mcn.model.annotations.manifest import read_annotations
from mcn.model.annotations.problems import Problems
from mcn.model.data_options import DataOptions
from mcn.model.exporters.overlay.drawing import format_label
from tests.service.page.driver import (
    API_KEY,
    LABELS,
    download_file,
    fetch_events,
    mock_prediction,
    serialize_events,
    upload_file,
    wait_for_image,
    write_three_segment_video,
)


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_three_segment_video(tmp_path_factory.mktemp("video") / "it's a, b; $c.mp4")


@contextmanager
def serve_stalled_stream(events):
    """Yields the URL of a server that sends `events`, and stalls until the context exits."""
    is_finished = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.send_header("Content-Type", "application/x-ndjson")
            self.end_headers()
            for event in events:  # The page throttles its reads, and must still process the last event.
                self.wfile.write(serialize_events([event]).encode())
                time.sleep(0.06)  # longer than the interval of XHR progress events
            is_finished.wait(60)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            is_finished.set()


def create_probabilities(**probabilities):
    return [{"label": label, "probability": probability} for label, probability in probabilities.items()]


def test_segment_click_seeks_and_updates_actions(page, video):
    upload_file(page, video)
    wait_for_image(page)
    actions, segments = page.locator("#actions .label"), page.locator("#segments .label")
    expect(segments).to_have_text(list(LABELS[:3]))
    expect(actions).to_have_count(5)
    expect(actions.first).to_have_text(LABELS[0])
    segments.last.click()
    expect(page.locator("#frame")).to_have_text("frame 24")
    expect(actions.first).to_have_text("blue")
    page.click("#timeline")
    expect(actions.first).to_have_text("green")
    assert page.locator("main img").count() == 0
    expect(page.locator("#verbs-and-nouns:visible, #summary:visible, #prior-note:visible")).to_have_count(0)


def test_format_action_changes_only_egtea_notation(page):
    phrases = {
        "Take eating_utensil": "Take eating utensil",
        "Move Around bacon": "Move around bacon",
        "Divide/Pull Apart onion": "Divide or pull apart onion",
        "Put pot,lid": "Put pot, lid",
        "Pour oil,oil_container,pan": "Pour oil, oil container, pan",
        "Turn on faucet": "Turn on faucet",
    }
    custom_labels = [
        "pick_up",
        "Open Visual Studio",
        "Take M3_screw",
        "A/B test",
        "Pour 1,5 l",
        "Cut→Put",
        "切る",
    ]
    expected = phrases | {label: label for label in custom_labels}
    script = "async labels => labels.map((await import('./page/format.js')).formatAction)"
    assert page.evaluate(script, list(expected)) == list(expected.values())
    assert [format_label(label) for label in expected] == list(expected.values())  # Overlay videos agree.


def test_verbs_and_nouns_are_shown_as_phrases(page, api, video):
    _, *chunks, end = events = fetch_events(api, video)
    label = "Move Around eating_utensil"
    for chunk in chunks:
        chunk["label"] = label if chunk["start"] < 2 else None
        chunk["actions"][0]["label"] = label
        chunk["verbs"] = create_probabilities(Take=0.8 if 2 <= chunk["start"] < 4 else 0.3, Put=0.2)
        chunk["nouns"] = create_probabilities(eating_utensil=0.4, M3_screw=0.1)
    end["actions"][0]["label"] = label
    end["verbs"] = create_probabilities(**{"Move Around": 0.6, "Take": 0.4})
    end["nouns"] = create_probabilities(bell_pepper=1)
    mock_prediction(page, events)
    upload_file(page, video)
    wait_for_image(page)

    expected_labels = {
        "#segments": ["Move around eating utensil", "Take (object unclear)", "No clear action"],
        "#track": ["Move around eating utensil", "Take (object unclear)", "No clear action"],
        "#actions li:first-child": ["Move around eating utensil"],
        "#verbs": ["Take", "Put"],
        "#nouns": ["eating utensil", "M3_screw"],
        "#summary-verbs": ["Move around", "Take"],
        "#summary-nouns": ["bell pepper"],
    }
    for selector, labels in expected_labels.items():
        expect(page.locator(f"{selector} .label:visible")).to_have_text(labels)
    page.locator("#segments .seek").nth(1).click()
    expect(page.locator("#verbs .value").first).to_have_text("80%")
    document = json.loads(download_file(page, "JSON").path().read_bytes())
    assert [document[key] for key in ("actions", "verbs", "nouns")] == [
        end["actions"],
        end["verbs"],
        end["nouns"],
    ]


def test_downloads_match_api_responses(page, api, video):
    upload_file(page, video)
    response = api.post("/predict", content=video.read_bytes()).json()
    gaze_csv = api.post("/predict", content=video.read_bytes(), headers={"Accept": "text/csv"}).content
    assert json.loads(download_file(page, "JSON").path().read_bytes()) == response
    assert download_file(page, "Gaze CSV").path().read_bytes() == gaze_csv
    actions = download_file(page, "Actions CSV")
    assert actions.suggested_filename == f"{video.stem}.actions.csv"
    assert len(actions.path().read_bytes().splitlines()) == 1 + len(response["segments"])
    assert shlex.split(page.inner_text("#curl")) == [
        *("curl", "-H", "Authorization: Bearer $MCN_API_KEY"),
        *("-F", f'video=@"{video.name}"', f"{api.base_url}/predict"),
    ]


def test_annotation_downloads_train_beside_video(page, api, video, tmp_path):
    upload_file(page, video)
    segments = api.post("/predict", content=video.read_bytes()).json()["segments"]
    shutil.copy(video, tmp_path)
    for button in ("ELAN", "BORIS"):
        download = download_file(page, button)
        download.save_as(path := tmp_path / download.suggested_filename)
        annotations = read_annotations(path, DataOptions(), Problems())
        assert [(each.path.name, each.start_s, each.end_s, each.action) for each in annotations] == [
            (video.name, each["start"], each["end"], each["label"]) for each in segments if each["label"]
        ]


def test_cancel_keeps_open_segment(page, api, video):
    with serve_stalled_stream(fetch_events(api, video)[:4]) as url:  # the start event and three windows
        page.route("**/predict?*", lambda route: route.continue_(url=url))
        page.set_input_files("#file", video)
        expect(page.locator("#status")).to_contain_text("50%")
        page.click("#cancel")
        download = download_file(page, "Actions CSV")
    assert download.suggested_filename.endswith(".partial.actions.csv")
    rows = list(csv.DictReader(io.StringIO(download.path().read_text("utf-8"))))
    segments = [(float(row["start"]), float(row["end"]), row["action"]) for row in rows]
    assert segments == [(0, 2, LABELS[0]), (2, 3, "green")]
    assert float(rows[1]["probability"]) > 0.5
    expect(page.locator("#segments .label")).to_have_text(list(LABELS[:2]))
    expect(page.get_by_role("alert")).to_be_hidden()


def test_cancel_before_results_returns_to_start(page, video):
    page.route("**/predict?*", lambda route: None)  # never responds
    with page.expect_request("**/predict?*"):
        page.set_input_files("#file", video)
    expect(page.get_by_role("progressbar")).to_be_visible()
    with page.expect_event("requestfailed"):
        page.keyboard.press("Enter")  # Cancel has the focus.
    expect(page.locator("#start")).to_be_visible()
    expect(page.get_by_role("alert")).to_be_hidden()


def test_header_clicks_keep_results(page, video):
    upload_file(page, video)
    page.context.route("**/docs", lambda route: route.fulfill(body="API reference"), times=1)
    with page.context.expect_page() as new_tab:
        page.get_by_role("link", name="API").click()
    expect(new_tab.value.locator("body")).to_have_text("API reference")
    new_tab.value.close()
    page.click(".brand")
    assert download_file(page, "JSON").suggested_filename == f"{video.stem}.json"


def test_dropped_invalid_file_shows_server_message(page, api, video):
    detail = api.post("/predict", files={"video": b"plain text"}).json()["detail"]
    page.evaluate("""() => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File(["plain text"], "<b>`curl`.mp4"));
        document.dispatchEvent(new DragEvent("drop", { dataTransfer }));
    }""")
    expect(page.get_by_role("alert")).to_have_text(f"<b>`curl`.mp4: {detail}")
    upload_file(page, video)
    expect(page.get_by_role("alert")).to_be_hidden()


def test_empty_file_message_omits_curl_advice(page):
    page.set_input_files("#file", {"name": "clip.mp4", "mimeType": "video/mp4", "buffer": b""})
    expect(page.get_by_role("alert")).to_contain_text("empty")
    assert "curl" not in page.get_by_role("alert").inner_text()


def test_message_renders_backticks_as_code(page, video):
    problem = {"detail": "The video is too long. Run `mcn predict <file>` on it."}
    page.route("**/predict?*", lambda route: route.fulfill(status=413, json=problem))
    page.set_input_files("#file", video)
    alert = page.get_by_role("alert")
    expect(alert).to_have_text(f"{video.name}: The video is too long. Run mcn predict <file> on it.")
    expect(alert.locator("code")).to_have_text("mcn predict <file>")


def test_key_dialog_repeats_until_key_is_valid(page):
    page.evaluate("sessionStorage.clear()")
    page.reload()
    for key, hint in [("invalid", "administrator"), (API_KEY, "not accepted")]:
        expect(page.get_by_role("dialog")).to_contain_text(hint)
        page.get_by_label("API key", exact=True).fill(key)
        page.keyboard.press("Enter")
    expect(page.locator("#model")).to_contain_text("tiny")
    assert API_KEY not in page.content()
