"""Validation of settings against a pydantic model or a constructor's signature."""

import inspect
import typing
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from handful.utils.errors import SettingError, create_unknown_name_error


class Settings(BaseModel):
    """Base class of immutable settings that reject unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def validate_settings[Model: BaseModel](
    model: type[Model], values: Mapping[str, Any], prefix: str = ""
) -> Model:
    """Build `model` from `values`, or raise `SettingError` with the dotted key that is invalid."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        # A misspelt key also causes a missing-key error, so the unknown key is reported first.
        detail = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
    key = prefix + ".".join(str(segment) for segment in detail["loc"])
    if detail["type"] == "extra_forbidden":
        keys = _list_keys(model, prefix)
        section = key.rpartition(".")[0]
        siblings = [valid_key for valid_key in keys if valid_key.startswith(section)]
        raise create_unknown_name_error("setting", key, siblings)
    if detail["type"] == "missing":
        raise SettingError(f"The setting '{key}' is missing.")
    raise SettingError(f"Cannot use {key} = {detail['input']!r}: {detail['msg']}.")


def _list_keys(model: type[BaseModel], prefix: str) -> list[str]:
    keys = []
    for name, field in model.model_fields.items():
        keys.append(prefix + name)
        for annotation in (field.annotation, *typing.get_args(field.annotation)):
            if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
                keys += _list_keys(annotation, f"{prefix}{name}.")
    return keys


def validate_options(
    constructor: Callable[..., Any], options: Mapping[str, Any], prefix: str
) -> dict[str, Any]:
    """Validate `options` against the keyword-only parameters of `constructor`, adding defaults."""
    return validate_settings(_build_options_model(constructor), options, prefix).model_dump()


@cache
def _build_options_model(constructor: Callable[..., Any]) -> type[Settings]:
    fields: dict[str, Any] = {
        name: (option.annotation, ... if option.default is option.empty else option.default)
        for name, option in inspect.signature(constructor, eval_str=True).parameters.items()
        if option.kind is option.KEYWORD_ONLY
    }
    return create_model("Options", __base__=Settings, **fields)
