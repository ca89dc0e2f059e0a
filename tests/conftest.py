import logging
import os
import pickle
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import TINY_ENCODER, CommandResult, write_classes
from hypothesis import settings
from PIL import Image
from safetensors.numpy import save_file
from tiny_backbones import TINY_PATCH_SPEC, TINY_SPEC, write_random_weights
from tiny_cascade import (
    CASCADE_ENCODER,
    FIRST_BACKBONE,
    SECOND_BACKBONE,
    patch_cascade_preset,
    write_cascade_weights,
)

from handful import registry
from handful.anomaly.patches import PATCH_NETWORK
from handful.cli.main import main
from handful.data.images.decode import reset_decode_notices
from handful.encoders import specs
from handful.encoders.backends import loading
from handful.encoders.backends.loading import open_backend
from handful.encoders.encoder import Encoder

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def empty_notice_history():
    reset_decode_notices()


@pytest.fixture(autouse=True)
def cache_root(tmp_path_factory, monkeypatch):
    """An empty cache directory for each test."""
    root = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("HANDFUL_CACHE", str(root))
    monkeypatch.delenv("HANDFUL_CACHE_LIMIT_MB", raising=False)
    monkeypatch.delenv("HANDFUL_PROGRESS", raising=False)
    return root


@pytest.fixture(scope="session")
def prepared_cache(tmp_path_factory):
    """A cache directory with the weights and the int8 graph of `TINY_ENCODER`."""
    root = tmp_path_factory.mktemp("prepared")
    write_random_weights(root / "weights", TINY_SPEC, grid_side=10, mlp_ratio=3, seed=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HANDFUL_CACHE", str(root))
        patch.setitem(specs.BACKBONE_SPECS, TINY_ENCODER, TINY_SPEC)
        assert open_backend(TINY_ENCODER, "cpu").shape == (64,)
    return root


@pytest.fixture
def tiny_encoder(prepared_cache, cache_root, monkeypatch):
    """The backend of `TINY_ENCODER`, which replaces the default encoder to avoid a download.

    A subprocess does not have `TINY_SPEC`. It uses the cached graph, or timm for any other
    precision or size.
    """
    shutil.copytree(prepared_cache, cache_root, dirs_exist_ok=True)
    monkeypatch.setitem(specs.BACKBONE_SPECS, TINY_ENCODER, TINY_SPEC)
    for name in ("default", "dinov2-small"):
        monkeypatch.setitem(registry.ENCODERS, name, registry.Entry(TINY_ENCODER, "Tiny."))
    return open_backend(TINY_ENCODER, "cpu")


@pytest.fixture
def uncropped_tiny_encoder(tiny_encoder, cache_root, monkeypatch):
    """`tiny_encoder` without its center crop, like the presets.

    It deletes the cached graphs, so request it before `tiny_patch_network` to retain that one's.
    """
    spec = replace(TINY_SPEC, preprocessing=replace(TINY_SPEC.preprocessing, crop=1.0))
    monkeypatch.setitem(specs.BACKBONE_SPECS, TINY_ENCODER, spec)
    shutil.rmtree(cache_root / "graphs")
    loading._open_cached_backend.cache_clear()
    return open_backend(TINY_ENCODER, "cpu")


@pytest.fixture
def tiny_timm_model(cache_root):
    """`TINY_ENCODER` as a timm model with no built-in spec. Its weights are in the cache."""
    torch = pytest.importorskip("torch")
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    model = timm.create_model(TINY_ENCODER)
    arrays = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    (cache_root / "weights").mkdir(exist_ok=True)
    save_file(arrays, cache_root / "weights" / f"{TINY_ENCODER}.safetensors")
    return model


@pytest.fixture(scope="session")
def prepared_patch_cache(tmp_path_factory):
    """A cache directory with the weights and the int8 graph of the small patch network."""
    root = tmp_path_factory.mktemp("patches")
    write_random_weights(root / "weights", TINY_PATCH_SPEC, grid_side=37, layer_scale=0.1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HANDFUL_CACHE", str(root))
        patch.setitem(specs.BACKBONE_SPECS, PATCH_NETWORK, TINY_PATCH_SPEC)
        open_backend(PATCH_NETWORK, "cpu")
    return root


@pytest.fixture
def tiny_patch_network(tiny_encoder, prepared_patch_cache, cache_root, monkeypatch):
    """`tiny_encoder`, and a small random backbone for the patch features of anomaly detection."""
    shutil.copytree(prepared_patch_cache, cache_root, dirs_exist_ok=True)
    monkeypatch.setitem(specs.BACKBONE_SPECS, PATCH_NETWORK, TINY_PATCH_SPEC)
    yield
    loading._open_cached_backend.cache_clear()


@pytest.fixture(scope="session")
def prepared_cascade_cache(tmp_path_factory):
    """A cache directory with the weights and the graphs of `CASCADE_ENCODER`."""
    root = tmp_path_factory.mktemp("cascade")
    write_cascade_weights(root / "weights")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HANDFUL_CACHE", str(root))
        patch_cascade_preset(patch)
        for name in (FIRST_BACKBONE, SECOND_BACKBONE):
            open_backend(name, "cpu")
    return root


@pytest.fixture
def two_stage_encoder(prepared_cascade_cache, cache_root, monkeypatch):
    """Replaces the default encoder by a cascade of two small backbones."""
    shutil.copytree(prepared_cascade_cache, cache_root, dirs_exist_ok=True)
    patch_cascade_preset(monkeypatch)
    monkeypatch.setitem(registry.ENCODERS, "default", registry.Entry(CASCADE_ENCODER, "Tiny."))
    yield
    loading._open_cached_backend.cache_clear()


@pytest.fixture
def predict_with_ray(monkeypatch):
    """A function that runs `BatchClassifier` in this process, and returns one dictionary per image.

    No cluster starts. The model is pickled, and cannot open a backbone from this machine's cache.
    """
    ray = pytest.importorskip("ray")
    from handful.distributed import BatchClassifier, share_model  # Needs the `ray` extra.

    context = SimpleNamespace(get_assigned_resources=lambda: {"CPU": 1})
    monkeypatch.setattr(ray, "put", pickle.dumps)
    monkeypatch.setattr(ray, "get", pickle.loads)
    monkeypatch.setattr(ray, "get_runtime_context", lambda: context)

    def predict_paths(model_directory, paths):
        shared_model = share_model(model_directory)
        with monkeypatch.context() as patch:
            patch.setenv("HANDFUL_PROGRESS", "0")  # Restores the variable, which a worker sets.
            patch.delattr(Encoder, "_open_backend")
            columns = BatchClassifier(shared_model)({"path": [str(path) for path in paths]})
        values = [
            column if name == "path" else column.to_pylist() for name, column in columns.items()
        ]
        return [dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)]

    return predict_paths


@pytest.fixture
def handful(capsys, monkeypatch):
    """A function that runs the CLI in this process. Process-wide settings are restored."""
    logger = logging.getLogger("handful")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger, name, getattr(logger, name))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
    monkeypatch.setattr("gc.freeze", lambda: None)

    def run_command(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return CommandResult(exit_info.value.code, *capsys.readouterr())

    return run_command


@pytest.fixture
def examples(tmp_path):
    return write_classes(tmp_path / "examples")


@pytest.fixture
def photos(tmp_path):
    return write_classes(tmp_path / "photos", count=2, first_seed=100)


@pytest.fixture(scope="session")
def real_data():
    """The directory of unpacked data sets, which docs/architecture.md lists."""
    if not os.environ.get("HANDFUL_TEST_DATA"):
        pytest.skip("HANDFUL_TEST_DATA is not set")
    return Path(os.environ["HANDFUL_TEST_DATA"])


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A directory of 15 classes of 20 images, in colors similar enough to be confused."""
    colors = np.random.default_rng(0).integers(110, 140, (15, 3))
    directory = tmp_path_factory.mktemp("data")
    for index, color in enumerate(colors):
        write_classes(directory, {f"class {index}": color}, count=20, first_seed=20 * index)
    return directory


@pytest.fixture
def train(handful, data, tmp_path):
    """A function that trains a built-in recipe for a few steps, scaled down for `data`."""
    from research_helpers import get_small_overrides  # Imports torch.

    def run_training(*extra, recipe="protonet-folder", output="run", data=data, changes=None):
        settings = [
            f"--set={key}={value}" for key, value in get_small_overrides(recipe, changes).items()
        ]
        arguments = ("--data", data, "--output", tmp_path / output, "--device", "cpu")
        return handful("train", recipe, *arguments, *settings, *extra)

    return run_training


@pytest.fixture
def global_anomaly_scores(monkeypatch):
    """Makes a detector score global features, as it does for examples that vary like photos."""
    monkeypatch.setattr("handful.anomaly.scoring._LOW_VARIATION", -2)
    monkeypatch.setattr("handful.anomaly.scoring._HIGH_VARIATION", -1)
