"""The result of `compare_runs`."""

from handful.research.reporting.scores import ScoreTable
from handful.research.reporting.table_formats import render_table


class ComparisonTable(ScoreTable):
    """A `ScoreTable` that can be rendered as text."""

    def text(self, style: str = "markdown") -> str:
        """Render the table in the `style` `markdown`, `latex` or `csv`."""
        return render_table(self, style)
