"""Adapters that expose torch networks as encoders, and learners as heads."""
