"""Cross-validates a recipe over the wearers of the first DATA manifest, on the exported model files.

    python benchmarks/accuracy.py CLIPS/manifest.csv STILLS/manifest.csv \\
        --other-actions CLIPS/other-actions.csv --out folds

A fold's wearers are held out of every manifest, and scored on the first manifest. The first fold is the `val`
split, so its model is the one that `mcn-train fit` makes, and is calibrated on that fold. The other folds
train on all other wearers, and use the first fold's calibration. Steps whose files are in --out are skipped.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from mcn.model.data_options import DataOptions
from mcn.model.dataset.examples import Dataset, Example
from mcn.model.dataset.loading import load_and_validate_dataset, load_dataset
from mcn.model.dataset.provenance import filter_unseen
from mcn.model.modelfile import read_spec, write_model
from mcn.model.runtime import Precision, open_runtime
from mcn.model.runtime.base import Runtime
from mcn.model.storage.files import write_atomically
from mcn.training.cli import configure_process
from mcn.training.engine.checkpoint import RunDirectory, read_checkpoint
from mcn.training.engine.initialization import FitOptions
from mcn.training.evaluation import evaluator
from mcn.training.evaluation.metrics import ClassPredictions
from mcn.training.export.onnx_export import export_checkpoint
from mcn.training.fit import fit, sample_range_windows
from mcn.training.recipes.registry import RECIPES, parse_assignments

STEPS = ("train", "export", "score")
Arrays = dict[str, NDArray[Any]]


class Fold(NamedTuple):
    name: str  # its wearers, with commas
    dataset: Dataset
    examples: list[Example]  # to score: the wearers' examples of the first manifest and of --other-actions
    model_path: Path
    calibration_path: Path | None  # the first fold's model; None in that fold


def build_folds(
    data: list[Path], other_actions: list[Path], out: Path, names: list[str] | None = None
) -> list[Fold]:
    """Build the folds in `names`, by default the `val` wearers together and then each other wearer."""
    dataset = load_dataset(data, DataOptions(other_actions=tuple(other_actions)))
    paths = {example.path for example in load_and_validate_dataset(data[0], DataOptions())[0].examples}
    scored = [
        e
        for e in dataset.examples
        if e.wearer and (e.path in paths or e.action not in (None, *dataset.labels))
    ]
    wearers = {str(example.wearer) for example in scored if example.path in paths}
    val_wearers = sorted({str(e.wearer) for e in scored if e.path in paths and e.split == "val"})
    if not val_wearers:
        raise SystemExit(f"{data[0]} needs a wearer column and a val split.")
    first_name = ",".join(val_wearers)
    folds = []
    for name in names or [first_name, *sorted(wearers.difference(val_wearers))]:
        if unknown := set(name.split(",")) - wearers:
            raise SystemExit(f"{data[0]} has no wearer {min(unknown)}. It has {', '.join(sorted(wearers))}.")
        held_out, is_first = name.casefold().split(","), name == first_name
        examples = tuple(
            replace(e, split="val" if is_first else "test")
            if str(e.wearer).casefold() in held_out
            else replace(e, split=e.split if is_first else "train")
            for e in dataset.examples
        )
        own = [example for example in scored if str(example.wearer).casefold() in held_out]
        calibration_path = None if is_first else out / f"{first_name}.onnx"
        folds.append(
            Fold(name, replace(dataset, examples=examples), own, out / f"{name}.onnx", calibration_path)
        )
    return folds


def train_fold(fold: Fold, options: FitOptions) -> None:
    """Train up to the last checkpoint, or resume."""
    fit(fold.dataset, fold.model_path, options, export=False)


def export_fold(fold: Fold, options: FitOptions) -> None:
    if fold.calibration_path is None:
        fit(fold.dataset, fold.model_path, options)  # Only the export and the calibration remain.
        return
    calibration = read_spec(fold.calibration_path).calibration
    checkpoint = read_checkpoint(RunDirectory(fold.model_path.with_suffix(".run")).checkpoint)
    if not checkpoint.header.trained:
        raise SystemExit(f"Fold {fold.name} has not finished training.")
    exported = export_checkpoint(checkpoint, sample_range_windows(fold.dataset, checkpoint.header))
    write_model(
        fold.model_path, exported.model, exported.spec.model_copy(update={"calibration": calibration})
    )


def score_fold(fold: Fold, runtime: Runtime, path: Path) -> None:
    """Write the results by example, window and fixation to the .npz file `path`."""
    spec = runtime.spec
    results = evaluator.evaluate_examples(runtime, filter_unseen(fold.examples, spec.provenance))
    labeled = evaluator.filter_by_target(results)
    by_example = evaluator.collect_example_predictions(labeled, spec.calibration)
    by_window = evaluator.collect_window_predictions(labeled, spec.calibration)
    gaze = evaluator.collect_gaze_scores(result for result in results if not result.is_other_action)
    arrays: dict[str, Any] = {
        "files": [result.example.path.name for result in labeled],
        "probabilities": by_example.probabilities,
        "targets": by_example.targets,
        "window_probabilities": by_window.probabilities,
        "window_targets": by_window.targets,
        "opposite_pair": by_example.compare_with_opposites(spec.labels),
        "null": [result.is_null for result in labeled],
        "other_null": [result.is_null for result in results if result.is_other_action],
        "errors_deg": gaze.compute_errors_deg(),
        "mean_gaze_errors_deg": gaze.compute_baseline_errors_deg(spec.provenance.mean_gaze),
    }
    for key, head in {"verb": evaluator.VERB, "noun": evaluator.NOUN}.items():
        known = evaluator.filter_by_target(labeled, head)
        arrays[key] = (
            evaluator.collect_example_predictions(known, spec.calibration, head).is_correct() if known else []
        )
    with write_atomically(path) as temporary_path:
        np.savez_compressed(temporary_path, **arrays)


def summarize_folds(folds: list[Arrays]) -> dict[str, str]:
    """Pool the results of `folds`, and format each metric by its column heading."""
    pooled = {key: np.concatenate([fold[key] for fold in folds]) for key in folds[0]}
    by_example = ClassPredictions(pooled["probabilities"], pooled["targets"])
    by_window = ClassPredictions(pooled["window_probabilities"], pooled["window_targets"])

    def format_mean(key: str) -> str:
        return f"{pooled[key].mean():.1%}" if len(pooled[key]) else ""

    return {
        "Examples": str(len(by_example.targets)),
        "Top-1": f"{by_example.compute_accuracy():.1%}",
        "Top-1, window": f"{by_window.compute_accuracy():.1%}",
        "Top-5": f"{by_example.compute_accuracy(5):.1%}",
        "Opposite pair": format_mean("opposite_pair"),
        "Verb": format_mean("verb"),
        "Noun": format_mean("noun"),
        "AAE": f"{pooled['errors_deg'].mean():.2f}°",
        "Over mean gaze": f"{pooled['errors_deg'].mean() / pooled['mean_gaze_errors_deg'].mean():.3f}",
        "ECE": f"{by_example.compute_calibration_error():.3f}",
        "ECE, window": f"{by_window.compute_calibration_error():.3f}",
        "Null": format_mean("null"),
        "Null, other actions": format_mean("other_null"),
    }


def print_table(results: dict[str, Arrays]) -> None:
    rows = {name: summarize_folds([arrays]) for name, arrays in results.items()}
    rows["All"] = summarize_folds(list(results.values()))
    print("| Wearers |", " | ".join(rows["All"]), "|")
    print("|---" * (len(rows["All"]) + 1) + "|")
    for name, row in rows.items():
        print(f"| {name} |", " | ".join(row.values()), "|")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, nargs="+", metavar="DATA")
    parser.add_argument("--out", type=Path, required=True, help="a directory for one recipe's folds")
    parser.add_argument("--other-actions", type=Path, action="append", default=[], metavar="MANIFEST")
    parser.add_argument("--wearers", nargs="+", help="the folds to run; join a fold's wearers with commas")
    parser.add_argument(
        "--steps", nargs="*", choices=STEPS, default=STEPS, help="none to print stored results"
    )
    parser.add_argument("--recipe", choices=RECIPES, default="starter")
    parser.add_argument("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE")
    parser.add_argument("--from-scratch", action="store_true")
    parser.add_argument("--max-steps", type=int)
    parser.add_argument("--precision", choices=get_args(Precision), default="auto")
    arguments = parser.parse_args()
    configure_process()
    options = FitOptions(
        arguments.recipe,
        parse_assignments(arguments.set),
        from_scratch=arguments.from_scratch,
        max_steps=arguments.max_steps,
    )
    folds = build_folds(arguments.data, arguments.other_actions, arguments.out, arguments.wearers)
    results = {}
    for fold in sorted(folds, key=lambda fold: fold.calibration_path is not None):
        path = arguments.out / f"{fold.name}.{arguments.precision}.npz"
        if not path.exists():
            for step, run_step in {"train": train_fold, "export": export_fold}.items():
                if step in arguments.steps and not fold.model_path.exists():
                    run_step(fold, options)
            if "score" not in arguments.steps:
                continue
            score_fold(fold, open_runtime(fold.model_path, precision=arguments.precision), path)
        with np.load(path) as arrays:
            results[fold.name + (" (calibration)" if fold.calibration_path is None else "")] = dict(arrays)
    if results:
        print_table(results)


if __name__ == "__main__":
    main()
