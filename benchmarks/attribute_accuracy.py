"""Zero-shot accuracy of `classify --attributes` on cub100, with five examples per seen class."""

import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.common import create_parser, print_header, print_row
from handful import FewShotClassifier
from handful.research.datasets.definitions import CUB100
from handful.research.evaluation.generalised import compute_harmonic_mean


def compute_mean_recall(scores, classes, true_labels):
    predicted = classes[scores.argmax(1)]
    return np.mean(
        [np.mean(predicted[true_labels == name] == name) for name in np.unique(true_labels)]
    )


def print_split_accuracy(paths_by_class, attribute_rows, seen, unseen, table_path):
    """Print one table row: zero-shot (T1) and generalised (u, s, H) accuracy, and fit time."""
    table_path.write_text("\n".join(attribute_rows[name] for name in ["class", *seen, *unseen]))
    examples = [(path, name) for name in seen for path in paths_by_class[name][:5]]
    start = time.perf_counter()
    model = FewShotClassifier().fit(*zip(*examples, strict=True), attributes=table_path)
    seconds = time.perf_counter() - start
    queries = [(path, name) for name in seen + unseen for path in paths_by_class[name][5:]]
    paths, true_labels = map(np.array, zip(*queries, strict=True))
    scores = model.predict_proba(paths)
    classes = model.classes_
    is_unseen_row = np.isin(true_labels, unseen)
    is_unseen_column = np.isin(classes, unseen)
    unseen_only_recall = compute_mean_recall(
        scores[is_unseen_row][:, is_unseen_column],
        classes[is_unseen_column],
        true_labels[is_unseen_row],
    )
    unseen_recall, seen_recall = (
        compute_mean_recall(scores[mask], classes, true_labels[mask])
        for mask in (is_unseen_row, ~is_unseen_row)
    )
    cells = (
        f"{100 * value:.1f}"
        for value in (
            unseen_only_recall,
            unseen_recall,
            seen_recall,
            compute_harmonic_mean(unseen_recall, seen_recall),
        )
    )
    print_row(len(seen), len(unseen), *cells, f"{seconds:.1f}")


def main():
    argument_parser = create_parser(__doc__)
    argument_parser.add_argument(
        "--split", default="test", help="where the unseen species come from"
    )
    options = argument_parser.parse_args()
    paths_by_class = CUB100.find_class_files(options.data / "cub100")
    split = CUB100.split()
    text = (options.data / "cub100-attributes.csv").read_text()
    attribute_rows = {line.partition(",")[0]: line for line in text.splitlines()}
    print_header("With examples", "Without", "T1", "u", "s", "H", "Seconds to fit")
    with tempfile.TemporaryDirectory() as directory:
        for seen_step, unseen_step in [(1, 1), (2, 5), (5, 9)]:
            seen = split["train"][::seen_step]
            unseen = split[options.split][::unseen_step]
            print_split_accuracy(
                paths_by_class, attribute_rows, seen, unseen, Path(directory, "table.csv")
            )


if __name__ == "__main__":
    main()
