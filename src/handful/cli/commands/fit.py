"""`handful fit`: fit a model and save it."""

from pathlib import Path

from click import command

from handful.cli import arguments as shared
from handful.cli import display
from handful.cli.model_editing import save_and_report
from handful.core.decision_rule import check_false_positive_rate
from handful.data.examples import read_classes
from handful.encoders.encoder import Encoder
from handful.outputs.diagnostics import describe_fit
from handful.pipeline.fitting import fit_model
from handful.serialization.storage import check_model_output
from handful.utils.errors import require


@command
@shared.examples
@shared.output("MODEL", "The model's directory.")
@shared.method
@shared.encoder
@shared.names
@shared.good
@shared.false_alarms
@shared.flag("--overwrite", help="Replace an existing model.")
@shared.all_rows
@shared.no_cache
@shared.device
@shared.precision
def fit(
    examples: Path,
    output: Path,
    method: str | None,
    encoder: str,
    names: bool,
    good: str | None,
    false_alarms: float | None,
    overwrite: bool,
    all_rows: bool,
    no_cache: bool,
    device: str,
    precision: str,
) -> None:
    """Learn from a few examples of each class, and save the model.

    EXAMPLES is a directory with one subdirectory per class, a CSV of path,label, or a .txt file
    with a class name on each line. With only one class, the model is an anomaly detector.
    """
    check_model_output(output, overwrite=overwrite)
    require(
        not output.resolve().is_relative_to(examples.resolve()),
        f"--output lies in {examples}, where it would be read as a class. Choose another "
        "directory.",
    )
    image_encoder = Encoder.from_name(encoder, device, precision, not no_cache)
    labelled = read_classes(examples, names=names, all_rows=all_rows)
    has_good_class = good is not None or len(labelled.classes) == 1
    check_false_positive_rate(false_alarms, has_good_class=has_good_class)
    model = fit_model(
        image_encoder,
        method,
        labelled.paths,
        labelled.labels,
        negatives=labelled.negatives,
        descriptions=labelled.descriptions,
        good=good,
        device=device,
        must_be_savable=True,
    ).with_decision_options(false_positive_rate=false_alarms)
    save_and_report(model, output, overwrite=overwrite)
    display.print_message("\n".join(describe_fit(model)))
