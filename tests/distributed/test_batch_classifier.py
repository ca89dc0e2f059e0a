"""`BatchClassifier`, called in this process. test_cluster.py runs it in a Ray Data pipeline."""

from pathlib import Path

import pytest

from handful.distributed import BatchClassifier, share_model
from handful.utils.errors import InputError

pytestmark = pytest.mark.usefixtures("fake_object_store")


def test_classifier_adds_verdicts_for_path_column(handful, anomaly_model):
    expected_rows = handful("predict", anomaly_model, "photos").rows
    paths = [row["path"] for row in expected_rows]
    columns = BatchClassifier(share_model(anomaly_model))({"path": paths})
    assert columns["path"] == paths
    assert columns["verdict"].to_pylist() == [row["verdict"] for row in expected_rows]


def test_classifier_drops_only_the_image_column(model):
    classifier = BatchClassifier(share_model(model), column="photo")
    columns = classifier({"photo": [Path("photos/red/0.png").read_bytes()], "camera": [7]})
    assert "photo" not in columns
    assert columns["camera"] == [7]
    assert columns["label"].to_pylist() == ["red"]


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"photo": [b""]}, "no column 'bytes'"),
        ({"path": ["photos/red/0.png"], "label": ["red"]}, "already has the columns label"),
    ],
)
def test_classifier_rejects_missing_or_conflicting_column(model, batch, message):
    with pytest.raises(InputError, match=message):
        BatchClassifier(share_model(model))(batch)


def test_classifier_rejects_model_directory():
    with pytest.raises(InputError, match="share_model"):
        BatchClassifier("birds")
