"""Compares a trained model with the one at the output path, on validation data or by their stored scores."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from mcn.model.dataset.examples import Dataset, Example
from mcn.model.dataset.provenance import filter_unseen
from mcn.model.modelfile import ModelFile
from mcn.model.promotion import Decision, write_unless_worse
from mcn.model.runtime import open_runtime
from mcn.model.spec import ModelSpec, Task
from mcn.training.evaluation.calibration import select_validation_examples, summarize_results
from mcn.training.evaluation.evaluator import evaluate_examples


class Metric(NamedTuple):
    task: Task
    name: str
    sign: int  # 1 where higher is better
    template: str


_METRICS = {
    "top1": Metric("action", "top-1 accuracy", 1, "{:.1%}"),
    "aae": Metric("gaze", "gaze error", -1, "{:.2f}°"),
}


def promote_model(candidate: ModelFile, out: Path, dataset: Dataset | None, force: bool) -> Path:
    """Write `candidate` to `out` if it is no worse than the model there, and otherwise beside it.

    Args:
        dataset: The data that `candidate` was calibrated on. Without it, the stored scores are compared.

    Returns:
        The path that was written.
    """
    return write_unless_worse(candidate, out, force, partial(_compare_models, candidate, dataset))


def _compare_models(candidate: ModelFile, dataset: Dataset | None, served: ModelFile) -> Decision:
    new, old = candidate.spec, served.spec
    if dataset is None:
        return _compare_stored_scores(new, old)
    validation = select_validation_examples(dataset, new)
    # The old model cannot predict a label that only the new one has, which would bias the comparison.
    added_labels = set(new.labels) - set(old.labels)
    examples = [e for e in filter_unseen(validation, old.provenance) if e.action not in added_labels]
    if not examples:
        return Decision(False, "no validation example is unseen by both models and labeled for both")
    old_scores = _compute_scores(served, examples)
    is_scored = new.scores.get("examples") == len(examples) == len(validation)
    new_scores = new.scores if is_scored else _compute_scores(candidate, examples)
    return _compare_scores(new_scores, old_scores, new, old)


def _compute_scores(model: ModelFile, examples: list[Example]) -> dict[str, float]:
    return summarize_results(evaluate_examples(open_runtime(model), examples), model.spec)


def _compare_stored_scores(new: ModelSpec, old: ModelSpec) -> Decision:
    if lost := {*old.provenance.tasks, *old.provenance.kept} - {*new.provenance.tasks, *new.provenance.kept}:
        return Decision(False, f"it has {min(lost)} prediction, which the new one was not trained for")
    if not old.scores:
        return Decision(True, "it has no scores to compare")
    # These two depend on the validation data alone.
    if any(new.scores.get(key) != old.scores.get(key) for key in ("examples", "aae_centre")):
        return Decision(False, "the new one has no scores from the same validation data")
    return _compare_scores(new.scores, old.scores, new, old)


def _compare_scores(
    new_scores: dict[str, float], old_scores: dict[str, float], new: ModelSpec, old: ModelSpec
) -> Decision:
    comparisons, is_no_worse = [], True
    for key, (task, name, sign, template) in _METRICS.items():
        if key in new_scores and key in old_scores:
            is_no_worse &= sign * new_scores[key] >= sign * old_scores[key]
            comparisons.append(
                f"{name} {template} against {template}".format(new_scores[key], old_scores[key])
            )
        elif key in old.scores or task in old.provenance.tasks:
            return Decision(False, f"this validation data cannot check its {name}")
        elif task in old.provenance.kept and task not in new.provenance.kept:
            return Decision(
                False, f"it has {task} prediction from --init, which the new one does not inherit"
            )
    if not comparisons:
        return Decision(False, "the validation data has no action or fixation to compare them on")
    outcome = "no worse" if is_no_worse else "worse"
    count = f"{old_scores['examples']:,.0f} held-out examples"
    return Decision(is_no_worse, f"the new one is {outcome} on {count} ({', '.join(comparisons)})")
