"""Resolution of the module and parameter names in a `Schedule`."""

from collections.abc import Mapping

from torch import Tensor, nn

from handful.research.training.schedule import Schedule
from handful.utils.errors import create_unknown_name_error


def validate_module_names(model: nn.Module, schedule: Schedule) -> None:
    """Raise SettingError if `schedule` names a module or parameter that `model` lacks."""
    select_frozen_modules(model, schedule)
    resolve_rate_factors(model, schedule)
    select_decayed_parameters(model, schedule)


def select_frozen_modules(model: nn.Module, schedule: Schedule) -> list[nn.Module]:
    modules = dict(model.named_modules())
    return [_look_up_name(modules, name, "module in freeze") for name in schedule.freeze]


def resolve_rate_factors(model: nn.Module, schedule: Schedule) -> dict[Tensor, float]:
    """Map parameters to their learning rate factors. The most specific name takes precedence."""
    parameters_by_name = _index_parameters(model)
    return {
        parameter: schedule.rate_factors[name]
        for name in sorted(schedule.rate_factors, key=len)
        for parameter in _look_up_name(parameters_by_name, name, "name in rate_factors")
    }


def select_decayed_parameters(model: nn.Module, schedule: Schedule) -> set[nn.Parameter]:
    """Return the parameters that weight decay applies to.

    `weight_decay_on="matrices"` selects those with `ndim > 1` and "weight" in their name.
    """
    parameters_by_name = _index_parameters(model)
    excluded = [
        _look_up_name(parameters_by_name, name, "name in weight_decay_except")
        for name in schedule.weight_decay_except
    ]
    return {
        parameter
        for name, parameter in model.named_parameters()
        if schedule.weight_decay_on == "all"
        or (parameter.ndim > 1 and "weight" in name.rpartition(".")[2])
    }.difference(*excluded)


def _index_parameters(model: nn.Module) -> dict[str, list[nn.Parameter]]:
    """Map each submodule name and each parameter name to the parameters under it."""
    modules = model.named_modules(remove_duplicate=False)
    parameters = model.named_parameters(remove_duplicate=False)
    by_module = {name: list(module.parameters()) for name, module in modules if name}
    return by_module | {name: [parameter] for name, parameter in parameters}


def _look_up_name[Value](values: Mapping[str, Value], name: str, description: str) -> Value:
    if name not in values:
        # A network has hundreds of names, so only those up to the same depth are suggested.
        depth = name.count(".")
        suggestions = (key for key in values if key and key.count(".") <= depth)
        raise create_unknown_name_error(description, name, suggestions)
    return values[name]
