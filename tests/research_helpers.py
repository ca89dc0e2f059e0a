"""Small recipes and synthetic episodes. Importing this module imports torch."""

import numpy as np
import safetensors.torch
import torch

from handful import LabelledSet, Support
from handful.research.recipes.listing import list_shipped_recipes
from handful.research.recipes.loading import load_recipe

IMAGE_RECIPES = [
    name
    for name in list_shipped_recipes()
    if not (load_recipe(name).dataset.generated or load_recipe(name).traits.from_attributes)
]
# At least one recipe for each method and each backbone.
MAIN_RECIPES = [
    name
    for name in IMAGE_RECIPES
    if name.endswith(("omniglot", "100"))
    or name in ("gcr-cifar-fs", "team-cifar-fs", "team-semi-cifar-fs", "feat-mini-imagenet")
]

TINY_BACKBONE = "test_resnet.r160_in1k"


def get_small_overrides(recipe, changes=None):
    """Return overrides that reduce `recipe` to a few steps on the `data` fixture."""
    original = load_recipe(recipe if recipe in list_shipped_recipes() else "protonet-folder")
    overrides = {"train.steps": 8, "train.validate_every": 4, "validation.episodes": 20}
    overrides |= {"train.tasks": min(original.train.tasks, 2), "train.queries": 3, "train.shots": 1}
    if not original.dataset.generated:
        overrides |= {"data.name": "folder", "data.size": 24, "train.ways": 3, "validation.ways": 5}
        overrides |= {"validation.queries": 3, "validation.unlabelled": 5}
    if original.semi.unlabelled_classes:
        overrides |= {"semi.unlabelled_classes": 0.4, "train.ways": 2}
    if original.pretrain.steps:
        overrides["pretrain.steps"] = 2
    if original.data.train_on_val:
        overrides["data.train_on_val"] = False
    if original.data.holdout:
        overrides["data.holdout"] = 2
    if "width" in original.backbone.options:
        overrides["backbone.width"] = 8
    if original.backbone.name == "timm":
        overrides |= {"backbone.model": TINY_BACKBONE, "backbone.pretrained": False}
    return overrides | (changes or {})


def make_gaussian_clusters(class_count=10, class_size=30, feature_count=16, noise=0.5, seed=0):
    """Create a data set of feature vectors with one Gaussian cluster per class."""
    generator = np.random.default_rng(seed)
    labels = np.repeat(np.arange(class_count), class_size)
    centres = generator.normal(size=(class_count, feature_count))
    rows = centres[labels] + noise * generator.normal(size=(len(labels), feature_count))
    return LabelledSet.from_arrays(rows, labels)


def make_pattern_images(class_count=10, class_size=12, image_size=16, noise=0.7, seed=0):
    """Create greyscale images [1, image_size, image_size]: a block pattern per class plus noise."""
    generator = torch.Generator().manual_seed(seed)
    blocks = torch.randn(class_count, 1, 4, 4, generator=generator)
    images = blocks.repeat_interleave(image_size // 4, 2).repeat_interleave(image_size // 4, 3)
    labels = torch.arange(class_count).repeat_interleave(class_size)
    noisy = images[labels] + noise * torch.randn(
        len(labels), 1, image_size, image_size, generator=generator
    )
    return LabelledSet.from_arrays(noisy, labels)


def make_indexed_dataset(sizes):
    """Create a data set with shuffled classes, in which each row's input is its row index."""
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    return LabelledSet.from_arrays(np.arange(len(labels))[:, None], labels)


def load_best_weights(run_directory):
    return safetensors.torch.load((run_directory / "best.safetensors").read_bytes())


def are_weights_equal(first, second):
    return all(torch.equal(first[key], second[key]) for key in first)


def make_support(rows, labels):
    """Create a float64 support set of one episode."""
    x = torch.as_tensor(rows, dtype=torch.float64)
    return Support(x[None], torch.as_tensor(labels)[None], int(max(labels)) + 1)


def compute_logits(learner, support, queries):
    return learner.predict(learner.adapt(support), queries)
