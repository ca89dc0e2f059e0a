"""Anomaly detection from good examples, by nearest-neighbor search over patch features."""
