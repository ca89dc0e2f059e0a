"""Evaluation of a learner on episodes, and statistics of the scores."""
