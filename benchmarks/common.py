"""Argument parsing, feature loading and Markdown tables for the benchmarks."""

import argparse
import os
from pathlib import Path

import numpy as np

from handful import LabelledSet
from handful.data.examples import read_examples
from handful.encoders.embedding import embed_images
from handful.encoders.encoder import Encoder
from handful.registry import MethodChoice
from handful.research.adapters.learner_head import LearnerHead

os.environ["HANDFUL_PROGRESS"] = "0"


def create_parser(description):
    argument_parser = argparse.ArgumentParser(description=description)
    argument_parser.add_argument("data", type=Path, help="directory of the image datasets")
    return argument_parser


def load_frozen_features(
    directory, precision="auto", classes=slice(None), per_class=None, encoder="dinov2-small"
):
    """Return features for the slice `classes` of the classes in `directory`, sorted by name."""
    examples = read_examples(directory)
    paths_by_class = {
        name: paths[:per_class] for name, paths in list(examples.group_by_class().items())[classes]
    }
    labels = np.repeat(
        list(paths_by_class), [len(paths) for paths in paths_by_class.values()]
    ).tolist()
    paths = [path for paths in paths_by_class.values() for path in paths]
    features = embed_images(Encoder.from_name(encoder, "cpu", precision), paths)
    return LabelledSet.from_arrays(features, labels)


def create_learner(method):
    """Return the learner that `handful evaluate` uses for `method` on frozen features."""
    return LearnerHead.from_method(MethodChoice.from_string(method)).learner


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*names):
    print()
    print_row(*names)
    print("|" + "---|" * len(names))


def format_estimate(estimate, signed=False):
    """Format a mean and its 95% confidence half-width in percentage points."""
    mean, ci95 = estimate
    return f"{100 * mean:{'+' if signed else ''}.2f} ± {100 * ci95:.2f}"
