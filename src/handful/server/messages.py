"""The labelling page's text for a stopping status, a spot check and an export."""

from pathlib import Path
from typing import NamedTuple

from handful.data.labels import UNKNOWN_DIRECTORY
from handful.labelling.result_export import ExportSummary
from handful.labelling.spot_check import SpotCheckResult
from handful.labelling.stopping import (
    TARGET_ACCURACY,
    StoppingReason,
    StoppingStatus,
    round_accuracy,
    round_interval,
)
from handful.outputs.diagnostics import describe_size, format_count


class StatusMessage(NamedTuple):
    headline: str
    advice: str


_ACCURACY_HEADLINE = "About {accuracy:.0%} accuracy"
_STATUS_TEMPLATES: dict[StoppingReason, StatusMessage] = {
    "no_images": StatusMessage("No images left to label", "No readable image has a class."),
    "all_labelled": StatusMessage("All images are labelled", "Press Finish to save the results."),
    "verdicts_only": StatusMessage(
        "Pass or reject", "Correct the wrong verdicts. Run a spot check to measure their accuracy."
    ),
    "too_few_classes": StatusMessage(
        "Create your classes", "Predictions start once two classes have an image."
    ),
    "too_few_examples": StatusMessage(
        "No accuracy estimate yet", "Label {missing_count} more to get one."
    ),
    "empty_class": StatusMessage(
        "No accuracy estimate yet", "Label an image of '{class_name}', or remove that class."
    ),
    "fit_pending": StatusMessage("Fitting the model", "An accuracy estimate will follow shortly."),
    "below_target": StatusMessage(
        _ACCURACY_HEADLINE, "Likely range: {interval}. Keep labelling: the target is {target:.0%}."
    ),
    "wide_interval": StatusMessage(
        _ACCURACY_HEADLINE,
        "Likely range: {interval}. Label more images or run a spot check to confirm it.",
    ),
    "rare_class": StatusMessage(
        _ACCURACY_HEADLINE,
        "Likely range: {interval}. You can stop, but '{class_name}' has too few examples to "
        "evaluate.",
    ),
    "target_reached": StatusMessage(
        _ACCURACY_HEADLINE,
        "Likely range: {interval}. You can stop. A spot check can confirm the estimate.",
    ),
}


def describe_stopping_status(status: StoppingStatus) -> StatusMessage:
    values: dict[str, object] = {
        "missing_count": status.missing_count,
        "class_name": status.class_name,
        "target": TARGET_ACCURACY,
    }
    if status.accuracy is not None and status.interval:
        values["accuracy"] = round_accuracy(status.accuracy)
        values["interval"] = _format_interval(status.interval)
    headline, advice = _STATUS_TEMPLATES[status.reason]
    return StatusMessage(headline.format_map(values), advice.format_map(values))


def describe_spot_check(result: SpotCheckResult) -> StatusMessage:
    advice = "You can stop." if result.may_stop else "Label more images to improve it."
    return StatusMessage(
        f"Spot check: {result.correct_count} of {result.sample_size} predictions correct",
        f"After {format_count(result.labelled_count, 'label')}, the accuracy over all images was "
        f"about {result.accuracy:.0%} (95% interval {_format_interval(result.interval)}). {advice}",
    )


def describe_export(summary: ExportSummary, model_directory: Path, table_path: Path) -> list[str]:
    """Return one message for each output of `summary`."""
    has_verdicts = summary.model.good_class is not None
    messages = [
        f"Saved {model_directory}: {describe_size(summary.model)}.",
        f"Wrote {format_count(summary.row_count, 'label')} to {table_path} "
        f"({summary.checked_count:,} marked as checked).",
    ]
    if has_verdicts:
        passed_count = summary.row_count - summary.rejected_count
        messages.append(f"Passed {passed_count:,} and rejected {summary.rejected_count:,}.")
    if copies := summary.copies:
        messages.append(copies.format_summary())
        if summary.unknown_count:
            kind = "Rejects of no class" if has_verdicts else "None of the classes"
            unknown_directory = copies.root / UNKNOWN_DIRECTORY
            messages.append(f"{kind}, in {unknown_directory}: {summary.unknown_count:,}.")
    return messages


def _format_interval(interval: tuple[float, float]) -> str:
    return "{:.0%} to {:.0%}".format(*round_interval(*interval))
