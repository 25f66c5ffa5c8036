"""The starter recipe on real video, from the shipped starter."""

import numpy as np
import pytest

from mcn.model.dataset.loading import load_dataset
from mcn.training.engine.initialization import WarmStart
from mcn.training.recipes.kernel import compute_label_similarity
from tests.support.media import BLUE, GRAY, write_video
from tests.support.trainers import build_trainer, compute_scores, use_one_thread  # noqa: F401

ACTIONS = {"Wipe left": (GRAY, -1), "Wipe right": (GRAY, 1), "Rinse": (BLUE, 0)}


def write_action(path, action, rng):
    """The two wipes pass through the same places, and differ only in their direction."""
    color, direction = ACTIONS[action]
    x, y = rng.uniform(0.4, 0.6), rng.uniform(0.2, 0.8)
    return write_video(path, color=color, mark=lambda time_s: (x + direction * 0.4 * (time_s - 0.48), y))


def test_init_starter_learns_new_labels_and_direction(tmp_path):
    rng, rows = np.random.default_rng(0), ["path,action,split"]
    for index, action in enumerate(list(ACTIONS) * 7):
        write_action(tmp_path / f"{index}.mp4", action, rng)
        rows.append(f"{index}.mp4,{action},{'train' if index < 15 else 'val'}")
    (tmp_path / "manifest.csv").write_text("\n".join(rows))
    dataset, settings = (
        load_dataset(tmp_path / "manifest.csv"),
        {"batch_size": 8, "least_steps": 30, "shots": 1},
    )
    trainer = build_trainer(dataset, tmp_path, WarmStart.read("starter"), settings=settings)
    trainer.train()
    assert compute_scores(trainer, dataset)["action"] == 1


def test_label_similarity_counts_shared_words():
    related = compute_label_similarity(["Take cup", "Put cup", "Pour oil,pan", "?", ""])
    assert related[0].tolist() == pytest.approx([1, 0.25, 0, 0, 0], abs=0.1)
    assert related.diagonal().tolist() == pytest.approx([1] * 5)
