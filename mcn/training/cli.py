"""The `mcn-train` command. Each subcommand imports its large dependencies only when it runs."""

import logging
import os
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperGroup

from mcn.cli.data_options import Data, Force, ModelOut, add_data_options
from mcn.model.data_options import DataOptions, Split
from mcn.model.errors import MCNError
from mcn.model.runtime import Device, Precision, open_runtime
from mcn.training.recipes.registry import RECIPES, parse_assignments

TRAIN_EXTRA_MODULES = {"accelerate", "onnxscript", "scipy", "sklearn", "tensorboard", "torch"}


class ErrorHandlingGroup(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except (MCNError, OSError) as error:
            message = str(error)
        except ModuleNotFoundError as error:
            if error.name not in TRAIN_EXTRA_MODULES:
                raise
            message = f"{error.name} is not installed. Install mcn's train extra: pip install '.[train]'"
        typer.echo(f"Error: {message}", err=True)
        raise typer.Exit(1)


app = typer.Typer(
    cls=ErrorHandlingGroup, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)


@app.callback()
def configure_process() -> None:
    """Train, evaluate and export models of actions and gaze."""
    logging.basicConfig(format="%(message)s", force=True)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ.pop("MPLBACKEND", None)  # A notebook sets it to a backend that this environment may lack.
    is_main_process = os.environ.get("RANK", "0") == "0"
    for package in ("mcn.training", "mcn.model.dataset"):
        logging.getLogger(package).setLevel(logging.INFO if is_main_process else logging.ERROR)


@app.command()
@add_data_options
def inspect(
    data: Data,
    data_options: DataOptions,
    out: Annotated[Path, typer.Option(help="The contact sheet, a JPEG or PNG.")] = Path("contact-sheet.jpg"),
    write_manifest: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Save the examples as they were understood, as a plain manifest."),
    ] = None,
) -> None:
    """Count the data, list all its problems, and draw its gaze on a contact sheet."""
    from mcn.model.dataset.loading import DataSources
    from mcn.model.video.image import IMAGE_SUFFIXES
    from mcn.training.data.inspection import (
        find_unreadable_images,
        print_report,
        save_manifest,
        write_contact_sheet,
    )

    if out.suffix.lower() not in IMAGE_SUFFIXES:
        raise typer.BadParameter("name a .jpg or .png file.", param_hint="--out")
    sources = DataSources(data, data_options)
    dataset, problems = sources.build_dataset(), sources.problems
    inputs = {*sources.paths, *sources.other_paths, *(example.path for example in dataset.examples)}
    for option, path in (("--out", out), ("--write-manifest", write_manifest)):
        if path and path.exists() and any(path.samefile(each) for each in inputs if each.name == path.name):
            raise typer.BadParameter(f"{path} is part of the data.", param_hint=option)
    problems.errors += find_unreadable_images(dataset)
    print_report(dataset, problems, sources.offset_estimates)
    if write_manifest and sources.examples:
        backup = save_manifest(sources.examples, write_manifest)
        note = f". The previous file is now {backup}." if backup else ""
        typer.echo(f"Manifest: {write_manifest}{note}")
    if write_contact_sheet(dataset, out):
        typer.echo(f"Contact sheet: {out}. Check that each ring lies where the wearer would look.")
    if problems.errors:
        typer.echo("Fix the errors before training.", err=True)
        raise typer.Exit(1)


@app.command()
@add_data_options
def fit(
    data: Data,
    data_options: DataOptions,
    out: ModelOut,
    recipe: Annotated[
        str | None,
        typer.Option(metavar="|".join(RECIPES), help="By default the recipe of --init, or else starter."),
    ] = None,
    encoder: Annotated[str | None, typer.Option(metavar="NAME", help="By default the recipe's own.")] = None,
    init: Annotated[
        str | None,
        typer.Option(
            metavar="starter|large|FILE", help="Start from a shipped model, a checkpoint or a file."
        ),
    ] = None,
    from_scratch: Annotated[
        bool, typer.Option("--from-scratch", help="Start the encoder from random weights.")
    ] = False,
    max_steps: Annotated[int | None, typer.Option(min=1, help="Cap each stage, for a trial run.")] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting of the recipe.")
    ] = None,
    seed: Annotated[
        int, typer.Option(min=0, max=2**32 - 1, help="Decides the weights, samples and dropout.")
    ] = 0,
    device: Annotated[Literal["auto", "cpu", "cuda", "mps"], typer.Option(help="Where to train.")] = "auto",
    force: Force = False,
    checkpoint_every: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="The time between checkpoints.")
    ] = 300,
) -> None:
    """Train a model. The same command resumes a run that was stopped."""
    from mcn.model.dataset.loading import load_dataset

    dataset = load_dataset(data, data_options)

    from mcn.training import fit as fitting  # slow, so data errors are reported first
    from mcn.training.engine.initialization import FitOptions

    settings = parse_assignments(assignments or []) | ({"encoder": encoder} if encoder else {})
    options = FitOptions(
        recipe, settings, init, from_scratch, max_steps, seed, device, force, checkpoint_every
    )
    if model := fitting.fit(dataset, out, options):
        typer.echo(f"Wrote {model}")


def _parse_field_of_view(text: str) -> tuple[float, float]:
    try:
        horizontal, vertical = map(float, text.lower().split("x"))
    except ValueError:
        horizontal = vertical = 0
    if not (0 < horizontal < 180 and 0 < vertical < 180):
        message = "give horizontal and vertical degrees, each under 180, such as 93x61"
        raise typer.BadParameter(message, param_hint="--fov")
    return horizontal, vertical


@app.command()
@add_data_options
def evaluate(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A model file, `starter` or `large`.")],
    data: Data,
    data_options: DataOptions,
    out: Annotated[
        Path | None,
        typer.Option(file_okay=False, help="The report's directory. By default <model>.evaluation, here."),
    ] = None,
    split: Annotated[Split | None, typer.Option(help="By default test, or else val.")] = None,
    fov: Annotated[
        str | None,
        typer.Option(metavar="93x61", help="The camera's field of view, for errors in true degrees."),
    ] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Skip the analyses that run the network again with guidance.")
    ] = False,
    device: Annotated[Device, typer.Option(help="Where to run the model.")] = "auto",
    precision: Annotated[Precision, typer.Option(help="By default the one that serving would use.")] = "auto",
) -> None:
    """Score a model on files that it did not train on, and write a JSON and an HTML report."""
    from mcn.model.dataset.loading import load_dataset
    from mcn.model.modelfile import read_model
    from mcn.model.pretrained import resolve_model_path
    from mcn.training.evaluation.report import build_report, select_examples

    fov_deg = _parse_field_of_view(fov) if fov else None
    output_directory = out or Path(f"{model.stem}.evaluation")
    dataset = load_dataset(data, data_options)
    model_file = read_model(resolve_model_path(str(model)))
    selection = select_examples(dataset, model_file.spec, split)
    output_directory.mkdir(parents=True, exist_ok=True)  # before scoring, so that it fails early

    runtime = open_runtime(model_file, device, precision=precision, all_maps=True)
    del model_file  # It can take gigabytes.
    report = build_report(runtime, dataset, selection, fov_deg, quick)
    report.print_summary()
    report.write_json(output_directory / "report.json")
    report.write_html(output_directory / "report.html")
    typer.echo(f"\nWrote {output_directory / 'report.html'} and {output_directory / 'report.json'}")


@app.command()
def export(
    checkpoint: Annotated[Path, typer.Argument(help="A checkpoint, or the run directory that holds one.")],
    out: ModelOut,
    flip_average: Annotated[
        bool, typer.Option("--flip-average", help="Average with the mirrored clip, at twice the cost.")
    ] = False,
    force: Force = False,
) -> None:
    """Make a model file from a checkpoint."""
    import numpy as np

    from mcn.model.runtime.base import NetworkInput
    from mcn.training.engine.checkpoint import RunDirectory, read_checkpoint
    from mcn.training.export.onnx_export import export_checkpoint
    from mcn.training.export.promotion import promote_model

    path = RunDirectory(checkpoint).checkpoint if checkpoint.is_dir() else checkpoint
    source, windows_path = read_checkpoint(path), RunDirectory(path.parent).format_1_windows
    windows = np.load(windows_path) if windows_path.exists() and not source.ranges else ()
    samples = [NetworkInput.from_frames(frames, len(source.header.spec.labels)) for frames in windows]
    typer.echo(f"Wrote {promote_model(export_checkpoint(source, samples, flip_average), out, None, force)}")


if __name__ == "__main__":  # for torchrun -m
    app()
