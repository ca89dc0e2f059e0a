"""A replacement for the text tower, which embeds a color name as an image of that color."""

from helpers import COLORS, create_color_image

from handful.core.arrays import normalize_features
from handful.encoders.encoder import Encoder
from handful.encoders.features import DEFAULT_VIEW
from handful.encoders.lazy_features import LazyFeatures
from handful.zero_shot import text_embedding


def patch_text_encoder(monkeypatch):
    def embed_texts(class_texts, use_cache):
        images = [create_color_image(COLORS.get(name, (255, 255, 255))) for name, _ in class_texts]
        source = LazyFeatures(Encoder.from_name("default"), images)
        features = source.fetch_all_rows([DEFAULT_VIEW], "colors").views[DEFAULT_VIEW]
        texts = [text for _, text in class_texts]
        return dict(zip(texts, normalize_features(features, "f4"), strict=True))

    monkeypatch.setattr(text_embedding, "_POOLED_VIEW", DEFAULT_VIEW)
    monkeypatch.setattr(text_embedding, "_embed_texts", embed_texts)
