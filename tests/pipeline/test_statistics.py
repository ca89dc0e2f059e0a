"""The accuracy estimate that commands print for the images that they classified."""

import re

import pytest

pytestmark = pytest.mark.usefixtures("tiny_encoder")


def test_classify_prints_estimate_first(handful, examples, photos):
    messages = handful("classify", examples, photos).err
    assert re.match(r"About [56] of these 6 labels should be right", messages)


def test_add_prints_no_accuracy(handful, examples, photos, tmp_path):
    handful("fit", examples, "-o", tmp_path / "model")
    result = handful("add", tmp_path / "model", photos)
    assert result.status == 0
    assert "%" not in result.err


def test_estimate_counts_examples_as_correct(handful, examples, photos, tmp_path):
    handful("fit", examples, "-o", tmp_path / "model")
    handful("add", tmp_path / "model", photos)
    messages = handful("predict", tmp_path / "model", photos).err
    assert messages.startswith("About 6 of these 6 labels should be right (100%")
