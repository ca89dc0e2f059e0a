"""Accuracy on high-bit-depth copies of real images with sensor defects, against 8 bits."""

import tempfile
from pathlib import Path

import numpy as np
import tifffile

from benchmarks.common import create_parser, print_header, print_row
from handful import FewShotClassifier, load_image

DATASETS = ("neu-steel", "field/solar-cells", "field/blood-cells")
SHOTS = 5
QUERIES_PER_CLASS = 30
TRIAL_COUNT = 5


def convert_to_12_bits(pixels, generator):
    return np.rint(pixels * (4095 / 255)).astype(np.uint16)


def add_hot_pixels(pixels, generator):
    """Convert to 12 bits, then saturate 0.1% of the pixels and make another 0.1% hot."""
    samples = convert_to_12_bits(pixels, generator)
    random_values = generator.random(samples.shape[:2])
    samples[random_values < 0.002] = generator.integers(8000, 60000)
    samples[random_values < 0.001] = 65535
    return samples


def compress_range(pixels, generator):
    return np.rint(29000 + pixels * (250 / 255)).astype(np.uint16)


def convert_to_floats_with_nan(pixels, generator):
    samples = pixels / np.float32(255)
    samples[generator.random(samples.shape[:2]) < 0.002] = np.nan
    samples[0, 0] = 1.01
    return samples


CONVERSIONS = {
    "8-bit": lambda pixels, generator: pixels,
    "12-bit": convert_to_12_bits,
    "12-bit, hot pixels": add_hot_pixels,
    "29,000 to 29,250": compress_range,
    "Floats, NaN": convert_to_floats_with_nan,
}


def write_converted_images(originals, convert, directory):
    generator = np.random.default_rng(0)
    paths = []
    for index, original in enumerate(originals):
        pixels = np.asarray(load_image(original))
        is_grey = (pixels == pixels[..., :1]).all()
        samples = convert(pixels[..., 0] if is_grey else pixels, generator)
        paths.append(directory / f"{index}.tif")
        tifffile.imwrite(paths[-1], samples, photometric="minisblack" if is_grey else "rgb")
    return np.array(paths)


def measure_accuracy(paths, labels, encoder, trial_count):
    """Return mean accuracy in percent. The seeds are fixed, so all conversions share examples."""
    scores = []
    for seed in range(trial_count):
        generator = np.random.default_rng(seed)
        is_example = np.zeros(len(labels), bool)
        for label in np.unique(labels):
            is_example[generator.choice(np.flatnonzero(labels == label), SHOTS, replace=False)] = (
                True
            )
        model = FewShotClassifier(encoder=encoder).fit(paths[is_example], labels[is_example])
        scores.append(np.mean(model.predict(paths[~is_example]) == labels[~is_example]))
    return 100 * np.mean(scores)


def print_accuracy_table(data_directory, encoder, dataset_names=DATASETS, trial_count=TRIAL_COUNT):
    """Print the accuracy for each dataset and each of `CONVERSIONS`."""
    print_header("Set", *CONVERSIONS)
    for name in dataset_names:
        classes = sorted(
            directory for directory in (data_directory / name).iterdir() if directory.is_dir()
        )
        originals = [
            path
            for directory in classes
            for path in sorted(directory.iterdir())[: SHOTS + QUERIES_PER_CLASS]
        ]
        labels = np.array([path.parent.name for path in originals])
        scores = []
        for convert in CONVERSIONS.values():
            with tempfile.TemporaryDirectory() as directory:
                paths = write_converted_images(originals, convert, Path(directory))
                scores.append(measure_accuracy(paths, labels, encoder, trial_count))
        print_row(Path(name).name, *(f"{score:.1f}" for score in scores))


if __name__ == "__main__":
    argument_parser = create_parser(__doc__)
    argument_parser.add_argument("--encoder", default="default")
    argument_parser.add_argument("--sets", nargs="+", default=DATASETS)
    argument_parser.add_argument("--draws", type=int, default=TRIAL_COUNT)
    options = argument_parser.parse_args()
    print_accuracy_table(options.data, options.encoder, options.sets, options.draws)
