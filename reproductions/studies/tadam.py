"""TADAM on FC100 (Oreshkin, Rodriguez and Lacoste, 2018)."""

from reproductions.result_store import RunSpec, add_length_prefix
from reproductions.tables import Section, create_row, format_table
from reproductions.verdicts import PairedDifference, assess_gain, assess_scores

_TEST = {"shots": 5, "queries": 20, "episodes": 600}
_HEADLINE_TEST = {"queries": 10, "episodes": 500}
_SCALES = (1, 5, 10, 20, 100)
PUBLISHED = {1: 40.1, 5: 56.1, 10: 61.6}


def build_headline(store, full):
    recipes = {1: "tadam-fc100", 5: "tadam-fc100-5shot", 10: "tadam-fc100-10shot"}
    scores = [
        store.get_score(
            RunSpec.from_recipe(recipe if full else "tadam-fc100-medium"),
            shots=shots,
            **_HEADLINE_TEST,
        )
        for shots, recipe in recipes.items()
    ]
    rows = map(create_row, (f"{shots}-shot" for shots in PUBLISHED), scores, PUBLISHED.values())
    claim = assess_scores("FC100, 1, 5 and 10 shots", scores, PUBLISHED.values())
    film = store.embed_figure(
        "tadam-film", scores[1].spec, file_stem=add_length_prefix("tadam-film", full)
    )
    return Section(f"{format_table(rows)}\n\n{film}", [claim])


def build_ablation(store, full):
    recipe = "tadam-fc100-5shot" if full else "tadam-fc100-narrow"
    no_cotraining = "cotraining.enabled=false"
    if full:
        no_cotraining += " train.steps=20000"  # The authors double the steps without co-training.
    unconditioned = "method.conditioning=false"
    # The expected number of auxiliary batches in co-training.
    batches = f"pretrain.steps={3950 if full else 630} pretrain.batch=64"
    pretrained = f"cotraining.enabled=false {batches} pretrain.learning_rate=3e-3"
    variants = {
        "prototypes": ("Prototypes", f"{unconditioned} {no_cotraining} method.scale=1", 53.3),
        "scale": ("Scale", f"{unconditioned} {no_cotraining}", 54.0),
        "cotraining": ("Scale and co-training", unconditioned, 54.7),
        "conditioning": ("Scale and conditioning", no_cotraining, 54.0),
        "full": ("TADAM: all three", "", PUBLISHED[5]),
        "pretraining": ("Pretraining instead of co-training", pretrained, ""),
    }
    scores = {
        variant: store.get_score(
            RunSpec(add_length_prefix(f"tadam-{variant}", full), recipe, settings), **_TEST
        )
        for variant, (_, settings, _) in variants.items()
    }
    baseline = scores["prototypes"]
    rows = (
        create_row(
            name, score, published, None if score is baseline else baseline, "Against prototypes"
        )
        for (name, _, published), score in zip(variants.values(), scores.values(), strict=True)
    )
    gain = PairedDifference.from_scores(scores["full"], baseline)
    return Section(
        format_table(rows), [assess_gain("Gain of all three components", [gain], "+2.8")]
    )


def build_distances(store, full):
    def create_spec(name, settings):
        return RunSpec(
            add_length_prefix(f"distance-{name}", full),
            "tadam-fc100-conv4",
            f"{settings} train.steps=20000" if full else settings,
        )

    cosines = [
        create_spec(f"cosine-{scale}", f"method.distance=cosine method.scale={scale}")
        for scale in _SCALES
    ]
    best = max(cosines, key=lambda spec: store.get_score(spec, split="val", **_TEST).estimate.mean)
    euclidean, unscaled, scaled = (
        store.get_score(spec, **_TEST)
        for spec in (create_spec("euclidean", "method.scale=1"), cosines[0], best)
    )
    rows = [
        create_row("Euclidean", euclidean, 51.1),
        create_row("Cosine", unscaled, 40.9, euclidean, "Against Euclidean"),
        create_row("Scaled cosine", scaled, 51.0, euclidean, "Against Euclidean"),
    ]
    curve = store.embed_figure(
        "tadam-scale", *cosines, file_stem=add_length_prefix("tadam-scale", full)
    )
    claim = assess_gain(
        "Gain of metric scaling with cosine distance",
        [PairedDifference.from_scores(scaled, unscaled)],
        "+10.1",
    )
    return Section(f"{format_table(rows)}\n\n{curve}", [claim])


SECTIONS = (build_headline, build_ablation, build_distances)
