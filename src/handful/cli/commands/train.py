"""`handful train`: train a recipe into a run directory."""

import logging
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from click import argument, command, option

from handful.cli import arguments as shared
from handful.cli.arguments import PATH, declare_flag
from handful.cli.importing import suspend_garbage_collection
from handful.cli.stopping import handle_stop_signals
from handful.registry import parse_assignment
from handful.utils.extras import require_research

logger = logging.getLogger(__name__)

# Resolved by name, because importing them needs the research extra and loads torch.
_TRAIN_RECIPE = "handful.research.experiments.recipe_training:train_recipe"
_FORMAT_SUMMARY = "handful.research.reporting.training_summary:format_training_summary"


@command
@argument("recipe")
@shared.declare_output("RUN", "The run directory.")
@option(
    "--data", type=PATH, metavar="DIR", help="The data set's directory. Generated tasks need none."
)
@option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    help="Override a recipe key, as in train.steps=500.",
)
@declare_flag("--overwrite", help="Replace an existing run.")
@declare_flag("--resume", help="Continue the run, if it exists.")
@option("--stop-after", metavar="TIME", help="Save a checkpoint and stop after 90s, 20m or 12h.")
@shared.device
@option("--devices", default=1, help="The number of data-parallel processes.")
@declare_flag("--tensorboard", help="Also log to RUN/tensorboard.")
@option(
    "--share-pretraining",
    type=PATH,
    metavar="RUN",
    help="Reuse the pretrained backbone of a run with the same pretraining settings.",
)
def train(
    recipe: str,
    output: Path,
    data: Path | None,
    assignments: tuple[str, ...],
    stop_after: str | None,
    **options: Any,
) -> None:
    """Train a method as a recipe describes.

    RECIPE is a name from `handful list recipes`, a TOML file, or a run.
    """
    require_research("Training")
    overrides = dict(map(parse_assignment, assignments))
    with handle_stop_signals(stop_after) as stop:
        with suspend_garbage_collection():
            train_recipe = resolve_name(_TRAIN_RECIPE)
            format_summary = resolve_name(_FORMAT_SUMMARY)
        _, history = train_recipe(recipe, data, output, overrides, stop=stop, **options)
    summary = format_summary(history)
    if history.finished:
        logger.info("%s\nScore it on unseen tasks with: handful evaluate %s", summary, output)
    else:
        logger.info("%s To continue, run the same command with --resume.", summary)
        stop.exit_if_signalled()
