"""`handful info`: show a model's contents."""

from pathlib import Path

from click import command

from handful.cli import arguments as shared
from handful.cli import display
from handful.data.tabular.parsing import escape_path_cell, escape_text_cell
from handful.outputs.diagnostics import describe_fit, describe_size
from handful.outputs.model_info import build_model_info
from handful.serialization.storage import read_model


@command
@shared.model
@shared.declare_flag(
    "--examples", "list_examples", help="List each example's path and label instead."
)
@shared.as_json
def info(model: Path, list_examples: bool, as_json: bool) -> None:
    """Show a model's classes, its encoder, and its estimated accuracy.

    MODEL is a directory that `fit` wrote.
    """
    # `load_model` would reject a model whose encoder has moved, which is when users need this.
    loaded = read_model(model)
    fields = build_model_info(loaded)
    if as_json:
        display.print_json(fields)
        return
    format_label = str if display.is_terminal() else escape_text_cell
    if list_examples:
        rows = [
            (escape_path_cell(path), format_label(label))
            for label, paths in [*fields["examples"].items(), ("unknown", fields["negatives"])]
            for path in paths
        ]
        display.print_rows(("path", "label"), rows)
        return
    encoder_name = fields["encoder"] or "none, as it takes a feature matrix"
    display.print_message(
        f"{model}: {describe_size(loaded)}. Encoder: {encoder_name}. Method: {fields['method']}."
    )
    rows = [(format_label(label), str(count)) for label, count in fields["counts"].items()]
    display.print_rows(("class", "examples"), rows)
    display.print_message("\n".join(describe_fit(loaded)))
