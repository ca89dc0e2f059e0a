"""A comparison table's significance tests, row names and rendering, on synthetic scores."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats
from helpers import read_rows

from handful.core.evaluation_result import EpisodeShape, EvaluationResult
from handful.registry import BACKBONES, Entry
from handful.research.evaluation.scores import MeanEstimate, compute_seed_margin
from handful.research.recipes.loading import load_recipe
from handful.research.reporting.row_names import (
    BackboneLabel,
    build_row_names,
    describe_backbone,
    find_differing_settings,
)
from handful.research.reporting.scores import ComparisonRow
from handful.research.reporting.table import ComparisonTable

EPISODE_NOISE = np.tile([-0.1, 0.1], 50)


def build_row(name, *seed_means, transductive=False, measure="accuracy", **fields) -> ComparisonRow:
    """Build a row. All rows have the same episode noise, so paired intervals are near zero."""
    scores = np.mean(seed_means) + EPISODE_NOISE
    shape = EpisodeShape(5, 1, 15, 100)
    result = EvaluationResult(
        name,
        shape,
        *MeanEstimate.from_samples(scores),
        0,
        measure,
        transductive,
        per_episode=scores,
    )
    defaults = {
        "backbone": BackboneLabel("conv4", False),
        "runs": (name,),
        "seeds": tuple(range(len(seed_means))),
    }
    return ComparisonRow(name, results=(result,), per_seed=(seed_means,), **(defaults | fields))


def build_names(*rows):
    settings = [{"data.name": "birds", "data.files": 0} | row for row in rows]
    return build_row_names("m", find_differing_settings(settings))


@pytest.fixture
def special_character_table():
    backbone = BackboneLabel("vit_tiny", pretrained=True)
    return ComparisonTable(
        (build_row("=a|b_*<i>\n&%$#{}~^\\--[x]", 0.5, backbone=backbone),), "@my_100%"
    )


def test_seed_margin_equals_t_test_interval():
    first = [0.60, 0.62, 0.61]
    second = [0.58, 0.61]
    low, high = scipy.stats.ttest_ind(first, second).confidence_interval()
    assert compute_seed_margin(first, second) == pytest.approx((high - low) / 2)


def test_seed_margin_is_at_least_seed_standard_deviation():
    means = [0.5, 0.6] * 20
    assert compute_seed_margin(means, means) == pytest.approx(np.std(means, ddof=1))


@pytest.mark.parametrize(
    ("seed_means", "expected"),
    [((0.60, 0.61, 0.62), False), ((0.62,), False), ((0.64, 0.65, 0.66), True)],
)
def test_significant_difference_must_exceed_seed_margin(seed_means, expected):
    baseline = build_row("baseline", 0.59, 0.60, 0.61)
    assert build_row("other", *seed_means).differs_significantly(baseline, 0) is expected


def test_significance_is_unknown_for_different_single_seed_runs():
    assert build_row("a", 0.7).differs_significantly(build_row("b", 0.6), 0) is None


def test_significance_ignores_seeds_for_methods_on_same_run():
    assert build_row("a", 0.7, runs=("b",)).differs_significantly(build_row("b", 0.6), 0) is True


def test_bold_marks_best_and_tied_rows_without_class_overlap():
    rows = (
        build_row("tim", 0.7, 0.7, transductive=True),
        build_row("best", 0.60, 0.62),
        build_row("tied", 0.59, 0.61),
        build_row("worse", 0.40, 0.41),
        build_row("overlapping", 0.9, 0.9, has_class_overlap=True),
        build_row("team", 0.65, 0.65, transductive=True),
    )
    lines = ComparisonTable(rows, "birds").text().split("\n")[2:8]
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    assert cells[0] == ["best", "conv4", "no", "2", "**61.00** ± 1.97 (1.41)"]
    assert [line[0] for line in cells if "**" in line[-1]] == ["best", "tied", "tim"]


def test_best_row_has_lowest_squared_error():
    rows = (build_row("a", 2, measure="squared_error"), build_row("b", 1, measure="squared_error"))
    assert [row.name for row in ComparisonTable(rows, "sinusoid").find_best_rows(0)] == ["b"]


def test_markdown_escapes_special_characters(special_character_table):
    markdown = special_character_table.text("markdown")
    assert r"| =a\|b\_\*\<i\> \&%\$#{}\~^\\--\[x\] | vit\_tiny, pretrained |" in markdown
    assert r"on @my\_100%, over" in markdown


def test_latex_escapes_special_characters(special_character_table):
    latex = special_character_table.text("latex")
    assert (
        r"=a\textbar{}b\_{*}\textless{}i\textgreater{} \&\%\$\#\{\}\textasciitilde{}"
        r"\textasciicircum{}\textbackslash{}-{}-{[}x] & vit\_tiny, pretrained & no"
    ) in latex
    assert r"on @my\_100\%, over" in latex
    assert latex.isascii()


def test_csv_escapes_spreadsheet_formulas(special_character_table):
    [record] = read_rows(special_character_table.text("csv"))
    assert (record["method"][:3], record["tested_on"]) == ("'=a", "'@my_100%")
    assert (record["pretrained"], record["1-shot"]) == ("true", "50.00")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, "resnet18, pretrained"),
        ({"backbone.model": "vit", "backbone.pretrained": False}, "vit"),
    ],
)
def test_timm_backbone_label_has_model_name_and_pretraining(monkeypatch, overrides, expected):
    def build_network(
        channels, *, model: str = "resnet18", pretrained: bool = True, maps: bool = False
    ):
        raise AssertionError("Describing a backbone must not build it.")

    monkeypatch.setitem(BACKBONES, "timm", Entry(build_network, ""))
    recipe = load_recipe("protonet-folder", {"backbone.name": "timm"} | overrides)
    assert str(describe_backbone(SimpleNamespace(recipe=recipe))) == expected


def test_single_row_name_has_no_settings():
    assert build_names({"a": 1}) == ["m"]


def test_row_names_show_differing_settings():
    assert build_names(
        {"train.steps": 5, "method.bisim": True, "same": 1},
        {"train.steps": 9, "method.bisim": False, "same": 1},
    ) == ["m (bisim=true, train.steps=5)", "m (bisim=false, train.steps=9)"]


def test_row_names_omit_file_digest_implied_by_dataset():
    rows = ({"data.name": "a", "data.files": 1}, {"data.name": "b", "data.files": 2})
    assert build_names(*rows) == ["m (data.name=a)", "m (data.name=b)"]


def test_row_names_truncate_many_settings_to_distinguishing_keys():
    rows = [dict.fromkeys("abcd", index // 2) | {"train.steps": index % 2} for index in range(3)]
    assert build_names(*rows) == [
        "m (train.steps=0, a=0, ...)",
        "m (train.steps=1, a=0, ...)",
        "m (train.steps=0, a=1, ...)",
    ]
