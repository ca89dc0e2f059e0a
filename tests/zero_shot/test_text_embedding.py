"""Which encoders and methods support class names."""

import pytest

from handful import FewShotClassifier
from handful.encoders.encoder import Encoder
from handful.encoders.features import DEFAULT_VIEW
from handful.utils.errors import SettingError
from handful.zero_shot.text_embedding import get_text_aligned_view


@pytest.mark.parametrize(
    ("name", "expected"), [("default", "siglip.pool"), ("siglip2-base", DEFAULT_VIEW)]
)
def test_siglip_encoder_has_text_aligned_view(name, expected):
    assert get_text_aligned_view(Encoder.from_name(name)) == expected


@pytest.mark.parametrize("name", [None, "fast", "dinov2-small"])
def test_encoder_without_siglip_is_rejected(name):
    encoder = Encoder.from_name(name) if name else None
    with pytest.raises(SettingError, match="default, accurate or siglip2-base"):
        get_text_aligned_view(encoder)


def test_names_with_non_default_method_are_rejected():
    with pytest.raises(SettingError, match="only with the default method"):
        FewShotClassifier(method="ridge").fit(names=["cat", "dog"])
