"""What the labelling page stores for each key press and click."""

from collections import Counter

import pytest
from helpers import create_color_image, save_image, write_classes
from labelling_helpers import create_part, label_images
from playwright.sync_api import expect

from handful.data.examples import read_classes
from handful.labelling.annotations import NEGATIVE_ANNOTATION, Annotation


def count_annotations(session, page):
    page.wait_for_function("() => !api.pendingRequests.length && !getElement('class-dialog').open")
    page.evaluate("api.queueDrained")
    expect(page.locator("#save-status")).to_have_text("Saved")
    return Counter(
        annotation.label or annotation.kind for annotation in session.get_annotations().values()
    )


@pytest.fixture
def session_and_page(open_label_page, photos):
    return open_label_page(photos, classes=["paper cup", "glass"])


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("paper\n", {"paper": 1}),
        ("pap\t\n", {"paper cup": 1}),
        ("1-litre bottle\n", {"1-litre bottle": 1}),
        ("1.5 l\n", {"1.5 l": 1}),
        ("250ml\n", {"250ml": 1}),
        ("1glass\n", {"paper cup": 1, "glass": 1}),
    ],
)
def test_typed_text_is_stored_as_typed(session_and_page, keys, expected):
    session, page = session_and_page
    for key in keys:
        page.keyboard.press({"\n": "Enter", "\t": "Tab"}.get(key, key))
    expect(page.locator(".card.annotated .name")).to_have_text(list(expected))
    assert count_annotations(session, page) == expected


def test_double_click_labels_one_image(session_and_page):
    session, page = session_and_page
    page.locator("#classes .assign").first.dblclick()
    assert count_annotations(session, page) == {"paper cup": 1}


def test_rename_to_existing_class_prompts_before_merge(session_and_page):
    session, page = session_and_page
    page.click("[aria-label='Rename or merge paper cup']")
    page.fill("#new-name", "Glass")
    page.keyboard.press("Enter")
    expect(page.locator("#merge-prompt")).to_contain_text("already a class “glass”")
    assert session.state.classes == ["paper cup", "glass"]
    page.click("#confirm-merge")
    expect(page.locator("#classes .name")).to_have_text(["glass"])


def test_group_filter_counts_update_after_change(session_and_page):
    _, page = session_and_page
    page.keyboard.press("1")
    page.click("#view-annotations")
    expect(page.locator(".card")).to_have_count(1)
    page.keyboard.press("2")
    expected = ["paper cup (0)", "glass (1)"]
    expect(page.locator("#group option")).to_contain_text(expected)


def test_mobile_touch_targets_are_44_pixels_high(session_and_page):
    _, page = session_and_page
    page.set_viewport_size({"width": 375, "height": 667})
    page.keyboard.press("1")
    page.click("#view-annotations")
    expect(page.locator(".card")).to_have_count(1)
    targets = page.locator(":is(button, select, input):visible").all()
    assert min(target.bounding_box()["height"] for target in targets) >= 44
    assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_spot_check_can_be_cancelled(open_label_page, examples, photos):
    _, page = open_label_page(photos, examples=read_classes(examples))
    page.click("#spot-check")
    expect(page.locator("#prompt")).to_contain_text("Spot check: 6 left")
    page.get_by_role("button", name="Cancel the check").click()
    expect(page.locator("#confirm")).to_contain_text("Confirm all 6")


def test_confirming_unknown_images_stores_negatives(open_label_page, tmp_path):
    for seed in range(3):
        save_image(create_color_image((255, 255, 255), seed), tmp_path / "novel" / f"{seed}.png")
    examples = read_classes(write_classes(tmp_path / "many", count=5))
    session, page = open_label_page(tmp_path / "novel", examples=examples)
    expect(page.locator(".card .badge")).to_have_text(["Unknown"] * 3)
    expect(page.locator("#confirm")).to_contain_text("Confirm all 3")
    page.keyboard.press("Enter")
    page.click("#confirm")
    assert count_annotations(session, page)["negative"] == 3


@pytest.mark.usefixtures("tiny_patch_network")
def test_confirming_rejects_stores_negatives(open_label_page, tmp_path):
    for seed in range(8):
        save_image(create_part(seed), tmp_path / "good" / "ok" / f"{seed}.png")
    for seed in (20, 21):
        save_image(create_part(seed, (20, 40, 220)), tmp_path / "parts" / f"{seed}.png")
    session, page = open_label_page(tmp_path / "parts", examples=read_classes(tmp_path / "good"))
    expect(page.locator(".card .badge")).to_have_text(["Reject"] * 2)
    expect(page.locator("#label-negative")).to_contain_text("Defective")
    expect(page.locator(".card .heat:visible")).to_have_count(2)
    page.uncheck("#show-heat")
    expect(page.locator(".card .heat:visible")).to_have_count(0)
    page.get_by_role("button", name="Confirm all 2").click()
    count_annotations(session, page)
    assert Counter(session.get_annotations().values()) == {
        Annotation("class", "ok"): 8,
        NEGATIVE_ANNOTATION: 2,
    }


def test_predictions_freeze_after_first_label_in_batch(open_label_page, examples, photos):
    session, page = open_label_page(photos, examples=read_classes(examples))
    expect(page.locator("#confirm")).to_contain_text("Confirm all 6")
    page.keyboard.press("Enter")
    displayed_predictions = page.locator(".card:not(.annotated) footer").all_inner_texts()
    label_images(session, examples.glob("red/*"), "green")
    label_images(session, examples.glob("green/*"), "blue")
    page.wait_for_function(
        "() => grid.cards.some(({ key, suggested_labels: [displayed] }) => "
        "(store.state.predictions[key]?.suggested_labels[0] ?? displayed) !== displayed)"
    )
    assert page.locator(".card:not(.annotated) footer").all_inner_texts() == displayed_predictions
