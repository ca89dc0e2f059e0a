"""Global Class Representations on CIFAR-FS (Li et al., 2019), with five fixed novel shots."""

from reproductions.result_store import RunSpec
from reproductions.tables import Section, create_row, format_table
from reproductions.verdicts import Claim, PairedDifference, assess_gain

_NO_S1 = "method.hallucinate=false novel.shift=0 novel.flip=false"
_NO_S2, _NO_R = "method.combine=false method.combine_most=0", "method.registration=false"
ROWS = {
    "B": f"{_NO_S1} {_NO_S2} {_NO_R}",
    "B+S1": f"{_NO_S2} {_NO_R}",
    "B+S1+S2": _NO_R,
    "B+R": f"{_NO_S1} {_NO_S2}",
    "B+S1+R": _NO_S2,
}
_SHORT_ROWS = ("B", "B+S1+S2", "B+R")
# On miniImageNet: the accuracy on all images, and on those of base and of novel classes.
_PUBLISHED = {"ProtoNet": (31.17, 39.53, 0.52), "GCR": (39.14, 46.32, 12.98)}


def _create_specs(full):
    """Return the complete method's run, and the ablated runs by row name."""
    gcr_spec = RunSpec.from_recipe("gcr-cifar-fs" if full else "gcr-cifar-fs-short")
    ablation_specs = {
        name: gcr_spec.with_settings(f"{gcr_spec.name}-{name.lower().replace('+', '-')}", settings)
        for name, settings in ROWS.items()
        if full or name in _SHORT_ROWS
    }
    return gcr_spec, ablation_specs


def build_ablation(store, full):
    gcr_spec, ablation_specs = _create_specs(full)
    gcr = store.get_score(gcr_spec, shots=5)
    baseline, *others = (store.get_score(spec, shots=5) for spec in ablation_specs.values())
    rows = [create_row("B", baseline)] + [
        create_row(name, score, "", baseline, "Against B")
        for name, score in zip(
            [*[*ablation_specs][1:], "GCR: B+S1+S2+R"], [*others, gcr], strict=True
        )
    ]
    gain = PairedDifference.from_scores(gcr, baseline)
    return Section(
        format_table(rows), [assess_gain("Gain over its baseline, 5-shot", [gain], "A gain")]
    )


def build_generalised(store, full):
    gcr_spec, ablation_specs = _create_specs(full)
    # ProtoNet trains from scratch, on episodes of the base classes only.
    steps = gcr_spec.resolved_recipe.pretraining_steps * 2 // 3
    protonet = RunSpec(
        f"{gcr_spec.name}-protonet",
        "protonet-cifar-fs",
        f"data.holdout=100 data.train_on_val=true train.validate_every=0 train.steps={steps}",
    )
    scores = {
        "ProtoNet": store.get_score(protonet, shots=5, generalised=True),
        "B": store.get_score(ablation_specs["B"], generalised=True),
        "GCR": store.get_score(gcr_spec, generalised=True),
    }
    rows = [
        {"": name, "All": f"{100 * score.estimate.mean:.1f}"}
        | {key.title(): f"{100 * score.metrics[key]:.1f}" for key in ("base", "novel")}
        | {"Paper (mini)": " / ".join(map(str, _PUBLISHED.get(name, ())))}
        for name, score in scores.items()
    ]
    ratio = scores["GCR"].metrics["novel"] / scores["ProtoNet"].metrics["novel"]
    published_ratio = _PUBLISHED["GCR"][2] / _PUBLISHED["ProtoNet"][2]
    verdict = "Reproduced" if ratio >= 2 else "Not reproduced: below 2x"
    text = "Generalised novel accuracy, ratio to ProtoNet"
    return Section(
        format_table(rows),
        [Claim(text, f"{ratio:.1f}x", f"{published_ratio:.0f}x (mini)", verdict)],
    )


SECTIONS = (build_ablation, build_generalised)
