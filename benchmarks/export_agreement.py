"""Agreement of an exported ONNX graph with `predict`, on images preprocessed as documented."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common import create_parser, print_header, print_row
from handful import FewShotClassifier, load_image
from handful.data.examples import read_examples
from handful.onnx.session import open_session

DATASETS = ("field/rsscn7", "field/coffee-leaf", "field/clothing", "field/kolektor")
SHOTS = 5
QUERY_COUNT = 150


def predict_with_onnx(model, paths, any_size):
    """Export `model` and yield the graph's label and `unknown` flag for each of `paths`."""
    with tempfile.TemporaryDirectory() as directory:
        model.export(Path(directory, "model.onnx"), any_size=any_size)
        session = open_session(Path(directory, "model.onnx"), threads=2)
    _, height, width, _ = session.get_inputs()[0].shape
    for image in map(load_image, paths):
        image = image if any_size else image.resize((width, height), Image.BICUBIC)
        [probabilities], _, [unknown] = session.run(None, {"pixels": np.asarray(image)[None]})
        yield model.classes_[probabilities.argmax()], unknown


def main():
    data_directory = create_parser(__doc__).parse_args().data
    print_header("Same label / flag, %", "Declared size", "`--any-size`")
    for name in DATASETS:
        classes = read_examples(data_directory / name).group_by_class()
        examples = [(path, label) for label, paths in classes.items() for path in paths[:SHOTS]]
        candidates = [path for paths in classes.values() for path in paths[SHOTS:]]
        paths = np.random.default_rng(0).permutation(candidates)[:QUERY_COUNT].tolist()
        model = FewShotClassifier(device="cpu").fit(*zip(*examples, strict=True))
        expected = np.array([(row.label, row.unknown) for row in model.classify(paths)], object)
        actual = (
            np.array([*predict_with_onnx(model, paths, any_size)], object)
            for any_size in (False, True)
        )
        agreements = (100 * (row == expected).mean(0) for row in actual)
        print_row(Path(name).name, *("{:.1f} / {:.1f}".format(*row) for row in agreements))


if __name__ == "__main__":
    main()
