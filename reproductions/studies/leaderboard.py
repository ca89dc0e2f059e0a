"""Every classification method on CIFAR-FS with Conv4, with an equal training time budget."""

from dataclasses import replace

from reproductions.result_store import MissingResultError, RunSpec
from reproductions.tables import Section, format_accuracy, format_table
from reproductions.verdicts import PairedDifference

# CPU time including pretraining, on one core of the machine that measured the step times.
BUDGET_SECONDS = 90
SHOTS = (1, 5)
EPISODES = 600
# Validation is disabled so that no method benefits from checkpoint selection.
_COMMON = (
    "data.name=cifar-fs data.shift=4 data.flip=true data.holdout=0 data.train_on_val=false "
    "train.validate_every=0"
)
_ANNEALED = "train.anneal=true train.decay_every=0 train.decay_at=[]"
_ON_CONV4 = "backbone.name=conv4 backbone.width=64"
_INDUCTIVE = "method.transductive=false"

# The recipe and overrides of each method. Step counts only set the ratio of the two phases.
TRAINED_METHODS = {
    "protonet": ("protonet-cifar-fs", ""),
    "matching": ("protonet-cifar-fs", "method.name=matching method.scale=10"),
    "siamese": ("protonet-cifar-fs", "method.name=siamese"),
    "relation": (
        "relation-omniglot",
        f"train.ways=10 train.queries=5 train.learning_rate=2e-3 {_ANNEALED}",
    ),
    "team": ("team-cifar-fs-short", _ANNEALED),
    "tadam": ("tadam-fc100-conv4", f"cotraining.enabled=true {_ANNEALED}"),
    "gcr": (
        "gcr-cifar-fs-short",
        "novel.shots=0 novel.shift=0 novel.flip=false",
    ),
    "maml": ("maml-omniglot", f"{_ON_CONV4} method.rate=0.05 train.tasks=4 train.queries=5"),
    "fomaml": ("fomaml-omniglot", f"{_ON_CONV4} {_INDUCTIVE} method.rate=0.05 train.tasks=4"),
    "reptile": ("reptile-omniglot", _ON_CONV4),
    "meta-lstm": ("meta-lstm-omniglot", _ON_CONV4),
    "mann": ("mann-omniglot", f"{_ON_CONV4} train.tasks=4 train.freeze_for=1"),
    "metagan": ("metagan-omniglot", "train.ways=10 train.queries=5"),
    **{
        name: (f"{name}-cifar-fs", "")
        for name in (
            *("baseline-plus-plus", "meta-baseline", "r2d2", "metaoptnet", "feat", "frn"),
            *("deepbdc", "anil", "meta-sgd"),
        )
    },
}
# Training-free heads, which share a backbone that is trained with cross-entropy.
HEADS = (
    *("kernel-ridge", "ridge", "logistic", "simpleshot"),
    *("bd-cspn", "laplacian-shot", "tim", "pt-map"),
)
_CLASSIFIER = (
    "protonet-cifar-fs",
    "pretrain.steps=10000 pretrain.learning_rate=2e-3 pretrain.weight_decay=5e-4 "
    "train.steps=1 train.learning_rate=1e-9",
)


def create_spec(name, recipe, settings):
    return RunSpec(f"leaderboard-{name}", recipe, f"{_COMMON} {settings}".strip())


def scale_to_budget(spec, step_times):
    """Return `spec` with both phases scaled by one factor to take `BUDGET_SECONDS` in total."""
    steps = {
        "pretrain": spec.resolved_recipe.pretraining_steps,
        "train": spec.resolved_recipe.train.steps,
    }
    scale = BUDGET_SECONDS / sum(
        count * step_times[phase] for phase, count in steps.items() if count
    )
    lengths = (
        f"{phase}.steps={max(1, round(count * scale))}" for phase, count in steps.items() if count
    )
    return replace(spec, settings=" ".join([spec.settings, *lengths]))


def build_ranking(store, full):
    if full:
        raise MissingResultError
    plans = {**TRAINED_METHODS, "classifier": _CLASSIFIER}
    specs = [create_spec(name, *plan) for name, plan in plans.items()]
    runs = dict(zip(plans, map(scale_to_budget, specs, store.get_step_times(specs)), strict=True))
    entries = {name: (runs[name], None) for name in TRAINED_METHODS}
    entries |= {name: (runs["classifier"], name) for name in HEADS}

    def get_scores(name, **options):
        return [
            store.get_score(*entries[name], shots=shots, episodes=EPISODES, **options)
            for shots in SHOTS
        ]

    balanced = {name: get_scores(name) for name in entries}
    inductive_rows = []
    transductive_rows = []
    for name in sorted(
        entries, key=lambda name: -sum(score.estimate.mean for score in balanced[name])
    ):
        first = balanced[name][0]
        steps = " + ".join(f"{count:,}" for count in first.cost["steps"] if count > 1)
        cells = {"Method": f"`{name}`", "Steps": steps}
        cells |= _format_cells(balanced[name], "{}-shot")
        if first.transductive:
            transductive_rows.append(
                cells | _format_cells(get_scores(name, imbalance=2), "Imbalanced, {}-shot")
            )
            continue
        gaps = zip(
            SHOTS,
            map(PairedDifference.from_scores, balanced[name], balanced["protonet"]),
            strict=True,
        )
        if name != "protonet":
            cells |= {f"Against ProtoNet, {shots}-shot": str(gap) for shots, gap in gaps}
        inductive_rows.append(cells)
    return Section(
        f"## Inductive\n\n{format_table(inductive_rows)}\n\n"
        f"## Transductive\n\n{format_table(transductive_rows)}"
    )


def _format_cells(scores, heading):
    return {
        heading.format(shots): format_accuracy(score)
        for shots, score in zip(SHOTS, scores, strict=True)
    }


SECTIONS = (build_ranking,)
