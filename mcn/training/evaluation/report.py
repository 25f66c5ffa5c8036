"""Selects the examples that a model may be scored on, builds the report, and writes it."""

from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import jinja2
import orjson
from rich.console import Console

from mcn.model.data_options import Split
from mcn.model.dataset.examples import Dataset, Example
from mcn.model.dataset.provenance import count_from_training_files, filter_unseen
from mcn.model.dataset.synchronization import describe_gaze_offsets
from mcn.model.errors import InputError
from mcn.model.inference.segmentation import compute_null_threshold
from mcn.model.runtime.base import Runtime
from mcn.model.spec import ModelSpec
from mcn.model.storage.files import write_file
from mcn.training.evaluation import evaluator, figures, guided, tables
from mcn.training.evaluation.calibration import select_validation_examples
from mcn.training.evaluation.evaluator import ACTION_BASED, SALIENCY, SERVED, ExampleResult
from mcn.training.evaluation.metrics import ClassPredictions, FieldOfView
from mcn.training.evaluation.recordings import build_recording_tables

_UNPRINTED_TABLES = ("time", "by_wearer", "by_class")


class Selection(NamedTuple):
    split: Split
    examples: list[Example]
    notes: list[str]  # caveats on the results


@dataclass(frozen=True)
class Report:
    spec: ModelSpec
    version: str
    device: str
    selection: Selection
    results: list[ExampleResult]
    tables: dict[str, tables.ResultTable]
    window_predictions: ClassPredictions | None
    affinity: guided.Affinity | None

    def print_summary(self) -> None:
        console = Console(markup=False, highlight=False, emoji=False)
        selection = self.selection
        console.print(f"{self.spec.name} {self.version} on {self.device}", style="bold")
        console.print(f"{len(selection.examples):,} examples of the {selection.split} split")
        for note in selection.notes:
            console.print(note, style="yellow")
        for key, table in self.tables.items():
            if key not in _UNPRINTED_TABLES:
                console.print("", table.to_terminal())

    def write_json(self, path: Path) -> None:
        spec, selection = self.spec, self.selection
        document = {
            "model": {"name": spec.name, "version": self.version, "device": self.device},
            "calibration": spec.calibration.model_dump(),
            "split": selection.split,
            "examples": len(selection.examples),
            "notes": selection.notes,
            **{key: table.to_json() for key, table in self.tables.items()},
        }
        if self.window_predictions:
            counts = self.window_predictions.compute_confusion_matrix()
            document["confusion"] = {"labels": spec.labels, "counts": counts}
        if self.affinity:
            document["affinity"] = self.affinity._asdict()
        write_file(path, orjson.dumps(document, option=orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY))

    def write_html(self, path: Path) -> None:
        source = files(__package__).joinpath("report.html").read_text("utf-8")
        template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
        threshold = compute_null_threshold(self.spec, len(self.spec.labels))
        page = template.render(report=self, figures=figures, guided=guided, threshold=threshold)
        write_file(path, page.encode())


def select_examples(dataset: Dataset, spec: ModelSpec, split: Split | None = None) -> Selection:
    """Select the examples of `split` that the model did not train on. Raises InputError if there are none."""
    split = split or ("test" if dataset.split("test") else "val" if dataset.split("val") else "train")
    if not (candidates := dataset.split(split)):
        raise InputError(f"The data has no {split} split. Choose another with --split.")
    if not (examples := filter_unseen(candidates, spec.provenance)):
        raise InputError(f"The model trained on every file of the {split} split. Score it on other files.")

    notes = describe_gaze_offsets(examples)
    if excluded_count := len(candidates) - len(examples):
        notes.append(
            f"Left out {excluded_count:,} of {len(candidates):,} examples, from the model's training files."
        )
    if shared_count := count_from_training_files(examples, spec.provenance):
        notes.append(
            f"{shared_count:,} examples are held-out time ranges of videos that the model trained on, "
            "so the scores are optimistic."
        )
    wearers = {example.wearer for example in examples if example.wearer}
    if shared := sorted(filter(spec.provenance.has_wearer, wearers)):
        notes.append(
            f"The model trained on other examples of {len(shared)} of the {len(wearers)} wearers "
            f"({', '.join(shared)}). Expect worse scores on new people."
        )
    if split == "val" and _is_calibration_data(dataset, spec):
        notes.append(
            "The model's calibration was fitted on this split, so its calibration scores are optimistic."
        )
    unknown_labels = set(dataset.labels) - set(spec.labels)
    if unknown := [example.action for example in examples if example.action in unknown_labels]:
        notes.append(
            f"{len(unknown):,} examples have actions that the model lacks, such as '{unknown[0]}'. "
            "They count for gaze and as other actions, but not for accuracy."
        )
    if len(wearers) < 2:
        notes.append("There are no intervals, as they need at least two wearers.")
    if spec.provenance.trial:
        notes.append("The model is a trial, from an unfinished run or --max-steps.")
    return Selection(split, examples, notes)


def _is_calibration_data(dataset: Dataset, spec: ModelSpec) -> bool:
    """Infer whether this is the model's own data, from its training files or its validation size."""
    return bool(spec.scores) and (
        count_from_training_files(dataset.split("train"), spec.provenance) > 0
        or spec.scores.get("examples") == len(select_validation_examples(dataset, spec))
    )


def build_report(
    runtime: Runtime, dataset: Dataset, selection: Selection, fov_deg: FieldOfView | None, quick: bool
) -> Report:
    """Score the selection. `runtime` must return all maps. `quick` skips the analyses with guidance."""
    spec = runtime.spec
    # A model that takes no action has one gaze map, not three.
    selectors = (SERVED, SALIENCY, ACTION_BASED) if spec.takes_action else (SERVED,)
    results = evaluator.evaluate_examples(runtime, selection.examples, selectors)
    labeled = evaluator.filter_by_target(results)
    if not labeled and not any(result.gaze for result in results):
        raise InputError(f"The {selection.split} split has no fixation, and no action that the model knows.")

    classified = [result for result in results if result.example.action in dataset.labels]
    by_key = {
        "gaze": tables.build_gaze_table(results, spec, fov_deg),
        "actions": tables.build_action_table(results, spec),
        "coverage": tables.build_coverage_table(results, spec),
        "gaze_by_confidence": tables.build_confidence_table(results),
        "gaze_by_outcome": tables.build_outcome_table(results, spec),
        **({} if quick else guided.build_comparison_tables(runtime, results)),
        "labels_narrowed": guided.build_restricted_labels_table(results, spec),
        **build_recording_tables(runtime, selection.examples, dataset),
        "by_wearer": tables.build_group_table("By wearer", results, spec, lambda result: result.wearer),
        "by_class": tables.build_group_table("By class", classified, spec, lambda r: r.example.action),
    }
    return Report(
        spec,
        runtime.version,
        runtime.device,
        selection,
        results,
        {key: table for key, table in by_key.items() if table.rows},
        evaluator.collect_window_predictions(labeled, spec.calibration) if labeled else None,
        None if quick else guided.measure_affinity(runtime, results),
    )
