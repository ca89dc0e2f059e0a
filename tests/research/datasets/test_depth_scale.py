"""A run stores one depth scale for all its high-bit-depth images."""

import json
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import save_image
from PIL import Image
from research_helpers import get_small_overrides

from handful import Run, train_recipe
from handful.data.images.depth import SENSOR_BITS_SCALE
from handful.research.experiments import data_splits


@pytest.fixture
def train_one_step(tmp_path):
    """A function that trains for one step on 16-bit classes that differ only in brightness."""
    ramp = np.linspace(0, 1, 24 * 24).reshape(24, 24)
    for class_index in range(15):
        image = Image.fromarray((ramp * (900 + 50 * class_index)).astype(np.uint16))
        for image_index in range(8):
            save_image(image, tmp_path / "data" / f"{class_index:02}" / f"{image_index}.png")
    arguments = {"data": tmp_path / "data", "output": tmp_path / "run", "device": "cpu"}
    arguments["overrides"] = get_small_overrides("protonet-folder", {"train.validate_every": 0})
    return lambda **options: train_recipe(
        "protonet-folder", stop=lambda: True, **arguments, **options
    )


def test_all_splits_use_same_depth_scale(train_one_step, tmp_path):
    train_one_step()
    splits = Run.open(tmp_path / "run").list_split_files(["train", "test"])
    brightness = {}
    for split_name in ("train", "test"):
        data = splits.decode_images(splits.select_files(split_name))
        for label, name in enumerate(data.classes):
            brightness[int(name)] = float(data.x[data.y == label].float().mean())
    gains = [level / (900 + 50 * class_index) for class_index, level in brightness.items()]
    assert max(gains) < 1.02 * min(gains)


def test_run_without_stored_depth_scale_resumes_with_sensor_bits_scale(
    train_one_step, tmp_path, monkeypatch
):
    train_one_step()
    path = tmp_path / "run" / "recipe.json"
    manifest = json.loads(path.read_text())
    del manifest["depth_scale"]
    path.write_text(json.dumps(manifest))
    decode_spy = Mock(wraps=data_splits.decode_classes)
    monkeypatch.setattr(data_splits, "decode_classes", decode_spy)
    run, _ = train_one_step(resume=True)
    scales = {call.args[2] for call in decode_spy.call_args_list}
    assert scales == {run.depth_scale} == {SENSOR_BITS_SCALE}
