"""`handful download`: download a research data set."""

from pathlib import Path
from pkgutil import resolve_name

from click import argument, command, option

from handful.cli import arguments as shared
from handful.cli import display


@command
@argument("dataset")
@shared.declare_output("DIR", "Unpack it here.")
@option("--mirror", metavar="URL", help="Another URL that has the same archives.")
def download(dataset: str, output: Path, mirror: str | None) -> None:
    """Download a data set and verify it, or say where to get it.

    It can download omniglot and cifar100.
    """
    resolve_name("handful.research.datasets.download:download_dataset")(dataset, output, mirror)
    display.print_message(f"Done. Train on it with --data {output}")
