"""`mcn adapt`"""

from typing import TYPE_CHECKING, Annotated

import typer

from mcn.cli.data_options import Data, Force, ModelOut, add_data_options
from mcn.model.data_options import DataOptions
from mcn.model.runtime import Device

if TYPE_CHECKING:
    from mcn.model.adaptation.report import AdaptationReport

MAX_CONFUSION_LINES = 10


@add_data_options
def adapt(
    data: Data,
    data_options: DataOptions,
    out: ModelOut,
    model: Annotated[
        str, typer.Option(metavar="NAME", help="The model to adapt: starter, large or a model file.")
    ] = "starter",
    device: Annotated[Device, typer.Option(help="auto uses a GPU if one is available.")] = "auto",
    force: Force = False,
) -> None:
    """Make a model for your own actions from a few examples of each, without PyTorch."""
    from mcn.cli.predict.display import escape_control_characters
    from mcn.model.adaptation.workflow import adapt_model

    path, report = adapt_model(data, out, model=model, device=device, force=force, **vars(data_options))
    for line in [*_format_report(report), f"Wrote {path}"]:
        typer.echo(escape_control_characters(line))


def _format_report(report: "AdaptationReport") -> list[str]:
    from mcn.model.adaptation.report import describe_label

    def format_row(example_count: int, accuracy: float | None, name: str) -> str:
        return f"{example_count:>8,}  {'-' if accuracy is None else format(accuracy, '.0%'):>13}  {name}"

    lines = ["Examples  Leave-one-out  Label"]
    lines += [format_row(e.example_count, e.accuracy, e.label or "(no action)") for e in report.labels]
    lines += [format_row(sum(each.example_count for each in report.labels), report.accuracy, "(all)"), ""]
    if report.confusions:
        lines.append("Most often confused:")
        for each in report.confusions[:MAX_CONFUSION_LINES]:
            lines.append(
                f"{each.count:>8,}  {describe_label(each.label)} as {describe_label(each.predicted)}"
            )
        lines.append("")
    return lines + report.advice
