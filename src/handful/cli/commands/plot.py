"""`handful plot`: reproduce a figure of one of the papers."""

from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from click import argument, command, option

from handful.cli import arguments as shared
from handful.cli import display
from handful.cli.arguments import PATH
from handful.cli.importing import suspend_garbage_collection
from handful.registry import parse_assignment
from handful.utils.extras import require_research
from handful.utils.storage import check_writable

# Resolved by name, because importing them needs the research extra and loads torch.
_CHECK_FORMAT = "handful.research.figures.plot:check_figure_format"
_PLOT_FIGURE = "handful.research.figures.plot:plot"
_SAVE_FIGURE = "handful.research.figures.plot:save_figure"


@command
@argument("name")
@argument("runs", type=PATH, nargs=-1, metavar="[RUN]...")
@shared.declare_output("FILE", "A .png, .svg or .pdf file.")
@option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    help="An option of the figure, as in seed=1.",
)
@option("--data", type=PATH, metavar="DIR", help="A run's data, if it has moved since training.")
@shared.device
def plot(
    name: str,
    runs: tuple[Path, ...],
    output: Path,
    assignments: tuple[str, ...],
    data: Path | None,
    device: str,
) -> None:
    """Draw one of the papers' figures.

    NAME is one of `handful list figures`, and each RUN is a run that it shows.
    """
    require_research("Drawing figures")
    with suspend_garbage_collection():
        check_format = resolve_name(_CHECK_FORMAT)
        plot_figure = resolve_name(_PLOT_FIGURE)
        save_figure = resolve_name(_SAVE_FIGURE)
    check_format(output)
    check_writable(output)
    options: dict[str, Any] = {"data": data, "device": device}
    options.update(map(parse_assignment, assignments))
    save_figure(plot_figure(name, *runs, **options), output)
    display.print_message(f"Wrote {output}.")
