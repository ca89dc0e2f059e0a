import pickle
from dataclasses import fields

import numpy as np
from helpers import COLORS, create_color_image

from handful.encoders.embedding import embed_images
from handful.encoders.encoder import Encoder, EncoderSpec


def test_encoder_spec_has_no_runtime_options():
    assert not {field.name for field in fields(EncoderSpec)} & {"device", "use_cache"}


def test_encoder_with_loaded_backbones_can_be_pickled(tiny_encoder):
    encoder = Encoder.from_name("default", "cpu", use_cache=False)
    images = [create_color_image(color) for color in COLORS.values()]
    expected = embed_images(encoder, images)
    restored = pickle.loads(pickle.dumps(encoder))
    assert restored == encoder
    np.testing.assert_array_equal(embed_images(restored, images), expected)
