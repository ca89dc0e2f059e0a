"""`undo`, aliases of renamed classes, and concurrent access to one model."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import write_classes

from handful import FewShotClassifier
from handful.model import Model
from handful.serialization import storage
from handful.serialization.storage import lock_model, read_model
from handful.utils.errors import InputError

# How long a test waits to conclude that another thread is blocked.
BLOCKED_TIMEOUT_SECONDS = 0.3


@pytest.fixture
def model(handful, tiny_encoder, examples, tmp_path):
    assert handful("fit", examples, "-o", tmp_path / "model").status == 0
    return tmp_path / "model"


@pytest.fixture
def labelled_features():
    """Features [24, 16] and labels of six well-separated Gaussian clusters."""
    generator = np.random.default_rng(0)
    labels = np.repeat(np.arange(6), 4)
    centers = generator.normal(size=(6, 16))
    return centers[labels] + 0.2 * generator.normal(size=(24, 16)), labels


def read_classes(model_directory):
    return read_model(model_directory).classes.tolist()


@pytest.mark.parametrize(
    "command",
    [
        "remove model --class red",
        "rename model red blue",
        "add model other",
        "fit other -o model --overwrite",
    ],
)
def test_undo_toggles_between_last_two_models(
    handful, model, photos, tmp_path, monkeypatch, command
):
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "other", {"white": (250, 250, 250), "black": (5, 5, 5)})
    before = handful("predict", model, photos, "--probabilities").out
    assert handful(*command.split()).status == 0
    after = handful("predict", model, photos, "--probabilities").out
    assert after != before
    for expected in (before, after):
        assert handful("undo", model).status == 0
        assert handful("predict", model, photos, "--probabilities").out == expected


def test_undo_fails_for_new_model(handful, model):
    result = handful("undo", model)
    assert result.status == 1
    assert "no earlier model" in result.err


def test_no_op_add_preserves_previous_model(handful, model, examples):
    handful("remove", model, "--class", "red")
    shutil.rmtree(examples / "red")
    assert handful("add", model, examples).status == 0
    handful("undo", model)
    assert "red" in read_classes(model)


def test_history_stores_only_one_previous_model(handful, model):
    for name in ("red", "green"):
        handful("rename", model, name, f"a {name}")
    assert len(list(model.rglob("*.safetensors"))) == 2


def test_undo_rejects_corrupt_previous_model(handful, model):
    handful("remove", model, "--class", "red")
    next((model / "previous").iterdir()).write_bytes(b"truncated")
    assert "missing or damaged" in handful("undo", model).err
    assert read_classes(model) == ["blue", "green"]


def test_add_resolves_alias_of_twice_renamed_class(handful, model, tmp_path):
    handful("rename", model, "red", "crimson")
    handful("rename", model, "crimson", "ruby")
    new_examples = write_classes(tmp_path / "new", {"Red": (200, 40, 40)}, first_seed=50)
    assert "'Red' as 'ruby'" in handful("add", model, new_examples).err
    assert FewShotClassifier.load(model).info()["counts"] == {"blue": 3, "green": 3, "ruby": 6}


def test_removed_alias_can_name_new_class(handful, model, tmp_path):
    handful("rename", model, "red", "ruby")
    assert handful("remove", model, "--class", "red").status == 0
    handful("add", model, write_classes(tmp_path / "new", {"red": (250, 0, 0)}))
    assert read_classes(model) == ["blue", "green", "red", "ruby"]


def test_swapping_class_names_creates_no_alias_between_them(labelled_features):
    estimator = FewShotClassifier(None).fit(*labelled_features)
    estimator.rename(0, 9).rename(1, 0).rename(9, 1)
    assert estimator.info()["former_names"] == {"9": 1}


def test_model_lock_blocks_other_threads(model):
    acquisition_order = []

    def acquire_lock():
        with lock_model(model):
            acquisition_order.append("second")

    thread = threading.Thread(target=acquire_lock)
    with lock_model(model):
        thread.start()
        thread.join(BLOCKED_TIMEOUT_SECONDS)
        acquisition_order.append("first")
    thread.join()
    assert acquisition_order == ["first", "second"]


def test_save_waits_for_model_lock(model, labelled_features):
    estimator = FewShotClassifier(None).fit(*labelled_features)
    writer = threading.Thread(target=estimator.save, args=[model], kwargs={"overwrite": True})
    with lock_model(model):
        writer.start()
        writer.join(BLOCKED_TIMEOUT_SECONDS)
        assert len(read_classes(model)) == 3
    writer.join()
    assert len(read_classes(model)) == 6


def test_only_one_concurrent_save_to_new_directory_succeeds(labelled_features, tmp_path):
    features, labels = labelled_features
    estimators = [FewShotClassifier(None).fit(features, labels + offset) for offset in range(4)]
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(estimator.save, tmp_path / "new") for estimator in estimators]
    [saved_index] = [index for index, future in enumerate(futures) if not future.exception()]
    assert sum(isinstance(future.exception(), InputError) for future in futures) == 3
    assert read_classes(tmp_path / "new") == estimators[saved_index].classes_.tolist()


def test_concurrent_adds_lose_no_class(labelled_features):
    features, labels = labelled_features
    estimator = FewShotClassifier(None).fit(features[labels < 2], labels[labels < 2])

    def add_class(label):
        estimator.add(features[labels == label], [label] * 4)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_class, range(2, 6)))
    assert estimator.classes_.tolist() == list(range(6))


def test_predict_uses_one_snapshot_during_rename(labelled_features, monkeypatch):
    features, labels = labelled_features
    estimator = FewShotClassifier(None).fit(features, labels)
    original_predict = Model.predict

    def rename_and_predict(*arguments, **options):
        estimator.rename(0, 9)
        return original_predict(*arguments, **options)

    monkeypatch.setattr(Model, "predict", rename_and_predict)
    assert estimator.predict(features + 0.01).tolist() == labels.tolist()
    assert 9 in estimator.classes_


def test_load_retries_if_model_is_replaced_during_read(handful, model, tmp_path, monkeypatch):
    original_read_manifest = storage.read_manifest

    def read_manifest_and_replace_model(*arguments):
        monkeypatch.setattr(storage, "read_manifest", original_read_manifest)
        stale_manifest = original_read_manifest(*arguments)
        handful("add", model, write_classes(tmp_path / "new", {"white": (255, 255, 255)}))
        return stale_manifest

    monkeypatch.setattr(storage, "read_manifest", read_manifest_and_replace_model)
    assert "white" in FewShotClassifier.load(model).classes_
