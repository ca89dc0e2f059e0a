"""The nine field datasets, which are hard for frozen encoders, and tasks sampled from them.

Each image is encoded once. Tasks are then fitted and predicted on those features, by the classes
that `classify` uses.
"""

import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.common import create_parser
from handful.core.examples import EncodedExamples
from handful.core.inference import run_predictor
from handful.core.predictions import Prediction
from handful.core.predictor import FitRequest
from handful.data.examples import read_examples
from handful.encoders.encoder import Encoder
from handful.encoders.features import DEFAULT_VIEW, ImageFeatures
from handful.encoders.presets import PRESET_STAGES
from handful.heads.kernel_ridge import KernelRidgeHead
from handful.model import Model
from handful.pipeline.example_encoding import encode_examples
from handful.pipeline.fitting import fit_encoded_examples, get_stage_priors
from handful.pipeline.statistics import PredictionStatistics
from handful.registry import DEFAULT_METHOD, MethodChoice

FIELD_DATASETS = (
    "blood-cells",
    "camera-trap",
    "clothing",
    "coffee-leaf",
    "kolektor",
    "plankton",
    "rsscn7",
    "solar-cells",
    "traffic-signs",
)
MAX_WAYS = 10
# Datasets on which `dinov2-small` is already accurate, with the image count to load.
EASY_DATASETS = {"cub100": 1000, "ucmerced": 525}
# Divided equally among the classes.
_IMAGES_PER_DATASET = 600
# Camera-trap frames whose numbers differ by at most this belong to one burst.
_MAX_BURST_GAP = 3


def predict_features(predictor, features):
    """Return a prediction for each row of `features`. No row counts as an example."""
    return list(run_predictor(predictor, features).to_predictions().values())


@dataclass(frozen=True)
class ClassificationResult:
    """A model's predictions for images that are not among its examples."""

    model: Model
    predictions: list[Prediction]

    def estimate_accuracy(self):
        """Return the accuracy estimate that `predict` would print."""
        statistics = PredictionStatistics(self.model)
        statistics.add_predictions(self.predictions)
        return statistics.estimate_accuracy()


@dataclass(frozen=True)
class EncodedDataset:
    """Labelled images with their features. The frames of one burst have equal `burst_ids`."""

    encoder: Encoder
    images: EncodedExamples
    burst_ids: np.ndarray

    def select_alternate_classes(self, parity):
        """Return the classes whose index has `parity`; in cub100, 0 is tuning and 1 is test."""
        rows = np.flatnonzero(self.images.class_indices % 2 == parity)
        return EncodedDataset(self.encoder, self.images.select_rows(rows), self.burst_ids[rows])

    def sample_classes(self, generator, ways=MAX_WAYS):
        return np.sort(generator.permutation(len(self.images.classes))[:ways])

    def sample_rows(self, generator, classes, shots):
        """Return `shots` random rows per class; `shots` is one count, or one per class."""
        counts = np.broadcast_to(shots, len(classes))
        members = (np.flatnonzero(self.images.class_indices == class_id) for class_id in classes)
        samples = [generator.permutation(rows)[:n] for rows, n in zip(members, counts, strict=True)]
        return np.concatenate(samples)

    def find_query_rows(self, classes, examples):
        """Return the rows of `classes` that share no burst with a row of `examples`."""
        is_independent = ~np.isin(self.burst_ids, self.burst_ids[examples])
        return np.flatnonzero(np.isin(self.images.class_indices, classes) & is_independent)

    def sample_task(self, generator, shots, ways=MAX_WAYS, queries=20):
        """Return a random task's example rows, and `queries` query rows per class."""
        classes = generator.permutation(self.sample_classes(generator, ways))
        max_shots = np.bincount(self.images.class_indices)[classes] // 2
        examples = self.sample_rows(
            generator, classes, np.minimum(np.resize(shots, len(classes)), max_shots)
        )
        query_rows = generator.permutation(self.find_query_rows(classes, examples))
        members = [
            query_rows[self.images.class_indices[query_rows] == class_id] for class_id in classes
        ]
        return examples, np.concatenate([np.resize(rows, queries) for rows in members if len(rows)])

    def fit(self, examples, **request_fields):
        """Fit the default method to `examples`, which are row indices or encoded examples."""
        if not isinstance(examples, EncodedExamples):
            examples = self.images.select_rows(examples)
        priors = get_stage_priors(self.encoder)
        request = FitRequest(self.encoder, priors, KernelRidgeHead(), examples, **request_fields)
        return fit_encoded_examples(request, MethodChoice.from_string(DEFAULT_METHOD))

    def classify(self, model, rows):
        """Return the classification result for `rows`, and whether each label is correct."""
        predictions = predict_features(model.predictor, self.images.features[rows])
        labels = np.array([prediction.label for prediction in predictions])
        return ClassificationResult(model, predictions), labels == self.images.labels[rows]


@cache
def load_dataset(
    directory, encoder, precision="auto", image_count=_IMAGES_PER_DATASET, per_class=None
):
    """Encode about `image_count` images of `directory`, equally many per class.

    With `per_class`, encode that many images of each of the first `MAX_WAYS` classes instead.
    """
    classes = list(read_examples(directory).group_by_class().items())[
        : MAX_WAYS if per_class else None
    ]
    paths_by_class = {
        name: paths[: per_class or image_count // len(classes)] for name, paths in classes
    }
    paths = [path for paths in paths_by_class.values() for path in paths]
    labels = [name for name, paths in paths_by_class.items() for _ in paths]
    loaded_encoder = Encoder.from_name(encoder, "cpu", precision)
    burst_ids = (
        _compute_burst_ids(paths) if directory.name == "camera-trap" else np.arange(len(paths))
    )
    return EncodedDataset(loaded_encoder, encode_examples(loaded_encoder, paths, labels), burst_ids)


def load_field_datasets(data_directory, encoder, per_class=None, names=FIELD_DATASETS):
    return {
        name: load_dataset(data_directory / "field" / name, encoder, per_class=per_class)
        for name in names
    }


def create_subset_parser(description):
    """Return an argument parser with the options of `load_field_datasets`."""
    argument_parser = create_parser(description)
    argument_parser.add_argument(
        "--per-class", type=int, help="use the first N images of the first ten classes"
    )
    argument_parser.add_argument(
        "--sets", nargs="+", default=FIELD_DATASETS, choices=FIELD_DATASETS
    )
    return argument_parser


def parse_frame_numbers(paths):
    return np.array([int(re.findall(r"\d+", Path(path).stem)[-1]) for path in paths])


def _compute_burst_ids(paths):
    numbers = parse_frame_numbers(paths)
    ordered = np.sort(numbers)
    return np.cumsum(np.diff(ordered, prepend=ordered[0]) > _MAX_BURST_GAP)[
        ordered.searchsorted(numbers)
    ]


@cache
def load_preset_dataset(directory, preset, image_count=_IMAGES_PER_DATASET):
    """Load a dataset like `load_dataset`, reusing the networks shared with `default`."""
    encoder = Encoder.from_name(preset, "cpu")
    default = load_dataset(directory, "default", image_count=image_count)
    if encoder.name not in PRESET_STAGES:
        return load_dataset(directory, preset, image_count=image_count)
    views = dict(default.images.features.views)
    for network in set(encoder.backbone_names) - set(default.encoder.backbone_names):
        single_network = load_dataset(directory, network, image_count=image_count)
        names, widths = zip(
            *single_network.encoder.load_backbone(network).backend.views, strict=True
        )
        columns = np.split(
            single_network.images.features.views[DEFAULT_VIEW], np.cumsum(widths)[:-1], axis=1
        )
        views |= dict(zip(names, columns, strict=True))
    features = ImageFeatures(views).select_views(encoder.weights)
    return EncodedDataset(encoder, replace(default.images, features=features), default.burst_ids)
