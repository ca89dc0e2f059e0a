"""Creates a head from a method's name. torch is imported only for a method that needs it."""

import dataclasses
import pkgutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from handful.core.head import Head, HeadTraits
from handful.data.tabular.attributes import AttributeTable
from handful.registry import DEFAULT_METHOD, METHODS, ZERO_SHOT_METHOD, MethodChoice
from handful.utils.errors import SettingError, create_unknown_name_error
from handful.utils.extras import require_research

_LEARNER_HEAD = "handful.research.adapters.learner_head:build_learner_head"
_ATTRIBUTE_HEAD = "handful.research.adapters.attribute_head:AttributeHead"
_RUN = "handful:Run"


def create_head(
    method: str | None, run_directory: Path | None = None, device: str = "auto"
) -> tuple[MethodChoice, Head]:
    """Validate `method` and create its head. The default is the run's method, if there is a run."""
    run_method = _read_run_method(run_directory) if run_directory else None
    choice = MethodChoice.from_string(method or run_method or DEFAULT_METHOD)
    if choice.name != run_method and (head_type := METHODS[choice.name].load_head()):
        return choice, _apply_options(head_type, choice)
    require_research(f"The method {choice.name}")
    return choice, pkgutil.resolve_name(_LEARNER_HEAD)(choice, run_directory, device)


def create_attribute_head(
    method: str | None,
    table: AttributeTable,
    example_classes: Iterable[Any],
    run_directory: Path | None,
    device: str,
) -> tuple[MethodChoice, Head]:
    """Create a head over all classes of `table`, of which `example_classes` have examples."""
    require_research("Classifying by attributes")
    choice = MethodChoice.from_string(method or ZERO_SHOT_METHOD)
    head_type = pkgutil.resolve_name(_ATTRIBUTE_HEAD)
    return choice, head_type(choice, table, map(str, example_classes), run_directory, device)


def require_savable(choice: MethodChoice, traits: HeadTraits, action: str = "be saved") -> None:
    """Raise SettingError unless the head is inductive and its encoder is fixed."""
    if traits.is_savable:
        return
    reason = "is transductive"
    if traits.from_attributes:
        reason = "needs attributes"
    elif traits.adapts_network:
        reason = "adapts its network to each task"
    raise SettingError(
        f"{choice.text} {reason}, so it cannot {action}. Choose another `method`, or classify "
        "with at least two classes and without saving a model."
    )


def _read_run_method(run_directory: Path) -> str:
    require_research("A training run as the encoder")
    return pkgutil.resolve_name(_RUN).open(run_directory).recipe.method.name


def _apply_options(head_type: type[Any], choice: MethodChoice) -> Head:
    """Instantiate `head_type`, a dataclass whose fields are the method's options."""
    valid_names = [f"{choice.name}:{field.name}" for field in dataclasses.fields(head_type)]
    for name in choice.options:
        if f"{choice.name}:{name}" not in valid_names:
            raise create_unknown_name_error("setting", f"{choice.name}:{name}", valid_names)
    try:
        return msgspec.convert(choice.options, head_type)
    except msgspec.ValidationError as error:
        raise SettingError(f"Cannot use {choice.text}: {error}") from error
