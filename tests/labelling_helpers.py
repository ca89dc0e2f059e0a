"""Helpers for the tests of labelling sessions and of their page."""

import time
from collections import Counter

from helpers import create_surface_image

from handful.core.examples import compute_example_digest
from handful.labelling.annotations import Annotation, AnnotationChange, ChangeSet, ClassChange
from handful.labelling.session import LabellingSession
from handful.serialization.storage import load_model


def label_images(session: LabellingSession, paths, label=None):
    """Assign `label` to `paths`, by default the directory name. Return the inverse changes."""
    changes = []
    for path in paths:
        annotation = (
            label
            if isinstance(label, Annotation)
            else Annotation("class", label or path.parent.name)
        )
        key = compute_example_digest(path)
        changes.append(AnnotationChange(key, session.state.get_annotation(key), annotation))
    names = dict.fromkeys(change.after.label for change in changes if change.after.label)
    return session.apply_changes(ChangeSet(changes, [ClassChange(None, name) for name in names]))


def count_saved_examples(model_directory):
    return Counter(load_model(model_directory).examples.labels.tolist())


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition is still false after {timeout} s."
        time.sleep(0.02)
    return result


def wait_until_encoded(session):
    wait_until(lambda: not session.pool.unread_count or session.pool.failure)


def create_part(seed, stain_colour=None):
    """Return a good part; with `stain_colour`, one with a stain at a seeded position."""
    image = create_surface_image(seed)
    if stain_colour:
        left, top = 10 + 7 * (seed % 9), 10 + 11 * (seed % 6)
        image.paste(stain_colour, (left, top, left + 28, top + 28))
    return image
