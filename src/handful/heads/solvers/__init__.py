"""Closed-form classifiers, written once for numpy and torch."""
