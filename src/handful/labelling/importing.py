"""Importing the examples, negatives and classes that `handful label` is started with."""

from collections.abc import Sequence

from handful.core.class_aliases import resolve_aliases
from handful.core.examples import compute_example_digest
from handful.data.examples import LabelledFiles, warn_about_duplicate_images
from handful.data.labels import unify_labels
from handful.encoders.lazy_features import LazyFeatures
from handful.labelling.annotation_state import AnnotationState
from handful.labelling.annotations import (
    NEGATIVE_ANNOTATION,
    Annotation,
    AnnotationChange,
    ChangeSet,
    ClassChange,
)
from handful.labelling.model_repository import ModelRepository
from handful.labelling.store import AnnotationStore
from handful.labelling.store_format import IMPORTED_ITEMS_KEY


def import_examples(
    examples: LabelledFiles,
    classes: Sequence[str],
    state: AnnotationState,
    store: AnnotationStore,
    repository: ModelRepository,
) -> None:
    """Import each example and class once, so that repeating the command reverts no correction."""
    encoder = repository.encoder
    aliases = repository.metadata.aliases
    paths = [*examples.paths, *examples.negatives]
    if paths:
        LazyFeatures(encoder, paths).fetch_all_rows(encoder.stages[0].weights, "examples")

    def resolve_name(name: str) -> str:
        return name if name in state.classes else str(resolve_aliases([name], aliases)[0])

    current_names = {name: resolve_name(name) for name in examples.labels}
    labels = [current_names[name] for name in examples.labels]
    labels = unify_labels(labels, state.classes, from_directories=examples.from_directories)
    keys = [compute_example_digest(path) for path in paths]
    warn_about_duplicate_images(keys[: len(labels)], examples.paths, labels)
    annotations = [
        *(Annotation("class", label) for label in labels),
        *(NEGATIVE_ANNOTATION for _ in examples.negatives),
    ]
    input_labels = [*examples.labels, *("" for _ in examples.negatives)]
    items = [f"{key} {label}" for key, label in zip(keys, input_labels, strict=True)]
    imported_items = set(store.read_metadata(IMPORTED_ITEMS_KEY) or ())
    new_annotations = {
        key: annotation
        for key, annotation, item in zip(keys, annotations, items, strict=True)
        if item not in imported_items
    }
    changes = ChangeSet(
        [
            AnnotationChange(key, state.get_annotation(key), annotation)
            for key, annotation in new_annotations.items()
        ],
        [
            ClassChange(None, annotation.label)
            for annotation in dict.fromkeys(new_annotations.values())
            if annotation != NEGATIVE_ANNOTATION
        ],
    )
    state.apply_changes(changes, dict(zip(keys, paths, strict=True)))

    descriptions = examples.descriptions or {}
    new_descriptions = {}
    for name in [*descriptions, *classes]:
        if name not in imported_items:
            class_name = state.resolve_class_name(resolve_name(name))
            state.apply_changes(ChangeSet(classes=[ClassChange(None, class_name)]), {})
            if name in descriptions:
                new_descriptions[class_name] = descriptions[name]
    if new_descriptions:
        repository.add_descriptions(new_descriptions)
    imported_items.update(items, descriptions, classes)
    store.write_metadata(IMPORTED_ITEMS_KEY, sorted(imported_items))
