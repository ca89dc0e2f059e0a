"""Each command's equivalent in the estimator. Arguments: OPERATION DEVICE ENCODER CACHE PATH...

The last line of output is the duration in seconds, excluding imports.
"""

import statistics
import sys
import time
from pathlib import Path

import numpy as np

from handful import FewShotClassifier

operation, device, encoder, cache, *arguments = sys.argv[1:]
settings = {"device": device, "cache": cache == "True"}


def list_examples(directory):
    paths = sorted(Path(directory).glob("*/*"))
    return paths, [path.parent.name for path in paths]


def print_labels(model, images):
    rows = (
        f"{prediction.path},{prediction.label}"
        for prediction in model.classify(list_examples(images)[0])
    )
    print("path,label", *rows, sep="\n")


def run_classify(examples, images):
    print_labels(FewShotClassifier(encoder, **settings).fit(*list_examples(examples)), images)


def run_fit(examples, model):
    FewShotClassifier(encoder, **settings).fit(*list_examples(examples)).save(model, overwrite=True)


def run_add(model, examples):
    FewShotClassifier.load(model, **settings).add(*list_examples(examples)).save(
        model, overwrite=True
    )


def run_predict(model, images):
    print_labels(FewShotClassifier.load(model, **settings), images)


def run_export(model, output):
    FewShotClassifier.load(model, **settings).export(output)


def time_single_predictions(model, images):
    loaded = FewShotClassifier.load(model, **settings)
    timestamps = []
    for path in list_examples(images)[0]:
        loaded.classify([path])
        timestamps.append(time.perf_counter())
    print(statistics.median(np.diff(timestamps)))


def time_feature_matrix(*sizes):
    class_count, shots, feature_count = map(int, sizes)
    generator = np.random.default_rng(0)
    labels = np.arange(class_count).repeat(shots)
    x = generator.standard_normal((len(labels), feature_count), np.float32)
    x += generator.standard_normal((class_count, feature_count), np.float32)[labels] / 2
    model = FewShotClassifier(None)
    queries = x[generator.integers(len(x), size=5000)]
    for call in (
        lambda: model.fit(x, labels),
        lambda: model.classify(queries),
        lambda: model.classify(x[:1]),
    ):
        start = time.perf_counter()
        call()
        print(time.perf_counter() - start)


OPERATIONS = {
    "classify": run_classify,
    "fit": run_fit,
    "add": run_add,
    "predict": run_predict,
    "export": run_export,
    "single_predictions": time_single_predictions,
    "feature_matrix": time_feature_matrix,
}
start_time = time.perf_counter()
OPERATIONS[operation](*arguments)
print(time.perf_counter() - start_time)
