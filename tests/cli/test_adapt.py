import subprocess
import sys

import numpy as np
import onnx
import pytest

import mcn
from mcn.model.adaptation.base_model import BaseModelInfo
from mcn.model.adaptation.graph import append_head
from mcn.model.adaptation.head import EmbeddedExample, fit_head
from mcn.model.adaptation.workflow import adapt_model
from mcn.model.modelfile import read_model, read_spec, write_model
from mcn.model.runtime import open_runtime
from mcn.model.runtime.base import create_dummy_input
from tests.support import media
from tests.support.tiny_model import write_tiny_model

COLORS = [media.RED, media.GREEN, media.BLUE, media.GRAY]
ROWS = ["0,1,stop", "1,2,stop", "3,4,go", "4,5,go"]


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """Three seconds each of red, green, blue and gray."""
    path = tmp_path_factory.mktemp("adapt") / "colors.mp4"
    return media.write_video(path, 96, 8, (64, 48), color=lambda time_s: COLORS[int(time_s) // 3])


@pytest.fixture
def write_manifest(tmp_path, video):
    def write(rows, columns="start,end,action"):
        path = tmp_path / "examples.csv"
        path.write_text(f"path,{columns}\n" + "".join(f"{video},{row}\n" for row in rows))
        return path

    return write


@pytest.fixture
def adapt(run_mcn, write_manifest, tiny_model):
    def run(rows, *arguments, model=tiny_model):
        return run_mcn("adapt", write_manifest(rows), "--out", "new.onnx", "--model", model, *arguments)

    return run


def list_segments(model, video):
    return [(each.start, each.label) for each in mcn.load_model(model).predict(video).segments]


def test_adapt_writes_model_that_labels_the_rest_and_keeps_gaze(adapt, video, tiny_model):
    result = adapt(ROWS)
    assert "       2           100%  stop\n" in result.stdout
    assert "1 more of 'stop', 1 more of 'go'" in result.stdout
    onnx.checker.check_model("new.onnx", full_check=True)
    assert list_segments("new.onnx", video) == [(0, "stop"), (3, "go"), (6, None)]
    adapted, base = (mcn.load_model(path).predict(video) for path in ("new.onnx", tiny_model))
    np.testing.assert_array_equal(adapted.heatmaps, base.heatmaps)
    with pytest.raises(mcn.InputError, match="cannot be given one"):
        mcn.load_model("new.onnx").predict(video, action="stop")


def test_adapt_imports_no_torch(write_manifest, tiny_model, tmp_path):
    program = "import sys; sys.modules['torch'] = None; from mcn.cli.main import app; app()"
    arguments = ["adapt", write_manifest(ROWS), "--out", tmp_path / "new.onnx", "--model", tiny_model]
    subprocess.run([sys.executable, "-c", program, *arguments], check=True)
    assert read_spec(tmp_path / "new.onnx").labels == ("stop", "go")


def test_adapt_again_replaces_the_head(adapt, video, tmp_path):
    rows = ["6,7,sky", "9,10,fog", "0,1,none"]
    adapt(rows)
    expected = (tmp_path / "new.onnx").read_bytes()
    (tmp_path / "new.onnx").unlink()
    adapt(ROWS)
    adapt(rows, model=(tmp_path / "new.onnx").rename("first.onnx"))
    assert read_model("new.onnx").model.graph == onnx.load_from_string(expected).graph
    assert list_segments("new.onnx", video) == [(0, None), (6, "sky"), (9, "fog")]


def test_adapt_none_class_learns_unannotated_time(adapt):
    assert "(no action)" in adapt(["0,3,stop", "3,6,go"], "--none-class").stdout
    assert read_spec("new.onnx").none_label == "none"


def test_adapt_uses_measured_gaze(write_manifest, tiny_model, tmp_path, video):
    for name, x in (("left", 0.05), ("right", 0.95)):
        (tmp_path / f"{name}.csv").write_text(
            "time,x,y\n" + "".join(f"{t / 10},{x},0.5\n" for t in range(120))
        )
    rows = [f"{start},{start + 1},{name},{name}.csv,0" for name in ("left", "right") for start in (0, 1)]
    manifest = write_manifest(rows, "start,end,action,gaze,gaze_offset")
    path, report = adapt_model(manifest, tmp_path / "gaze.onnx", model=tiny_model)
    assert report.accuracy == 1
    for name in ("left", "right"):
        assert mcn.load_model(path).predict(video, gaze=tmp_path / f"{name}.csv").segments[0].label == name


@pytest.mark.parametrize(
    ("rows", "is_replaced", "reason"),
    [
        ([*ROWS, "2,3,stop"], True, "no worse on 1 held-out examples"),
        (ROWS, False, "it has seen every example"),
        (ROWS[:2], False, "lacks 1 of its labels, such as 'go'"),
        (["0,1,go", "1,2,go", "2,3,stop", "3,4,stop", "4,5,stop"], False, "is worse on 1 held-out"),
    ],
)
def test_adapt_protects_existing_model(adapt, tmp_path, caplog, rows, is_replaced, reason):
    adapt(ROWS)
    before = (tmp_path / "new.onnx").read_bytes()
    result = adapt(rows)
    assert reason in caplog.text
    assert result.stdout.endswith("Wrote new.onnx\n" if is_replaced else "Wrote new.new.onnx\n")
    assert (tmp_path / ("new.previous.onnx" if is_replaced else "new.onnx")).read_bytes() == before


def test_adapt_keeps_model_with_other_gaze_unless_forced(adapt, tmp_path, caplog):
    before = write_tiny_model(tmp_path / "new.onnx", ("stop", "go")).read_bytes()
    adapt(ROWS)
    assert "another base model" in caplog.text
    adapt(ROWS, "--force")
    assert (tmp_path / "new.previous.onnx").read_bytes() == before


def test_adapt_unusable_input_gives_clear_error(adapt, run_mcn, write_manifest, tmp_path, tiny_model):
    file = read_model(tiny_model)
    del file.model.graph.output[-1]
    write_model(tmp_path / "old.onnx", file.model)
    assert "has no `embedding` output" in adapt(ROWS, model="old.onnx").stderr
    assert "no example of an action" in adapt(["0,1,none"]).stderr
    result = run_mcn("adapt", write_manifest(ROWS), "--out", "old.onnx/new.onnx", "--model", tiny_model)
    assert "cannot be written" in result.stderr
    assert not list(tmp_path.glob("new*"))


@pytest.mark.parametrize("labels", [("red", "blue"), ("red", "blue", None)])
def test_adapted_graph_equals_head_and_applies_masks(tmp_path, labels):
    file = read_model(write_tiny_model(tmp_path / "base.onnx", verbs=("red", "blue")))
    generator = np.random.default_rng(0)
    base = BaseModelInfo(file.spec, 5, generator.normal(size=(2, 5)).astype("f4"))
    head = fit_head([EmbeddedExample(n, generator.normal(size=(1, 5)).astype("f4")) for n in labels], base)
    append_head(file.model, head, head.build_spec(file.spec, "new"))
    write_model(tmp_path / "new.onnx", file.model)
    runtime, original = open_runtime(tmp_path / "new.onnx"), open_runtime(tmp_path / "base.onnx")
    gray = create_dummy_input(runtime.spec)
    windows = [
        gray._replace(frames=gray.frames * 0 + c) for c in generator.integers(120, size=(20, 3), dtype="u1")
    ]
    outputs = runtime.run(windows)
    probabilities, familiarity, _ = head.score(np.stack([each.embedding for each in outputs]))
    assert familiarity.min() < 0.1 < 0.9 < familiarity.max()
    expected = head.labels.to_likelihoods(probabilities * familiarity)
    np.testing.assert_allclose([each.likelihoods for each in outputs], expected, atol=1e-4)
    assert outputs[0].verb_likelihoods is None

    blue = np.eye(len(labels), dtype="f4")[1]
    [guided] = runtime.run([gray._replace(action=blue, allowed=blue)])
    [expected] = original.run([create_dummy_input(original.spec)._replace(action=np.float32([0, 0, 1]))])
    np.testing.assert_allclose(guided.likelihoods, blue, atol=1e-6)
    np.testing.assert_allclose(guided.gaze_map, expected.gaze_map)


def test_adapted_model_is_evaluated_on_unseen_time_and_refused_as_init(adapt, write_manifest):
    from mcn.model.dataset.loading import load_dataset
    from mcn.model.dataset.provenance import filter_unseen
    from mcn.training.engine.initialization import WarmStart

    adapt(ROWS)
    examples = load_dataset(
        write_manifest(["1,2,stop,test", "2,3,stop,test"], "start,end,action,split")
    ).examples
    assert [each.start_s for each in filter_unseen(examples, read_spec("new.onnx").provenance)] == [2]
    with pytest.raises(mcn.InputError, match="is from `mcn adapt`"):
        WarmStart.read("new.onnx")
