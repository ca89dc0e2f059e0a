"""Meta-Learner LSTM (Ravi and Larochelle, 2017) on Omniglot; the paper uses only miniImageNet."""

from reproductions.result_store import MissingResultError, RunSpec
from reproductions.studies.omniglot import get_inductive_score
from reproductions.tables import Section, create_row, format_table
from reproductions.verdicts import Claim


def _tabulate_scores(store, spec, text):
    scores = {f"{shots}-shot": get_inductive_score(store, spec, 5, shots) for shots in (1, 5)}
    measured = " / ".join(f"{100 * score.estimate.mean:.1f}" for score in scores.values())
    claim = Claim(f"Omniglot, 1 and 5 shots, {text}", measured, "None", "No published figure")
    return format_table(map(create_row, scores, scores.values())), claim


def build_full_width(store, full):
    if full:
        raise MissingResultError
    spec = RunSpec.from_recipe("meta-lstm-omniglot-wide")
    text, claim = _tabulate_scores(store, spec, "full width")
    curve = store.embed_figure("learning-curve", spec, file_stem="meta-lstm-curve")
    return Section(f"{text}\n\n{curve}", [claim])


def build_narrow(store, full):
    if full:
        raise MissingResultError
    text, claim = _tabulate_scores(store, RunSpec.from_recipe("meta-lstm-omniglot"), "narrow")
    return Section(text, [claim])


SECTIONS = (build_full_width, build_narrow)
