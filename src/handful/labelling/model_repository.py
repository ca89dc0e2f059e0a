"""Reading, refitting and saving a session's model, which other commands may change at any time."""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from handful.core.class_aliases import ClassAliases, prune_aliases, record_rename
from handful.core.class_descriptions import ClassDescriptions
from handful.core.examples import EncodedExamples
from handful.core.predictor import Predictor
from handful.encoders.encoder import Encoder
from handful.heads.selection import create_head, require_savable
from handful.labelling.annotation_state import AnnotatedExample, ModelAnnotations
from handful.labelling.annotations import NEGATIVE_ANNOTATION, Annotation, ClassRename
from handful.model import Model
from handful.pipeline.editing import add_examples, rename_description
from handful.pipeline.fitting import create_fit_request, fit_encoded_examples, fit_model
from handful.serialization.storage import MANIFEST, is_model, load_model, lock_model, save_model
from handful.utils.errors import InputError, SettingError
from handful.zero_shot.text_embedding import get_text_aligned_view

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClassMetadata:
    """What a model records about its classes besides their examples. It follows renames."""

    descriptions: ClassDescriptions | None = None
    aliases: ClassAliases = field(default_factory=dict)
    good_class: str | None = None

    @classmethod
    def from_model(cls, model: Model) -> Self:
        good_class = None if model.good_class is None else str(model.good_class)
        return cls(model.descriptions, model.class_aliases, good_class)

    @property
    def named_classes(self) -> frozenset[str]:
        return frozenset(map(str, self.descriptions.classes if self.descriptions else ()))


class ModelRepository:
    """The saved model. Only one thread at a time may call the methods that read, fit or save.

    Attributes:
        model: The model that was last read or written; None until there is one.
        metadata: The metadata of `model`, with the renames that were applied since.
        saved_example_index: Every example that was ever read, since its file may be deleted.
        has_saved: This session wrote `model`, so a further save amends the same undo step.
    """

    def __init__(self, directory: Path, encoder: Encoder) -> None:
        """Open `directory`. If it holds a model, `encoder` must be that model's."""
        self.directory = directory
        self.encoder = encoder
        self.model: Model | None = None
        self.metadata = ClassMetadata()
        self.saved_example_index: dict[str, tuple[EncodedExamples, int]] = {}
        self.has_saved = False
        self._is_good_class_explicit = False
        self._metadata_before_renames: dict[tuple[str, str], ClassMetadata] = {}
        self._latest_good_class_predictor: Predictor | None = None
        self._manifest = b""
        self._method, head = create_head(None, encoder.run, encoder.device)
        if not is_model(directory):
            require_savable(self._method, head.traits)

    def read_if_changed(self) -> ModelAnnotations | None:
        """Return the annotations of a model that another process wrote since the last call."""
        manifest = self._read_manifest()
        if manifest == self._manifest:
            return None
        if not manifest:
            raise InputError(
                f"The model in {self.directory} is missing. Restore it: it holds most of your "
                "labels."
            )
        encoder = self.encoder
        encoder_path = encoder.name if Path(encoder.name).is_absolute() else None
        model = load_model(
            self.directory, encoder_path, encoder.device, encoder.use_cache, require_encoder=True
        )
        assert model.encoder
        scale = model.encoder.depth_scale
        has_other_scale = scale.is_fitted and scale != encoder.depth_scale
        if model.encoder.name != encoder.name or has_other_scale:
            raise InputError(
                f"{self.directory} was replaced by a model that encodes images differently. Your "
                "latest labels are stored. Start `handful label` again to add them to it."
            )
        self.model = model.with_encoder(encoder)
        self.metadata = ClassMetadata.from_model(model)
        self.has_saved = False
        self._is_good_class_explicit = False
        self._metadata_before_renames = {}
        self._latest_good_class_predictor = None if model.good_class is None else model.predictor
        self._manifest = manifest
        self.saved_example_index = self.saved_example_index | {
            key: (examples, row)
            for examples in filter(None, (model.examples, model.negatives))
            for row, key in enumerate(_list_keys(examples))
        }
        return _extract_annotations(model)

    def add_descriptions(self, descriptions: Mapping[str, str]) -> None:
        """Save these classes with their names, so that predictions start before any label."""
        try:
            get_text_aligned_view(self.encoder)
        except SettingError:
            logger.info(
                "This encoder cannot use class names, so predictions start with your labels."
            )
            return
        with self.acquire_lock():
            if model_exists := is_model(self.directory):
                self.read_if_changed()
                assert self.model
                model = add_examples(self.model, [], [], descriptions=descriptions)
            elif len(descriptions) > 1:
                model = fit_model(self.encoder, None, [], [], descriptions=descriptions)
            else:
                return
            save_model(model, self.directory, overwrite=model_exists)

    def set_good_class(self, name: str, *, is_explicit: bool) -> None:
        """Set the good class. Unless `is_explicit`, `Predictor.keeps_good_class` may unset it."""
        self.metadata = replace(self.metadata, good_class=name)
        self._is_good_class_explicit = is_explicit

    def apply_rename(self, rename: ClassRename) -> None:
        """Update `metadata`. This may load the text encoder, to embed the new name."""
        pair = (rename.old, rename.new)
        if not rename.is_undo:
            renamed_metadata = self._rename_metadata(*pair)
            self._metadata_before_renames[pair] = self.metadata
            self.metadata = renamed_metadata
        elif pair in self._metadata_before_renames:
            self.metadata = self._metadata_before_renames.pop(pair)
        elif not rename.is_merge:
            self.metadata = self._rename_metadata(rename.new, rename.old)

    def fit_model(
        self, examples: EncodedExamples, negatives: EncodedExamples, named_classes: Collection[str]
    ) -> Model:
        """Fit a model. `named_classes` are the described classes that the user has not removed."""
        classes = {*examples.labels.tolist(), *named_classes}
        # A model fitted in Python may have integer labels. A new class converts them to strings.
        saved_classes = self.model.classes.tolist() if self.model else []
        labels = {str(label): label for label in saved_classes}
        if not classes <= labels.keys():
            labels = {name: name for name in classes}
        if examples:
            typed_labels = [labels[name] for name in examples.labels.tolist()]
            examples = replace(examples, labels=np.array(typed_labels))
        elif self.model:
            examples = self.model.examples.select_rows([])
        descriptions = self.metadata.descriptions
        if descriptions:
            entries = {str(label): entry for label, entry in descriptions.entries.items()}
            descriptions = ClassDescriptions.from_entries(
                {labels[name]: entries[name] for name in named_classes}
            )

        good_class = self.metadata.good_class
        if good_class is None and len(classes) == 1:
            [good_class] = classes
        previous = self._latest_good_class_predictor if good_class else None
        is_explicit = self._is_good_class_explicit or bool(
            previous and previous.keeps_good_class(len(classes))
        )
        good_label = labels.get(good_class or "") if is_explicit else None
        method = self.model.method if self.model else self._method
        request = create_fit_request(
            self.encoder,
            method,
            examples,
            device=self.encoder.device,
            descriptions=descriptions,
            negatives=negatives,
            good_class=good_label if good_label in examples.classes.tolist() else None,
            previous=previous,
        )
        model = fit_encoded_examples(request, method, self.encoder.device)
        if model.good_class is not None:
            self._latest_good_class_predictor = model.predictor
        aliases = prune_aliases(self.metadata.aliases, model.classes.tolist())
        return replace(model, class_aliases=aliases)

    @contextmanager
    def acquire_lock(self) -> Iterator[bool]:
        """Hold the model's file lock. Yield True if the model is unchanged since the last read."""
        with lock_model(self.directory, create=True):
            yield self._read_manifest() == self._manifest

    def save_model(self, model: Model, *, amend: bool) -> ModelAnnotations:
        """Write `model`, and return its annotations. The caller must hold the lock."""
        save_model(model, self.directory, overwrite=self.model is not None, amend=amend)
        self.model = model
        self.has_saved = self.has_saved or not amend
        self._manifest = self._read_manifest()
        return _extract_annotations(model)

    def _rename_metadata(self, old: str, new: str) -> ClassMetadata:
        descriptions = self.metadata.descriptions
        good_class = self.metadata.good_class
        if descriptions and old in self.metadata.named_classes:
            descriptions = replace(descriptions, classes=descriptions.classes.astype(str))
            descriptions = rename_description(
                descriptions, old, new, use_cache=self.encoder.use_cache
            )
        aliases = {name: str(label) for name, label in self.metadata.aliases.items()}
        good_class = new if good_class == old else good_class
        return ClassMetadata(descriptions, record_rename(aliases, old, new), good_class)

    def _read_manifest(self) -> bytes:
        return (self.directory / MANIFEST).read_bytes() if is_model(self.directory) else b""


def _list_keys(examples: EncodedExamples) -> list[str]:
    """Return each example's file digest, or its content identifier if it never was a file."""
    pairs = zip(examples.digests, examples.content_ids, strict=True)
    return [digest or content_id.hex() for digest, content_id in pairs]


def _extract_annotations(model: Model) -> ModelAnnotations:
    examples = model.examples
    negatives = model.negatives
    annotations = [Annotation("class", str(label)) for label in examples.labels.tolist()]
    by_key = dict(
        zip(_list_keys(examples), map(AnnotatedExample, annotations, examples.names), strict=True)
    )
    if negatives:
        pairs = zip(_list_keys(negatives), negatives.names, strict=True)
        by_key |= {key: AnnotatedExample(NEGATIVE_ANNOTATION, path) for key, path in pairs}
    return ModelAnnotations(by_key, [str(name) for name in model.classes.tolist()])
