"""The Omniglot protocol of MAML, Reptile and Relation Net: transductive, with few queries."""

from reproductions.tables import Section, format_accuracy, format_table
from reproductions.verdicts import assess_scores

EPISODES = 1000


def get_inductive_and_transductive_scores(store, spec, **options):
    """Return both scores of one run, on the same episodes."""
    name = spec.resolved_recipe.method.name
    methods = [f"{name}:transductive={value}" for value in ("false", "true")]
    return store.get_scores(spec, methods, **options)


def compare_with_paper(store, text, specs, published, inductive=(), queries=None):
    """Return a section with transductive and inductive scores beside the published ones.

    Args:
        specs: The run to evaluate for each (ways, shots).
        published, inductive: The published transductive and inductive accuracies of those tasks.
        queries: Queries per class. Defaults to the number of shots.
    """
    scores = [
        get_inductive_and_transductive_scores(
            store, spec, ways=ways, shots=shots, queries=queries or shots, episodes=EPISODES
        )
        for (ways, shots), spec in specs.items()
    ]
    inductive_scores, transductive_scores = zip(*scores, strict=True)
    rows = [
        {
            "": f"{ways}-way {shots}-shot",
            "Ours, transductive": format_accuracy(transductive_scores[index]),
            "Paper, transductive": str(published[index]),
            "Ours, inductive": format_accuracy(inductive_scores[index]),
            "Paper, inductive": str(inductive[index]) if inductive else "",
        }
        for index, (ways, shots) in enumerate(specs)
    ]
    claims = [assess_scores(text, transductive_scores, published)]
    if inductive:
        claims.append(assess_scores("Inductive", inductive_scores, inductive))
    return Section(format_table(rows), claims)
