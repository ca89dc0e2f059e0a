"""The rule that turns class probabilities into labels and verdicts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from handful.core.arrays import FloatArray, IndexArray
from handful.data.labels import unify_labels
from handful.utils.errors import create_unknown_name_error, require


@dataclass(frozen=True)
class DecisionRule:
    """Selects the label with the lowest expected cost.

    Attributes:
        costs: The cost of missing each class [class_count].
        good_index: The index of the class whose images pass; None if there are no verdicts.
        has_confidence: Whether the probabilities are calibrated, and so may be reported.
    """

    classes: NDArray[Any]
    costs: FloatArray
    good_index: int | None
    has_confidence: bool

    @classmethod
    def from_costs(
        cls,
        classes: NDArray[Any],
        costs: Mapping[Any, float],
        good_class: Any,
        has_confidence: bool,
    ) -> Self:
        """Build the rule. A class that is not in `costs` has the cost 1."""
        labels = classes.tolist()
        good_index = None if good_class is None else labels.index(good_class)
        class_costs = np.array([costs.get(label, 1.0) for label in labels])
        return cls(classes, class_costs, good_index, has_confidence)

    def select_labels(self, probabilities: FloatArray) -> IndexArray:
        """Return a class index for each row; 0 for a row of NaN."""
        return np.nan_to_num(probabilities * self.costs).argmax(1)


def resolve_class(name: Any, classes: Sequence[Any]) -> Any:
    """Return the class that `name` spells, which is text even if the classes are numbers."""
    by_text = {str(label): label for label in classes}
    [text] = unify_labels([str(name)], list(by_text))
    if text not in by_text:
        raise create_unknown_name_error("class", str(name), by_text)
    return by_text[text]


def resolve_costs(costs: Mapping[Any, float], classes: Sequence[Any]) -> dict[Any, float]:
    """Validate `costs`, and return them keyed by the classes that their names spell."""
    for name, cost in costs.items():
        require(0 < cost < math.inf, f"The cost of '{name}' must be positive; got {cost}.")
    return {resolve_class(name, classes): cost for name, cost in costs.items()}


def check_false_positive_rate(rate: float | None, *, has_good_class: bool = True) -> None:
    if rate is None:
        return
    require(0 < rate < 0.5, f"`false_alarms` must lie between 0 and 0.5, as in 0.05; got {rate}.")
    require(
        has_good_class,
        "`false_alarms` needs a good class: give examples of one class only, or fit with `good`. "
        "For other models, set class costs instead.",
    )
