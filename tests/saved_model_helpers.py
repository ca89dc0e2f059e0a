"""Inputs and assertions for the tests of saved models, in both wings."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from helpers import COLORS, create_color_image, save_image, write_classes
from PIL import Image

from handful import FewShotClassifier

FIXTURES = Path(__file__).parent / "fixtures"


def write_ambiguous_images(directory):
    """Write images between the classes of `examples`, whose confidences are not saturated."""
    colors = {"a": (120, 120, 40), "b": (110, 50, 130), "c": (100, 100, 100)}
    return write_classes(directory, colors, count=2)


def write_square_images(directory):
    """Write five images of the input size of `TINY_ENCODER`, and return their paths."""
    colors = [(120, 120, 40), (110, 50, 130), *COLORS.values()]
    return [
        save_image(create_color_image(color, size=(160, 160)), directory / f"{index}.png")
        for index, color in enumerate(colors)
    ]


def read_manifest_fields(model_directory):
    return json.loads((model_directory / "model.json").read_text())


def read_expected_outputs(model_name):
    return json.loads((FIXTURES / model_name / "expected.json").read_text())


def assert_predictions_match(actual_rows, expected_rows, tolerance=1e-3):
    """Assert equal labels, and confidence and novelty within the absolute `tolerance`."""
    assert expected_rows
    assert [row["label"] for row in actual_rows] == [row["label"] for row in expected_rows]
    for column in ("confidence", "novelty"):
        expected = [float(row[column]) for row in expected_rows]
        assert [float(row[column]) for row in actual_rows] == pytest.approx(expected, abs=tolerance)


def run_exported_graph(graph_path, image_paths):
    """Return the probabilities of a fixed-size graph, for images that have its input size."""
    session = onnxruntime.InferenceSession(graph_path)
    [graph_input] = session.get_inputs()
    pixels = np.stack([Image.open(path).convert("RGB") for path in image_paths])
    assert list(pixels.shape[1:]) == graph_input.shape[1:]
    return session.run(None, {graph_input.name: pixels})[0]


def assert_export_matches_model(graph_path, model_directory, image_paths):
    """Assert equal probabilities for `write_square_images`, after `TINY_ENCODER`'s center crop."""
    cropped_paths = []
    for path in image_paths:
        cropped = Image.open(path).resize((160, 160), Image.Resampling.BICUBIC, (4, 4, 156, 156))
        cropped_paths.append(save_image(cropped, path.with_suffix(".bmp")))
    expected = FewShotClassifier.load(model_directory, device="cpu").predict_proba(image_paths)
    actual = run_exported_graph(graph_path, cropped_paths)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    single_row = run_exported_graph(graph_path, cropped_paths[:1])
    np.testing.assert_allclose(single_row, actual[:1], atol=1e-5)
