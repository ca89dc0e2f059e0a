"""MetaGAN (Zhang et al., 2018) on Omniglot, compared with its base learners."""

from reproductions.result_store import MissingResultError, RunSpec
from reproductions.studies.omniglot import EPISODES
from reproductions.studies.paper_protocol import get_inductive_and_transductive_scores
from reproductions.tables import Section, format_accuracy, format_table
from reproductions.verdicts import PairedDifference, assess_gain


def _compare_with_base_learner(store, recipe, settings, name, published):
    base = RunSpec(f"{recipe}-base", recipe, settings)
    base_scores, metagan_scores = (
        get_inductive_and_transductive_scores(store, spec, ways=5, shots=1, episodes=EPISODES)
        for spec in (base, RunSpec.from_recipe(recipe))
    )
    gains = list(map(PairedDifference.from_scores, metagan_scores, base_scores))
    rows = [
        {
            "": protocol,
            name: format_accuracy(base_score),
            "With MetaGAN": format_accuracy(metagan_score),
            "Difference": str(gain),
        }
        for protocol, base_score, metagan_score, gain in zip(
            ("Inductive", "Transductive"), base_scores, metagan_scores, gains, strict=True
        )
    ]
    samples = store.embed_figure(
        "metagan-samples", RunSpec.from_recipe(recipe), file_stem=f"{recipe}-samples"
    )
    claim = assess_gain(f"Omniglot: gain over {name}", gains[1:], published)
    return Section(f"{format_table(rows)}\n\n{samples}", [claim])


def build_on_relation_net(store, full):
    settings = "method.name=relation method.transductive=true" if full else "method.name=relation"
    recipe = "metagan-omniglot-full" if full else "metagan-omniglot"
    return _compare_with_base_learner(store, recipe, settings, "Relation Net", "+0.1 †")


def build_on_maml(store, full):
    if full:
        raise MissingResultError
    return _compare_with_base_learner(
        store, "metagan-maml-omniglot", "method.name=maml", "MAML", "+2.5 † (mini)"
    )


def build_boundary(store, full):
    if full:
        raise MissingResultError
    return Section(store.embed_figure("metagan-boundary"))


SECTIONS = (build_on_relation_net, build_on_maml, build_boundary)
