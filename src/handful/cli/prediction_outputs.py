"""Writes the outputs of `classify` and `predict`: rows, sorted copies, heat maps and the report."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from handful.cli import display
from handful.cli.arguments import check_output, list_model_files
from handful.cli.prediction_tables import write_predictions
from handful.cli.report_commands import build_follow_up_commands
from handful.core.predictions import PredictionBatch
from handful.data.discovery import ImageScan
from handful.data.example_directories import find_example_directory
from handful.model import Model
from handful.outputs.diagnostics import describe_predictions, format_count
from handful.outputs.heatmaps import write_heatmaps
from handful.outputs.report import render_report
from handful.outputs.results import ResultBatch, build_result_batch
from handful.outputs.sorted_copies import check_copy_destination, sort_copies
from handful.outputs.table_writer import check_table_output
from handful.pipeline.prediction import compute_heat_maps, predict_images
from handful.pipeline.statistics import PredictionStatistics
from handful.utils.errors import InputError, format_indented_list, format_truncated_list, require
from handful.utils.storage import check_writable, write_bytes

_MAX_LISTED_CLASSES = 8


@dataclass(frozen=True)
class PredictionOutputs:
    """The output options of a command. `source` is the path of its examples or its model."""

    source: Path
    output: Path | None
    report: Path | None
    copy_to: Path | None
    heatmaps: Path | None = None
    probabilities: bool = False

    def check_paths(self, *inputs: Path) -> None:
        """Reject unwritable outputs and those that collide with `inputs`, before any long work."""
        source = self.source
        if self.output:
            check_table_output(self.output)
        for path in filter(None, (self.output, self.report)):
            check_output(path, source, *list_model_files(source), *inputs)
        require(
            not (self.output and self.report) or self.output.resolve() != self.report.resolve(),
            "--output and --report are the same file.",
        )
        for option, directory in (("--copy-to", self.copy_to), ("--heatmaps", self.heatmaps)):
            if directory:
                check_writable(directory / ".image")
                require(
                    not directory.resolve().is_relative_to(source.resolve()),
                    f"{option} lies in {source}, where its files would mix with your inputs. "
                    "Choose another directory.",
                )

    def check_outside_examples(self, examples: Sequence[str], classes: Iterable[object]) -> None:
        """Reject a `copy_to` or `heatmaps` directory that lies among these example files."""
        classes = list(classes)
        if self.copy_to:
            check_copy_destination(self.copy_to, examples=examples, classes=classes)
        if self.heatmaps:
            directory = find_example_directory(
                self.heatmaps, [Path(path) for path in examples], classes
            )
            require(
                directory is None,
                f"--heatmaps lies in {directory}, where the heat maps would mix with your "
                "examples. Choose another directory.",
            )

    def predict_and_write(self, model: Model, scan: ImageScan, coverage: float) -> None:
        """Predict all images of `scan` in one batch, and write every output."""
        batch = predict_images(model, scan.images, coverage)
        read_errors = [*scan.errors, *batch.list_errors()]
        errors = list(read_errors)
        # The rows come first, so that a failure of the heat maps or the report cannot lose them.
        results = build_result_batch(batch, with_probabilities=self.probabilities)
        self.write_batches(model, [results], errors)
        if self.heatmaps:
            batch = _add_heat_maps(model, batch)
            errors += _write_heat_maps(model, batch, self.heatmaps)
        if self.report:
            commands = build_follow_up_commands(model)
            write_bytes(self.report, render_report(model, batch, read_errors, coverage, commands))
            display.print_message(f"Wrote the report {self.report}.")
        display.exit_on_read_errors(errors)

    def write_batches(
        self, model: Model, batches: Iterable[ResultBatch], errors: list[str]
    ) -> None:
        """Stream the rows, print a summary, and sort the copies, whose errors extend `errors`."""
        statistics = PredictionStatistics(model)
        classes = model.classes.tolist()
        copies: list[tuple[str, str | None]] = []

        def count_batches() -> Iterator[ResultBatch]:
            for batch in batches:
                statistics.add_predictions(batch.predictions, batch.is_example)
                for row in batch.predictions if self.copy_to else ():
                    copies.append((str(row.path), None if row.unknown else str(row.label)))
                if batch.predictions:
                    yield batch
            if not statistics.image_count:
                raise InputError(f"None of the images can be read:{format_indented_list(errors)}")

        write_predictions(count_batches(), self.output, classes, model.good_class)
        display.print_message("\n".join(describe_predictions(statistics)))
        if model.good_class is None:
            self._print_label_counts(statistics)
        else:
            self._print_verdict_counts(statistics, model.good_class)
        if self.copy_to:
            result = sort_copies(copies, map(str, classes), self.copy_to)
            display.print_message(result.format_summary())
            if model.good_class is not None and statistics.unknown_count:
                display.print_message(
                    f"Rejects of no named defect class are in {self.copy_to / '_unknown'}."
                )
            errors += result.errors

    def _print_label_counts(self, statistics: PredictionStatistics) -> None:
        unknown_count = statistics.unknown_count
        if unknown_count:
            display.print_message(
                f"Marked unknown, as unlike all of the classes: {unknown_count:,}."
            )
        if self.output:
            counts = [
                f"{label} {count:,}" for label, count in statistics.label_counts.most_common()
            ]
            groups = [format_truncated_list(counts, _MAX_LISTED_CLASSES)] if counts else []
            if unknown_count:
                groups.append(f"unknown {unknown_count:,}")
            display.print_message(
                f"Wrote {statistics.image_count:,} labels to {self.output}: {'; '.join(groups)}."
            )

    def _print_verdict_counts(self, statistics: PredictionStatistics, good_class: object) -> None:
        passed_count = statistics.label_counts[good_class]
        summary = f"Passed {passed_count:,} and rejected {statistics.image_count - passed_count:,}"
        defects = [
            f"{label} {count:,}"
            for label, count in statistics.label_counts.most_common()
            if label != good_class
        ]
        if defects:
            unknown_count = statistics.unknown_count
            unknown = f"; unknown defect {unknown_count:,}" if unknown_count else ""
            summary += f" ({format_truncated_list(defects, _MAX_LISTED_CLASSES)}{unknown})"
        display.print_message(f"{summary}.")
        if self.output:
            display.print_message(f"Wrote the verdicts to {self.output}.")


def _add_heat_maps(model: Model, batch: PredictionBatch) -> PredictionBatch:
    """Compute the heat maps of the scored rows, unless the predictor already has."""
    if batch.heat_maps:
        return batch
    rows = batch.scored.nonzero()[0].tolist()
    heat_maps = compute_heat_maps(model, [batch.paths[row] for row in rows])
    return replace(batch, heat_maps=dict(zip(rows, heat_maps, strict=True)))


def _write_heat_maps(model: Model, batch: PredictionBatch, directory: Path) -> list[str]:
    assert model.encoder
    rows = batch.scored.nonzero()[0].tolist()
    paths = [str(batch.paths[row]) for row in rows]
    heat_maps = [batch.heat_maps[row] for row in rows]
    errors = write_heatmaps(directory, paths, heat_maps, model.encoder.depth_scale)
    display.print_message(
        f"Wrote {format_count(len(rows) - len(errors), 'heat map')} to {directory}."
    )
    return errors
