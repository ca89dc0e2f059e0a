"""Comparison tables, and their Markdown, LaTeX and CSV renderings."""
