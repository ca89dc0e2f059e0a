"""A model's contents, as `handful info --json` prints them."""

from dataclasses import asdict
from typing import Any

from handful.model import Model


def build_model_info(model: Model) -> dict[str, Any]:
    """Return the documented keys, with JSON-serializable values."""
    classes, encoder, report = model.classes.tolist(), model.encoder, model.report
    examples: dict[str, list[str]] = {str(label): [] for label in classes}
    for label, name in zip(model.examples.labels.tolist(), model.examples.names, strict=True):
        examples[str(label)].append(name)
    descriptions = None
    if model.descriptions:
        descriptions = dict(zip(examples, model.descriptions.texts, strict=True))
    return {
        "classes": classes,
        "counts": {label: len(names) for label, names in examples.items()},
        "examples": {label: sorted(names) for label, names in examples.items()},
        "negatives": sorted(model.negatives.names) if model.negatives else [],
        "former_names": dict(model.class_aliases),
        "encoder": encoder.name if encoder else None,
        "networks": encoder.backbone_names if encoder else [],
        "precision": encoder.precision if encoder else None,
        "method": model.method.text,
        "descriptions": descriptions,
        "good": model.good_class,
        "false_alarms": model.predictor.info.false_positive_rate,
        "review": {
            **asdict(report),
            "interval": list(report.interval) if report.interval else None,
            "confusion": [list(cell) for cell in report.confusion],
            "suspects": [issue._asdict() for issue in report.suspects],
        },
    }
