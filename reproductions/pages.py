"""Rendering of docs/results.md and the per-paper pages from templates and result files."""

import json
from contextlib import suppress
from pathlib import Path

import jinja2

import handful.research.recipes
from reproductions.recipe_summaries import summarise_recipes
from reproductions.result_store import MissingResultError, ResultStore
from reproductions.studies import (
    gcr,
    leaderboard,
    maml,
    mann,
    meta_lstm,
    metagan,
    omniglot,
    relation,
    reptile,
    tadam,
    team,
)
from reproductions.tables import format_commands, format_table

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
SUMMARIES_PATH = Path(handful.research.recipes.__file__).with_name("measured.json")

_OVERVIEW_COLUMNS = ("Paper", "Claim", "Ours", "Published", "Verdict")

# The title and section builders of each page. A builder takes a `ResultStore` and `full`, which
# selects the full-length recipes, and returns a `Section`.
STUDIES = {
    "team": ("TEAM", team.SECTIONS),
    "relation": ("Relation Net", relation.SECTIONS),
    "tadam": ("TADAM", tadam.SECTIONS),
    "gcr": ("GCR", gcr.SECTIONS),
    "metagan": ("MetaGAN", metagan.SECTIONS),
    "maml": ("MAML", maml.SECTIONS),
    "reptile": ("Reptile", reptile.SECTIONS),
    "mann": ("MANN", mann.SECTIONS),
    "meta-lstm": ("Meta-Learner LSTM", meta_lstm.SECTIONS),
    "omniglot": ("Others", omniglot.SECTIONS),
    "leaderboard": ("Leaderboard", leaderboard.SECTIONS),
}

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    trim_blocks=True,
    keep_trailing_newline=True,
    undefined=jinja2.StrictUndefined,
)


def get_section_name(builder):
    """Return the name of a section in its template and on the command line."""
    return builder.__name__.removeprefix("build_")


def render_pages(results_directory):
    """Return the text of every generated file, by path."""
    files = {}
    overview_rows = []
    for page, (title, builders) in STUDIES.items():
        text, claims = _render_study(results_directory, page, builders)
        files[DOCS_DIRECTORY / "results" / f"{page}.md"] = text
        for index, claim in enumerate(claims):
            link = f"[{title}](results/{page}.md)" if index == 0 else ""
            overview_rows.append(dict(zip(_OVERVIEW_COLUMNS, (link, *claim), strict=True)))
    claims_table = format_table(overview_rows) if overview_rows else "Not run."
    overview = _TEMPLATES.get_template("overview.md.jinja")
    files[DOCS_DIRECTORY / "results.md"] = overview.render(claims=claims_table)
    files[SUMMARIES_PATH] = json.dumps(summarise_recipes(results_directory), indent=1) + "\n"
    return files


def _render_study(results_directory, page, builders):
    """Return a page's text and claims. A section uses full-length results if all are stored."""
    section_texts = {}
    shortened_sections = set()
    claims = []
    scores = []
    for build_section in builders:
        name = get_section_name(build_section)
        section_texts[name] = "Not run."
        for full in (True, False):
            store = ResultStore(results_directory)
            with suppress(MissingResultError):
                section_texts[name], section_claims = build_section(store, full)
                if not full:
                    shortened_sections.add(name)
                claims += section_claims
                scores += store.accessed_scores
                break
    template = _TEMPLATES.get_template(f"{page}.md.jinja")
    commands = format_commands(scores) if scores else "Not run."
    return template.render(section_texts, shortened=shortened_sections, commands=commands), claims
