"""Markdown formatting of scores and of the commands that reproduce them."""

import re
from collections import Counter
from typing import NamedTuple

from reproductions.verdicts import PairedDifference


class Section(NamedTuple):
    """The Markdown of a page section, and its rows for the overview table."""

    text: str
    claims: tuple = ()


def format_accuracy(score):
    return f"{100 * score.estimate.mean:.2f} ± {100 * score.estimate.ci95:.2f}"


def format_minutes(score):
    return f"{score.cost.get('processor_seconds', score.cost['seconds']) / 60:.1f}"


def create_row(name, score, published="", baseline=None, heading="Difference"):
    """Return a table row, with the difference from `baseline` in the column `heading`."""
    difference = str(PairedDifference.from_scores(score, baseline)) if baseline else ""
    return {"": name, "Ours": format_accuracy(score), "Paper": str(published), heading: difference}


def format_table(rows):
    """Return a Markdown table of the dictionaries `rows`, omitting empty columns."""
    rows = list(rows)
    columns = dict.fromkeys(column for row in rows for column in row)
    header = [column for column in columns if any(row.get(column) for row in rows)]
    body = [[row.get(column, "") for column in header] for row in rows]
    lines = [header, ["---"] * len(header), *body]
    return "\n".join("| " + " | ".join(cells) + " |" for cells in lines)


def format_commands(scores):
    """Return the commands, training cost and hardware of `scores`, with one entry for all seeds."""
    scores_by_run = {}
    for score in scores:
        name = re.sub(r"-\d+$", "", score.spec.name) if _has_seed(score) else score.spec.name
        scores_by_run.setdefault(name, []).append(score)
    hardware_counts = Counter(group[0].cost["hardware"] for group in scores_by_run.values())
    [(default_hardware, _)] = hardware_counts.most_common(1)
    entries = []
    for name, group in scores_by_run.items():
        lines = [
            f"# {_format_cost(group[0], default_hardware)}",
            f"handful train {_format_train_arguments(group[0], name)}",
        ]
        evaluations = dict.fromkeys(score.arguments for score in group)
        lines += [f"handful evaluate {name} {arguments}".rstrip() for arguments in evaluations]
        entries.append("\n".join(lines))
    listing = "\n\n".join(entries)
    return (
        f"Trained on {default_hardware}, unless stated. `DIR` is the data set directory.\n\n"
        f"<details><summary>Commands and training cost</summary>\n\n"
        f"```\n{listing}\n```\n\n</details>"
    )


def _has_seed(score):
    return "seed" in score.spec.overrides


def _format_train_arguments(score, run_name):
    spec = score.spec
    settings = dict(setting.split("=", 1) for setting in spec.settings.split())
    if _has_seed(score):
        settings["seed"] = "SEED"
    arguments = [spec.recipe]
    if not spec.resolved_recipe.dataset.generated:
        arguments.append("--data DIR")
    arguments.append(f"--output {run_name}")
    arguments += [f"--set {key}={value}" for key, value in settings.items()]
    return " ".join(arguments)


def _format_cost(score, default_hardware):
    cost = score.cost
    *pretraining_steps, steps = cost["steps"]
    duration = f"{format_minutes(score)} minutes"
    if cost.get("shared_pretraining"):
        duration += " excluding pretraining"
    if cost["hardware"] != default_hardware:
        duration += f" on {cost['hardware']}"
    pretraining = [f"{count:,} pretraining steps" for count in pretraining_steps]
    return ", ".join([*pretraining, f"{steps:,} steps", duration])
