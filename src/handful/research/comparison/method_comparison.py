"""Scoring several methods on the same episodes of a run, an image directory or a feature file."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch

from handful.core.arrays import l2_normalize
from handful.core.evaluation_result import BaselineDifference, EpisodeShape, EvaluationResult
from handful.data.embeddings import read_embeddings
from handful.data.examples import read_examples
from handful.encoders.directories import is_run_directory
from handful.encoders.encoder import Encoder
from handful.encoders.features import PIXEL_VIEW
from handful.pipeline.example_encoding import encode_examples
from handful.research.adapters.learner_head import LearnerHead
from handful.research.comparison.generalised_task import GeneralisedTask
from handful.research.comparison.image_cache import EvaluationImageCache
from handful.research.comparison.overlap import warn_about_overlap
from handful.research.comparison.request import EvaluationRequest
from handful.research.episodes.devices import choose_device
from handful.research.episodes.labelled import LabelledSet
from handful.research.episodes.novel import get_shot_range
from handful.research.episodes.sampler import check_class_sizes
from handful.research.evaluation.evaluate import evaluate
from handful.research.evaluation.generalised import evaluate_generalised
from handful.research.evaluation.scores import EvaluationScores
from handful.research.experiments.batch_sources import EpisodeProtocol
from handful.research.experiments.generated_tasks import score_generated_tasks
from handful.research.experiments.run import Run
from handful.research.experiments.zero_shot import evaluate_zero_shot
from handful.utils.errors import require

FIXED_SHOTS_NOTE = "novel shots seen in training"

# Indexed by method, then by shot count.
type ResultGrid = list[list[EvaluationResult]]
# One method's scores at each shot count.
type _MethodScores = list[tuple[EvaluationScores, EpisodeShape]]
type _HeadScorer = Callable[[LearnerHead, LabelledSet], _MethodScores]


class _NamedHead(NamedTuple):
    name: str
    head: LearnerHead


def compare_methods(request: EvaluationRequest) -> list[EvaluationResult]:
    """Score the requested methods. Results are ordered by shot count, then by method."""
    return [result for column in zip(*score_target(request), strict=True) for result in column]


def score_target(request: EvaluationRequest) -> ResultGrid:
    """Score each requested method at each shot count on `request.target`."""
    protocols = request.build_protocols()
    choose_device(request.device)  # Reject an unavailable device before reading any data.
    if is_run_directory(request.target):
        return prepare_run_scoring(request.open_run(), request, EvaluationImageCache(request))()
    require(
        request.data_directory is None and not (request.generalised or request.dataset),
        f"`data`, `dataset` and `generalised` apply only to a run, which {request.target} is not.",
    )
    if is_feature_file(request.target):
        return _score_feature_file(request, protocols)
    return _score_image_directory(request, protocols)


def is_feature_file(target: Path) -> bool:
    """Return True if `target` is an `.npz` file, as `handful embed` writes."""
    return target.suffix.lower() == ".npz" and target.is_file()


def open_requested_encoder(request: EvaluationRequest) -> Encoder:
    """Return the encoder for a target that is a directory of classes."""
    name = request.encoder or "default"
    return Encoder.from_name(name, request.device, request.precision, request.use_cache)


def prepare_run_scoring(
    run: Run, request: EvaluationRequest, images: EvaluationImageCache
) -> Callable[[], ResultGrid]:
    """Validate the run's weights, methods and data, and return a function that scores them."""
    if run.recipe.dataset.generated:
        return _prepare_generated_scoring(run, request)
    if run.recipe.traits.from_attributes:
        return _prepare_zero_shot_scoring(run, request)
    return _prepare_image_scoring(run, request, images)


def _prepare_image_scoring(
    run: Run, request: EvaluationRequest, images: EvaluationImageCache
) -> Callable[[], ResultGrid]:
    heads = _build_heads(request, run)
    protocols = request.build_protocols(run)
    has_fixed_shots = request.has_fixed_shots(run)
    if request.generalised:
        max_shots = max(
            get_shot_range(protocol.shots, protocol.draw or 0).stop for protocol in protocols
        )
        task = images.load_generalised_task(run, max_shots)
        pixels = task.data
        ways = len(task.class_ids)
        score_head = partial(_score_generalised_task, protocols, task)
    else:
        pixels = images.load_images(run)
        ways = protocols[0].ways
        score_head = partial(_score_episodes, protocols, has_fixed_shots)
        _check_data_size(protocols, pixels)
    for _, head in heads:
        head.learner.require_ways(ways)

    def score_run() -> ResultGrid:
        device = choose_device(request.device)
        encode_once = cache(lambda: pixels.encode_inputs(run.load_backbone().to(device), device))
        grid = _score_heads(
            heads, lambda head: pixels if head.on_pixels else encode_once(), score_head
        )
        if has_fixed_shots:
            for results in grid:
                for result in results:
                    result.metrics["setting"] = FIXED_SHOTS_NOTE
        return grid

    return score_run


def _prepare_generated_scoring(run: Run, request: EvaluationRequest) -> Callable[[], ResultGrid]:
    run_method = run.recipe.method.name
    choices = request.parse_methods(run)
    require(
        all(choice.name == run_method for choice in choices),
        f"For a run on generated tasks, `method` must be its trained method, {run_method}.",
    )
    protocols = request.build_protocols(run)
    models = [run.load(**choice.options) for choice in choices]

    def score_model(model: torch.nn.Module) -> _MethodScores:
        return [
            (
                score_generated_tasks(run.recipe, model, protocol, request.split, request.device),
                replace(_build_episode_shape(protocol), ways=None),
            )
            for protocol in protocols
        ]

    names = [choice.text for choice in choices]
    return lambda: _build_result_grid(names, [score_model(model) for model in models])


def _prepare_zero_shot_scoring(run: Run, request: EvaluationRequest) -> Callable[[], ResultGrid]:
    recipe = run.recipe
    choices = request.parse_methods(run)
    require(
        [choice.name for choice in choices] == [recipe.method.name],
        f"A zero-shot run has no examples, so `method` must be {recipe.method.name}.",
    )
    require(
        recipe.dataset.has_precomputed_features
        or recipe.data.holdout > 0
        or not request.generalised,
        "The generalised test needs held-out images. Train with the recipe key data.holdout.",
    )
    learner = LearnerHead.from_method(choices[0], run).learner

    def score_run() -> ResultGrid:
        conventional, generalised = evaluate_zero_shot(run, learner, request.split, request.device)
        metrics = {"T1": conventional.accuracy}
        if generalised:
            metrics["u"] = generalised.metrics["novel"]
            metrics["s"] = generalised.metrics["base"]
            metrics["H"] = generalised.metrics["H"]
        scores = generalised if generalised and request.generalised else conventional
        shape = EpisodeShape(len(scores.per_episode), shots=0, queries=None, episodes=1)
        return _build_result_grid([choices[0].text], [[(replace(scores, metrics=metrics), shape)]])

    return score_run


def _score_feature_file(request: EvaluationRequest, protocols: list[EpisodeProtocol]) -> ResultGrid:
    request.require_no_encoder()
    heads = _build_heads(request, None)
    features = LabelledSet.from_arrays(*read_embeddings(request.target))
    _check_data_size(protocols, features)
    return _score_heads(heads, lambda head: features, partial(_score_episodes, protocols, False))


def _score_image_directory(
    request: EvaluationRequest, protocols: list[EpisodeProtocol]
) -> ResultGrid:
    encoder = open_requested_encoder(request)
    run = Run.open(encoder.run) if encoder.run else None
    heads = _build_heads(request, run)
    examples = read_examples(request.target)
    if run:
        warn_about_overlap(run, examples.group_by_class())
    for protocol in protocols:
        check_class_sizes(Counter(examples.labels), protocol.ways, protocol.shots, protocol.queries)
    needs_pixels = any(head.on_pixels for _, head in heads)
    encoder = encoder.with_depth_scale(examples.paths)
    encoded = encode_examples(encoder, examples.paths, examples.labels, pixels=needs_pixels)
    features = encoded.features

    def get_inputs(head: LearnerHead) -> LabelledSet:
        rows = (
            features.views[PIXEL_VIEW]
            if head.on_pixels
            else features.concatenate_views(encoder.weights)
        )
        return LabelledSet.from_arrays(rows, examples.labels)

    return _score_heads(heads, get_inputs, partial(_score_episodes, protocols, False))


def _build_heads(request: EvaluationRequest, run: Run | None) -> list[_NamedHead]:
    has_unlabelled = bool(request.episode_options.get("unlabelled"))
    return [
        _NamedHead(
            choice.text,
            LearnerHead.from_few_shot_method(
                choice, run, request.device, has_unlabelled=has_unlabelled
            ),
        )
        for choice in request.parse_methods(run)
    ]


def _check_data_size(protocols: list[EpisodeProtocol], data: LabelledSet) -> None:
    """Raise InputError if `data` has too few classes or images for one of `protocols`."""
    for protocol in protocols:
        protocol.build_sampler(data)


def _score_heads(
    heads: list[_NamedHead],
    get_inputs: Callable[[LearnerHead], LabelledSet],
    score_head: _HeadScorer,
) -> ResultGrid:
    scores = [score_head(head, _prepare_inputs(head, get_inputs(head))) for _, head in heads]
    return _build_result_grid([name for name, _ in heads], scores)


def _prepare_inputs(head: LearnerHead, data: LabelledSet) -> LabelledSet:
    """Move `data` to the head's device, and L2-normalize it if the head requires that."""
    x = data.x.to(choose_device(head.device))
    return replace(data, x=l2_normalize(torch, x.flatten(1)) if head.normalizes_features else x)


def _score_episodes(
    protocols: list[EpisodeProtocol], seen_in_training: bool, head: LearnerHead, data: LabelledSet
) -> _MethodScores:
    method_scores = []
    for protocol in protocols:
        sampler = protocol.build_sampler(data, seen_in_training=seen_in_training)
        scores = evaluate(head.learner, sampler, protocol.episodes, head.device)
        method_scores.append((scores, _build_episode_shape(protocol)))
    return method_scores


def _score_generalised_task(
    protocols: list[EpisodeProtocol], task: GeneralisedTask, head: LearnerHead, data: LabelledSet
) -> _MethodScores:
    ways = len(task.class_ids)
    queries_per_class = (len(data.y) - task.support_count) // ways
    method_scores = []
    for protocol in protocols:
        subtask = replace(task, data=data).with_shots(protocol.shots, protocol.draw or 0)
        scores = evaluate_generalised(
            head.learner, *subtask.build_evaluation_arguments(subtask.data), head.device
        )
        shape = EpisodeShape(ways, protocol.shots, queries_per_class, episodes=1)
        method_scores.append((scores, shape))
    return method_scores


def _build_episode_shape(protocol: EpisodeProtocol) -> EpisodeShape:
    # These keys are printed by `evaluate --json`.
    json_fields = {
        "imbalance": protocol.imbalance,
        "seed": protocol.seed,
        "unlabelled": protocol.unlabelled,
        "draw": protocol.draw,
    }
    return EpisodeShape(
        protocol.ways, protocol.shots, protocol.queries, protocol.episodes, json_fields
    )


def _build_result_grid(names: list[str], scores_by_method: list[_MethodScores]) -> ResultGrid:
    """Convert scores to results, each with its paired difference from the first method."""

    def build_result(
        name: str, scores: EvaluationScores, shape: EpisodeShape, baseline: EvaluationScores
    ) -> EvaluationResult:
        difference = (
            None if scores is baseline else BaselineDifference(names[0], *scores.minus(baseline))
        )
        return EvaluationResult(
            method=name,
            shape=shape,
            mean=scores.mean,
            ci95=scores.ci95,
            seconds=scores.seconds,
            measure=scores.measure,
            transductive=scores.transductive,
            difference=difference,
            metrics=dict(scores.metrics),
            per_episode=scores.per_episode.tolist(),
        )

    baselines = [scores for scores, _ in scores_by_method[0]]
    return [
        [
            build_result(name, scores, shape, baseline)
            for (scores, shape), baseline in zip(method_scores, baselines, strict=True)
        ]
        for name, method_scores in zip(names, scores_by_method, strict=True)
    ]
