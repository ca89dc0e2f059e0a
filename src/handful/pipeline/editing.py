"""Adds, renames and removes classes and examples. Each result equals a fresh fit."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from handful.core.class_aliases import ClassAliases, prune_aliases, record_rename, resolve_aliases
from handful.core.class_descriptions import ClassDescriptions, convert_to_words
from handful.core.decision_rule import resolve_class
from handful.core.examples import EncodedExamples, check_size_limits, compute_example_digest
from handful.core.predictions import get_image_path
from handful.data.images.collections import collect_images
from handful.data.labels import unify_labels
from handful.heads.selection import create_head, require_savable
from handful.model import Model
from handful.pipeline.example_encoding import encode_examples, index_images
from handful.pipeline.fitting import (
    create_fit_request,
    encode_negatives,
    extend_descriptions,
    fit_encoded_examples,
)
from handful.pipeline.prediction import Images
from handful.utils.errors import InputError, format_indented_list, require
from handful.zero_shot.text_embedding import embed_descriptions


def add_examples(
    model: Model,
    images: Images,
    labels: Sequence[Any],
    *,
    negatives: Images = (),
    from_directories: bool = False,
    descriptions: Mapping[Any, str] | None = None,
) -> Model:
    """Refit `model` with further examples. An image that it already has takes its new label.

    Args:
        from_directories: The labels are directory names, so similar spellings stay distinct.
        descriptions: As in `fit_model`.
    """
    require_savable(model.method, model.traits)
    check_size_limits(labels)
    labels = resolve_aliases(labels, model.class_aliases)
    labels = unify_labels(labels, model.classes.tolist(), from_directories=from_directories)
    embedded = model.descriptions
    if descriptions is not None:
        embedded = _add_descriptions(model, descriptions, labels, from_directories)
    if model.encoder:
        model = model.with_encoder(model.encoder.with_depth_scale([*images, *negatives]))
    examples, all_negatives = model.examples, model.negatives
    new_images = {}
    if len(labels):
        added = encode_examples(model.encoder, images, labels)
        examples = examples.merge_examples(added)
        all_negatives = all_negatives.exclude_examples(added) if all_negatives else None
        new_images = index_images(added, images)
    if added_negatives := encode_negatives(model.encoder, negatives):
        examples = examples.exclude_examples(added_negatives)
        all_negatives = (all_negatives or added_negatives).merge_examples(added_negatives)
        new_images |= index_images(added_negatives, negatives)
    return _refit_model(model, examples, all_negatives, embedded, model.class_aliases, new_images)


def rename_class(model: Model, old: Any, new: Any) -> Model:
    """Rename the class `old`. If `new` is already a class, in any spelling, the two are merged."""
    require_savable(model.method, model.traits)
    classes = model.classes.tolist()
    old = resolve_class(old, classes)
    require(bool(str(new).strip()), "The new name is empty. Give the class a name.")
    other_classes = [label for label in classes if label != old]
    [new] = unify_labels([_convert_to_label_type(new, old)], other_classes)
    labels = [new if label == old else label for label in model.examples.labels.tolist()]
    examples = replace(model.examples, labels=np.array(labels)) if labels else model.examples
    descriptions = model.descriptions
    if descriptions:
        use_cache = bool(model.encoder and model.encoder.use_cache)
        descriptions = rename_description(descriptions, old, new, use_cache=use_cache)
    _check_remaining_classes(model, examples, descriptions)
    aliases = record_rename(model.class_aliases, old, new)
    return _refit_model(model, examples, model.negatives, descriptions, aliases)


def remove_examples(
    model: Model, classes: Iterable[Any] = (), examples: Iterable[Any] = ()
) -> Model:
    """Remove `classes` and `examples`. A class goes with its last example, unless it has a text.

    An example is specified by its path, which need not exist any more; by a directory that
    contained it; or by the same image in any form.
    """
    require_savable(model.method, model.traits)
    names = list(_wrap_single_item(classes))
    images = collect_images(_wrap_single_item(examples))
    require(bool(names or images), "Name a class or an example to remove.")
    model_classes = model.classes.tolist()
    removed_classes = {
        resolve_class(name, model_classes) for name in names if str(name) not in model.class_aliases
    }
    # Removing a former name frees it for a new class.
    aliases = {
        name: label for name, label in model.class_aliases.items() if name not in map(str, names)
    }
    negatives = model.negatives
    removed_rows = _find_example_rows(model, model.examples.concatenate(negatives), images)
    labels = model.examples.labels.tolist()
    remaining = model.examples.select_rows(
        [
            row
            for row, label in enumerate(labels)
            if label not in removed_classes and row not in removed_rows
        ]
    )
    if negatives:
        rows = [row for row in range(len(negatives)) if len(labels) + row not in removed_rows]
        negatives = negatives.select_rows(rows)
    descriptions = model.descriptions
    if descriptions:
        descriptions = descriptions.select_classes(set(model_classes) - removed_classes)
    _check_remaining_classes(model, remaining, descriptions)
    return _refit_model(model, remaining, negatives, descriptions, aliases)


def rename_description(
    descriptions: ClassDescriptions, old: Any, new: Any, *, use_cache: bool
) -> ClassDescriptions:
    """Rename a class. It keeps an explicit description; otherwise its new name is embedded."""
    classes = descriptions.classes.tolist()
    renamed = descriptions.rename_class(old, new)
    if new in classes or descriptions.texts[classes.index(old)] != convert_to_words(old):
        return renamed
    return renamed.merge_classes(embed_descriptions({new: ""}, use_cache=use_cache))


def _refit_model(
    model: Model,
    examples: EncodedExamples,
    negatives: EncodedExamples | None,
    descriptions: ClassDescriptions | None,
    aliases: ClassAliases,
    images: Mapping[bytes, Any] | None = None,
) -> Model:
    """Fit the model's encoder and method to other examples. `images` are the new ones."""
    request = create_fit_request(
        model.encoder,
        model.method,
        examples,
        device=model.device,
        descriptions=descriptions,
        negatives=negatives,
        images=images or {},
        previous=model.predictor,
    )
    classes = request.classes.tolist()
    request = replace(request, good_class=_find_good_class(model, examples, len(classes), aliases))
    return replace(
        fit_encoded_examples(request, model.method, model.device),
        class_aliases=prune_aliases(aliases, classes),
        feature_names=model.feature_names,
    )


def _find_good_class(
    model: Model, examples: EncodedExamples, class_count: int, aliases: ClassAliases
) -> Any:
    """Return the explicit good class of the refitted model, or None."""
    if (good_class := model.good_class) is None:
        return None
    classes = examples.classes.tolist()
    label = good_class if good_class in classes else aliases.get(str(good_class))
    if label in classes:
        return label if model.predictor.keeps_good_class(class_count) else None
    if class_count == 1 and classes:  # A defect class must not become the good class.
        raise InputError(
            f"That would remove the good class '{good_class}' and leave only '{classes[0]}', whose "
            "images would then pass, so nothing was changed."
        )
    return None


def _add_descriptions(
    model: Model, descriptions: Mapping[Any, str], new_labels: Sequence[Any], from_directories: bool
) -> ClassDescriptions | None:
    classes = model.classes.tolist()
    names = resolve_aliases(list(descriptions), model.class_aliases)
    names = unify_labels(
        names, list(dict.fromkeys([*classes, *new_labels])), from_directories=from_directories
    )
    # A name without a text leaves a class the description that it has.
    pairs = zip(names, descriptions.values(), strict=True)
    texts = {name: text for name, text in pairs if text or name not in classes}
    if not model.descriptions:
        texts = dict.fromkeys(classes, "") | texts
    run_directory = model.encoder.run if model.encoder else None
    _, head = create_head(model.method.text, run_directory, model.device)
    return extend_descriptions(model.descriptions, texts, model.encoder, head)


def _check_remaining_classes(
    model: Model, examples: EncodedExamples, descriptions: ClassDescriptions | None
) -> None:
    """Require two classes, or one with example images, which suffices for anomaly detection."""
    classes = descriptions.classes if descriptions else examples.classes
    if len(classes) < (1 if model.encoder and len(examples) else 2):
        remainder = f"only the class '{classes[0]}'" if len(classes) else "no class"
        raise InputError(f"That would leave {remainder}, so nothing was changed.")


def _convert_to_label_type(name: Any, label: Any) -> Any:
    """Parse `name` as an integer if `label` is one, so that integer labels do not become text."""
    if isinstance(name, str) and type(label) is int:
        with suppress(ValueError):
            return int(name) if str(int(name)) == name else name
    return name.strip() if isinstance(name, str) else name


def _wrap_single_item(items: Any) -> Any:
    return [items] if isinstance(items, str | bytes | int | os.PathLike) else items


def _find_example_rows(model: Model, examples: EncodedExamples, images: Sequence[Any]) -> set[int]:
    """Return the rows of `examples` that `images` specify, and raise if one specifies none."""
    rows_by_path, rows_by_digest = defaultdict(list), defaultdict(list)
    for row, (name, digest) in enumerate(zip(examples.names, examples.digests, strict=True)):
        if digest and images:
            file = Path(os.path.abspath(name))  # noqa: PTH100 - Symbolic links stay unresolved.
            for ancestor in (file, *file.parents):
                rows_by_path[str(ancestor)].append(row)
            rows_by_digest[digest].append(row)
    all_rows: set[int] = set()
    unmatched = []
    for index, image in enumerate(images):
        path = get_image_path(image)
        rows = rows_by_path.get(os.path.abspath(path)) if path else None  # noqa: PTH100
        if not rows and path and Path(path).is_file():
            rows = rows_by_digest.get(compute_example_digest(path))
        if not rows and (path is None or Path(path).is_file()):
            encoded = encode_examples(model.encoder, [image], [""])
            rows = np.flatnonzero(examples.match_examples(encoded)).tolist()
        if not rows:
            unmatched.append(path or f"image {index}")
        all_rows.update(rows or ())
    if unmatched:
        raise InputError(
            "These are not among the model's examples, so nothing was changed:"
            f"{format_indented_list(unmatched)}\nThe model's `info` lists its examples."
        )
    return all_rows
