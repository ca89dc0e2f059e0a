"""`handful demo`: classify a few handwritten digits."""

from pathlib import Path

from click import argument, command

from handful.cli import arguments as shared
from handful.cli import display
from handful.cli.arguments import PATH
from handful.cli.prediction_tables import LABEL_COLUMNS, format_label_row
from handful.data.demo import write_demo
from handful.data.examples import read_examples
from handful.encoders.encoder import Encoder
from handful.pipeline.fitting import fit_model
from handful.pipeline.prediction import predict_images


@command
@argument("directory", type=PATH, default="handful-demo")
@shared.device
def demo(directory: Path, device: str) -> None:
    """Classify a few handwritten digits, to see how it works.

    Their images are written to DIRECTORY, by default handful-demo.
    """
    true_labels = write_demo(directory)
    examples, images = directory / "examples", directory / "images"
    labelled = read_examples(examples)
    model = fit_model(Encoder.from_name("default", device), None, labelled.paths, labelled.labels)
    predictions = predict_images(model, sorted(true_labels)).to_predictions().values()
    rows = [(*format_label_row(row), true_labels[str(row.path)]) for row in predictions]
    display.print_table((*LABEL_COLUMNS, "truth"), rows)
    correct_count = sum(row.label == true_labels[str(row.path)] for row in predictions)
    display.print_message(
        f"{correct_count} of {len(true_labels)} right, from five examples of each digit. That "
        f"was:\n\n  handful classify {examples} {images}\n\n"
        "For your own photos, put a few of each class in a subdirectory named after it, and "
        "run:\n\n"
        "  handful classify my-examples my-photos --output labels.csv --report report.html\n"
    )
