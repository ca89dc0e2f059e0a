"""Tests of the published weights on real images. Missing weights are downloaded."""

import pytest
from torch_reference import open_torch_backend

from handful.data.images.decode import load_image, load_pixels
from handful.encoders.backends.loading import open_backend

NAMES = [
    "mobilenetv3_small_100.lamb_in1k",
    "vit_small_patch14_dinov2.lvd142m",
    "vit_small_patch14_dinov2.lvd142m@112",
    "vit_base_patch14_dinov2.lvd142m",
    "mobilenet-views",
    "dinov2-views",
    "dinov2-views@168",
    "siglip2-views",
]


@pytest.mark.parametrize("name", NAMES)
def test_graph_matches_timm_on_real_images(real_data, name):
    datasets = ("cub100", "ucmerced", "neu-steel")
    images = [load_image(min((real_data / dataset).glob("*/*"))) for dataset in datasets]
    images.append(images[0].resize((800, 200)))
    reference = open_torch_backend(name)
    pixels = [load_pixels(image, reference.preprocessing) for image in images]
    expected = reference.encode(pixels)
    assert open_backend(name, "cpu", "float32").compute_similarity(pixels, expected) > 0.99999
    backend = open_backend(name, "cpu")
    assert backend.precision.startswith("float32" if "mobilenet" in name else "int")
    assert backend.compute_similarity(pixels, expected) > 0.98
