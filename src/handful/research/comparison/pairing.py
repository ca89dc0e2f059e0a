"""Checking that several runs would be evaluated on identical tasks, as a paired test requires."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from handful.research.comparison.image_cache import EvaluationImageCache
from handful.research.comparison.request import EvaluationRequest
from handful.research.datasets.dataset_images import ClassFiles, get_image_name
from handful.research.experiments.run import Run
from handful.utils.errors import HandfulError, InputError, format_truncated_list
from handful.utils.storage import compute_file_digest

type _RunPair = tuple[Run, Run]

_SAME_DATASET_HINT = "To score both on one data set, pass `dataset` and `data`."
_SAME_COPY_HINT = "To score both on one copy, pass its directory as `data`."


@contextmanager
def prefix_errors(run_directory: Path, enabled: bool = True) -> Iterator[None]:
    """Prefix a HandfulError's message with `run_directory`, unless it already starts with it."""
    try:
        yield
    except HandfulError as error:
        if not enabled or str(error).startswith((f"{run_directory} ", f"{run_directory}{os.sep}")):
            raise
        raise type(error)(f"{run_directory}: {error}") from error


def require_paired(
    runs: Sequence[Run], request: EvaluationRequest, images: EvaluationImageCache
) -> None:
    """Raise InputError if the evaluation tasks of `runs` would differ. Decodes no image."""
    first = runs[0]
    compute_digest = cache(compute_file_digest)
    for other in runs[1:]:
        pair = (first, other)
        reason = (
            _find_task_mismatch(pair, request)
            or _find_episode_mismatch(pair, request)
            or _find_class_mismatch(pair, request)
            or _find_file_mismatch(pair, images, compute_digest)
        )
        if reason:
            raise InputError(f"Cannot pair {first.directory} with {other.directory}: {reason}")


def _find_task_mismatch(pair: _RunPair, request: EvaluationRequest) -> str | None:
    first, other = (run.recipe for run in pair)
    if first.traits.from_attributes != other.traits.from_attributes:
        return "one is zero-shot, and the other takes examples."
    if first.data.name != other.data.name and not request.dataset:
        reason = f"one was trained on {first.data.name}, and the other on {other.data.name}."
        is_generated = first.dataset.generated or other.dataset.generated
        return reason if is_generated else f"{reason} {_SAME_DATASET_HINT}"
    if first.is_navigation and first.policy.reach != other.policy.reach:
        return (
            f"their goals differ, with policy.reach {first.policy.reach} and {other.policy.reach}."
        )
    return None


def _find_episode_mismatch(pair: _RunPair, request: EvaluationRequest) -> str | None:
    recipe = pair[0].recipe
    if recipe.traits.from_attributes:
        return None
    protocols = []
    for run in pair:
        with prefix_errors(run.directory):
            protocols.append(request.build_protocols(run)[0])
    first, other = protocols
    if recipe.dataset.generated:
        if first == other:
            return None
        return (
            f"they were trained with {first.shots} and {other.shots} shots, and {first.queries} "
            f"and {other.queries} queries. Pass `shots` and `queries`."
        )
    first_draw, other_draw = first.draw, other.draw
    if request.generalised:  # This test always uses fixed shots, by default the first group.
        first_draw, other_draw = first_draw or 0, other_draw or 0
    if (first.shots, first_draw) == (other.shots, other_draw):
        return None
    options = [
        f"`shots={protocol.shots}` `draw={protocol.draw}`"
        for run, protocol in zip(pair, protocols, strict=True)
        if request.has_fixed_shots(run)
    ]
    if len(options) == 1:
        return f"one was trained with fixed novel shots. To use those for both, add {options[0]}."
    return f"they were trained with different fixed novel shots, {' and '.join(options)}."


def _find_class_mismatch(pair: _RunPair, request: EvaluationRequest) -> str | None:
    first, other = pair
    if request.dataset or first.recipe.dataset.generated:
        return None
    for split_name in _list_evaluated_splits(first, request):
        first_classes, other_classes = first.split[split_name], other.split[split_name]
        if unmatched := sorted(set(first_classes) ^ set(other_classes)):
            return (
                f"their {split_name} classes differ, in {format_truncated_list(unmatched, 3)}. "
                f"{_SAME_DATASET_HINT}"
            )
        if first_classes != other_classes:
            return (
                f"their splits list the {split_name} classes in different orders. "
                f"{_SAME_DATASET_HINT}"
            )
    if request.generalised:
        for key in ("data.holdout", "data.train_on_val"):
            first_value, other_value = (run.recipe.to_flat_dict()[key] for run in pair)
            if first_value != other_value:
                values = f"{first_value} and {other_value}".lower()
                return f"they hold out different images, with {key} {values}."
    return None


def _list_evaluated_splits(run: Run, request: EvaluationRequest) -> list[str]:
    if not request.generalised:
        return [request.split]
    base_splits = ["train", "val"] if run.recipe.data.train_on_val else ["train"]
    return [*base_splits, request.split]


def _find_file_mismatch(
    pair: _RunPair, images: EvaluationImageCache, compute_digest: Callable[[str], str]
) -> str | None:
    dataset = pair[0].recipe.dataset
    if dataset.generated:
        return None
    directories = []
    for run in pair:
        with prefix_errors(run.directory):
            directories.append(run.get_data_directory())
    if directories[0].samefile(directories[1]):
        return None
    if dataset.has_precomputed_features:
        return f"their features are in {directories[0]} and in {directories[1]}. {_SAME_COPY_HINT}"

    def identify_images(class_files: ClassFiles, class_name: str) -> list[tuple[object, ...]]:
        return [
            (get_image_name(file), compute_digest(os.fspath(file)), getattr(file, "box", None))
            for file in class_files[class_name]
        ]

    first, other = (images.list_files(run).files for run in pair)
    differing_classes = [
        name for name in first if identify_images(first, name) != identify_images(other, name)
    ]
    if differing_classes:
        return (
            f"{directories[0]} and {directories[1]} hold different images of "
            f"{format_truncated_list(differing_classes, 3)}. {_SAME_COPY_HINT}"
        )
    return None
