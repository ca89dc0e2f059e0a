"""Relation Net (Sung et al., 2018): Omniglot, and zero-shot classification on cub100."""

from reproductions.result_store import MissingResultError, RunSpec
from reproductions.studies.paper_protocol import compare_with_paper
from reproductions.tables import Section, create_row, format_table
from reproductions.verdicts import Claim

_FULL_VARIANTS = {(5, 1): "", (5, 5): "-5shot", (20, 1): "-20way", (20, 5): "-20way-5shot"}


def build_omniglot(store, full):
    specs = {
        task: RunSpec.from_recipe(
            f"relation-omniglot-full{variant}" if full else "relation-omniglot-random"
        )
        for task, variant in _FULL_VARIANTS.items()
    }
    text = "Omniglot, 5- and 20-way"
    return compare_with_paper(store, text, specs, (99.6, 99.8, 97.6, 99.1))


def build_figures(store, full):
    if full:
        raise MissingResultError
    pairs = store.embed_figure("relation-pca", RunSpec.from_recipe("relation-omniglot-medium"))
    return Section(f"{pairs}\n\n{store.embed_figure('relation-spiral')}")


def build_zero_shot(store, full):
    if full:
        raise MissingResultError
    spec = RunSpec.from_recipe("relation-zero-shot-cub100")
    unseen, generalised = store.get_score(spec), store.get_score(spec, generalised=True)
    metric_rows = {
        "u": ("Unseen species among all (u)", "38.1"),
        "s": ("Seen species among all (s)", "61.4"),
        "H": ("Their harmonic mean (H)", "47.0"),
    }
    rows = [create_row("Unseen species only (T1)", unseen, 55.6)] + [
        {"": name, "Ours": f"{100 * generalised.metrics[key]:.1f}", "Paper": published}
        for key, (name, published) in metric_rows.items()
    ]
    measured = f"{100 * unseen.estimate.mean:.1f}"
    claim = Claim("Zero-shot, cub100", measured, "55.6", "Not comparable: other data")
    return Section(format_table(rows), [claim])


SECTIONS = (build_omniglot, build_figures, build_zero_shot)
