"""What a run keeps of the model that --init names."""

from dataclasses import replace

import pytest
import torch

from mcn.model.dataset.loading import load_dataset
from mcn.model.dataset.provenance import build_provenance
from mcn.model.errors import InputError
from mcn.model.spec import Calibration
from mcn.training.engine.initialization import WarmStart
from mcn.training.evaluation.calibration import fit_calibration
from tests.support.scenes import write_scenes
from tests.support.trainers import BEHOLDER, KERNEL, PAPER, STARTER, build_trainer, use_one_thread  # noqa: F401


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return load_dataset(write_scenes(tmp_path_factory.mktemp("scenes"), train=5, val=1))


def remove_task(task, dataset):
    return replace(dataset, examples=tuple(replace(example, **{task: None}) for example in dataset.examples))


def test_init_transfers_weights_by_label_text(dataset, tmp_path):
    parent = build_trainer(dataset, tmp_path / "parent", **PAPER)
    old, warm_start = parent.start.weights, WarmStart.read(str(parent.run.checkpoint))
    relabeled = replace(dataset, labels=("Take red", "Wash cup", "Take blue", "Dry cup"))
    new = build_trainer(relabeled, tmp_path / "child", ancestor=warm_start, seed=1).start.weights
    classifier, embedding = "recognition.classify.weight", "action_gaze.generator.latent.weight"
    assert torch.equal(new[classifier][[0, 2]], old[classifier][[2, 0]])
    assert torch.equal(new[embedding][:, [0, 2]], old[embedding][:, [2, 0]])
    assert not torch.equal(new[classifier][1], old[classifier][1])
    assert torch.equal(new["saliency.logit.weight"], old["saliency.logit.weight"])
    with pytest.raises(InputError, match=r"does not fit this network: encoder\.Conv3d_1a_7x7"):
        build_trainer(dataset, tmp_path / "wider", ancestor=warm_start, settings={"shrink": 8})


def test_init_inherits_calibration_only_for_kept_actions(dataset, tmp_path):
    warm_start = WarmStart.read(str(build_trainer(dataset, tmp_path / "parent", **PAPER).run.checkpoint))
    fitted = Calibration(temperature=2, null_threshold=0.4)
    warm_start = replace(warm_start, spec=warm_start.spec.model_copy(update={"calibration": fitted}))
    gaze_only = remove_task("action", dataset)
    for name, data, expected in [("gaze", gaze_only, fitted), ("both", dataset, Calibration())]:
        spec = build_trainer(data, tmp_path / name, ancestor=warm_start).start.header.spec
        assert fit_calibration([], spec) == expected


@pytest.mark.parametrize(
    ("options", "lacking", "trained"),
    [
        (KERNEL, "action", {"saliency", "action_gaze", "fusion", "familiarity"}),
        (KERNEL, "gaze", {"recognition", "motion", "familiarity"}),
        (STARTER, "action", {"saliency", "action_gaze", "fusion"}),
        (STARTER, "gaze", {"recognition", "scene_detector"}),
        (PAPER, "action", {"saliency", "action_gaze", "fusion"}),
        (PAPER, "gaze", {"recognition"}),
        (BEHOLDER, "action", {"gaze"}),
        (BEHOLDER, "gaze", {"block", "classifier"}),
    ],
)
def test_init_freezes_encoder_and_head_of_missing_task(dataset, tmp_path, options, lacking, trained):
    warm_start = WarmStart.read(str(build_trainer(dataset, tmp_path / "parent", **options).run.checkpoint))
    child = build_trainer(
        remove_task(lacking, dataset), tmp_path / "child", ancestor=warm_start, **options
    ).train()
    weights = {name: weight for name, weight in child.weights.items() if ".adapter." not in name}
    changed = {name for name, weight in weights.items() if not weight.equal(warm_start.weights[name])}
    assert {name.partition(".")[0] for name in changed} == trained


@pytest.mark.parametrize("task", ["action", "gaze"])
def test_provenance_keeps_task_across_generations(dataset, task):
    data = remove_task(task, dataset)
    child = build_provenance(data, build_provenance(dataset, None, False), False)
    assert child.kept == build_provenance(data, child, False).kept == (task,)
    assert build_provenance(dataset, child, False).kept == ()
    assert build_provenance(data, build_provenance(data, None, False), False).kept == ()
