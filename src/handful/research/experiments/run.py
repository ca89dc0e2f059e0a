"""A run directory: the resolved recipe, the metrics log and the weights."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import nn

from handful.data.images.depth import SENSOR_BITS_SCALE, DepthScale
from handful.data.images.preprocessing import Preprocessing
from handful.research import run_format
from handful.research.datasets.splits import ClassSplit
from handful.research.experiments.data_splits import ClassFileFinder, SplitFiles, find_class_files
from handful.research.recipes.learners import LearnerInputs, build_learner
from handful.research.recipes.recipe import Recipe
from handful.utils.errors import InputError, SettingError, require
from handful.utils.storage import check_writable, read_manifest

# In order of deletion. The checkpoint is first, so that a half-replaced run cannot be resumed.
_TRAINING_OUTPUT_FILES = (
    run_format.CHECKPOINT_FILE,
    run_format.PRETRAINED_WEIGHTS_FILE,
    run_format.METRICS_FILE,
    run_format.BEST_WEIGHTS_FILE,
    run_format.LAST_WEIGHTS_FILE,
)


def check_run_output(output_directory: Path, *, overwrite: bool) -> None:
    """Raise InputError if a new run would replace other files, or a run without `overwrite`."""
    manifest_path = output_directory / run_format.RUN_MANIFEST_FILE
    check_writable(manifest_path)
    if manifest_path.exists():
        if not overwrite:
            raise InputError(
                f"{output_directory} already contains a run. Pass `resume=True` to continue it, "
                "or `overwrite=True` to replace it."
            )
        read_manifest(manifest_path, run_format.RUN_FORMAT, run_format.RUN_FORMAT_VERSION)
        return
    for name in (*_TRAINING_OUTPUT_FILES, "model.json"):
        if (output_directory / name).exists():
            raise InputError(
                f"{output_directory} is not a run, but contains {name}. Choose another `output`."
            )


@dataclass(frozen=True)
class Run:
    """A training run on disk.

    Attributes:
        directory: The run directory.
        data_directory: The data set's directory at training time; None for generated tasks.
        split: The class names in each split, fixed when training started.
        digests: A digest of each split's file names at that time.
        overridden_keys: The recipe keys that were overridden.
        depth_scale: The conversion of high-bit-depth images to 8 bits.
    """

    directory: Path
    recipe: Recipe
    inputs: LearnerInputs
    data_directory: Path | None
    split: ClassSplit
    digests: dict[str, str]
    overridden_keys: tuple[str, ...] = ()
    depth_scale: DepthScale = SENSOR_BITS_SCALE

    @classmethod
    def open(cls, folder: str | Path) -> Self:
        """Read the manifest of the run directory `folder`. No weights are loaded."""
        manifest = run_format.read_run_manifest(Path(folder))
        try:
            return cls(
                Path(folder),
                Recipe.from_run(manifest.recipe, folder),
                _restore_inputs(manifest.inputs),
                Path(manifest.data) if manifest.data else None,
                manifest.split,
                manifest.digests,
                manifest.changed,
                _restore_depth_scale(manifest.depth_scale),
            )
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            path = Path(folder, run_format.RUN_MANIFEST_FILE)
            raise InputError(f"{path} is damaged or from a later release: {error}") from error

    def initialize_directory(self) -> None:
        """Delete the files of any previous run, and write the manifest."""
        for name in _TRAINING_OUTPUT_FILES:
            (self.directory / name).unlink(missing_ok=True)
        for path in (self.directory / run_format.TENSORBOARD_DIRECTORY).glob(
            "events.out.tfevents.*"
        ):
            path.unlink()
        manifest = run_format.StoredRunManifest(
            recipe=self.recipe.model_dump(mode="json"),
            inputs=_serialize_inputs(self.inputs),
            depth_scale=_serialize_depth_scale(self.depth_scale),
            versions={name: version(name) for name in ("handful", "torch", "numpy")},
            data=str(self.data_directory) if self.data_directory else None,
            changed=self.overridden_keys,
            digests=self.digests,
            split=self.split,
        )
        run_format.write_run_manifest(self.directory, manifest)

    def read_records(self) -> list[dict[str, Any]]:
        """Read the records of `metrics.jsonl`, omitting a last line that a crash truncated."""
        path = self.directory / run_format.METRICS_FILE
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        try:
            return [json.loads(line) for line in lines]
        except ValueError as error:
            raise InputError(f"{path} is damaged: {error}.") from error

    def read_pretraining_records(self) -> list[dict[str, Any]]:
        """Read the metrics records of the pretraining phase."""
        return [record for record in self.read_records() if "phase" in record]

    def is_finished(self) -> bool:
        """Return True if training reached its last step or stopped early. Needs no checkpoint."""
        records = [record for record in self.read_records() if "phase" not in record]
        schedule = self.recipe.train
        path = self._best_weights_path
        if not (records and path.exists()):
            return False
        last_step = records[-1]["step"]
        if last_step == schedule.steps:
            return True
        if not (schedule.patience and "validation" in records[-1]):
            return False
        try:
            with safetensors.safe_open(path, "pt") as weights_file:
                return last_step - int(weights_file.metadata()["step"]) >= schedule.patience
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged: {error}.") from error

    def load(self, **options: Any) -> Any:
        """Load the learner with the best weights, in evaluation mode.

        Args:
            options: Overrides of the method's options. They may disable a trained module, but
                can neither add a module nor change its shape.
        """
        with torch.random.fork_rng(devices=[]):
            learner = build_learner(self.recipe, self.inputs, options)
        saved_state = self._read_best_weights()
        expected_state = learner.state_dict()
        for key, tensor in expected_state.items():
            if key not in saved_state or saved_state[key].shape != tensor.shape:
                hint = " These options need a run that was trained with them." if options else ""
                raise InputError(
                    f"{self._best_weights_path} has no tensor '{key}' of shape "
                    f"{list(tensor.shape)}.{hint}"
                )
        learner.load_state_dict({key: saved_state[key] for key in expected_state})
        return learner.eval()

    def load_backbone(self) -> nn.Module:
        """Load the backbone with the best weights, in evaluation mode."""
        return self.load().get_submodule("backbone")

    @property
    def preprocessing(self) -> Preprocessing:
        """The preprocessing of the backbone's input images."""
        if self.inputs.preprocessing is None:
            raise SettingError(f"{self.directory} was not trained on pixels; it has no backbone.")
        return self.inputs.preprocessing

    def require_images(self) -> None:
        """Raise SettingError if the run was trained on generated tasks."""
        require(
            not self.recipe.dataset.generated,
            f"{self.directory} was trained on generated tasks, so it cannot take images.",
        )

    def get_frozen_encoder(self) -> str:
        """Return the name of the frozen encoder whose features the run was trained on."""
        self.require_images()
        require(
            not self.recipe.dataset.has_precomputed_features,
            f"{self.directory} was trained on precomputed features, so it cannot encode images.",
        )
        return self.recipe.data.encoder

    def with_data_directory(self, data_directory: str | Path | None) -> Self:
        """Return a copy that reads its data from `data_directory`, unless that is None."""
        return replace(self, data_directory=Path(data_directory)) if data_directory else self

    def get_data_directory(self) -> Path:
        """Return the data directory, or raise InputError if it does not exist."""
        if self.data_directory is None or not self.data_directory.is_dir():
            raise InputError(
                f"The run's data directory {self.data_directory} does not exist. Pass its new path "
                "as `data`."
            )
        return self.data_directory

    def list_split_files(
        self,
        split_names: Sequence[str],
        verify_digests: bool = False,
        find_files: ClassFileFinder = find_class_files,
    ) -> SplitFiles:
        """List the image files of the classes in `split_names`.

        Args:
            verify_digests: Raise InputError if the file names have changed since training.
            find_files: Lists the files; callers may pass a cached function.
        """
        data_directory = self.get_data_directory()
        classes = tuple(name for split_name in split_names for name in self.split[split_name])
        files = find_files(self.recipe.data.name, data_directory, classes)
        preprocessing = self.inputs.preprocessing or self.recipe.dataset.preprocessing
        split_files = SplitFiles(self.recipe, self.split, files, preprocessing, self.depth_scale)
        for name in split_names:
            if verify_digests and split_files.compute_digest(name) != self.digests[name]:
                raise InputError(
                    f"The {name} classes in {data_directory} have gained or lost files since "
                    "training, so training images could become queries. Pass the original data "
                    "directory as `data`."
                )
        return split_files

    @property
    def _best_weights_path(self) -> Path:
        return self.directory / run_format.BEST_WEIGHTS_FILE

    def _read_best_weights(self) -> dict[str, torch.Tensor]:
        path = self._best_weights_path
        if not path.exists():
            raise InputError(
                f"{self.directory} has no weights: training stopped before saving any."
            )
        try:
            return safetensors.torch.load(path.read_bytes())
        except SafetensorError as error:
            raise InputError(f"{path} is damaged: {error}.") from error


def _serialize_inputs(inputs: LearnerInputs) -> run_format.StoredRunInputs:
    stored_preprocessing = None
    if preprocessing := inputs.preprocessing:
        stored_preprocessing = run_format.StoredRunPreprocessing(
            size=preprocessing.size,
            mean=preprocessing.mean,
            std=preprocessing.std,
            crop=preprocessing.crop,
            interpolation=preprocessing.interpolation,
            crop_mode=preprocessing.crop_mode,
            tile_aspect=preprocessing.tile_aspect,
        )
    return run_format.StoredRunInputs(
        preprocessing=stored_preprocessing,
        classes=inputs.classes,
        base_classes=inputs.base_classes,
        features=inputs.features,
        attributes=inputs.attributes,
        attribute_names=inputs.attribute_names,
    )


def _restore_inputs(stored: run_format.StoredRunInputs) -> LearnerInputs:
    preprocessing = None
    if stored.preprocessing:
        preprocessing = Preprocessing(
            size=stored.preprocessing.size,
            mean=stored.preprocessing.mean,
            std=stored.preprocessing.std,
            crop=stored.preprocessing.crop,
            interpolation=stored.preprocessing.interpolation,
            crop_mode=stored.preprocessing.crop_mode,
            tile_aspect=stored.preprocessing.tile_aspect,
        )
    return LearnerInputs(
        preprocessing=preprocessing,
        classes=stored.classes,
        base_classes=stored.base_classes,
        features=stored.features,
        attributes=stored.attributes,
        attribute_names=stored.attribute_names,
    )


def _serialize_depth_scale(scale: DepthScale) -> run_format.StoredRunDepthScale:
    return run_format.StoredRunDepthScale(
        integers=scale.integers, floats=scale.floats, sensor_bits=scale.sensor_bits
    )


def _restore_depth_scale(stored: run_format.StoredRunDepthScale | None) -> DepthScale:
    if stored is None:
        return SENSOR_BITS_SCALE
    return DepthScale(
        integers=stored.integers, floats=stored.floats, sensor_bits=stored.sensor_bits
    )
