from handful.encoders.presets import PRESET_STAGES, VIEWS

# Saved models and runs store these names. A changed preset needs a new version.
RELEASED = {
    "fast.v2": [["mobilenet-views"]],
    "balanced.v2": [["mobilenet-views", "dinov2-views@168"]],
    "default.v2": [["mobilenet-views", "dinov2-views@168"], ["siglip2-views"]],
    "accurate.v2": [["mobilenet-views", "dinov2-views", "siglip2-views"]],
}


def test_versioned_presets_keep_their_backbones():
    for name, expected in RELEASED.items():
        assert [list(stage.backbone_names) for stage in PRESET_STAGES[name]] == expected


def test_view_priors_and_novelty_scales_match_released_values():
    assert {name: (view.prior, view.unrelated_novelty) for name, view in VIEWS.items()} == {
        "mobile.spread": (1, 0.6),
        "mobile.middle": (1, 0.75),
        "dino.class": (2, 0.95),
        "dino.extremes": (1, 0.45),
        "dino.texture": (1, 0.6),
        "siglip.pool": (4, 0.6),
        "siglip.extremes": (1, 0.35),
    }
