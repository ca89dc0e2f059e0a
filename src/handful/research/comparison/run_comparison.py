"""Scoring several runs on the same episodes, with the seeds of one recipe averaged into a row."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from handful.core.evaluation_result import Difference, Result
from handful.data.examples import read_examples
from handful.encoders.directories import is_run_directory
from handful.research.comparison.image_cache import EvaluationImageCache
from handful.research.comparison.method_comparison import (
    ResultGrid,
    compare_methods,
    is_feature_file,
    open_requested_encoder,
    prepare_run_scoring,
    score_target,
)
from handful.research.comparison.overlap import describe_overlap, warn_about_overlap
from handful.research.comparison.pairing import prefix_errors, require_paired
from handful.research.comparison.request import EvaluationRequest
from handful.research.datasets.splits import SPLIT_NAMES
from handful.research.episodes.devices import choose_device
from handful.research.evaluation.scores import MeanEstimate
from handful.research.experiments.run import Run
from handful.research.reporting.row_names import (
    BackboneLabel,
    build_row_names,
    describe_backbone,
    find_differing_settings,
    get_dataset_label,
    get_training_settings,
)
from handful.research.reporting.table import ComparisonRow, ComparisonTable
from handful.utils.errors import InputError, create_unknown_name_error, require

logger = logging.getLogger(__name__)

UNFINISHED_NOTE = "training had not finished"


def compare_runs(
    runs: Iterable[str | Path | Run] | str | Path | Run,
    *,
    methods: Sequence[str] | str = (),
    shots: Sequence[int] | int = (),
    ways: int | None = None,
    queries: int | None = None,
    episodes: int = 1000,
    imbalance: float | None = None,
    unlabelled: int = 0,
    draw: int | None = None,
    seed: int = 0,
    split: str = "test",
    generalised: bool = False,
    dataset: str | None = None,
    data: str | Path | None = None,
    device: str = "auto",
) -> ComparisonTable:
    """Score `runs` on the same episodes, as `handful evaluate RUN...` does.

    Args:
        runs: One or more runs or run directories. Runs that differ only in seed form one row.
        methods: Method specifications, such as `team:bisim=false`. Default: each run's method.
        shots: The shot counts, one table column for each. Default: 1, or the run's fixed shots.
        ways: Classes per episode. Default: 5, or the size of a fixed head.
        queries: Query images per class. Default: 15.
        episodes: The number of episodes.
        imbalance: The Dirichlet concentration of the queries' class distribution.
        unlabelled: Unlabelled images per class.
        draw: The index of the group of fixed shots to use as supports.
        seed: The seed of the episodes.
        split: `train`, `val` or `test`.
        generalised: Classify among the base and the novel classes together.
        dataset: Another data set to evaluate on, for a cross-domain test.
        data: The directory of `dataset`, or the new path of the runs' data.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.

    Returns:
        A table. `text("latex")` renders it for a paper, and `as_json()` returns its values.
    """
    run_list = [runs] if isinstance(runs, str | Path | Run) else list(runs)
    require(bool(run_list), "`runs` is empty. Pass at least one run.")
    if split not in SPLIT_NAMES:
        raise create_unknown_name_error("split", split, SPLIT_NAMES)
    directories = [run.directory if isinstance(run, Run) else Path(run) for run in run_list]
    episode_options = {
        "ways": ways,
        "queries": queries,
        "episodes": episodes,
        "imbalance": imbalance,
        "unlabelled": unlabelled,
        "draw": draw,
        "seed": seed,
    }
    method_list = methods.split(",") if isinstance(methods, str) else list(methods)
    request = EvaluationRequest(
        directories[0],
        method_list or [None],
        {name: value for name, value in episode_options.items() if value is not None},
        data_directory=Path(data) if data else None,
        split=split,
        generalised=generalised,
        device=device,
        shots=[shots] if isinstance(shots, int) else list(shots),
        dataset=dataset,
    )
    return _tabulate_targets(directories, request)


def evaluate_targets(
    targets: Sequence[Path], *, as_table: bool, **request_fields: Any
) -> ComparisonTable | list[Result]:
    """Score several runs, or one target of any kind: the entry point of `handful evaluate`.

    Args:
        as_table: Return a table instead of a list of results. Required for several targets.
        request_fields: The fields of `EvaluationRequest` other than `target`.
    """
    request = EvaluationRequest(targets[0], **request_fields)
    return _tabulate_targets(targets, request) if as_table else compare_methods(request)


def _tabulate_targets(targets: Sequence[Path], request: EvaluationRequest) -> ComparisonTable:
    if len(targets) == 1 and not is_run_directory(targets[0]):
        return _tabulate_frozen_features(request)
    # Reject invalid options before opening any run.
    request.build_protocols()
    choose_device(request.device)
    for target in targets:
        if not is_run_directory(target):
            raise InputError(f"{target} is not a run, and only runs can be evaluated together.")
    runs = []
    for target in targets:
        with prefix_errors(target, enabled=len(targets) > 1):
            runs.append(replace(request, target=target).open_run())
    return _tabulate_runs(runs, _apply_fixed_ways(runs, request))


def _tabulate_runs(runs: Sequence[Run], request: EvaluationRequest) -> ComparisonTable:
    """Validate all `runs`, and only then score them."""
    has_several_runs = len(runs) > 1
    images = EvaluationImageCache(request)
    require_paired(runs, request, images)
    groups = _group_by_recipe(runs)
    jobs = {}
    notes = {}
    for run in runs:
        with prefix_errors(run.directory, has_several_runs):
            jobs[run.directory] = prepare_run_scoring(run, request, images)
            notes[run.directory] = _collect_notes(run, request, images)
    grids = {}
    for number, run in enumerate(runs, 1):
        if has_several_runs:
            logger.info("Scoring %s, %d of %d.", run.directory, number, len(runs))
        with prefix_errors(run.directory, has_several_runs):
            grids[run.directory] = jobs.pop(run.directory)()  # Popping the job frees its networks.
    rows = [row for group in groups for row in _build_rows(group, grids, notes, request)]
    uses_all_classes = request.dataset and not images.list_files(runs[0]).recipe.dataset.split
    return ComparisonTable(
        rows=_add_paired_differences(_disambiguate_rows(rows)),
        tested_on=get_dataset_label(
            request.dataset or runs[0].recipe.data.name, runs[0].data_directory
        ),
        split=None if uses_all_classes else request.split,
        generalised=request.generalised,
    )


def _tabulate_frozen_features(request: EvaluationRequest) -> ComparisonTable:
    """Build the table of a directory of classes or a feature file."""
    grid = score_target(request)
    provenance: dict[str, Any] = {"backbone": BackboneLabel(request.encoder or "default", True)}
    if is_feature_file(request.target):
        provenance = {"backbone": BackboneLabel("stored features", None)}
    elif run_directory := open_requested_encoder(request).run:
        run = Run.open(run_directory)
        overlap = describe_overlap(run, read_examples(request.target).group_by_class())
        provenance = {
            "backbone": describe_backbone(run),
            "trained_on": get_dataset_label(run.recipe.data.name, run.data_directory),
            "runs": (run.directory,),
            "seeds": (run.recipe.seed,),
            "notes": (overlap,) if overlap else (),
        }
    rows = [
        ComparisonRow(
            results[0].method,
            results=tuple(results),
            per_seed=tuple((result.mean,) for result in results),
            **provenance,
        )
        for results in grid
    ]
    return ComparisonTable(_add_paired_differences(rows), request.target.resolve().name)


def _apply_fixed_ways(runs: Sequence[Run], request: EvaluationRequest) -> EvaluationRequest:
    """Return `request` with the size of any fixed head as the default `ways` of all runs."""
    directories_by_ways = {
        run.recipe.train.ways: run.directory
        for run in runs
        if run.recipe.traits.fixed_ways and not run.recipe.dataset.generated
    }
    if "ways" in request.episode_options or not directories_by_ways:
        return request
    (ways, directory), *conflicts = directories_by_ways.items()
    if conflicts:
        other_ways, other_directory = conflicts[0]
        raise InputError(
            f"Cannot pair {directory} with {other_directory}: they have fixed heads for {ways} and "
            f"{other_ways} ways."
        )
    if any(run.recipe.dataset.generated for run in runs):
        return request  # `require_paired` rejects this combination with a clearer message.
    return replace(request, episode_options=request.episode_options | {"ways": ways})


def _group_by_recipe(runs: Sequence[Run]) -> list[list[Run]]:
    """Group the runs that differ only in seed, sorting each group by seed."""
    groups: dict[str, dict[int, Run]] = {}
    for run in runs:
        runs_by_seed = groups.setdefault(repr(sorted(get_training_settings(run).items())), {})
        if duplicate := runs_by_seed.get(run.recipe.seed):
            raise InputError(
                f"{duplicate.directory} and {run.directory} have the same recipe and the same "
                "seed, so "
                "they would understate the variance between seeds. Pass only one of them."
            )
        runs_by_seed[run.recipe.seed] = run
    return [[group[seed] for seed in sorted(group)] for group in groups.values()]


def _collect_notes(run: Run, request: EvaluationRequest, images: EvaluationImageCache) -> list[str]:
    """Log and return the caveats of a run: class overlap and unfinished training."""
    notes = []
    if request.dataset and (overlap := warn_about_overlap(run, images.list_files(run).files)):
        notes.append(overlap)
    if not run.is_finished():
        logger.warning("%s has not finished training.", run.directory)
        notes.append(UNFINISHED_NOTE)
    return notes


def _build_rows(
    runs: Sequence[Run],
    grids: dict[Path, ResultGrid],
    notes: dict[Path, list[str]],
    request: EvaluationRequest,
) -> list[ComparisonRow]:
    """Build one row per method from `runs`, the seeds of one recipe, with all its settings."""
    first_run = runs[0]
    run_method = first_run.recipe.method.name
    run_notes = [note for run in runs for note in notes[run.directory]]
    # With `dataset`, the run's data directory was replaced by that of the evaluation data.
    training_directory = (
        Run.open(first_run.directory).data_directory
        if request.dataset
        else first_run.data_directory
    )
    rows = {}
    for index, choice in enumerate(request.parse_methods(first_run)):
        columns = list(zip(*(grids[run.directory][index] for run in runs), strict=True))
        row_notes = list(run_notes)
        if setting_note := columns[0][0].metrics.get("setting"):
            row_notes.append(setting_note)
        rows[choice.text] = ComparisonRow(
            name=choice.text if choice.name == run_method else f"{choice.text} on {run_method}",
            backbone=describe_backbone(first_run),
            results=tuple(map(_average_results, columns)),
            per_seed=tuple(tuple(result.mean for result in column) for column in columns),
            trained_on=get_dataset_label(first_run.recipe.data.name, training_directory),
            runs=tuple(run.directory for run in runs),
            seeds=tuple(run.recipe.seed for run in runs),
            settings=get_training_settings(first_run),
            notes=tuple(dict.fromkeys(row_notes)),
            has_class_overlap=any(note != UNFINISHED_NOTE for note in run_notes),
        )
    return list(rows.values())


def _average_results(results: Sequence[Result]) -> Result:
    """Average the results of several seeds, episode by episode."""
    if len(results) == 1:
        return results[0]
    per_episode = np.mean([result.per_episode for result in results], 0)
    metrics = {}
    for name, value in results[0].metrics.items():
        if all(name in result.metrics for result in results):
            values = [result.metrics[name] for result in results]
            metrics[name] = value if isinstance(value, str) else float(np.mean(values))
    mean, ci95 = MeanEstimate.from_samples(per_episode)
    return replace(
        results[0],
        mean=mean,
        ci95=ci95,
        seconds=sum(result.seconds for result in results),
        metrics=metrics,
        per_episode=per_episode.tolist(),
    )


def _disambiguate_rows(rows: Sequence[ComparisonRow]) -> list[ComparisonRow]:
    """Reduce the settings of same-named rows to those that differ, and add them to the names."""
    renamed_rows = list(rows)
    for method_name in dict.fromkeys(row.name for row in rows):
        indices = [index for index, row in enumerate(rows) if row.name == method_name]
        differences = find_differing_settings([rows[index].settings for index in indices])
        names = build_row_names(method_name, differences)
        for index, settings, name in zip(indices, differences, names, strict=True):
            renamed_rows[index] = replace(rows[index], name=name, settings=settings)
    return renamed_rows


def _add_paired_differences(rows: Sequence[ComparisonRow]) -> tuple[ComparisonRow, ...]:
    """Return `rows` with each result's paired difference from the first row."""
    baseline, *other_rows = rows
    updated_rows = [baseline]
    for row in other_rows:
        results = []
        for column, result in enumerate(row.results):
            estimate = row.compute_paired_difference(baseline, column)
            results.append(replace(result, difference=Difference(baseline.name, *estimate)))
        updated_rows.append(replace(row, results=tuple(results)))
    return tuple(updated_rows)
