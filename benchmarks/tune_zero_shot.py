"""Leave-one-dataset-out tuning of the zero-shot constants."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import log_softmax

from benchmarks.common import create_parser, print_header, print_row
from benchmarks.zero_shot_datasets import NAME_KINDS, NATURAL_NAME_DATASETS, load_zero_shot_datasets
from handful.core.arrays import normalize_features
from handful.core.head import TrainingSet
from handful.heads.kernel_ridge import KernelRidgeHead
from handful.zero_shot import group_mixture, negative_stage, text_blend, text_only, text_stage
from handful.zero_shot.matcher import TextMatcher

# Shots, ways and number of tasks. With few classes, wrong names often agree by chance.
TASK_SHAPES = ((1, 10, 24), (1, 2, 60), (1, 3, 24), (2, 10, 8), (3, 2, 8), (5, 10, 8), (20, 10, 4))
MIXED_TASK_COUNT = 20
QUERY_COUNT = 40
FALSE_POSITIVE_RATE = 0.05


@dataclass(frozen=True)
class ZeroShotConstants:
    """The library's zero-shot constants; the defaults are the shipped values."""

    scale: float = text_only.LOGIT_SCALE
    threshold: float = text_only.NOVELTY_THRESHOLD
    blend_rule: text_blend.TextWeightRule = text_blend.RULE
    mixture_rule: group_mixture.GateRule = group_mixture.RULE

    @contextmanager
    def patch_library(self):
        """Replace the library's constants with these for the duration of the context."""
        # These modules import the two scalars by name, so each has its own binding.
        replacements = [
            (text_stage, "LOGIT_SCALE", self.scale),
            (group_mixture, "LOGIT_SCALE", self.scale),
            (negative_stage, "LOGIT_SCALE", self.scale),
            (text_stage, "NOVELTY_THRESHOLD", self.threshold),
            (text_blend, "RULE", self.blend_rule),
            (group_mixture, "RULE", self.mixture_rule),
        ]
        with ExitStack() as stack:
            for module, name, value in replacements:
                stack.enter_context(mock.patch.object(module, name, value))
            yield


def build_task(dataset, rows):
    examples = dataset.encoded.images.select_rows(rows)
    return TrainingSet(
        examples.features,
        examples.class_indices,
        np.arange(len(rows)),
        dataset.encoded.encoder.weights,
    )


def compute_log_loss(logits, targets):
    return -np.take_along_axis(log_softmax(logits, -1), targets[..., None], -1).mean()


def run_blend_trials(dataset, generator, shots, ways, task_count):
    """Return agreement, image logits, text logits and targets for tasks of one shape."""
    trials = []
    images = dataset.encoded.images
    for _ in range(task_count):
        examples, queries = dataset.encoded.sample_task(generator, shots, ways)
        queries = np.resize(generator.permutation(queries), QUERY_COUNT)
        task = build_task(dataset, examples)
        features = images.features[queries]
        reference = KernelRidgeHead().fit(task)
        logits = reference.compute_logits(features)
        embeddings = normalize_features(features.views[dataset.view])
        targets = np.unique(images.class_indices[examples]).searchsorted(
            images.class_indices[queries]
        )
        for kind in NAME_KINDS:
            vectors = dataset.create_names(examples, generator, kind).vectors
            matcher = TextMatcher.from_vectors(vectors)
            blend = replace(text_blend.TextBlend.fit(task, dataset.view, matcher), weight=1.0)
            blended_logits = blend.blend_logits(np, embeddings, logits, reference.scale) * (
                1 + text_blend.DAMPING
            )
            trials.append(
                (
                    text_blend.TextAgreement.from_examples(task, dataset.view, matcher),
                    logits,
                    blended_logits,
                    targets,
                )
            )
    agreements, logits, blended_logits, targets = (
        np.array(column) for column in zip(*trials, strict=True)
    )
    return text_blend.TextAgreement(*agreements.T), logits, blended_logits - logits, targets


def fit_blend_rule(trials):
    def compute_loss(values):
        total = 0
        for agreement, logits, text_logits, targets in trials:
            weight = agreement.compute_weight(text_blend.TextWeightRule(*values))[:, None, None]
            total += len(targets) * compute_log_loss(
                (logits + weight * text_logits) / (1 + text_blend.DAMPING * weight), targets
            )
        return total / 100

    initial_rule = text_blend.TextWeightRule(10, 2, 1, 0.5, 0)
    result = minimize(
        compute_loss, initial_rule, method="SLSQP", bounds=[(0, 30)] * len(initial_rule), tol=1e-5
    )
    return text_blend.TextWeightRule(*result.x.round(2).tolist())


def run_mixture_trials(dataset, generator):
    """Yield, per task, each query's task margin, gate features and whether its class is unseen."""
    images = dataset.encoded.images
    for shots in (1, 2, 5) * MIXED_TASK_COUNT:
        examples, queries, all_examples = dataset.sample_mixed_task(generator, shots)
        seen_classes = np.unique(images.labels[examples])
        names = dataset.create_names(
            all_examples, generator, generator.choice(["real", "codes"]), seen_classes
        )
        stage = dataset.fit(examples, names).text_stage
        views = images.features[queries].views
        embeddings = normalize_features(views[dataset.view])
        logits, novelty = stage.example_scorer.compute_scores(np, views, embeddings)
        similarities = embeddings @ names.vectors.T
        excess_novelty = novelty - stage.novelty_threshold
        gate_features = stage.mixture.compute_gate_features(
            np, similarities, logits, excess_novelty
        )
        task = build_task(dataset, examples)
        margin = group_mixture.compute_text_margin(
            task, dataset.view, stage.matcher, stage.has_examples
        )
        yield (
            np.full(len(queries), margin),
            gate_features,
            ~np.isin(images.labels[queries], seen_classes),
        )


def fit_mixture_rule(trials):
    margins, gate_features, targets = (
        np.concatenate(column) for column in zip(*trials, strict=True)
    )

    def build_rule(values):
        """Expand `values` to a rule, with zero weights for features that a case cannot use."""
        (
            reliability,
            (first_intercept, gap_weight, novelty_weight),
            (second_intercept, count_weight, *remaining_weights),
        ) = np.split(values, [2, 5])
        weights = [
            reliability,
            [first_intercept, 0, gap_weight, 0, 0, novelty_weight],
            [second_intercept, count_weight, 0, *remaining_weights],
        ]
        return group_mixture.GateRule(*(tuple(map(float, group)) for group in weights))

    def compute_loss(values):
        log_odds = (gate_features * build_rule(values).compute_weights(margins[:, None])).sum(1)
        return np.mean(np.logaddexp(0, log_odds) - targets * log_odds)

    return build_rule(minimize(compute_loss, np.eye(10)[1], tol=1e-4).x.round(2))


def fit_scale_and_threshold(datasets):
    """Return the logit scale by log loss, and the novelty threshold at `FALSE_POSITIVE_RATE`."""
    pairs = [
        (
            normalize_features(dataset.encoded.images.features.views[dataset.view])
            @ dataset.names.vectors.T,
            dataset,
        )
        for dataset in datasets
    ]
    scale = minimize_scalar(
        lambda value: sum(
            compute_log_loss(value * similarities, dataset.encoded.images.class_indices)
            for similarities, dataset in pairs
        ),
        bounds=(1, 300),
    ).x
    novelties = np.concatenate(
        [text_only.compute_text_novelty(np, similarities) for similarities, _ in pairs]
    )
    return float(round(scale)), round(float(np.quantile(novelties, 1 - FALSE_POSITIVE_RATE)), 2)


def cross_validate_constants(datasets):
    """Return constants fitted without each dataset, and under None those fitted on all.

    Classes without examples are only practical where names are informative, so their constants
    are fitted on `NATURAL_NAME_DATASETS`.
    """
    generator = np.random.default_rng(1)
    blend_trials = {
        name: [run_blend_trials(dataset, generator, *shape) for shape in TASK_SHAPES]
        for name, dataset in datasets.items()
    }
    mixture_trials = {
        name: list(run_mixture_trials(datasets[name], generator)) for name in NATURAL_NAME_DATASETS
    }
    constants_by_dataset = {}
    for held_out_name in (None, *datasets):
        training_names = [name for name in NATURAL_NAME_DATASETS if name != held_out_name]
        constants_by_dataset[held_out_name] = ZeroShotConstants(
            *fit_scale_and_threshold([datasets[name] for name in training_names]),
            fit_blend_rule(
                [
                    trial
                    for name in datasets
                    if name != held_out_name
                    for trial in blend_trials[name]
                ]
            ),
            fit_mixture_rule([trial for name in training_names for trial in mixture_trials[name]]),
        )
    return constants_by_dataset


def main():
    constants_by_dataset = cross_validate_constants(
        load_zero_shot_datasets(create_parser(__doc__).parse_args().data)
    )
    print_header("Left out", *vars(ZeroShotConstants()))
    for name, constants in {"As shipped": ZeroShotConstants(), **constants_by_dataset}.items():
        print_row(name or "None", *vars(constants).values())


if __name__ == "__main__":
    main()
