"""Paired evaluation of methods and runs on the same episodes."""
