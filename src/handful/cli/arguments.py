"""The arguments and options that several commands share, and checks of their values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import click
from click import argument, option

from handful.data.discovery import HEATMAP_SUFFIX, ImageScan, find_images, has_image_suffix
from handful.utils.errors import require
from handful.utils.storage import check_writable

# Unchecked: an unreadable file is named later, and does not stop the others.
PATH = click.Path(path_type=Path, readable=False)


def flag[Command: Callable[..., None]](*names: str, help: str) -> Callable[[Command], Command]:
    return option(*names, is_flag=True, help=help)


def output[Command: Callable[..., None]](metavar: str, help: str) -> Callable[[Command], Command]:
    return option("--output", "-o", type=PATH, metavar=metavar, required=True, help=help)


examples = argument("examples", type=PATH)
model = argument("model", type=PATH)
images = argument("images", type=PATH, nargs=-1, required=True)
device = option(
    "--device",
    default="auto",
    metavar="NAME",
    help="auto (a CUDA GPU if there is one), cpu, cuda, cuda:N or mps.",
)
encoder = option(
    "--encoder",
    default="default",
    metavar="NAME",
    help="fast, balanced, default, accurate, a timm name, a directory of weights or a run.",
)
moved_encoder = option(
    "--encoder", metavar="DIR", help="The model's encoder, if it is a directory that has moved."
)
optional_encoder = option(
    "--encoder",
    metavar="NAME",
    help="As for `fit`. An existing model keeps its own; pass this only if that has moved.",
)
precision = option(
    "--precision",
    default="auto",
    metavar="NAME",
    help="auto lets a CPU encode in int8; float32 does not.",
)
method = option(
    "--method",
    metavar="NAME",
    help="See `handful list methods`. Default: kernel-ridge, or a run's own.",
)
all_rows = option(
    "--all-rows",
    is_flag=True,
    help="Of a result file, take every row as checked, not only those that you corrected or "
    "checked. Unknown rows become negative examples.",
)
no_cache = option("--no-cache", is_flag=True, help="Neither read nor write cached features.")
as_json = option("--json", "as_json", is_flag=True, help="Print JSON.")
result_file = option(
    "--output",
    "-o",
    type=PATH,
    metavar="FILE",
    help="Write the labels here, as .csv, .tsv, .json, .jsonl or .parquet.",
)
report = option(
    "--report",
    type=PATH,
    metavar="FILE.html",
    help="Also write an HTML report for reviewing the labels.",
)
copy_to = option(
    "--copy-to", type=PATH, metavar="DIR", help="Also copy the images into one directory per label."
)
coverage = option(
    "--coverage",
    default=0.9,
    metavar="FRACTION",
    help="The probability that the candidates contain the true class.",
)

names = flag(
    "--names",
    help="Also match images with the class names (zero-shot). An empty class directory is a class.",
)
good = option(
    "--good",
    metavar="CLASS",
    help="Detect anomalies against this class; the other classes are defects.",
)
false_alarms = option(
    "--false-alarms",
    type=float,
    metavar="FRACTION",
    help="Anomaly detection's false positive rate on good images. Default: 0.05.",
)
heatmaps = option(
    "--heatmaps",
    type=PATH,
    metavar="DIR",
    help="Also write an anomaly heat map of each image.",
)
probabilities = flag("--probabilities", help="Add a column with each class's probability.")


def _parse_costs(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> dict[str, float]:
    costs = {}
    for text in texts:
        name, _equals, number = text.rpartition("=")  # A class's name may contain one too.
        try:
            cost = float(number)
        except ValueError:
            cost = math.nan
        require(
            bool(name.strip()) and 0 < cost < math.inf,
            f"--cost takes a class and a positive number, as in crack=10; got '{text}'.",
        )
        costs[name.strip()] = cost
    return costs


costs = option(
    "--cost",
    "costs",
    multiple=True,
    callback=_parse_costs,
    metavar="CLASS=10",
    help="Missing this class costs this many times another error. May be repeated.",
)


def list_model_files(directory: Path) -> list[Path]:
    return [*directory.glob("*.json"), *directory.glob("*.safetensors")]


def check_output(output: Path, *inputs: Path) -> None:
    """Reject an output that cannot be written, or that would destroy an input."""
    check_writable(output)
    require(
        not has_image_suffix(output),
        f"The output {output} is the name of an image. Choose another.",
    )
    require(
        not (output.exists() and any(path.exists() and output.samefile(path) for path in inputs)),
        f"The output {output} is also an input, and would be overwritten. Choose another name.",
    )


def find_input_images(paths: Sequence[Path], skip: Path | None = None) -> ImageScan:
    """Discover the images at `paths`, except the sorted copies and heat maps of an earlier run."""
    scan = find_images(paths, excluded_directory=skip)
    explicit_paths = set(map(str, paths))
    images = [
        path for path in scan.images if path in explicit_paths or not path.endswith(HEATMAP_SUFFIX)
    ]
    return replace(scan, images=images or scan.images)
