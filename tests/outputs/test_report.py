"""The report in Chromium."""

import re
import shlex
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from fake_text_encoder import patch_text_encoder
from helpers import COLORS, create_color_image, read_rows, save_image, write_classes
from labelling_helpers import create_part
from playwright.sync_api import expect

from handful.data.discovery import find_images
from handful.data.examples import read_examples
from handful.encoders.encoder import Encoder
from handful.encoders.features import DEFAULT_VIEW, ImageFeatures
from handful.outputs import report
from handful.outputs.embedding import compute_tsne_embedding
from handful.pipeline.fitting import fit_model
from handful.pipeline.prediction import predict_images
from handful.serialization.storage import load_model

pytestmark = pytest.mark.usefixtures("tiny_encoder")

HTML_INJECTION = "<img src=x onerror=alert(1)>"


def get_titles(page, selector):
    return page.locator(selector).evaluate_all("(nodes) => nodes.map((node) => node.title)")


@pytest.fixture
def rows_and_page(handful, photos, tmp_path, open_tab):
    """A run with a mislabelled example, and an ambiguous, an unknown and an unreadable image."""
    examples = write_classes(tmp_path / "many", count=5)
    save_image(create_color_image(COLORS["red"], 77), examples / "blue" / "wrong.png")
    save_image(create_color_image((120, 120, 40)), photos / "ambiguous.png")
    save_image(create_color_image((255, 255, 255)), photos / "white.png")
    (photos / "empty.png").touch()
    rows = handful("classify", examples, photos, "--report", tmp_path / "r.html").rows
    return rows, open_tab(tmp_path / "r.html")


def test_review_list_starts_with_unknown_then_least_confident_images(rows_and_page):
    rows, page = rows_and_page
    sort_keys = {
        row["path"]: (0, -float(row["novelty"]))
        if row["unknown"] == "true"
        else (1, float(row["confidence"]))
        for row in rows
    }
    # Sort keys are compared, not paths, since the CSV's six decimals produce ties.
    displayed_keys = [sort_keys[path] for path in get_titles(page, "#review .path")]
    assert displayed_keys[:4] == sorted(sort_keys.values())[:4]
    unknown_count = sum(row["unknown"] == "true" for row in rows)
    assert page.locator("#review .unknown").count() == unknown_count > 0


def test_sections_show_thumbnails_label_issues_and_read_errors(rows_and_page, tmp_path):
    _, page = rows_and_page
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth === 48)")
    assert get_titles(page, "#label-issues .path") == [
        str(tmp_path / "many" / "blue" / "wrong.png")
    ]
    assert page.locator("#confusion td.incorrect").all_inner_texts()[0] == "1"
    assert page.locator("#class-list details .card").count() == 8
    unknown_cards = page.locator("#class-list details", has_text="Unknown:").locator(".card")
    assert unknown_cards.count() == page.locator("#class-list .unknown").count() > 0
    assert "labels should be right" in page.inner_text("header")
    assert "empty.png" in page.locator("header details").text_content()


def test_filters_restrict_review_list(rows_and_page):
    _, page = rows_and_page
    page.fill("#search", "green/ ")
    assert [Path(title).parent.name for title in get_titles(page, "#review .path")] == ["green"] * 2
    page.fill("#search", "")
    page.select_option("#outcome-filter", "unknown")
    assert page.locator("#review .card").count() == page.locator("#review .unknown").count() > 0


@pytest.fixture
def mislabelled_report(handful, photos, tmp_path, open_tab, monkeypatch):
    """The report of a model that has a red image among its blue examples."""
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "many", count=5)
    save_image(create_color_image((220, 20, 90), 77), tmp_path / "many" / "blue" / "wrong.png")
    save_image(create_color_image((220, 20, 90), 78, (900, 300)), photos / "=wide.png")
    save_image(create_color_image((220, 20, 90), 79), photos / "twin.png")
    handful("fit", "many", "-o", "my model")
    model = load_model(Path("my model"))
    batch = predict_images(model, find_images([Path("photos")]).images)
    Path("r.html").write_bytes(
        report.render_report(model, batch, [], 0.9, "handful add 'my model' corrections.csv")
    )
    return open_tab(tmp_path / "r.html")


def test_displayed_command_applies_downloaded_corrections(mislabelled_report, handful, tmp_path):
    page = mislabelled_report
    page.fill("#search", "wide")
    page.locator("#review .open").press("Enter")
    expect(page.locator("#viewer .path").first).to_have_text(str(Path("photos/=wide.png")))
    get_image_size = "(image) => [image.naturalWidth, image.naturalHeight]"
    assert page.locator("#viewer > .thumbnail img").evaluate(get_image_size) == [560, 187]
    expect(page.locator("#viewer .neighbour")).to_have_count(3)
    page.fill("#viewer input", '=pink, "hot"')
    page.keyboard.press("Enter")
    page.click("#create-class")
    page.keyboard.press("Escape")
    page.click("#label-issues .open")
    page.click("text=Change to red")
    page.keyboard.press("Escape")
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(tmp_path / download.value.suggested_filename)
    assert read_rows((tmp_path / "corrections.csv").read_text()) == [
        {"path": str(Path("photos/=wide.png")), "label": '\'=pink, "hot"'},
        {"path": str(tmp_path / "many" / "blue" / "wrong.png"), "label": "red"},
    ]
    assert handful(*shlex.split(page.inner_text("#corrections code"))[1:]).status == 0
    labels = Counter(load_model(Path("my model")).examples.labels.tolist())
    assert labels == {"red": 6, "green": 5, "blue": 5, '=pink, "hot"': 1}


def test_label_issue_lists_affected_predictions(mislabelled_report):
    mislabelled_report.click("#label-issues .show-affected")
    affected_names = {
        Path(title).name for title in get_titles(mislabelled_report, "#affected-images .path")
    }
    assert "twin.png" in affected_names
    assert affected_names <= {"twin.png", "=wide.png"}


def test_filters_are_restored_after_back_navigation(mislabelled_report):
    page = mislabelled_report
    page.fill("#search", "green/")
    page.goto("data:text/html,elsewhere")
    page.go_back()
    expect(page.locator("#search")).to_have_value("green/")
    expect(page.locator("#review .card")).to_have_count(2)


def test_embedding_tooltip_shows_image_under_pointer(mislabelled_report):
    page = mislabelled_report
    x, y = page.evaluate("createProjection()(images[0])")
    page.hover("canvas", position={"x": x, "y": y})
    expect(page.locator("#tooltip .card")).to_be_visible()


def test_embedding_is_redrawn_for_dark_colour_scheme(mislabelled_report):
    page = mislabelled_report
    get_stroke_style = "() => canvas.getContext('2d').strokeStyle"
    light = page.evaluate(get_stroke_style)
    page.emulate_media(color_scheme="dark")
    page.wait_for_function(f"(light) => ({get_stroke_style})() !== light", arg=light)


def test_class_and_file_names_are_escaped(handful, examples, photos, tmp_path, open_tab):
    script_injection = "</script><script>alert(2)</script>"
    rows = [
        f"{name}/{index}.png,{label}\n"
        for name, label in (("red", HTML_INJECTION), ("blue", script_injection))
        for index in range(6)
    ]
    # Examples of well separated synthetic classes count as near-copies, and leave the matrix empty.
    for first_seed, name in [(0, "red"), (10, "blue")]:
        write_classes(examples, {name: (120, 120, 120)}, count=6, first_seed=first_seed)
    (examples / "labels.csv").write_text("path,label\n" + "".join(rows))
    (photos / "red" / "0.png").rename(photos / f'"{HTML_INJECTION}.png')
    (photos / f"{HTML_INJECTION}.jpg").touch()
    handful("classify", examples / "labels.csv", photos, "--report", tmp_path / "r.html")
    page = open_tab(tmp_path / "r.html")
    assert page.locator("#class-list summary b").all_inner_texts() == [
        script_injection,
        HTML_INJECTION,
    ]
    assert page.locator("#confusion th[scope=row]").all_text_contents() == [
        script_injection,
        HTML_INJECTION,
    ]
    assert page.locator('img:not([src^="data:"])').count() == 0
    assert page.locator("script").count() == 2


def test_changed_and_deleted_examples_have_no_thumbnail(
    handful, examples, photos, tmp_path, open_tab
):
    handful("fit", examples, "-o", tmp_path / "model")
    shutil.rmtree(examples / "red")
    write_classes(examples, {"blue": (0, 0, 0)})
    assert (
        handful("predict", tmp_path / "model", photos, "--report", tmp_path / "r.html").status == 0
    )
    page = open_tab(tmp_path / "r.html")
    assert page.locator("#review .thumbnail > img").count() == 8
    assert page.locator("#review .thumbnail > span").count() == 4


@pytest.fixture
def large_report(examples, photos, tmp_path, open_tab, monkeypatch):
    """A report of 300 images, of which it embeds 200."""
    monkeypatch.setattr(report, "MAX_DISPLAYED_IMAGES", 200)
    labelled = read_examples(examples)
    model = fit_model(Encoder.from_name("default"), None, labelled.paths, labelled.labels)
    batch = predict_images(model, find_images([photos]).images)
    features, _ = batch.features.fetch_views([DEFAULT_VIEW], np.arange(len(batch)))
    noise = np.random.default_rng(0).normal(0, 0.01, (300, 64)).astype(np.float32)
    repeated = ImageFeatures({DEFAULT_VIEW: features.views[DEFAULT_VIEW].repeat(50, 0) + noise})
    batch = replace(model.predict(repeated), paths=np.repeat(batch.paths, 50).tolist())
    (tmp_path / "r.html").write_bytes(report.render_report(model, batch, [], 0.9, None))
    return open_tab(tmp_path / "r.html")


def test_large_report_states_truncation_and_renders_cards_on_demand(large_report):
    page = large_report
    assert "300 images" in page.inner_text("h1")
    assert "The 200 least certain" in page.inner_text("header")
    assert page.locator("#review .card").count() == 12
    assert (
        page.locator("#class-list .card").count() <= 4 * page.locator("#class-list details").count()
    )
    page.click("#review .load-more")
    assert page.locator("#review .card").count() == 72
    expect(page.locator("#review .open").nth(12)).to_be_focused()


def test_report_renders_single_image(handful, examples, photos, tmp_path, open_tab):
    handful("classify", examples, photos / "red" / "0.png", "--report", tmp_path / "r.html")
    assert open_tab(tmp_path / "r.html").inner_text("h1").startswith("1 image in 3 classes")


@pytest.mark.usefixtures("tiny_patch_network")
def test_report_renders_one_class_and_zero_shot_models(photos, tmp_path, open_tab, monkeypatch):
    patch_text_encoder(monkeypatch)
    encoder = Encoder.from_name("default")
    good_paths = sorted(write_classes(tmp_path / "e").glob("red/*"))
    models = {
        "one": (
            fit_model(encoder, None, good_paths, ["red"] * 3),
            re.compile("^(Pass|Reject)$"),
            3,
        ),
        "names": (
            fit_model(encoder, None, [], [], descriptions=dict.fromkeys(COLORS, "")),
            re.compile("red|green|blue|Unknown"),
            0,
        ),
    }
    for name, (model, heading, neighbour_count) in models.items():
        batch = predict_images(model, find_images([photos]).images)
        (tmp_path / f"{name}.html").write_bytes(report.render_report(model, batch, [], 0.9, None))
        page = open_tab(tmp_path / f"{name}.html")
        page.click("#review .open")
        expect(page.locator("#viewer h2")).to_contain_text(heading)
        assert page.locator("#viewer .neighbour").count() == neighbour_count


def test_embedding_separates_clusters():
    labels = np.arange(700) % 3
    points = compute_tsne_embedding(
        np.eye(8)[labels] + np.random.default_rng(0).normal(0, 0.1, (700, 8))
    )
    centres = np.stack([points[labels == label].mean(0) for label in range(3)])
    assert (np.linalg.norm(points[:, None] - centres, axis=2).argmin(1) == labels).all()


@pytest.mark.parametrize("point_count", [1, 2, 3, 5])
@pytest.mark.parametrize("noise", [0, 1])
def test_embedding_handles_few_or_identical_points(point_count, noise):
    points = compute_tsne_embedding(
        1 + noise * np.random.default_rng(0).normal(size=(point_count, 8))
    )
    assert points.shape == (point_count, 2)
    assert ((points >= 0) & (points <= 1)).all()


def test_report_renders_zero_shot_model_with_single_image(handful, photos, tmp_path, monkeypatch):
    patch_text_encoder(monkeypatch)
    (names := tmp_path / "names.txt").write_text("red\nblue\n")
    outcome = handful("classify", names, photos / "red" / "0.png", "--report", tmp_path / "r.html")
    assert (outcome.status, len(outcome.rows)) == (0, 1)
    assert "1 image in 2 classes" in (tmp_path / "r.html").read_text()


def download_corrections(page):
    with page.expect_download() as download:
        page.keyboard.press("Control+s")
    rows = read_rows(download.value.path().read_text())
    return {Path(row["path"]).name: row["label"] for row in rows}


def test_confirming_an_unknown_image_saves_a_negative(handful, photos, tmp_path, open_tab):
    save_image(create_color_image((255, 255, 255)), photos / "white.png")
    examples = write_classes(tmp_path / "many", count=5)
    handful("classify", examples, photos, "--report", tmp_path / "r.html")
    page = open_tab(tmp_path / "r.html")
    page.fill("#search", "white")
    page.click("#review .open")
    expect(page.locator("#viewer h2")).to_have_text("Unknown")
    page.click("#confirm-label")
    assert download_corrections(page) == {"white.png": "unknown"}


@pytest.fixture
def anomaly_report(tiny_patch_network, handful, tmp_path, open_tab):
    for seed in range(8):
        save_image(create_part(seed), tmp_path / "good" / "ok" / f"{seed}.png")
    save_image(create_part(20, (20, 40, 220)), tmp_path / "parts" / "stained.png")
    save_image(create_part(0), tmp_path / "parts" / "clean.png")
    handful("classify", tmp_path / "good", tmp_path / "parts", "--report", tmp_path / "r.html")
    return open_tab(tmp_path / "r.html")


def test_anomaly_report_saves_rejects_as_negatives(anomaly_report):
    page = anomaly_report
    expect(page.locator("h1")).to_have_text("2 images: 1 passed, 1 rejected")
    expect(page.locator("#review .label")).to_have_text(["Reject", "Pass"])
    page.click("#review .open")
    page.click("#confirm-label")
    page.click("#viewer-next")
    page.get_by_role("button", name="Defective", exact=True).click()
    assert download_corrections(page) == {"stained.png": "unknown", "clean.png": "unknown"}


def test_heat_map_can_be_hidden(anomaly_report):
    overlay = anomaly_report.locator("#review .heat").first
    expect(overlay).to_be_visible()
    anomaly_report.uncheck("#show-heat")
    expect(overlay).to_be_hidden()


def test_mistyped_class_prompts_with_similar_classes(mislabelled_report):
    page = mislabelled_report
    page.fill("#search", "twin")
    page.click("#review .open")
    page.fill("#viewer input", "gren")
    page.keyboard.press("Enter")
    expect(page.locator("#corrections")).to_be_hidden()
    page.locator("#new-class-prompt button").first.click()
    assert download_corrections(page) == {"twin.png": "green"}
    expect(page.locator("#class-list summary", has_text="green")).to_contain_text("3 with your")


def test_mobile_correction_buttons_are_44_pixels_high_and_in_viewport(mislabelled_report):
    page = mislabelled_report
    page.set_viewport_size({"width": 375, "height": 667})
    page.click("#review .open")
    boxes = [button.bounding_box() for button in page.locator("#viewer button").all()]
    assert all(box["height"] >= 44 and box["y"] + box["height"] <= 667 for box in boxes)
