"""`handful list`: list the names that commands and recipes accept."""

import json
from importlib import resources
from pkgutil import resolve_name

from click import Choice, argument, command

from handful.cli import arguments as shared
from handful.cli import display
from handful.registry import BACKBONES, DATASETS, ENCODERS, FIGURES, METHODS

_REGISTRIES = {
    "methods": METHODS,
    "encoders": ENCODERS,
    "datasets": DATASETS,
    "backbones": BACKBONES,
    "figures": FIGURES,
}


@command("list")
@argument(
    "kind", type=Choice(["methods", "recipes", "encoders", "datasets", "backbones", "figures"])
)
@shared.as_json
def list_names(kind: str, as_json: bool) -> None:
    """List the methods, recipes, encoders, data sets, backbones or figures."""
    rows = list_entries(kind)
    if as_json:
        display.print_json(rows)
    else:
        cells = [
            ["not measured" if cell is None else cell for cell in row.values()] for row in rows
        ]
        display.print_rows(list(rows[0]), cells)


def list_entries(kind: str) -> list[dict[str, str | None]]:
    """Return each name with its summary; and for a recipe, its measured result or None."""
    if kind != "recipes":
        return [
            {"name": name, "summary": entry.summary} for name, entry in _REGISTRIES[kind].items()
        ]
    results = json.loads(
        (resources.files("handful.research.recipes") / "measured.json").read_bytes()
    )
    summaries = resolve_name("handful.research.recipes.listing:get_recipe_summaries")()
    return [
        {"name": name, "summary": summary, "result": results.get(name)}
        for name, summary in summaries.items()
    ]
