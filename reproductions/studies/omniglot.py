"""Comparison of methods on Vinyals' split of Omniglot."""

from contextlib import suppress
from typing import NamedTuple

from reproductions.result_store import MissingResultError, RunSpec
from reproductions.tables import Section, format_accuracy, format_minutes, format_table
from reproductions.verdicts import assess_scores

EPISODES = 600
TASKS = ((5, 1), (5, 5), (20, 1), (20, 5))


class MethodEntry(NamedTuple):
    """A method's short and full recipes, and its published accuracies for `TASKS`."""

    name: str
    short: str
    full: str = ""
    published: tuple = ()


METHODS = (
    MethodEntry(
        "ProtoNet", "protonet-omniglot", "protonet-omniglot-full", (98.8, 99.7, 96.0, 98.9)
    ),
    MethodEntry(
        "Matching Networks", "matching-omniglot", "matching-omniglot-full", (98.1, 98.9, 93.8, 98.5)
    ),
    MethodEntry("Matching, full context", "matching-fce-omniglot"),
    MethodEntry("Siamese", "siamese-omniglot", "siamese-omniglot-full"),
    MethodEntry("Relation Net", "relation-omniglot-medium"),
    MethodEntry("TEAM (transductive)", "team-omniglot"),
    MethodEntry("TADAM", "tadam-omniglot"),
    MethodEntry("GCR (sees its shots in training)", "gcr-omniglot-medium", "gcr-omniglot-full"),
    MethodEntry("MAML", "maml-omniglot-medium"),
    MethodEntry("Meta-SGD", "meta-sgd-omniglot"),
    MethodEntry("ANIL", "anil-omniglot"),
    MethodEntry("Baseline++", "baseline-plus-plus-omniglot"),
    MethodEntry("Meta-Baseline", "meta-baseline-omniglot"),
    MethodEntry("R2-D2", "r2d2-omniglot"),
    MethodEntry("MetaOptNet", "metaoptnet-omniglot"),
    MethodEntry("FEAT", "feat-omniglot"),
    MethodEntry("FRN", "frn-omniglot"),
    MethodEntry("DeepBDC", "deepbdc-omniglot"),
)


def get_inductive_score(store, spec, ways, shots):
    """Return the score, in inductive mode if the method has a `transductive` option."""
    recipe = spec.resolved_recipe
    has_option = "transductive" in recipe.classifier.options
    method = f"{recipe.method.name}:transductive=false" if has_option else None
    return store.get_score(spec, method, ways=ways, shots=shots, episodes=EPISODES)


def build_side_by_side(store, full):
    """Tabulate each method's full run if `full` and it is stored, otherwise its short run."""
    rows, claims = [], []
    for method in METHODS:
        recipes = [method.full, method.short] if full and method.full else [method.short]
        for recipe in recipes:
            with suppress(MissingResultError):
                scores = _get_task_scores(store, RunSpec.from_recipe(recipe))
                cells = _create_task_row(
                    method.name, {task: format_accuracy(score) for task, score in scores.items()}
                )
                rows.append(cells | {"Minutes": format_minutes(scores[TASKS[0]])})
                if method.published:
                    published = zip(TASKS, map(str, method.published), strict=True)
                    rows.append(_create_task_row("Published", dict(published)))
                    text = f"{method.name}: Omniglot, 5- and 20-way"
                    claims.append(assess_scores(text, scores.values(), method.published))
                break
    if not rows:
        raise MissingResultError
    return Section(format_table(rows), claims)


def _get_task_scores(store, spec):
    recipe = spec.resolved_recipe
    return {
        (ways, shots): get_inductive_score(store, spec, ways, shots)
        for ways, shots in TASKS
        if (ways == recipe.train.ways or not recipe.traits.fixed_ways)
        and recipe.novel.shots in (0, shots)
    }


def _create_task_row(name, cells):
    return {"": name} | {"{}-way {}-shot".format(*task): cells.get(task, "") for task in TASKS}


SECTIONS = (build_side_by_side,)
