"""Checks the outputs of `check-installs`. The argument is the examples directory."""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime

from handful import FewShotClassifier, load_image


def read_labels_by_path(name: str) -> dict[str, str]:
    with Path(name).open(encoding="utf-8-sig", newline="") as stream:
        return {row["path"]: row["label"] for row in csv.DictReader(stream)}


examples = sorted(Path(sys.argv[1]).glob("*/*.png"))
classes = [path.parent.name for path in examples]

expected_labels = read_labels_by_path("labels.csv")
assert set(expected_labels.values()) == set(classes)
assert read_labels_by_path("predicted.csv") == expected_labels
assert "data:image/" in Path("report.html").read_text(encoding="utf-8")
assert len(np.load("features.npz")["features"]) == len(examples)

estimator = FewShotClassifier().fit(examples, classes)
assert estimator.predict(list(expected_labels)).tolist() == list(expected_labels.values())

session = onnxruntime.InferenceSession("model.onnx")
[pixel_input] = session.get_inputs()
example = load_image(examples[0]).resize(pixel_input.shape[2:0:-1])
probabilities = session.run(None, {pixel_input.name: np.asarray(example)[None]})[0]
exported_classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
assert exported_classes[probabilities.argmax()] == classes[0]
