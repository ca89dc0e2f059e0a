"""MANN (Santoro et al., 2016) on Omniglot, by the instance number of a class in the sequence."""

from reproductions.result_store import MissingResultError, RunSpec, add_length_prefix
from reproductions.tables import Section, format_table
from reproductions.verdicts import assess_percentages

PUBLISHED = {1: 36.4, 2: 82.8, 3: 91.0, 4: 92.6, 5: 94.9, 10: 98.1}
_HEADLINE = (2, 5)


def _tabulate_by_instance(store, spec, text):
    metrics = store.get_score(spec, ways=5, shots=1, episodes=600).metrics
    measured = {instance: 100 * metrics[f"appearance_{instance}"] for instance in PUBLISHED}
    rows = (
        {"Instance": name}
        | {str(instance): f"{value:.1f}" for instance, value in accuracies.items()}
        for name, accuracies in {"Ours": measured, "Paper": PUBLISHED}.items()
    )
    headline = (
        [accuracies[instance] for instance in _HEADLINE] for accuracies in (measured, PUBLISHED)
    )
    return format_table(rows), assess_percentages(text, *headline)


def build_raw_pixels(store, full):
    spec = RunSpec.from_recipe("mann-omniglot-" + ("full" if full else "pixels"))
    text, claim = _tabulate_by_instance(store, spec, "Omniglot pixels, 2nd and 5th instance")
    curve = store.embed_figure(
        "learning-curve", spec, file_stem=add_length_prefix("mann-curve", full)
    )
    return Section(f"{text}\n\n{curve}", [claim])


def build_on_features(store, full):
    if full:
        raise MissingResultError
    spec = RunSpec.from_recipe("mann-omniglot")
    text, claim = _tabulate_by_instance(store, spec, "Conv4 features, 2nd and 5th instance")
    figure = store.embed_figure("mann-appearances", spec)
    return Section(f"{text}\n\n{figure}", [claim._replace(verdict="Not comparable: other input")])


SECTIONS = (build_raw_pixels, build_on_features)
