"""The messages about a model's fit and about a run's predictions. Each suggests an action."""

import math
from dataclasses import dataclass

from handful.classification.accuracy_estimation import AccuracyEstimate
from handful.core.predictor import Diagnostic
from handful.core.report import CrossValidationReport
from handful.model import Model
from handful.pipeline.statistics import PredictionStatistics
from handful.utils.errors import format_truncated_list

# The message for each `Diagnostic.code`. A list among its values is abbreviated.
_MESSAGES = {
    "good_class": "'{good_class}' is the good class, and every other is a defect.",
    "local_anomalies": (
        "An image is rejected if a region of it is unlike every example of '{good_class}'."
    ),
    "global_anomalies": (
        "An image is rejected if, as a whole, it is unlike the examples of '{good_class}'."
    ),
    "threshold_from_prior": (
        "There are too few distinct examples to fit the threshold, so it is a default and may be "
        "far off. Give about ten, or sort the images by novelty."
    ),
    "false_positive_rate": (
        "About {percent:g}% of good images should be rejected; --false-alarms sets that rate."
    ),
    "outlier_examples": "These examples are outliers, so check that they are good: {examples}.",
    "names_only": (
        "With names alone, accuracy cannot be estimated, and confidence cannot be calibrated. "
        "Check some predictions, and add an example of each class."
    ),
    "names_ignored": (
        "The examples do not match their classes' names, so those names are not used. Describe "
        "what is visible to make them count."
    ),
    "names_weak": (
        "The examples match their classes' names only in part, so those count little. Describe "
        "what is visible to make them count more."
    ),
    "names_used": "The examples match their classes' names, so those count too.",
    "classes_without_examples": (
        "Known only by name, so accuracy cannot be estimated and confidence cannot be calibrated: "
        "{classes}. Add an example of each."
    ),
    "negated_classes": "No image is marked unknown, because a class negates another: {classes}.",
}
_DEFAULT_ISSUE_COUNT = 5
# A run suggests a distribution shift if it rejects this fraction of at least this many images.
_SHIFT_REJECT_FRACTION = 2 / 3
_MIN_SHIFT_IMAGE_COUNT = 5


@dataclass(frozen=True)
class PrintableReport(CrossValidationReport):
    """The cross-validation report of `FewShotClassifier.review_`."""

    def lines(self, suspects: int = _DEFAULT_ISSUE_COUNT) -> list[str]:
        """Return the command's messages, naming at most `suspects` mislabelled examples."""
        return [*_describe_accuracy(self), *_describe_report(self, suspects, True)]


def describe_size(model: Model) -> str:
    """Return a phrase such as `3 classes from 15 examples and 2 negative examples`."""
    example_count = len(model.examples)
    source = format_count(example_count, "example") if example_count else "their names"
    if model.negatives:
        source += f" and {format_count(len(model.negatives), 'negative example')}"
    return f"{format_count(len(model.classes), 'class', 'classes')} from {source}"


def describe_fit(model: Model) -> list[str]:
    """Return the cross-validated accuracy, followed by `describe_issues`."""
    return [*_describe_accuracy(model.report), *describe_issues(model)]


def describe_issues(model: Model, max_label_issues: int = _DEFAULT_ISSUE_COUNT) -> list[str]:
    """Return what to check or improve in `model`.

    The cross-validated accuracy is omitted, since it misleads once hard images are examples.
    """
    diagnostics = model.predictor.get_diagnostics(model.examples)
    report_lines = _describe_report(model.report, max_label_issues, model.supports_cross_validation)
    return [*map(_format_diagnostic, diagnostics), *report_lines]


def describe_predictions(
    statistics: PredictionStatistics, max_label_issues: int = _DEFAULT_ISSUE_COUNT
) -> list[str]:
    """Return the expected accuracy of a run's labels, and what to check."""
    model = statistics.model
    if model.traits.from_attributes:
        return ["Confidence is uncalibrated with attributes, and accuracy cannot be estimated."]
    if model.traits.transductive:
        return [
            "This method is transductive: each prediction depends on the other images, and "
            "confidence is uncalibrated. Candidates, unknown and what follows are the default "
            "method's.",
            *_describe_accuracy(model.report),
            *describe_issues(model, max_label_issues),
        ]
    estimate = statistics.estimate_accuracy()
    lines = [describe_estimate(estimate)] if estimate else []
    return [*lines, *describe_issues(model, max_label_issues), *_describe_shift(statistics)]


def describe_estimate(estimate: AccuracyEstimate) -> str:
    correct_count, image_count = estimate.correct_count, estimate.image_count
    if image_count == 1:
        return f"This label is about {correct_count:.0%} likely to be right."
    low, high = math.floor(estimate.lower_bound), math.ceil(estimate.upper_bound)
    return (
        f"About {round(correct_count):,} of these {image_count:,} labels should be right "
        f"({correct_count / image_count:.0%}; probably between {low:,} and {high:,})."
    )


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    return f"{count:,} {singular if count == 1 else plural or f'{singular}s'}"


def _format_diagnostic(diagnostic: Diagnostic) -> str:
    values = {
        name: format_truncated_list(value) if isinstance(value, list) else value
        for name, value in diagnostic.values.items()
    }
    return _MESSAGES[diagnostic.code].format_map(values)


def _describe_accuracy(report: CrossValidationReport) -> list[str]:
    if report.accuracy is None or report.interval is None:
        return []
    low, high = report.interval
    return [
        f"Expect about {report.accuracy:.0%} right (95% interval {low:.0%} to {high:.0%}) on "
        "images like these examples, by cross-validation."
    ]


def _describe_report(
    report: CrossValidationReport, max_label_issues: int, supports_cross_validation: bool
) -> list[str]:
    lines = []
    if report.near_copies:
        lines.append(
            f"Near-duplicate examples, which add little: {report.near_copies:,}. Add varied images "
            "instead."
        )
    if report.accuracy is None and supports_cross_validation:
        lines.append(
            "There are too few examples for cross-validation, so confidence, candidates and "
            "unknown use default thresholds. Give about five distinct examples of each class."
        )
    elif report.untested and supports_cross_validation:
        lines.append(
            "Add examples of these classes, which have only one: "
            f"{format_truncated_list(report.untested)}."
        )
    pairs = [
        f"{first} and {second} ({count})" for first, second, count in report.count_confused_pairs()
    ]
    if pairs:
        lines.append(
            f"Confused with each other, so add examples of them: {format_truncated_list(pairs, 3)}."
        )
    lines += [
        f"Mislabelled? {issue.example} is labelled {issue.label}, but looks like "
        f"{issue.looks_like}."
        for issue in report.suspects[:max_label_issues]
    ]
    if len(report.suspects) > max_label_issues > 0:
        remaining_count = len(report.suspects) - max_label_issues
        lines.append(f"{remaining_count:,} more look mislabelled; --report lists them.")
    return lines


def _describe_shift(statistics: PredictionStatistics) -> list[str]:
    """Warn if so many images were rejected that the imaging, not the parts, may have changed."""
    rejected_count, image_count = statistics.rejected_count, statistics.new_image_count
    min_rejected_count = math.ceil(_SHIFT_REJECT_FRACTION * image_count)
    if image_count < _MIN_SHIFT_IMAGE_COUNT or rejected_count < min_rejected_count:
        return []
    return [
        f"Most images were rejected ({rejected_count:,} of {image_count:,}). Unless they are "
        "defective, the set-up seems to have changed: the camera, the lighting, or the parts' "
        "orientation. Restore it, or add good examples that were taken like these."
    ]
