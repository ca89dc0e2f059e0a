"""Few-shot classification: the encoder cascade, cross-validation, calibration and novelty."""
