"""The summary that `handful train` prints at the end."""

from handful.research.evaluation.scores import format_score
from handful.research.training.history import History


def format_training_summary(history: History) -> str:
    """Describe the saved weights of a finished run, or the step at which a run stopped."""
    if not history.finished:
        if not history.steps:
            return "Stopped during pretraining."
        return f"Stopped after step {history.steps:,}."
    summary = f"Saved the weights of step {history.best_step:,} of {history.steps:,}"
    if history.best_score is not None:
        summary += f", with validation {format_score(history.measure, history.best_score)}"
    return f"{summary}."
