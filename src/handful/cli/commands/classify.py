"""`handful classify`: fit to examples and label images in one step."""

from pathlib import Path

from click import command, option

from handful.cli import arguments as shared
from handful.cli.arguments import PATH, find_input_images
from handful.cli.prediction_outputs import PredictionOutputs
from handful.core.decision_rule import check_false_positive_rate, resolve_costs
from handful.core.predictions import check_coverage
from handful.data.examples import read_classes
from handful.encoders.encoder import Encoder
from handful.pipeline.fitting import fit_model
from handful.pipeline.prediction import check_heat_map_support


@command
@shared.examples
@shared.images
@shared.result_file
@shared.method
@shared.encoder
@shared.report
@shared.copy_to
@shared.coverage
@shared.names
@shared.good
@shared.false_alarms
@shared.heatmaps
@shared.costs
@shared.probabilities
@option(
    "--attributes",
    type=PATH,
    metavar="FILE.csv",
    help="A row of numbers per class; those need no examples.",
)
@shared.all_rows
@shared.no_cache
@shared.device
@shared.precision
def classify(
    examples: Path,
    images: tuple[Path, ...],
    output: Path | None,
    method: str | None,
    encoder: str,
    report: Path | None,
    copy_to: Path | None,
    coverage: float,
    names: bool,
    good: str | None,
    false_alarms: float | None,
    heatmaps: Path | None,
    costs: dict[str, float],
    probabilities: bool,
    attributes: Path | None,
    all_rows: bool,
    no_cache: bool,
    device: str,
    precision: str,
) -> None:
    """Label images, given a few examples of each class.

    EXAMPLES is a directory with one subdirectory per class, a CSV of path,label, or a .txt file
    with a class name on each line. With only one class, anomalous images are rejected.
    IMAGES are files, or directories to search recursively.
    """
    check_coverage(coverage)
    outputs = PredictionOutputs(examples, output, report, copy_to, heatmaps, probabilities)
    outputs.check_paths(*images, *filter(None, [attributes]))
    image_encoder = Encoder.from_name(encoder, device, precision, not no_cache)
    labelled = read_classes(examples, names=names, all_rows=all_rows)
    has_good_class = good is not None or len(labelled.classes) == 1
    check_false_positive_rate(false_alarms, has_good_class=has_good_class)
    if not attributes:  # An attribute table has further classes.
        resolve_costs(costs, labelled.classes)
    if heatmaps:
        check_heat_map_support(bool(labelled.paths))
    outputs.check_outside_examples(labelled.paths, labelled.classes)
    scan = find_input_images(images, skip=copy_to)
    model = fit_model(
        image_encoder,
        method,
        labelled.paths,
        labelled.labels,
        negatives=labelled.negatives,
        attributes=attributes,
        descriptions=labelled.descriptions,
        good=good,
        device=device,
    )
    outputs.predict_and_write(model.with_decision_options(costs, false_alarms), scan, coverage)
