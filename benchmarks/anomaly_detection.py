"""Accuracy and speed of anomaly detection, with and without defect examples.

    python -m benchmarks.anomaly_detection DATA [--draws 20] [--only accuracy photos speed size]

Each image's patches are computed once. Models are then fitted and run by the classes that
`classify` uses.
"""

import csv
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image
from sklearn.metrics import roc_auc_score

from benchmarks.common import create_parser, print_header, print_row
from benchmarks.field_datasets import ClassificationResult
from handful.anomaly.patches import PatchEncoder
from handful.core.examples import EncodedExamples
from handful.data.examples import read_examples
from handful.encoders.encoder import Encoder
from handful.encoders.features import ImageFeatures
from handful.encoders.specs import find_builtin_backbone
from handful.pipeline.editing import add_examples
from handful.pipeline.example_encoding import index_images
from handful.pipeline.fitting import create_fit_request, fit_encoded_examples, fit_model
from handful.pipeline.prediction import predict_images
from handful.serialization.storage import save_model
from handful.utils.hardware import get_core_count

# By directory and title: the good class, and the defect classes.
DEFECT_DATASETS = {
    ("tasks/castings", "Castings"): ("ok", ["defective"]),
    ("field/kolektor", "Kolektor cracks"): ("ok", ["crack"]),
    ("field/solar-cells", "Solar cells, mono"): ("mono_functional", ["mono_defective"]),
    ("field/solar-cells", "Solar cells, poly"): ("poly_functional", ["poly_defective"]),
    ("field/coffee-leaf", "Coffee leaves"): ("healthy", ["cercospora", "miner", "phoma", "rust"]),
}
GOOD_EXAMPLE_COUNT = 10
DEFECT_EXAMPLE_COUNT = 3
MAX_DEFECT_COUNT = 80
MAX_PEAK_DISTANCE = 30
OTHER_FALSE_ALARM_RATES = (0.01, 0.2)
# The constants were tuned with other seeds.
FIRST_SEED = 2000
ENCODER = Encoder.from_name("default", "cpu")


@cache
def list_classes(directory):
    return read_examples(directory).group_by_class()


@contextmanager
def cache_patches():
    with patch.object(PatchEncoder, "encode_image", _memoize_by_path(PatchEncoder.encode_image)):
        yield


def _memoize_by_path(encode_image):
    patches = {}

    def encode_cached(patch_encoder, path):
        if path not in patches:
            patches[path] = encode_image(patch_encoder, path)
        return patches[path]

    return encode_cached


def fit_detector(paths):
    return fit_model(ENCODER, None, paths, ["good"] * len(paths))


def measure_peak_distance(path, detector, boxes):
    """Return the pixel distance from the most anomalous patch's centre to the nearest crack."""
    patches = detector.patch_encoder.encode_image(path)
    scores = patches.arrange_as_map(detector.bank.compute_distances(patches.features))
    peak = np.unravel_index(scores.argmax(), scores.shape)
    with Image.open(path) as image:
        y, x = (np.array(peak) + 0.5) / scores.shape * image.size[::-1]
    return min(
        np.hypot(max(left - x, 0, x - right), max(top - y, 0, y - bottom))
        for left, top, right, bottom in boxes[f"crack/{Path(path).name}"]
    )


def read_crack_boxes(path):
    boxes = {}
    with path.open() as stream:
        for name, *box in list(csv.reader(stream))[1:]:
            boxes.setdefault(name, []).append([int(side) for side in box])
    return boxes


def compute_balanced_accuracy(rejected, defective):
    return (rejected[defective].mean() + 1 - rejected[~defective].mean()) / 2


def measure_trial(good, defects, seed):
    """Return the detector, its metrics, and the metrics after adding defect examples."""
    generator = np.random.default_rng(seed)
    good, defects = (generator.permutation(paths).tolist() for paths in (good, defects))
    model = fit_detector(good[:GOOD_EXAMPLE_COUNT])
    added = defects[:DEFECT_EXAMPLE_COUNT]
    images = good[GOOD_EXAMPLE_COUNT:] + defects[DEFECT_EXAMPLE_COUNT:]
    defective = np.arange(len(images)) >= len(good) - GOOD_EXAMPLE_COUNT
    batch = predict_images(model, images)
    features = batch.features
    scorer = model.predictor.patch_scorer
    patch_scores = dict(enumerate(scorer.compute_patch_scores(images))) if scorer else {}
    detector_metrics = [
        roc_auc_score(defective, batch.novelty),
        batch.rejected[~defective].mean(),
        batch.rejected[defective].mean(),
    ]
    for rate in OTHER_FALSE_ALARM_RATES:
        adjusted_model = model.with_decision_options(false_positive_rate=rate)
        rejected = adjusted_model.predict(features, patch_scores).rejected
        detector_metrics.append(rejected[~defective].mean())

    combined = add_examples(model, added, ["defect"] * len(added))
    fused = combined.predict(features, patch_scores)
    without_detector = replace(combined, predictor=combined.predictor.classifier)
    classifier_rejected = without_detector.predict(features).label_indices == 0
    predictions = list(fused.to_predictions().values())
    estimate = ClassificationResult(combined, predictions).estimate_accuracy()
    combined_metrics = [
        *(
            compute_balanced_accuracy(r, defective)
            for r in (batch.rejected, classifier_rejected, fused.rejected)
        ),
        fused.rejected[~defective].mean(),
        (fused.rejected == defective).mean(),
        estimate.correct_count / estimate.image_count,
        combined.report.accuracy or np.nan,
    ]
    return model, detector_metrics, combined_metrics


def print_means(header, rows, has_auroc):
    """Print `rows`, one per key of `DEFECT_DATASETS`, and their mean over directories."""
    print_header(*header)
    by_directory = {}
    for (directory, _), row in rows.items():
        by_directory.setdefault(directory, []).append(row)
    mean = np.mean([np.mean(group, 0) for group in by_directory.values()], 0)
    for (_, name), row in (rows | {("", "Mean of the four sets"): mean}).items():
        print_row(name, *format_cells(row, has_auroc))


def format_cells(metrics, has_auroc):
    return [f"{x:.3f}" if has_auroc and not i else f"{x:.1%}" for i, x in enumerate(metrics)]


def print_accuracy(data_directory, trial_count):
    detector_metrics = {}
    combined_metrics = {}
    peak_distances = []
    for key, (good_class, defect_classes) in DEFECT_DATASETS.items():
        classes = list_classes(data_directory / key[0])
        count = MAX_DEFECT_COUNT // len(defect_classes)
        defects = [path for name in defect_classes for path in classes[name][:count]]
        seeds = range(FIRST_SEED, FIRST_SEED + trial_count)
        with cache_patches():
            results = [measure_trial(classes[good_class], defects, seed) for seed in seeds]
            models, *tables = zip(*results, strict=True)
            detector_metrics[key], combined_metrics[key] = (
                np.nanmean(table, 0) for table in tables
            )
            if key[0] == "field/kolektor":
                boxes = read_crack_boxes(data_directory / f"{key[0]}-boxes.csv")
                detector = models[0].predictor.detector
                peak_distances = [measure_peak_distance(p, detector, boxes) for p in defects]
    rates = [f"Good rejected at {rate:.0%}" for rate in OTHER_FALSE_ALARM_RATES]
    print_means(
        ["Set", "AUROC", "Good rejected", "Defects rejected", *rates], detector_metrics, True
    )
    header = ["Set", "Detector alone", "Classifier alone", "Both", "Good rejected"]
    print_means([*header, "Right", "`predict` stated", "`fit` stated"], combined_metrics, False)
    fraction = np.mean(np.array(peak_distances) <= MAX_PEAK_DISTANCE)
    print(f"\nThe peak is within {MAX_PEAK_DISTANCE} px of a Kolektor crack: {fraction:.0%}.")


def print_one_class_accuracy(data_directory, trial_count, ways=5, shots=5, class_size=15):
    """Print one-class classification metrics: one class of ordinary photos against the others."""
    print_header("Five photos", "AUROC", "Own class rejected", "Others rejected", "Whole share")
    for name in ("field/camera-trap", "field/clothing", "field/rsscn7"):
        classes = list(list_classes(data_directory / name).values())[:ways]
        images = np.array([paths[:class_size] for paths in classes])
        generator = np.random.default_rng(FIRST_SEED)
        rows = []
        global_weights = []
        with cache_patches():
            for index in np.arange(trial_count) % ways:
                shuffled = generator.permuted(images, axis=1)
                model = fit_detector(shuffled[index, :shots].tolist())
                others = np.delete(shuffled, index, 0)[:, :3].ravel()
                queries = [*shuffled[index, shots:].tolist(), *others.tolist()]
                batch = predict_images(model, queries)
                is_other = np.arange(len(queries)) >= class_size - shots
                rates = batch.rejected[~is_other].mean(), batch.rejected[is_other].mean()
                rows.append([roc_auc_score(is_other, batch.novelty), *rates])
                global_weights.append(model.predictor.detector.global_weight)
        print_row(name, *format_cells(np.mean(rows, 0), True), f"{np.mean(global_weights):.2f}")


def create_timm_baseline(examples, stop_early):
    """Return a function that scores images from the same patch features, using timm directly."""
    import timm
    import torch

    torch.set_num_threads(get_core_count())
    backbone = find_builtin_backbone("dinov2-patches")
    preprocessing = backbone.spec.preprocessing
    network = timm.create_model(
        backbone.spec.timm_name,
        pretrained=True,
        img_size=preprocessing.size,
        pretrained_cfg_overlay={"file": str(backbone.weights_path)},
    ).eval()
    normalize = torch.nn.functional.normalize

    @torch.inference_mode()
    def embed_patches(paths):
        pixels = np.stack(
            [Image.open(p).convert("RGB").resize((preprocessing.size,) * 2) for p in paths]
        )
        x = (
            torch.tensor((pixels / 255 - preprocessing.mean) / preprocessing.std)
            .float()
            .permute(0, 3, 1, 2)
        )
        options = {"norm": True, "output_fmt": "NLC", "intermediates_only": True}
        layers = network.forward_intermediates(x, [5, 7], stop_early=stop_early, **options)
        return normalize(sum(normalize(layer, dim=2) for layer in layers), dim=2)

    bank = embed_patches(examples).flatten(0, 1)
    return lambda paths: [
        float((1 - (image_patches @ bank.T).amax(1)).topk(10).values.mean())
        for image_patches in embed_patches(paths)
    ]


def measure_throughput(function, images):
    """Return the images per second of `function`, by wall-clock time and by CPU time."""
    function(images[:2])
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    function(images)
    return len(images) / np.array(
        [time.perf_counter() - wall_start, time.process_time() - cpu_start]
    )


def print_throughput(data_directory, _trial_count):
    classes = list_classes(data_directory / "field/kolektor")
    examples = classes["ok"][:GOOD_EXAMPLE_COUNT]
    images = classes["crack"]
    model = fit_detector(examples)
    handful_rates = measure_throughput(
        lambda paths: predict_images(model, paths).to_predictions(), images[:32]
    )
    print_header("kolektor", "Images per second", "Ratio", "Ratio by processor time")
    print_row("handful", f"{handful_rates[0]:.1f}", "", "")
    for name, stop_early in (("Plain float32", False), ("The same, cut after block 8", True)):
        baseline_rates = measure_throughput(create_timm_baseline(examples, stop_early), images[:8])
        print_row(
            name,
            f"{baseline_rates[0]:.1f}",
            *(f"{ratio:.1f}x" for ratio in handful_rates / baseline_rates),
        )


def fit_small_and_large_models(paths, count=1000):
    """Return detectors with `GOOD_EXAMPLE_COUNT` and with `count` examples.

    Size and time depend only on the count, so real images are repeated with added noise.
    """
    small_model = fit_detector(paths[:GOOD_EXAMPLE_COUNT])
    generator = np.random.default_rng(0)
    repeated = small_model.examples.select_rows(np.arange(count) % GOOD_EXAMPLE_COUNT)
    views = {
        name: view + generator.normal(0, 0.01, view.shape).astype(np.float32)
        for name, view in repeated.features.views.items()
    }
    names = [f"example {row}" for row in range(count)]
    examples = EncodedExamples(ImageFeatures(views), repeated.labels, names, [""] * count)
    request = create_fit_request(
        small_model.encoder,
        small_model.method,
        examples,
        images=index_images(examples, np.resize(paths, count)),
        previous=small_model.predictor,
    )
    with cache_patches():
        return small_model, fit_encoded_examples(request, small_model.method)


def print_model_size(data_directory, _trial_count):
    classes = list_classes(data_directory / "field/solar-cells")
    images = classes["mono_defective"][:32]
    print_header(
        "Good examples", "Model, MB", "Images per second", "Per processor second", "Peak MB"
    )
    for model in fit_small_and_large_models(classes["mono_functional"][:20]):
        # Score by patches only, as for manufactured parts.
        detector = replace(model.predictor.detector, global_weight=0.0)
        model = replace(model, predictor=replace(model.predictor, detector=detector))
        with tempfile.TemporaryDirectory() as directory:
            save_model(model, Path(directory))
            megabytes = sum(path.stat().st_size for path in Path(directory).iterdir()) / 1e6
            peak = measure_peak_megabytes("predict", directory, *images[:8])
        throughput = measure_throughput(
            lambda paths, model=model: predict_images(model, paths).to_predictions(), images
        )
        print_row(len(model.examples), f"{megabytes:.0f}", *throughput.round(1), f"{peak:.0f}")


def measure_peak_megabytes(*arguments):
    """Return the peak resident memory of the handful command with `arguments`.

    A small launcher process starts it, because a child inherits its parent's peak.
    """
    script = (
        "import resource, subprocess, sys\n"
        "subprocess.run([sys.executable, '-m', 'handful', *sys.argv[1:]], capture_output=True, "
        "check=True)\nprint(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    completed = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, check=True
    )
    return int(completed.stdout) / (1e6 if sys.platform == "darwin" else 1e3)


def main():
    tables = {
        "accuracy": print_accuracy,
        "photos": print_one_class_accuracy,
        "speed": print_throughput,
        "size": print_model_size,
    }
    argument_parser = create_parser(__doc__)
    argument_parser.add_argument("--draws", type=int, default=20)
    argument_parser.add_argument("--only", nargs="+", choices=tables, default=list(tables))
    options = argument_parser.parse_args()
    for table_name in options.only:
        tables[table_name](options.data, options.draws)


if __name__ == "__main__":
    main()
