"""Listing and decoding the evaluation images once for several runs."""

import re
from collections.abc import Callable, Hashable
from functools import cache
from pathlib import Path
from typing import Any

from handful.research.comparison.generalised_task import GeneralisedTask
from handful.research.comparison.request import EvaluationRequest
from handful.research.datasets.dataset_images import ClassFiles
from handful.research.episodes.labelled import LabelledSet
from handful.research.experiments.data_splits import SplitFiles, find_class_files
from handful.research.experiments.run import Run
from handful.research.recipes.recipe import DataSettings
from handful.utils.errors import InputError


class EvaluationImageCache:
    """Caches the file lists and decoded images of runs that are evaluated on the same files.

    Each directory is listed once, and the images are decoded once per distinct preprocessing.
    """

    def __init__(self, request: EvaluationRequest) -> None:
        self._request = request
        self._find_files = cache(_find_evaluation_files)
        self._decoded: dict[Hashable, Any] = {}

    def list_files(self, run: Run) -> SplitFiles:
        """List the evaluation files, with the preprocessing of `run` even on another data set."""
        request = self._request
        if request.generalised:
            return run.list_split_files(["train", request.split], True, self._find_files)
        if not request.dataset:
            return run.list_split_files(
                [request.split], request.has_fixed_shots(run), self._find_files
            )
        recipe = run.recipe.model_copy(update={"data": DataSettings(name=request.dataset)})
        load_split = recipe.dataset.split
        classes = tuple(load_split()[request.split]) if load_split else None
        files = self._find_files(request.dataset, run.get_data_directory(), classes)
        split = {request.split: list(files)}
        return SplitFiles(recipe, split, files, run.preprocessing, run.depth_scale)

    def load_images(self, run: Run) -> LabelledSet:
        """Return the decoded images of the requested split."""
        splits = self.list_files(run)
        return self._decode_once(
            splits, lambda: splits.decode_images(splits.select_files(self._request.split))
        )

    def load_generalised_task(self, run: Run, max_shots: int) -> GeneralisedTask:
        """Return the generalised task with the first `max_shots` supports of each novel class."""
        splits = self.list_files(run)
        return self._decode_once(
            splits,
            lambda: GeneralisedTask.from_split_files(splits, self._request.split, max_shots, 0),
            splits.count_classes("val"),
        )

    def _decode_once[Decoded](
        self, splits: SplitFiles, decode: Callable[[], Decoded], *extra_key: Hashable
    ) -> Decoded:
        key = (splits.preprocessing, splits.depth_scale, *extra_key)
        if key not in self._decoded:
            self._decoded[key] = decode()
        return self._decoded[key]


def _find_evaluation_files(
    dataset_name: str, data_directory: Path, classes: tuple[str, ...] | None
) -> ClassFiles:
    try:
        return find_class_files(dataset_name, data_directory, classes)
    except InputError as error:
        # The data set's hint names a recipe key, which only training accepts.
        hint = "For any other directory of classes, pass `dataset=folder`."
        raise InputError(re.sub(r"For any other .*data\.name.*", hint, str(error))) from error
