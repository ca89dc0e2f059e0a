"""The scikit-learn estimator for `classify`, `fit`, `add`, `predict` and `export`."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self, overload
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from handful.core.examples import NEGATIVE_LABEL
from handful.core.predictions import (
    DEFAULT_COVERAGE,
    Prediction,
    PredictionBatch,
    PredictionOrError,
)
from handful.data.images.collections import collect_images, iter_images
from handful.data.labels import compute_spelling_key, unify_labels
from handful.encoders.encoder import Encoder
from handful.encoders.features import DEFAULT_VIEW
from handful.export.exporter import export_model
from handful.model import Model
from handful.outputs.diagnostics import PrintableReport
from handful.outputs.heatmaps import render_overlay
from handful.outputs.model_info import build_model_info
from handful.pipeline.editing import add_examples, remove_examples, rename_class
from handful.pipeline.example_arguments import (
    ExampleArguments,
    NamesArgument,
    parse_names_argument,
    read_labelled_source,
)
from handful.pipeline.fitting import fit_model
from handful.pipeline.prediction import Images, compute_heat_maps, predict_batches, predict_images
from handful.serialization.storage import load_model, save_model
from handful.utils.errors import InputError, UnreadableImage, require
from handful.utils.hardware import check_device_name, limit_threads

# One lock for each estimator. They are stored here, as a lock can be neither copied nor pickled.
_edit_locks: "WeakKeyDictionary[FewShotClassifier, threading.Lock]" = WeakKeyDictionary()


class FewShotClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A few-shot image classifier with calibrated confidence and out-of-distribution detection.

    Images are paths, bytes, binary files, PIL images or uint8 arrays [height, width, channels].

    Args:
        encoder: `fast`, `default`, `accurate`, a timm name, a directory of weights or a run;
            None to pass features [n, d].
        method: A name from `handful list methods`, with any options, as in `team:bisim=false`.
            By default `kernel-ridge`, or a run's own method.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
        precision: `auto` lets a CPU use int8; `float32` does not.
        cache: Read and write cached features.
        threads: The maximum number of threads for one call. By default, one for each core.
        costs: The relative cost of missing each class; by default 1. The label is the class with
            the lowest expected cost. Costs take effect without a new fit, and are not saved.
        false_alarms: Anomaly detection's false positive rate on good images; by default 0.05.

    Attributes:
        classes_: The labels, in the order of the columns of `predict_proba`.
        review_: The cross-validation report: the estimated accuracy, the confusion matrix, and
            the examples that may be mislabelled.

    Example:
        >>> model = FewShotClassifier(encoder=None).fit([[1, 0], [0, 1]], ["left", "up"])
        >>> model.predict([[0.1, 0.9]]).tolist()
        ['up']
    """

    def __init__(
        self,
        encoder: str | Path | None = "default",
        method: str | None = None,
        *,
        device: str = "auto",
        precision: str = "auto",
        cache: bool = True,
        costs: Mapping[Any, float] | None = None,
        false_alarms: float | None = None,
        threads: int | None = None,
    ) -> None:
        self.encoder = encoder
        self.method = method
        self.device = device
        self.precision = precision
        self.cache = cache
        self.threads = threads
        self.costs = costs
        self.false_alarms = false_alarms

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.one_d_array = self.encoder is not None
        return tags

    def fit(
        self,
        X: Any = None,
        y: ArrayLike | None = None,
        attributes: str | Path | None = None,
        *,
        names: NamesArgument = None,
        good: Any = None,
        negatives: Any = None,
    ) -> Self:
        """Fit to images `X` and their labels `y`. Classes may differ in size.

        Without `y`, `X` is a directory of classes, a CSV file of path,label, or such a data frame.

        With one class, the model is an anomaly detector: `classify` rejects images unlike it.

        Args:
            attributes: A CSV file with a row of numbers per class. Its classes become
                `classes_`, and those without examples can be predicted too.
            names: True also matches images with the labels as texts. So does a list of names, a
                dictionary of descriptions or a text file, whose classes need no examples.
            good: The good class for anomaly detection; the other classes are defects.
            negatives: Images of none of the classes, as are those with the label `unknown`.
        """
        check_device_name(self.device)
        encoder = None
        if self.encoder is not None:
            encoder = Encoder.from_name(self.encoder, self.device, self.precision, self.cache)
        arguments = self._read_examples(X, y, names, negatives, encoder, known_classes=None)
        with limit_threads(self.threads):
            model = fit_model(
                encoder,
                self.method,
                arguments.images,
                arguments.labels,
                negatives=arguments.negatives,
                attributes=Path(attributes) if attributes else None,
                descriptions=arguments.descriptions,
                good=good,
                device=self.device,
            )
        if not encoder and hasattr(self, "feature_names_in_"):
            model = replace(model, feature_names=tuple(self.feature_names_in_))
        with self._get_edit_lock():
            return self._set_model(model)

    def add(
        self,
        X: Any = None,
        y: ArrayLike | None = None,
        *,
        names: NamesArgument = None,
        negatives: Any = None,
    ) -> Self:
        """Refit with further examples or names. A repeated image takes its new label."""

        def add_to_model(model: Model) -> Model:
            classes = model.classes.tolist()
            arguments = self._read_examples(X, y, names, negatives, model.encoder, classes)
            return add_examples(
                model,
                arguments.images,
                arguments.labels,
                negatives=arguments.negatives,
                from_directories=arguments.from_directories,
                descriptions=arguments.descriptions,
            )

        return self._edit_model(add_to_model)

    def rename(self, old: Any, new: Any) -> Self:
        """Rename the class `old` to `new`. If `new` is already a class, the two are merged."""
        return self._edit_model(lambda model: rename_class(model, old, new))

    def remove(self, classes: Iterable[Any] = (), examples: Iterable[Any] = ()) -> Self:
        """Remove `classes`, and `examples` by their paths, their directories or their content."""
        return self._edit_model(lambda model: remove_examples(model, classes, examples))

    def info(self) -> dict[str, Any]:
        """Return the dictionary that `handful info --json` prints."""
        return build_model_info(self._get_model())

    def heatmaps(self, X: Any) -> list[Image.Image]:
        """Return each image of `X`, overlaid with its anomaly heat map."""
        model, images = self._get_model(), collect_images(X)
        with limit_threads(self.threads):
            pairs = zip(images, compute_heat_maps(model, images), strict=True)
        assert model.encoder
        return [render_overlay(*pair, model.encoder.depth_scale) for pair in pairs]

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Return class probabilities [n, classes], calibrated unless the method is transductive."""
        return self._predict_batch(X).probabilities

    def predict(self, X: Any) -> NDArray[Any]:
        """Return each image's most probable label; with `costs`, that of lowest expected cost."""
        batch = self._predict_batch(X)
        return batch.rule.classes[batch.label_indices]

    @overload
    def classify(
        self, X: Any, coverage: float = ..., *, errors: Literal["raise"] = ...
    ) -> list[Prediction]: ...
    @overload
    def classify(
        self, X: Any, coverage: float = ..., *, errors: str
    ) -> list[PredictionOrError]: ...
    def classify(
        self, X: Any, coverage: float = DEFAULT_COVERAGE, *, errors: str = "raise"
    ) -> list[Any]:
        """Return a row for each image, with the result file's columns as attributes.

        Args:
            coverage: The probability that `candidates` contains the true class.
            errors: With `return`, an unreadable image yields an `UnreadableImage` instead of a row.
        """
        _check_errors_option(errors)
        batch = self._predict_batch(X, coverage, allow_unreadable=errors == "return")
        return batch.to_predictions_or_errors()

    def stream(
        self,
        X: Any,
        coverage: float = DEFAULT_COVERAGE,
        *,
        errors: str = "raise",
        batch_size: int = 64,
    ) -> Iterator[PredictionOrError]:
        """Classify an iterable of any length lazily, with at most `batch_size` images in memory."""
        _check_errors_option(errors)
        model = self._get_model()
        images = iter_images(X) if model.encoder else X
        batches = predict_batches(
            model, images, coverage, batch_size=batch_size, threads=self.threads
        )

        def generate_rows() -> Iterator[PredictionOrError]:
            for batch in batches:
                for row in batch.to_predictions_or_errors():
                    if errors == "raise" and isinstance(row, UnreadableImage):
                        raise row
                    yield row

        return generate_rows()

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write the same model directory as `handful fit`."""
        save_model(self._get_model(), Path(path), overwrite=overwrite)

    @classmethod
    def load(
        cls,
        path: str | Path,
        *,
        encoder: str | Path | None = None,
        device: str = "auto",
        cache: bool = True,
        threads: int | None = None,
    ) -> Self:
        """Load a saved model. Pass `encoder` only if its encoder is a directory that has moved."""
        model = load_model(Path(path), encoder, device, cache)
        loaded = cls(None, model.method.text, device=device, cache=cache, threads=threads)
        if model.encoder:
            loaded.set_params(encoder=model.encoder.name, precision=model.encoder.precision)
        else:
            loaded.n_features_in_ = model.examples.features.views[DEFAULT_VIEW].shape[1]
        if model.feature_names:
            loaded.feature_names_in_ = np.array(model.feature_names, object)
        return loaded._set_model(model)

    def export(self, path: str | Path, *, any_size: bool = False) -> None:
        """Write the same ONNX file as `handful export`."""
        export_model(self._get_model(), Path(path), any_size=any_size)

    def _predict_batch(
        self, X: Any, coverage: float = DEFAULT_COVERAGE, *, allow_unreadable: bool = False
    ) -> PredictionBatch:
        model = self._get_model()
        images = self._validate_images(X, model.encoder)
        with limit_threads(self.threads):
            batch = predict_images(model, images, coverage)
        if not allow_unreadable:
            batch.require_readable()
        return batch

    def _get_edit_lock(self) -> threading.Lock:
        return _edit_locks.setdefault(self, threading.Lock())

    def _edit_model(self, edit: Callable[[Model], Model]) -> Self:
        """Apply `edit` under the lock. Readers need none, as each call uses one immutable model."""
        with self._get_edit_lock(), limit_threads(self.threads):
            return self._set_model(edit(self._get_model()))

    def _set_model(self, model: Model) -> Self:
        self._model = model.with_decision_options(self.costs, self.false_alarms)
        self.classes_ = model.classes
        self.review_ = PrintableReport(**vars(model.report))
        return self

    def _get_model(self) -> Model:
        check_is_fitted(self, "classes_")
        return self._model.with_decision_options(self.costs, self.false_alarms)

    def _read_examples(
        self,
        X: Any,
        y: Any,
        names: NamesArgument,
        negatives: Any,
        encoder: Encoder | None,
        known_classes: list[Any] | None,
    ) -> ExampleArguments:
        """Parse the arguments of `fit` or `add`. `known_classes` is None for `fit`."""
        arguments = ExampleArguments([], []) if X is None else ExampleArguments(X, y)
        if X is not None and y is None and encoder:
            known_names = [str(label) for label in known_classes or ()]
            arguments = read_labelled_source(X, use_names=names is True, known_classes=known_names)
        elif X is not None:
            images, labels = self._validate_examples(X, y, encoder, known_classes)
            arguments = ExampleArguments(images, labels)
            if encoder and NEGATIVE_LABEL not in map(compute_spelling_key, known_classes or ()):
                arguments = arguments.split_negatives()
        if negatives is not None:
            arguments = arguments._replace(
                negatives=[*arguments.negatives, *self._validate_images(negatives, encoder)]
            )
        descriptions = parse_names_argument(names, arguments.labels)
        if descriptions is not None:
            arguments = arguments._replace(
                descriptions=(arguments.descriptions or {}) | descriptions
            )
        return arguments

    def _validate_examples(
        self, X: Any, y: Any, encoder: Encoder | None, known_classes: list[Any] | None
    ) -> tuple[Images, Any]:
        reset = known_classes is None
        if y is not None:
            y = _normalize_labels(y, known_classes or [])
        if encoder:
            images, labels = collect_images(X), column_or_1d(y)
        else:
            images, labels = validate_data(self, X, y, dtype=np.float32, reset=reset)
        with warnings.catch_warnings():  # One example per class is valid here.
            warnings.filterwarnings("ignore", "The number of unique classes")
            check_classification_targets(labels)
        if len(images) != len(labels):
            raise InputError(f"Got {len(images)} examples but {len(labels)} labels.")
        return images, labels

    def _validate_images(self, X: Any, encoder: Encoder | None) -> Images:
        if encoder:
            return collect_images(X)
        return validate_data(self, X, dtype=np.float32, reset=False)


def _check_errors_option(errors: str) -> None:
    require(errors in ("raise", "return"), f"errors must be 'raise' or 'return', not {errors!r}.")


def _normalize_labels(y: Any, known_classes: list[Any]) -> NDArray[Any]:
    # A list is read as objects, since numpy would turn a NaN among strings into the class "nan".
    labels = column_or_1d(y if hasattr(y, "dtype") else np.array(y, object), warn=True)
    if labels.dtype.kind in "biuf":
        return labels
    return np.array(unify_labels(labels.tolist(), known_classes))
