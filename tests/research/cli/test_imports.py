"""Imports and process-wide settings when the research wing is installed."""

from saved_model_helpers import FIXTURES
from startup_helpers import SLOW_MODULES, run_python, run_without_importing

SETTINGS_SCRIPT = """
import logging, os
import gymnasium, matplotlib.figure, numpy, PIL.Image, sklearn.base, threadpoolctl, timm, torch
import lightning_fabric

def get_process_settings():
    return (
        dict(os.environ), torch.get_num_threads(), torch.get_default_dtype(),
        torch.is_grad_enabled(), torch.get_rng_state().tolist(), numpy.geterr(),
        PIL.Image.MAX_IMAGE_PIXELS, logging.root.handlers[:], logging.root.level,
        {pool["num_threads"] for pool in threadpoolctl.threadpool_info()},
    )

expected = get_process_settings()
import handful
for name in handful.__all__:
    getattr(handful, name)
assert get_process_settings() == expected
from handful.utils import hardware
assert hardware._current_thresholds == hardware._DEFAULT_THRESHOLDS
"""


def test_predict_with_run_encoder_and_torch_head_imports_no_slow_module(
    handful, examples, photos, tmp_path
):
    model = tmp_path / "model"
    options = ("--encoder", FIXTURES / "run-v1", "--method", "protonet", "--device", "cpu")
    assert handful("fit", examples, "-o", model, *options).status == 0
    stdout = run_without_importing(SLOW_MODULES, "predict", model, photos, "--device", "cpu")
    assert len(stdout.splitlines()) == 7


def test_importing_public_api_changes_no_process_setting():
    run_python(SETTINGS_SCRIPT)
