"""Readers of label tables, corrected result files and class attribute tables."""
