"""Workflows on the labelling page in Chromium, with one end-to-end run of `handful label`."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import COLORS, TINY_ENCODER, create_color_image, read_rows, save_image, write_classes
from playwright.sync_api import expect

from handful.data.examples import read_classes

pytestmark = pytest.mark.usefixtures("tiny_encoder")

HTML_INJECTION = "<img src=x onerror=alert(1)>"
WITHOUT_TORCH = """
import sys
sys.modules.update(torch=None, sklearn=None)
from handful.cli.main import main
main()
"""


@pytest.fixture
def start_label_command(tmp_path, monkeypatch):
    """A function that runs the command on 60 images, and returns its process and its URL."""
    monkeypatch.chdir(tmp_path)
    for index, (name, colour) in enumerate(COLORS.items()):
        write_classes(tmp_path / "pool", {name: colour}, count=20, first_seed=100 * index + 50)
    processes = []

    def start_process(*options):
        command = [sys.executable, "-c", WITHOUT_TORCH, "label", "pool", "--model", "model"]
        command += ["--no-browser", "--encoder", TINY_ENCODER, "--device", "cpu", *options]
        processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return processes[-1], processes[-1].stdout.readline().strip()

    yield start_process
    for process in processes:
        process.kill()
        process.communicate()


def get_current_true_label(page):
    """Wait for a batch, and return the directory name of its current image."""
    page.wait_for_function(
        "() => !grid.isLoading && grid.cards.length > 0 && !grid.isBatchComplete()"
    )
    return Path(page.get_attribute(".card.current", "title")).parent.name


def type_true_labels(page, count):
    for _ in range(count):
        label = get_current_true_label(page)
        page.keyboard.press(label[0])  # Opens the class dialog.
        page.keyboard.insert_text(label[1:])
        page.keyboard.press("Enter")
    expect(page.locator("#save-status")).to_have_text("Saved")


def get_displayed_keys(page):
    return page.evaluate("grid.getKeys()")


def test_keyboard_labelling_survives_reload_and_server_kill(start_label_command, open_tab, handful):
    Path("pool/broken.png").write_text("no image")
    Path("names.txt").write_text("red: warm\ngreen\n")
    process, url = start_label_command("--examples", "names.txt")
    page = open_tab(url)
    expect(page.locator("#classes .name")).to_have_text(["red", "green"])
    type_true_labels(page, 1)
    first_batch = get_displayed_keys(page)
    type_true_labels(page, 7)
    expect(page.locator("#spot-check")).to_be_enabled()  # The model is now fitted.
    assert get_displayed_keys(page) == first_batch
    page.reload()
    expect(page.locator(".card.annotated")).to_have_count(8)
    page.keyboard.press("Backspace")
    expect(page.locator("#label-count")).to_have_text("You labelled 7 of 60")
    type_true_labels(page, 5)
    get_current_true_label(page)
    expect(page.locator("#confirm")).to_contain_text("Confirm all 12")
    page.keyboard.press("Shift+Enter")
    get_current_true_label(page)
    page.keyboard.press("Control+z")
    expect(page.locator("#label-count")).to_have_text("You labelled 12 of 60")
    expect(page.locator("#confirm")).to_contain_text("Confirm all 12")
    page.keyboard.press("Shift+Enter")
    get_current_true_label(page)
    negative_path = Path(page.get_attribute(".card.current", "title")).relative_to(Path.cwd())
    page.keyboard.press("-")
    page.keyboard.press(".")
    expect(page.locator("#save-status")).to_have_text("Saved")

    process.kill()
    process.wait()
    expect(page.locator("#error-banner")).to_contain_text("The server is not responding")
    page.keyboard.press("1")
    expect(page.locator(".card.annotated")).to_have_count(2)
    page.close()

    process, url = start_label_command()
    page = open_tab(url)
    expect(page.locator("#label-count")).to_have_text("You labelled 25 of 60")
    expect(page.locator("#headline")).to_contain_text("% accuracy")
    page.locator("#read-errors").press("Enter")
    expect(page.locator("#message-dialog")).to_contain_text("broken.png")
    page.keyboard.press("Escape")
    page.locator("#show-finish").press("Enter")
    expect(page.locator("#finish-save")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#finish-title")).to_have_text("The results are saved")
    process.send_signal(signal.SIGINT)
    assert process.wait() == 0

    rows = read_rows(Path("model-labels.csv").read_text())
    assert sum(row["checked"] == "x" for row in rows) == 25
    mismatches = [row for row in rows if row["label"] != Path(row["path"]).parent.name]
    assert [(row["path"], row["label"]) for row in mismatches] == [(str(negative_path), "unknown")]
    assert len(list(Path("model-sorted").glob("*/*.png"))) == len(rows) == 60
    predictions = handful("predict", "model", "pool").rows
    assert all(row["label"] == Path(row["path"]).parent.name for row in predictions)
    assert "from 24 examples" in handful("fit", "model-labels.csv", "-o", "again").err


def test_conflicting_label_from_second_tab_is_rejected(open_label_page, open_tab, photos):
    _, page = open_label_page(photos, classes=["first", "second"])
    other_page = open_tab(page.url)
    get_current_true_label(other_page)
    other_page.route("**/get_state", lambda route: None)  # Its state now becomes stale.
    other_page.evaluate(
        "(snapshot) => grid.restoreSnapshot(snapshot)", page.evaluate("grid.createSnapshot()")
    )
    page.keyboard.press("1")
    expect(page.locator("#label-count")).to_have_text("You labelled 1 of 6")
    other_page.keyboard.press("2")
    expect(other_page.locator("#error-banner")).to_contain_text("changed in another tab")


def test_label_issue_is_flagged_until_corrected(open_label_page, photos, tmp_path):
    examples = write_classes(tmp_path / "known", count=5)
    mislabelled_path = save_image(
        create_color_image(COLORS["red"], 7), examples / "blue" / f"{HTML_INJECTION}.png"
    )
    _, page = open_label_page(photos, examples=read_classes(examples))
    expect(page.locator("#label-issue-count")).to_have_text("1")
    page.click("#view-annotations")
    expect(page.locator(".card.current .badge")).to_have_text("Predicted: red")
    page.keyboard.press("Space")
    expect(page.locator("#viewer .neighbour b")).to_have_text(["red"] * 3)
    expect(page.locator("#viewer .path").first).to_have_text(str(mislabelled_path))
    page.keyboard.press("3")
    expect(page.locator("#label-issue-count")).to_be_hidden()


def test_rename_and_merge_can_be_undone(open_label_page, examples, photos):
    _, page = open_label_page(photos, examples=read_classes(examples), classes=["spare"])
    page.click("[aria-label='Rename or merge green']")
    page.fill("#new-name", HTML_INJECTION)
    page.keyboard.press("Enter")
    expect(page.locator("#classes .name")).to_have_text(["blue", HTML_INJECTION, "red", "spare"])
    page.click("[aria-label='Rename or merge blue']")
    page.select_option("#merge-target", "red")
    page.click("#merge button")
    expect(page.locator("#classes .name")).to_have_text([HTML_INJECTION, "red", "spare"])
    page.click("#undo")
    page.click("#undo")
    expect(page.locator("#classes .name")).to_have_text(["blue", "green", "red", "spare"])


def test_spot_check_hides_predictions_and_reports_accuracy(open_label_page, examples, tmp_path):
    pool_directory = write_classes(tmp_path / "pool", count=5, first_seed=100)  # Two batches.
    _, page = open_label_page(pool_directory, examples=read_classes(examples))
    page.set_viewport_size({"width": 375, "height": 700})
    page.click("#spot-check")
    expect(page.locator("#prompt")).to_contain_text("Spot check")
    assert page.locator(".card footer button").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    page.click("#skip")
    for _ in range(14):
        page.keyboard.press(str(1 + sorted(COLORS).index(get_current_true_label(page))))
    expect(page.locator("#message-title")).to_have_text("Spot check: 14 of 15 predictions correct")
