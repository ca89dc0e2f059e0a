"""Fits the stages of a classifier to class descriptions and to any examples."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from handful.classification.calibration import Calibration
from handful.classification.cascade import build_training_set
from handful.classification.cross_validation import cross_validate, generate_folds
from handful.classification.early_exit import EarlyExitRule
from handful.classification.novelty import compute_logits_and_novelty
from handful.classification.reporting import build_report
from handful.classification.stage import HeadStage, StageFitter
from handful.core.arrays import BoolArray, FloatArray, normalize_features
from handful.core.class_descriptions import ClassDescriptions
from handful.core.head import TrainingSet
from handful.core.predictor import FitRequest
from handful.core.report import CrossValidationReport
from handful.encoders.features import ImageFeatures
from handful.utils.errors import InputError
from handful.utils.hardware import limit_thread_pools
from handful.zero_shot import group_mixture
from handful.zero_shot.group_mixture import GroupMixture, compute_text_margin
from handful.zero_shot.matcher import TextMatcher
from handful.zero_shot.text_blend import TextBlend
from handful.zero_shot.text_stage import ExampleScorer, TextStage


@limit_thread_pools()
def fit_text_stages(
    request: FitRequest, descriptions: ClassDescriptions, view: str
) -> tuple[list[HeadStage], TextStage, CrossValidationReport]:
    """Return the early stages, the last stage and the report. `view` is compared with the texts."""
    examples = request.examples
    has_examples = np.isin(descriptions.classes, examples.classes if examples else [])
    _check_distinct_descriptions(descriptions, has_examples)
    matcher = TextMatcher.from_descriptions(descriptions)
    column_classes = np.arange(len(descriptions.classes))
    if not examples:
        return [], TextStage(view, matcher, column_classes), CrossValidationReport()

    training_set = build_training_set(request, examples.features)
    blend = TextBlend.fit(training_set, view, matcher.select_classes(has_examples))
    if (blend.weight or not has_examples.all()) and not matcher.is_plain:
        # After merging `shoes` into `hat`, examples of hats must not hide the description `shoes`.
        embeddings = normalize_features(examples.features.views[view])
        example_classes = np.flatnonzero(has_examples)[examples.class_indices]
        matcher, column_classes = matcher.split_uncovered_rows(embeddings, example_classes)
    column_has_examples = np.pad(has_examples, (0, len(column_classes) - len(has_examples)))
    if len(column_classes) > len(has_examples):
        blend = TextBlend.fit(training_set, view, matcher.select_classes(column_has_examples))

    # An early stage cannot score a class that has only a text, so there is then no early exit.
    priors = request.stage_priors if column_has_examples.all() else request.stage_priors[-1:]
    fitter = StageFitter.from_head(request.head, priors)
    (*early_stages, last_stage), out_of_fold = fitter.fit(training_set)

    def score_blended_fold(
        fold: TrainingSet, held_out: ImageFeatures
    ) -> list[tuple[FloatArray, FloatArray]]:
        """Refit the text weight in each fold, so that no held-out example influences it."""
        [reference] = fitter.reference_head.fit_blends(fold, [fold.view_weights], np.float32)
        logits, novelty = compute_logits_and_novelty(np, reference, held_out.views)
        fold_blend = TextBlend.fit(fold, view, blend.matcher)
        embeddings = normalize_features(held_out.views[view], np.float32)
        return [(fold_blend.blend_logits(np, embeddings, logits, reference.scale), novelty)]

    score_fold = score_blended_fold if blend.weight else fitter.select_last_stage().score_fold
    if blend.weight:
        [out_of_fold] = cross_validate(training_set, generate_folds(training_set), score_fold)
        calibration = Calibration.fit(out_of_fold, request.head.traits.log_gain_std)
        last_stage = replace(last_stage, calibration=calibration)
        early_stages = [_raise_exit_margin(stage, blend) for stage in early_stages]
    report = build_report(training_set, out_of_fold, last_stage, score_fold, examples)
    if not has_examples.all():
        report = replace(report, accuracy=None, interval=None)
    mixture = None
    if not column_has_examples.all():
        margin = compute_text_margin(training_set, view, matcher, column_has_examples)
        weights = group_mixture.RULE.compute_weights(margin)
        mixture = GroupMixture.from_weights(
            matcher, column_has_examples, blend.class_means, weights
        )
    text_stage = TextStage(view, matcher, column_classes, ExampleScorer(last_stage, blend), mixture)
    return early_stages, text_stage, report


def _raise_exit_margin(stage: HeadStage, blend: TextBlend) -> HeadStage:
    """Account for the texts, which can also overturn an early stage's prediction."""
    assert stage.exit_rule
    min_margin = stage.exit_rule.min_margin / (1 - blend.text_fraction)
    return replace(stage, exit_rule=EarlyExitRule(min_margin))


def _check_distinct_descriptions(descriptions: ClassDescriptions, has_examples: BoolArray) -> None:
    if (class_count := len(descriptions.classes)) < 2:
        raise InputError(
            f"At least two classes are needed, but got {class_count}. Write one name on each line."
        )
    classes_by_text = defaultdict(list)
    for index in np.flatnonzero(~has_examples):
        text = " ".join(descriptions.texts[index].lower().split())
        classes_by_text[text].append(descriptions.classes[index])
    for text, classes in classes_by_text.items():
        if len(classes) > 1:
            raise InputError(
                f"The classes '{classes[0]}' and '{classes[1]}' have no examples and the same "
                f"description, '{text}'. Describe how they differ."
            )
