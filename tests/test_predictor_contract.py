"""Every registered predictor gives the same predictions in every front end."""

import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
from fake_text_encoder import patch_text_encoder
from helpers import COLORS, create_color_image, create_surface_image, save_image
from labelling_helpers import label_images, wait_until, wait_until_encoded
from PIL import Image
from tiny_cascade import CASCADE_IMAGE_SIZE

from handful import FewShotClassifier
from handful.core.arrays import PER_ROW, l2_normalize, normalize_features
from handful.core.examples import compute_example_digest
from handful.core.forward import Stage, StageScores
from handful.core.inference import select_by_cumulative_probability
from handful.core.predictor import Predictor, PredictorInfo
from handful.core.report import CrossValidationReport
from handful.core.state import PredictorState
from handful.labelling.session import LabellingSession
from handful.onnx.session import open_session
from handful.registry import PREDICTORS, Entry
from handful.serialization.storage import load_model
from handful.utils.errors import SettingError

ATTRIBUTE_KIND = "attribute-classifier"
CUSTOM_KIND = "nearest-centroid"
SAVABLE_KINDS = [*(kind for kind in PREDICTORS if kind != ATTRIBUTE_KIND), CUSTOM_KIND]

ORANGE = (200, 75, 40)
QUERY_COLORS = [*COLORS.values(), ORANGE, (170, 40, 90), (40, 160, 100), (255, 255, 255)]
# The report rounds confidence to three decimal places.
PROBABILITY_TOLERANCE = 1e-3
# An exported graph resizes the image for each backbone with ONNX's filters, not Pillow's.
EXPORT_TOLERANCE = 0.03


@dataclass(frozen=True)
class CentroidStage(Stage):
    """Scores the view `view` by its cosine similarity to each row of `centroids`."""

    view: str
    centroids: Any
    novelty_threshold = 0.1

    @property
    def class_count(self):
        return len(self.centroids)

    @property
    def view_priors(self):
        return {self.view: 1.0}

    @property
    def similarity_weights(self):
        return self.view_priors

    def compute_scores(self, xp, views):
        queries = l2_normalize(xp, views[self.view].reshape(-1, self.centroids.shape[1]))
        cosines = queries @ self.centroids.T
        return StageScores(5 * cosines, 1 - xp.amax(cosines, **PER_ROW))

    def compute_prediction_sets(self, probabilities, coverage):
        return select_by_cumulative_probability(probabilities, coverage)


@dataclass(frozen=True)
class NearestCentroidPredictor(Predictor):
    """A kind of predictor that exists only in this file."""

    classes: Any
    stage: CentroidStage

    @classmethod
    def supports_request(cls, request):
        return True

    @classmethod
    def fit(cls, request):
        view = min(request.stage_priors[0])
        features = normalize_features(request.examples.features.views[view])
        means = [features[request.examples.labels == label].mean(0) for label in request.classes]
        stage = CentroidStage(view, normalize_features(np.array(means), np.float32))
        return cls(request.classes, stage), CrossValidationReport()

    @classmethod
    def supports_state(cls, state):
        return "centroid_view" in state.fields

    @classmethod
    def from_state(cls, state, classes, examples, negatives):
        return cls(classes, CentroidStage(state.fields["centroid_view"], state.arrays["centroids"]))

    def get_state(self):
        return PredictorState(
            {"centroid_view": self.stage.view}, {"centroids": self.stage.centroids}
        )

    @property
    def info(self):
        weights = self.stage.view_priors
        return PredictorInfo(self.classes, weights, weights, has_confidence=True)

    def forward(self, context):
        [outputs] = context.run_cascades([[self.stage]])
        return outputs


@dataclass(frozen=True)
class Scenario:
    """The inputs that select one kind of predictor.

    Attributes:
        write_inputs: Writes the examples and the queries to the two directories that it is passed.
        fixtures: The names of the fixtures that the scenario needs, in order.
        outcomes: The set of labels, verdicts and `unknown` that the queries must get.
    """

    write_inputs: Callable[[Path, Path], None]
    fixtures: tuple[str, ...]
    outcomes: set[str]
    fit_options: dict[str, Any] = field(default_factory=dict)


def write_color_inputs(examples, queries, size=(160, 160)):
    """Write three classes, and typical, ambiguous and out-of-distribution queries."""
    for name, color in COLORS.items():
        for seed in range(5):
            shade = np.random.default_rng(seed).integers(-20, 20, 3)
            image = create_color_image(color + shade, seed, size)
            save_image(image, examples / name / f"{seed}.png")
    for index, color in enumerate(QUERY_COLORS):
        save_image(create_color_image(color, 50 + index, size), queries / f"{index}.png")


def write_cascade_inputs(examples, queries):
    write_color_inputs(examples, queries, CASCADE_IMAGE_SIZE)


def write_open_set_inputs(examples, queries):
    write_cascade_inputs(examples, queries)
    for seed in range(3):
        image = create_color_image(ORANGE, seed, CASCADE_IMAGE_SIZE)
        save_image(image, examples / "_unknown" / f"{seed}.png")


def write_text_inputs(examples, queries):
    """Write the color inputs, in which the class green has only its name."""
    write_color_inputs(examples, queries)
    for path in (examples / "green").iterdir():
        path.unlink()


def write_attribute_inputs(examples, queries):
    """Write the color inputs, in which the class green has only its attributes."""
    write_color_inputs(examples, queries)
    shutil.rmtree(examples / "green")


def write_anomaly_inputs(examples, queries):
    for seed in range(8):
        save_image(create_surface_image(seed), examples / "ok" / f"{seed}.png")
    for index, center in enumerate([None, (0.2, 0.7), None, (0.8, 0.3)]):
        save_image(create_surface_image(50 + index, center), queries / f"{index}.png")


def write_defect_inputs(examples, queries):
    write_anomaly_inputs(examples, queries)
    for seed, center in enumerate([(0.5, 0.5), (0.3, 0.6), (0.7, 0.4)], start=20):
        save_image(create_surface_image(seed, center), examples / "stain" / f"{seed}.png")


# An exported graph takes pixels that are already cropped, so no scenario's encoder crops.
ANOMALY_FIXTURES = ("uncropped_tiny_encoder", "tiny_patch_network")
SCENARIOS = {
    "anomaly-detector": Scenario(
        write_anomaly_inputs, ANOMALY_FIXTURES, {"ok", "unknown", "pass", "reject"}
    ),
    "defect-classifier": Scenario(
        write_defect_inputs, ANOMALY_FIXTURES, {"ok", "stain", "pass", "reject"}, {"good": "ok"}
    ),
    "open-set-classifier": Scenario(
        write_open_set_inputs, ("two_stage_encoder",), {*COLORS, "unknown"}
    ),
    ATTRIBUTE_KIND: Scenario(
        write_attribute_inputs,
        ("tiny_encoder", "attribute_table"),
        {"red", "blue"},
        {"attributes": "attributes.csv"},
    ),
    "text-classifier": Scenario(
        write_text_inputs, ("uncropped_tiny_encoder", "text_encoder"), {*COLORS}, {"names": True}
    ),
    "cascade-classifier": Scenario(
        write_cascade_inputs, ("two_stage_encoder",), {*COLORS, "unknown"}
    ),
    CUSTOM_KIND: Scenario(
        write_color_inputs, ("uncropped_tiny_encoder", "custom_predictor"), {*COLORS, "unknown"}
    ),
}


class Results(NamedTuple):
    """One front end's predictions. A front end that omits a column has None for it."""

    decisions: list[tuple[str, bool, str | None]]  # The label, `unknown` and the verdict
    confidences: list[float | None] | None = None
    probabilities: Any = None

    @classmethod
    def from_rows(cls, rows, probabilities=None):
        decisions = [(row["label"], row["unknown"], row.get("verdict")) for row in rows]
        return cls(decisions, [row["confidence"] for row in rows], probabilities)

    @classmethod
    def from_estimator(cls, estimator, paths):
        rows = [prediction._asdict() for prediction in estimator.classify(paths)]
        return cls.from_rows(rows, estimator.predict_proba(paths))


@dataclass(frozen=True)
class FittedScenario:
    """A scenario's estimator, and its results on `queries` before it was saved."""

    kind: str
    estimator: FewShotClassifier
    queries: list[Path]
    expected: Results

    def assert_kind(self, model):
        assert type(model.predictor) is PREDICTORS[self.kind].load()

    def assert_matches(self, actual, tolerance=PROBABILITY_TOLERANCE):
        assert actual.decisions == self.expected.decisions
        if actual.confidences is not None:
            assert actual.confidences == pytest.approx(self.expected.confidences, abs=tolerance)
        if actual.probabilities is not None:
            np.testing.assert_allclose(
                actual.probabilities, self.expected.probabilities, atol=tolerance
            )


def parse_table(result, classes):
    """Parse the output of a command that was run with `--probabilities`."""
    assert result.status == 0, result.err
    rows = [
        row
        | {
            "unknown": row["unknown"] == "true",
            "confidence": float(row["confidence"]) if row["confidence"] else None,
        }
        for row in result.rows
    ]
    probabilities = [[float(row[f"probability_{name}"]) for name in classes] for row in rows]
    return Results.from_rows(rows, probabilities)


def parse_report(path):
    data = json.loads(re.search(r'application/json">(.*?)</script>', path.read_text(), re.S)[1])
    images = sorted(data["images"], key=lambda image: image["path"])
    names = [entry["name"] for entry in data["classes"]]
    return Results.from_rows([image | {"label": names[image["classIndex"]]} for image in images])


def run_exported_graph(path, image_paths):
    session = open_session(path)
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    names = [output.name for output in session.get_outputs()]
    pixels = np.stack([Image.open(image_path) for image_path in image_paths])
    outputs = dict(zip(names, session.run(names, {"pixels": pixels}), strict=True))
    labels = [classes[index] for index in outputs["probabilities"].argmax(1)]
    verdicts = outputs.get("verdict", [None] * len(labels))
    decisions = list(zip(labels, outputs["unknown"].tolist(), verdicts, strict=True))
    return Results(decisions, probabilities=outputs["probabilities"])


def wait_for_session_results(session, paths):
    """Return the predictions that the page shows for `paths`, once none is provisional."""
    keys = [compute_example_digest(path) for path in paths]

    def get_final_predictions():
        assert session.update_error is None
        predictions = session.predictions
        is_final = (
            predictions
            and predictions.index_by_key.keys() >= set(keys)
            and predictions.batch.scored.all()
            and not predictions.provisional.any()
        )
        return predictions if is_final else None

    predictions = wait_until(get_final_predictions)
    indices = [predictions.index_by_key[key] for key in keys]
    rows = [predictions.by_index[index]._asdict() for index in indices]
    return Results.from_rows(rows, predictions.batch.probabilities[indices])


@pytest.fixture
def text_encoder(monkeypatch):
    patch_text_encoder(monkeypatch)


@pytest.fixture
def attribute_table(monkeypatch):
    """Writes each color's RGB values as its attributes, and shortens the training on them."""
    pytest.importorskip("torch")
    mapping = pytest.importorskip("handful.research.adapters.attribute_mapping")
    schedule = mapping.SCHEDULE.model_copy(update={"steps": 60, "learning_rate": 5e-3})
    monkeypatch.setattr(mapping, "SCHEDULE", schedule)
    monkeypatch.setattr(mapping, "DEFAULT_OPTIONS", {"attribute_hidden": 32, "relation_hidden": 32})
    rows = [f"{name},{red},{green},{blue}\n" for name, (red, green, blue) in COLORS.items()]
    Path("attributes.csv").write_text("class,r,g,b\n" + "".join(rows))


@pytest.fixture
def custom_predictor():
    """Registers `NearestCentroidPredictor`, with precedence over the built-in kinds."""
    built_in = dict(PREDICTORS)
    PREDICTORS.clear()
    PREDICTORS.update({CUSTOM_KIND: Entry(NearestCentroidPredictor, "A test double.")} | built_in)
    yield
    del PREDICTORS[CUSTOM_KIND]


@pytest.fixture(params=SAVABLE_KINDS)
def fitted(request, tmp_path, monkeypatch):
    """A `FittedScenario`, whose directories `examples` and `queries` are in the working one."""
    monkeypatch.chdir(tmp_path)
    assert request.param in SCENARIOS, f"Add a scenario for the predictor '{request.param}'."
    scenario = SCENARIOS[request.param]
    for name in scenario.fixtures:
        request.getfixturevalue(name)
    scenario.write_inputs(Path("examples"), Path("queries"))
    estimator = FewShotClassifier().fit("examples", **scenario.fit_options)
    queries = sorted(Path("queries").iterdir())
    expected = Results.from_estimator(estimator, queries)
    return FittedScenario(request.param, estimator, queries, expected)


@pytest.fixture
def saved_model(fitted, tmp_path):
    fitted.estimator.save(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def session(fitted, saved_model):
    """A running labelling session of `saved_model`, whose pool has the queries."""
    paths = [str(path) for path in fitted.queries]
    session = LabellingSession(saved_model, load_model(saved_model).encoder, paths)
    session.start()
    wait_until_encoded(session)
    yield session
    session.close()


with_attribute_classifier = pytest.mark.parametrize("fitted", [ATTRIBUTE_KIND], indirect=True)


def test_every_registered_predictor_has_scenario():
    assert SCENARIOS.keys() == {*PREDICTORS, CUSTOM_KIND}


@pytest.mark.parametrize("fitted", [*PREDICTORS, CUSTOM_KIND], indirect=True)
def test_fit_selects_kind_and_predicts_expected_outcomes(fitted):
    fitted.assert_kind(fitted.estimator._model)
    outcomes = set()
    for label, unknown, verdict in fitted.expected.decisions:
        outcomes |= {"unknown" if unknown else label, verdict}
    assert outcomes >= SCENARIOS[fitted.kind].outcomes


def test_loaded_model_matches_fit(fitted, saved_model):
    shutil.rmtree("examples")
    loaded = FewShotClassifier.load(saved_model)
    fitted.assert_kind(loaded._model)
    fitted.assert_matches(Results.from_estimator(loaded, fitted.queries))


def test_add_matches_fit_on_all_examples(fitted, handful):
    path = max(Path("examples").glob("*/*.png"))
    new_path = Path("new", path.parent.name, path.name)
    new_path.parent.mkdir(parents=True)
    path.rename(new_path)
    FewShotClassifier().fit("examples", **SCENARIOS[fitted.kind].fit_options).save("model")
    assert handful("add", "model", "new").status == 0
    loaded = FewShotClassifier.load("model")
    fitted.assert_kind(loaded._model)
    fitted.assert_matches(Results.from_estimator(loaded, fitted.queries))


def test_predict_command_and_report_match_fit(fitted, saved_model, handful):
    result = handful("predict", saved_model, "queries", "--probabilities", "--report", "r.html")
    fitted.assert_matches(parse_table(result, fitted.estimator.classes_))
    fitted.assert_matches(parse_report(Path("r.html")))


def test_labelling_session_matches_fit(fitted, session):
    fitted.assert_matches(wait_for_session_results(session, fitted.queries))


def test_labelling_session_refit_matches_add(fitted, saved_model, session):
    label = fitted.expected.decisions[0][0]
    label_images(session, fitted.queries[:1], label)
    session.save_model()
    loaded = FewShotClassifier.load(saved_model)
    fitted.assert_kind(loaded._model)
    fitted.estimator.add(fitted.queries[:1], [label])
    expected = Results.from_estimator(fitted.estimator, fitted.queries)
    replace(fitted, expected=expected).assert_matches(
        Results.from_estimator(loaded, fitted.queries)
    )


def test_exported_graph_matches_fit(fitted, saved_model, handful):
    result = handful("export", saved_model, "-o", "model.onnx")
    assert result.status == 0, result.err
    fitted.assert_matches(run_exported_graph(Path("model.onnx"), fitted.queries), EXPORT_TOLERANCE)


def test_ray_batch_callable_matches_fit(fitted, saved_model, predict_with_ray):
    fitted.assert_matches(Results.from_rows(predict_with_ray(saved_model, fitted.queries)))


@with_attribute_classifier
def test_attribute_classifier_command_and_report_match_fit(fitted, handful):
    options = ("--attributes", "attributes.csv", "--probabilities", "--report", "r.html")
    result = handful("classify", "examples", "queries", *options)
    fitted.assert_matches(parse_table(result, fitted.estimator.classes_))
    fitted.assert_matches(parse_report(Path("r.html")))


@with_attribute_classifier
@pytest.mark.parametrize("method_name", ["save", "export"])
def test_attribute_classifier_rejects_serialization(fitted, method_name):
    """The labelling page and Ray take only a saved model, so this excludes them too."""
    with pytest.raises(SettingError, match="needs attributes, so it cannot"):
        getattr(fitted.estimator, method_name)("output")
    assert not Path("output").exists()


@with_attribute_classifier
def test_attribute_classifier_rejects_add(fitted):
    with pytest.raises(SettingError, match="attributes"):
        fitted.estimator.add(fitted.queries[:1], ["red"])
