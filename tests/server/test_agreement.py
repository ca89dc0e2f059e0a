"""Every front end gives the same predictions, for every kind of model."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from fake_text_encoder import patch_text_encoder
from helpers import COLORS, create_color_image, read_rows, save_image, write_classes
from labelling_helpers import create_part, label_images
from PIL import Image
from playwright.sync_api import expect

from handful import FewShotClassifier
from handful.data.examples import read_classes
from handful.labelling.annotations import NEGATIVE_ANNOTATION
from handful.onnx.session import open_session

STAIN, SCORCH = (20, 40, 220), (0, 0, 0)
YELLOW = (200, 200, 40)


def format_outcome(label, unknown, verdict):
    """Format a prediction as the labelling page does."""
    if not verdict:
        return "Unknown" if unknown else label
    return "Pass" if verdict == "pass" else "Reject" if unknown else f"Reject: {label}"


def read_table(rows):
    return {
        Path(row["path"]).name: format_outcome(
            row["label"], row["unknown"] == "true", row.get("verdict")
        )
        for row in rows
    }


def read_cards(page):
    expect(page.locator("#grid[aria-busy=false]")).to_be_visible()
    expect(page.locator(".card.provisional")).to_have_count(0)
    pairs = page.locator(".card").evaluate_all(
        "(cards) => cards.map((card) => [card.title, card.querySelector('.name').textContent])"
    )
    return {Path(path).name: text.removesuffix("?") for path, text in pairs}


def read_report(path):
    data = json.loads(re.search(r'application/json">(.*?)</script>', path.read_text(), re.S)[1])
    return {
        Path(image["path"]).name: format_outcome(
            data["classes"][image["classIndex"]]["name"], image["unknown"], image["verdict"]
        )
        for image in data["images"]
    }


def run_export(path, image_paths):
    session = open_session(path)
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    _, height, width, _ = session.get_inputs()[0].shape
    output_names = [output.name for output in session.get_outputs()]
    outcomes = {}
    for image_path in image_paths:
        pixels = np.asarray(Image.open(image_path).resize((width, height), Image.BICUBIC))
        outputs = dict(zip(output_names, session.run(None, {"pixels": pixels[None]}), strict=True))
        label, [verdict] = classes[outputs["probabilities"].argmax()], outputs.get("verdict", [""])
        outcomes[image_path.name] = format_outcome(label, outputs["unknown"][0], verdict)
    return outcomes


def write_colour_pool(directory):
    """Write typical, ambiguous and out-of-distribution images."""
    colours = [*COLORS.values(), YELLOW, (255, 255, 255), (170, 40, 90), (40, 160, 100)]
    for index, colour in enumerate(colours * 2):
        save_image(create_color_image(colour, 50 + index, (64, 64)), directory / f"{index}.png")


def write_part_pool(directory):
    for index, stain_colour in enumerate([None, STAIN, None, SCORCH] * 3):
        save_image(create_part(50 + index, stain_colour), directory / f"{index}.png")


@pytest.mark.usefixtures("tiny_patch_network")
@pytest.mark.parametrize(
    ("kind", "expected_outcomes"),
    [
        ("plain", {*COLORS, "Unknown"}),
        ("names", {*COLORS}),
        ("negatives", {*COLORS, "Unknown"}),
        ("one-class", {"Pass", "Reject"}),
        ("good", {"Pass", "Reject: stain"}),
    ],
)
def test_all_front_ends_give_the_same_predictions(
    kind, expected_outcomes, open_label_page, handful, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    pool, examples, options = Path("pool"), Path("examples"), {}
    if kind in ("one-class", "good"):
        write_part_pool(pool)
        for seed in range(8):
            save_image(create_part(seed), examples / "ok" / f"{seed}.png")
        for seed in range(10, 13 if kind == "good" else 10):
            save_image(create_part(seed, STAIN), examples / "stain" / f"{seed}.png")
        assert handful("fit", examples, "--good", "ok", "-o", "model").status == 0
    elif kind == "names":
        write_colour_pool(pool)
        patch_text_encoder(monkeypatch)
        Path("names.txt").write_text("\n".join(COLORS))
        options["examples"] = read_classes(Path("names.txt"))
    else:
        write_colour_pool(pool)
        options["examples"] = read_classes(write_classes(examples, count=5))
    session, page = open_label_page(pool, **options)
    label_images(session, [pool / "0.png"], session.get_good_class() or "red")
    if kind == "negatives":
        label_images(session, [pool / "3.png", pool / "5.png"], NEGATIVE_ANNOTATION)

    page.click("#view-predictions")
    page.wait_for_function("() => store.state.labelledCount > 0 && !store.state.unscoredCount")
    page.click("#view-batch")
    label_tab = read_cards(page)
    page.click("#view-predictions")
    predictions_tab = read_cards(page)
    page.click("#show-finish")
    page.click("#finish-save")
    expect(page.locator("#finish-title")).to_have_text("The results are saved")

    expected = read_table(handful("predict", "model", pool, "--report", "r.html").rows)
    assert set(expected.values()) >= expected_outcomes
    finished_rows = read_rows(Path("model-labels.csv").read_text())
    assert read_table(finished_rows) == expected
    unchecked = read_table(row for row in finished_rows if not row["checked"])
    assert predictions_tab == unchecked
    assert len(label_tab) >= 11
    assert label_tab.items() <= unchecked.items()
    assert read_report(Path("r.html")) == expected
    paths = sorted(pool.iterdir())
    predictions = FewShotClassifier.load("model").classify(paths)
    assert {
        Path(row.path).name: format_outcome(row.label, row.unknown, row.verdict)
        for row in predictions
    } == expected
    assert handful("export", "model", "-o", "model.onnx").status == 0
    assert run_export(Path("model.onnx"), paths) == expected
