"""Leave-one-dataset-out tuning of the constants that blend several feature views."""

import itertools
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import scipy.optimize

from benchmarks.common import create_parser, print_header, print_row
from benchmarks.field_datasets import EASY_DATASETS, FIELD_DATASETS, load_preset_dataset
from handful.classification import early_exit
from handful.core.arrays import softmax
from handful.core.head import TrainingSet
from handful.encoders import presets
from handful.heads import kernel_ridge, view_weighting
from handful.heads.solvers.kernel import PENALTY
from handful.heads.view_regressor import ViewRegressor

TASK_COUNT = 20
QUERY_COUNT = 10
# The early-exit margin is set so that this fraction of 5-shot queries reaches the last stage.
LAST_STAGE_FRACTION = 0.45


@dataclass(frozen=True)
class ViewConstants:
    """The priors of the two main views and the blend constants; defaults are the shipped values."""

    dino_prior: float = presets.VIEWS["dino.class"].prior
    siglip_prior: float = presets.VIEWS["siglip.pool"].prior
    prior_strength: float = view_weighting.PRIOR_STRENGTH
    blend_scale: tuple = kernel_ridge.BLEND_SCALE
    margin: float = early_exit.MARGIN

    def get_priors(self, views):
        tuned_priors = {"dino.class": self.dino_prior, "siglip.pool": self.siglip_prior}
        return {view: tuned_priors.get(view, 1.0) for view in views}

    @contextmanager
    def patch_library(self):
        """Replace the library's constants with these for the duration of the context."""
        combinations = {
            name: tuple(replace(stage, weights=self.get_priors(stage.weights)) for stage in stages)
            for name, stages in presets.PRESET_STAGES.items()
        }
        with ExitStack() as stack:
            stack.enter_context(mock.patch.dict(presets.PRESET_STAGES, combinations))
            stack.enter_context(
                mock.patch.object(view_weighting, "PRIOR_STRENGTH", self.prior_strength)
            )
            stack.enter_context(mock.patch.object(kernel_ridge, "BLEND_SCALE", self.blend_scale))
            stack.enter_context(mock.patch.object(early_exit, "MARGIN", self.margin))
            yield


_SCALES = np.geomspace(2, 100, 12)
GRID = [ViewConstants(*values) for values in itertools.product((2, 4, 8), (4, 8, 16), (1, 2, 4))]


class BlendTrial:
    """One task with a head fitted per view, so that evaluating any blend is cheap."""

    def __init__(self, dataset, generator, shots):
        examples, queries = dataset.sample_task(generator, shots, queries=QUERY_COUNT)
        classes, ids = np.unique(dataset.images.class_indices[examples], return_inverse=True)
        self.shots = shots
        self.targets = classes.searchsorted(dataset.images.class_indices[queries])
        task = TrainingSet(dataset.images.features[examples], ids, np.arange(len(ids)), {})
        views = dataset.images.features[queries].views
        self.weight_estimator = view_weighting.ViewWeightEstimator(task)
        self.ways = len(classes)
        self.regressors = {view: ViewRegressor.fit(task, view, PENALTY, float) for view in views}
        self.view_scores = {
            view: self.regressors[view].compute_scores(np, x) for view, x in views.items()
        }

    def build_blend(self, constants, views):
        with mock.patch.object(view_weighting, "PRIOR_STRENGTH", constants.prior_strength):
            weights = self.weight_estimator.estimate_weights(constants.get_priors(views))
        return kernel_ridge.FittedKernelRidge(
            {v: self.regressors[v] for v in weights}, weights, 1.0
        )

    def compute_loss(self, constants):
        """Return the log loss under `constants`, minimized over the logit scale."""
        scores = self.build_blend(constants, self.regressors).blend_scores(self.view_scores)
        target_probabilities = softmax(_SCALES[:, None, None] * scores)[
            :, np.arange(len(scores)), self.targets
        ]
        return -np.log(target_probabilities + 1e-3).mean(1).min()


def fit_scale(blends):
    """Return the blend's scale coefficients that minimize log loss over all presets' views."""
    rows = []
    for trial, blend, views in blends:
        similarity = kernel_ridge.compute_mean_similarity(blend.regressors, blend.weights)
        terms = kernel_ridge.compute_blend_terms(similarity, trial.ways, trial.shots, len(views))
        rows.append((np.array(terms), blend.blend_scores(trial.view_scores), trial.targets))

    def compute_loss(coefficients):
        total = 0
        gradient = np.zeros(len(coefficients))
        for terms, scores, targets in rows:
            logits = np.exp(terms @ coefficients) * scores
            target_cells = (np.arange(len(targets)), targets)
            probabilities = softmax(logits)
            total -= np.log(probabilities[target_cells] + 1e-12).mean()
            gradient += terms * ((probabilities * logits).sum(1) - logits[target_cells]).mean()
        return total / len(rows), gradient / len(rows)

    initial_coefficients = np.zeros(len(rows[0][0])) + np.eye(len(rows[0][0]))[1]
    return tuple(
        scipy.optimize.minimize(compute_loss, initial_coefficients, jac=True, tol=1e-3)
        .x.round(2)
        .tolist()
    )


def fit_exit_margin(trials, constants, first_stage_views):
    """Return the early-exit margin that sends `LAST_STAGE_FRACTION` of 5-shot queries onward."""
    margins = []
    for trial in (candidate for candidate in trials if candidate.shots == 5):
        scores = np.sort(
            trial.build_blend(constants, first_stage_views).blend_scores(trial.view_scores), axis=1
        )
        weights = trial.build_blend(constants, trial.regressors).weights
        remaining_weight = sum(
            weight for view, weight in weights.items() if view not in first_stage_views
        )
        margins.append(
            np.resize((scores[:, -1] - scores[:, -2]) / max(remaining_weight, 1e-6), 100)
        )
    return round(float(np.quantile(margins, LAST_STAGE_FRACTION)), 2)


def cross_validate_constants(data_directory):
    """Return constants fitted without each field dataset, and under None those fitted on all."""
    trials = {}
    losses = {}
    datasets = {
        name: load_preset_dataset(data_directory / "field" / name, "default")
        for name in FIELD_DATASETS
    }
    # Include easy, fine-grained tasks in the tuning data.
    datasets["birds"] = load_preset_dataset(
        data_directory / "cub100", "default", EASY_DATASETS["cub100"]
    ).select_alternate_classes(0)
    for name, dataset in datasets.items():
        generator = np.random.default_rng(1)
        trials[name] = [
            BlendTrial(dataset, generator, shots) for shots in (1, 5) for _ in range(TASK_COUNT)
        ]
        losses[name] = [
            np.mean([trial.compute_loss(constants) for trial in trials[name]]) for constants in GRID
        ]
    [fast_stage], [first_stage, last_stage] = (
        presets.PRESET_STAGES[name] for name in ("fast.v2", "default.v2")
    )
    constants_by_dataset = {}
    for held_out_name in (None, *FIELD_DATASETS):
        training_names = [name for name in datasets if name != held_out_name]
        best = GRID[np.mean([losses[name] for name in training_names], 0).argmin()]
        training_trials = [trial for name in training_names for trial in trials[name]]
        blends = [
            (trial, trial.build_blend(best, stage.weights), stage.weights)
            for trial in training_trials
            for stage in (fast_stage, first_stage, last_stage)
        ]
        constants_by_dataset[held_out_name] = replace(
            best,
            blend_scale=fit_scale(blends),
            margin=fit_exit_margin(
                [t for n in training_names if n != "birds" for t in trials[n]],
                best,
                first_stage.weights,
            ),
        )
    return constants_by_dataset


def main():
    constants_by_dataset = cross_validate_constants(create_parser(__doc__).parse_args().data)
    print_header("Left out", *vars(ViewConstants()))
    for name, constants in {"As shipped": ViewConstants(), **constants_by_dataset}.items():
        print_row(name or "None", *vars(constants).values())


if __name__ == "__main__":
    main()
