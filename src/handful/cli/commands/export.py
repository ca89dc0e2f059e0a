"""`handful export`: write a model as one ONNX file."""

from pathlib import Path

from click import command, option

from handful.cli import arguments as shared
from handful.cli import display
from handful.cli.arguments import check_output, list_model_files
from handful.export.exporter import export_model
from handful.serialization.storage import load_model


@command
@shared.model
@shared.declare_output("FILE.onnx", "Write the graph here.")
@shared.declare_flag(
    "--any-size", help="Let the graph take images of any size, and resize them itself."
)
@shared.false_alarms
@shared.costs
@shared.moved_encoder
@option("--device", default="auto", metavar="NAME", help="Exporting always uses the CPU.")
def export(
    model: Path,
    output: Path,
    any_size: bool,
    false_alarms: float | None,
    costs: dict[str, float],
    encoder: str | None,
    device: str,
) -> None:
    """Write one ONNX file that takes pixels to probabilities.

    MODEL is a directory that `fit` wrote.
    """
    check_output(output, *list_model_files(model))
    loaded = load_model(model, encoder, device).with_decision_options(costs, false_alarms)
    export_model(loaded, output, any_size=any_size)
    display.print_message(f"Wrote {output} ({output.stat().st_size / 10**6:.1f} MB).")
