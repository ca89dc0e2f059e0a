"""Image and text encoders: specs, presets, weights, inference backends and the feature cache."""
