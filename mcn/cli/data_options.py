"""The arguments that say which data to read and which model file to write, shared by the commands."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from mcn.model.data_options import DataOptions

Data = Annotated[
    list[Path], typer.Argument(metavar="DATA...", help="Manifests, annotation files, EGTEA or recordings.")
]


def _validate_model_path(path: Path) -> Path:
    if path.suffix != ".onnx":
        raise typer.BadParameter("a model file's name ends in .onnx")
    return path


ModelOut = Annotated[
    Path, typer.Option(help="The model file to write.", dir_okay=False, callback=_validate_model_path)
]
Force = Annotated[bool, typer.Option("--force", help="Replace the model at --out even with a worse one.")]


def _define_option(name: str, metavar: str | None, description: str, **options: Any) -> Any:
    return typer.Option(
        name, metavar=metavar, help=description, rich_help_panel="Reading the data", **options
    )


_EGTEA_SPLIT = _define_option("--egtea-split", None, "EGTEA's official split.", min=1, max=3)
_COLUMN = _define_option(
    "--column", "OURS=YOURS", "What the table calls a manifest column, such as action=Behavior. Repeatable."
)
_NONE_CLASS = _define_option("--none-class", None, "Treat unannotated time as a class, 'none'.")
_VIDEO = _define_option("--video", None, "The video or recording, for a table without paths.")
_OTHER_ACTIONS = _define_option(
    "--other-actions", "MANIFEST", "More examples, whose labels do not become classes. Repeatable."
)
_TIER = _define_option("--tier", "NAME", "The ELAN tier that holds the actions. Repeatable.")
_GAZE_OFFSET = _define_option(
    "--gaze-offset",
    "SECONDS",
    "How far the gaze's clock is ahead of the video's. 0 keeps the files' own alignment.",
    show_default="estimated for each recording",
)


def build_data_options(
    egtea_split: Annotated[int, _EGTEA_SPLIT] = 1,
    columns: Annotated[list[str] | None, _COLUMN] = None,
    none_class: Annotated[bool, _NONE_CLASS] = False,
    video: Annotated[Path | None, _VIDEO] = None,
    other_actions: Annotated[list[Path] | None, _OTHER_ACTIONS] = None,
    tiers: Annotated[list[str] | None, _TIER] = None,
    gaze_offset: Annotated[float | None, _GAZE_OFFSET] = None,
) -> DataOptions:
    """Builds `DataOptions` from the values of the options above."""
    mapping = {}
    for pair in columns or []:
        ours, equals, theirs = pair.partition("=")
        if not equals:
            raise typer.BadParameter(f"'{pair}' must be like action=Behavior.", param_hint="--column")
        mapping[ours.strip().lower()] = theirs.strip()
    return DataOptions(
        egtea_split, mapping, none_class, video, tuple(other_actions or ()), tuple(tiers or ()), gaze_offset
    )


def add_data_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's `data_options` parameter with the command-line options that make it up."""
    shared = inspect.signature(build_data_options).parameters
    own = [p for name, p in inspect.signature(command).parameters.items() if name != "data_options"]
    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*own, *shared.values())]

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        values = {name: arguments.pop(name) for name in shared}
        command(data_options=build_data_options(**values), **arguments)

    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command
