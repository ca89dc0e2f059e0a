"""Examples are identified by their pixels, and not by features that another device would change."""

from dataclasses import replace

import pytest
from helpers import COLORS, create_color_image, save_image

from handful.encoders.encoder import Encoder
from handful.pipeline.editing import add_examples, remove_examples
from handful.pipeline.example_encoding import encode_examples
from handful.pipeline.fitting import fit_model
from handful.pipeline.prediction import predict_images

IMAGES = [create_color_image(COLORS[name], seed) for name in ("red", "green") for seed in range(6)]
# The last image is green, so only the example lookup can give it the label `red`.
LABELS = ["red"] * 6 + ["green"] * 5 + ["red"]


@pytest.fixture
def model(tiny_encoder):
    """A model whose stored features differ slightly from those that its encoder now computes."""
    fitted = fit_model(Encoder.from_name("default"), None, IMAGES, LABELS)
    features = fitted.examples.features
    views = {name: view * 1.001 for name, view in features.views.items()}
    return replace(
        fitted, examples=replace(fitted.examples, features=replace(features, views=views))
    )


def test_example_keeps_its_label_when_features_change(model):
    similar_image = create_color_image(COLORS["green"], 99)
    predictions = predict_images(model, [IMAGES[-1], similar_image]).to_predictions()
    assert [prediction.label for prediction in predictions.values()] == ["red", "green"]


def test_add_relabels_example_when_features_change(model):
    labels = add_examples(model, IMAGES[-1:], ["green"]).examples.labels
    assert sorted(labels) == ["green"] * 6 + ["red"] * 6


def test_remove_finds_example_when_features_change(model):
    assert len(remove_examples(model, examples=IMAGES[-1:]).examples) == len(IMAGES) - 1


def test_content_id_is_equal_in_memory_in_file_and_from_cache(tiny_encoder, tmp_path):
    encoder = Encoder.from_name("default")
    paths = [save_image(IMAGES[0], tmp_path / name) for name in ("image.png", "image.bmp")]
    images = [IMAGES[0], *paths, IMAGES[1]]
    first_ids, cached_ids = (
        encode_examples(encoder, images, [0] * 4).content_ids for _ in range(2)
    )
    assert first_ids == cached_ids
    assert first_ids[0] == first_ids[1] == first_ids[2] != first_ids[3]
