"""Frozen-feature datasets: the tuning classes, and the disjoint test classes."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from benchmarks.common import load_frozen_features
from handful import LabelledSet

_FINE_GRAINED_GROUPS = ("Warbler", "Sparrow", "Gull", "Flycatcher", "Tern", "Vireo")


def select_classes(dataset, names):
    rows = np.isin(dataset.y, [dataset.classes.index(name) for name in names])
    return LabelledSet.from_arrays(dataset.x[rows], np.array(dataset.classes)[dataset.y[rows]])


def select_fine_grained_classes(birds):
    return select_classes(
        birds,
        [name for name in birds.classes if any(word in name for word in _FINE_GRAINED_GROUPS)],
    )


def load_digit_features():
    with tempfile.TemporaryDirectory() as directory:
        scans = load_digits()
        for digit in range(10):
            Path(directory, str(digit)).mkdir()
            for index, scan in enumerate(scans.images[scans.target == digit][::4][:40]):
                image = Image.fromarray((255 - scan * 255 / 16).astype(np.uint8))
                image.resize((64, 64), Image.Resampling.BICUBIC).save(
                    f"{directory}/{digit}/{index}.png"
                )
        return load_frozen_features(Path(directory))


def load_tuning_datasets(directory):
    """Return, by name, each tuning dataset and the names of its out-of-distribution datasets."""
    birds = load_frozen_features(directory / "cub100", classes=slice(0, None, 2))
    objects = load_frozen_features(directory / "cifar100", per_class=40)
    return {
        "cifar100": (objects, ["cub100", "korean"]),
        "cifar100, ten": (select_classes(objects, objects.classes[3::10]), ["cub100", "korean"]),
        "cub100": (birds, ["korean", "digits"]),
        "cub100, look-alikes": (select_fine_grained_classes(birds), ["korean", "digits"]),
        "korean": (
            load_frozen_features(directory / "omniglot/images_background/Korean"),
            ["cub100"],
        ),
        "digits": (load_digit_features(), ["cub100"]),
    }


def load_test_datasets(directory, encoder=None):
    """Return, by name, each test dataset and the names of its out-of-distribution datasets.

    With `encoder`, only the first 25 images of each class are encoded.
    """
    load_features = partial(
        load_frozen_features, encoder=encoder or "dinov2-small", per_class=encoder and 25
    )
    birds = load_features(directory / "cub100", classes=slice(1, None, 2))
    return {
        "cub100": (birds, ["ucmerced", "neu-steel"]),
        "cub100, look-alikes": (select_fine_grained_classes(birds), ["ucmerced", "neu-steel"]),
        "ucmerced": (load_features(directory / "ucmerced"), ["cub100", "neu-steel"]),
        "neu-steel": (load_features(directory / "neu-steel"), ["cub100", "ucmerced"]),
    }
