"""TEAM on CIFAR-FS (Qiao et al., 2019)."""

from reproductions.result_store import MissingResultError, RunSpec, StoredScore, add_length_prefix
from reproductions.tables import Section, create_row, format_accuracy, format_table
from reproductions.verdicts import PairedDifference, assess_gain, assess_scores

SEEDS = (0, 1, 2)
SHOTS = (1, 5)
_PROTOTYPES_ONLY = "method.metric=false method.bisim=false method.bank=false method.scale=1"
# Each row's name, its settings, and the paper's accuracy at 1 and at 5 shots.
ROWS = {
    "baseline": ("Baseline", f"{_PROTOTYPES_ONLY} mixing.enabled=false", (57.83, 76.40)),
    "mixing": ("+ task mixing", _PROTOTYPES_ONLY, (59.56, 77.65)),
    "metric": ("+ episodic metric", "method.bisim=false", (62.76, 78.80)),
    "full": ("+ Bi-SIM: TEAM", "", (64.07, 79.05)),
}


def _create_spec(variant, shots, seed, full):
    recipe, prefix = ("team-cifar-fs", "full-") if full else ("team-cifar-fs-short", "")
    settings = f"{ROWS[variant][1]} seed={seed}"
    if shots > 1:
        settings += f" train.shots={shots}"
        if not full:
            settings += " train.steps=1000 train.decay_every=250"
    baseline_spec = (
        None if (variant, shots) == ("baseline", 1) else _create_spec("baseline", 1, seed, full)
    )
    return RunSpec(f"{prefix}team-{shots}shot-{variant}-{seed}", recipe, settings, baseline_spec)


def get_score_over_seeds(store, variant, shots, full, **options):
    """Return the score over `SEEDS`. Any `shots` above 1 uses the runs trained with 5 shots."""
    specs = (_create_spec(variant, 1 if shots == 1 else 5, seed, full) for seed in SEEDS)
    return StoredScore.from_seeds(store.get_score(spec, shots=shots, **options) for spec in specs)


def build_headline(store, full):
    if full:
        scores = [get_score_over_seeds(store, "full", shots, full) for shots in SHOTS]
    else:
        five_shot_spec = RunSpec.from_recipe("team-cifar-fs-medium-5shot")
        one_shot_spec = RunSpec(
            "team-cifar-fs-medium", "team-cifar-fs-medium", pretraining_source=five_shot_spec
        )
        five_shot_score = store.get_score(
            five_shot_spec, shots=5
        )  # First, to provide the pretraining.
        scores = [store.get_score(one_shot_spec, shots=1), five_shot_score]
    published = ROWS["full"][2]
    rows = map(create_row, (f"{shots}-shot" for shots in SHOTS), scores, published)
    return Section(
        format_table(rows), [assess_scores("CIFAR-FS, 1 and 5 shots", scores, published)]
    )


def _tabulate_ablation(store, variants, full, show_published=True, **options):
    """Return a cumulative ablation table, and each row's gains over the previous row."""
    rows = []
    gains = {}
    previous_scores = None
    for variant in variants:
        name, _, published = ROWS[variant]
        scores = [get_score_over_seeds(store, variant, shots, full, **options) for shots in SHOTS]
        gains[variant] = list(map(PairedDifference.from_scores, scores, previous_scores or []))
        cells = {"": name}
        for index, shots in enumerate(SHOTS):
            cells[f"{shots}-shot"] = format_accuracy(scores[index])
            cells[f"Gain at {shots}"] = str(gains[variant][index]) if previous_scores else ""
        if show_published:
            cells["Paper"] = "{:.2f} / {:.2f}".format(*published)
        rows.append(cells)
        previous_scores = scores
    return format_table(rows), gains


def build_ablation(store, full):
    text, gains = _tabulate_ablation(store, ROWS, full)
    claims = [
        assess_gain("Gain of task mixing", gains["mixing"], "+1.73 / +1.25"),
        assess_gain("Gain of the episodic metric", gains["metric"], "+3.20 / +1.15"),
        assess_gain("Gain of Bi-SIM", gains["full"], "+1.31 / +0.25"),
    ]
    return Section(text, claims)


def build_by_shots(store, full):
    gains = {1: "+4.89", 3: "+3.77", 5: "+3.33", 7: "+2.19", 9: "+1.69"}
    rows = []
    for shots, published in gains.items():
        baseline, team = (
            get_score_over_seeds(store, variant, shots, full) for variant in ("baseline", "full")
        )
        cells = {
            "Shots": str(shots),
            "Baseline": format_accuracy(baseline),
            "TEAM": format_accuracy(team),
        }
        gain = str(PairedDifference.from_scores(team, baseline))
        rows.append(cells | {"Gain": gain, "Published gain (mini)": published})
    return Section(format_table(rows))


def build_skewed_queries(store, full):
    return Section(
        _tabulate_ablation(store, ("baseline", "metric", "full"), full, False, imbalance=2)[0]
    )


def build_semi_supervised(store, full):
    team = RunSpec(
        add_length_prefix("semi-team", full),
        "team-semi-cifar-fs" if full else "team-semi-cifar-fs-short",
    )
    k_means_spec = team.with_settings(
        add_length_prefix("semi-soft-k-means", full),
        "method.name=protonet method.soft_k_means=1 method.temperature=16 mixing.enabled=false",
    )
    rows = []
    for shots, published in {1: "+4.72", 5: "+4.33"}.items():
        options = {"shots": shots, "unlabelled": 20}
        prototypes, soft = store.get_scores(
            k_means_spec, ["protonet:soft_k_means=0", None], **options
        )
        team_score = store.get_score(team, **options)
        cells = {"Prototypes": prototypes, "Soft k-means": soft, "TEAM-semi": team_score}
        rows.append(
            {"Shots": str(shots)}
            | {name: format_accuracy(score) for name, score in cells.items()}
            | {
                "Gain": str(PairedDifference.from_scores(team_score, soft)),
                "Published gain (mini)": published,
            }
        )
    return Section(format_table(rows))


def build_settings(store, full):
    """Compare alternative settings of the short recipe on validation classes."""
    if full:
        raise MissingResultError
    baseline_spec = _create_spec("baseline", 1, 0, False)

    def get_validation_score(name, changes):
        return store.get_score(
            RunSpec(name, baseline_spec.recipe, changes, baseline_spec), split="val"
        )

    short_schedule = "train.steps=750 train.decay_every=250 method.bank=false train.validate_every="
    mix_queries = "mixing.queries=true"
    low_rate = "train.learning_rate=1e-4"
    unmixed = f"{_PROTOTYPES_ONLY} {mix_queries} mixing.enabled=false"
    unscaled = f"train.steps=1500 train.validate_every=250 {mix_queries} {low_rate} method.scale=1"
    squared = f"{short_schedule}750 {unmixed} method.squared=true method.scale=0.25"
    pairs = {
        ("Features scaled by 0.25", "Unscaled"): (
            get_validation_score(
                "reading-team-slow", f"{short_schedule}375 {mix_queries} {low_rate}"
            ),
            get_validation_score("reading-team-unscaled", unscaled),
        ),
        ("Euclidean distance", "Squared"): (
            get_validation_score("reading-base", f"{short_schedule}375 {unmixed}"),
            get_validation_score("reading-base-squared", squared),
        ),
        ("Mix the supports", "Mix all images"): (
            get_validation_score("reading-mix-supports", f"{short_schedule}750 {_PROTOTYPES_ONLY}"),
            get_validation_score(
                "reading-mix-all", f"{short_schedule}375 {_PROTOTYPES_ONLY} {mix_queries}"
            ),
        ),
        ("3 neighbours", "10 neighbours"): store.get_scores(
            _create_spec("full", 1, 0, False), [None, "team:neighbours=10"], split="val"
        ),
    }
    rows = (
        {
            "Setting": setting,
            "Alternative": other,
            "Effect": str(PairedDifference.from_scores(other_score, score)),
        }
        for (setting, other), (score, other_score) in pairs.items()
    )
    return Section(format_table(rows))


def build_mixing(store, full):
    """Test task mixing on validation classes, with more episodes or no other augmentation."""
    if full:
        raise MissingResultError
    conditions = {
        "long": (
            "12,000 episodes",
            "train.steps=12000 train.decay_every=3000 train.validate_every=1500",
        ),
        "bare": (
            "No shifts or flips",
            "pretrain.steps=3000 train.steps=3000 train.decay_every=750 train.validate_every=750 "
            "data.shift=0 data.flip=false",
        ),
    }
    rows = []
    for key, (name, changes) in conditions.items():
        unmixed = RunSpec(
            f"mixing-{key}-off",
            "team-cifar-fs-short",
            f"{changes} {_PROTOTYPES_ONLY} mixing.enabled=false",
        )
        mixed = unmixed.with_settings(f"mixing-{key}-on", "mixing.enabled=true mixing.queries=true")
        off, on = (store.get_score(spec, split="val") for spec in (unmixed, mixed))
        gain = str(PairedDifference.from_scores(on, off))
        rows.append(
            {
                "": name,
                "Baseline": format_accuracy(off),
                "With mixing": format_accuracy(on),
                "Gain": gain,
            }
        )
    return Section(format_table(rows))


def build_oracle_metric(store, full):
    baseline = _create_spec("baseline", 5, 0, full)
    return Section(
        store.embed_figure(
            "team-sparsity", baseline, file_stem=add_length_prefix("team-sparsity", full)
        )
    )


def build_resnet(store, full):
    if not full:
        raise MissingResultError
    rows = []
    for shots, published in {1: (66.3, 70.43), 5: (80.46, 81.25)}.items():
        baseline, team = (
            store.get_score(
                RunSpec(
                    f"full-team-resnet-{shots}shot-{variant}",
                    "team-cifar-fs-resnet",
                    f"{ROWS[variant][1]} train.shots={shots}",
                ),
                shots=shots,
            )
            for variant in ("baseline", "full")
        )
        rows.append(create_row(f"{shots}-shot: Baseline", baseline, published[0]))
        rows.append(create_row(f"{shots}-shot: TEAM", team, published[1], baseline))
    return Section(format_table(rows))


SECTIONS = (
    build_headline,
    build_ablation,
    build_by_shots,
    build_skewed_queries,
    build_semi_supervised,
    build_settings,
    build_mixing,
    build_oracle_metric,
    build_resnet,
)
