from pathlib import Path
from typing import get_args

import pytest

from handful.data.examples import read_examples
from handful.encoders.encoder import Encoder
from handful.labelling.result_export import ExportSummary
from handful.labelling.spot_check import SpotCheckResult
from handful.labelling.stopping import StoppingReason, StoppingStatus, evaluate_stopping_criterion
from handful.pipeline.fitting import fit_model
from handful.server.messages import describe_export, describe_spot_check, describe_stopping_status


@pytest.mark.parametrize("reason", get_args(StoppingReason.__value__))
def test_every_stopping_reason_has_a_message(reason):
    assert all(describe_stopping_status(StoppingStatus(reason, 0.96, (0.9, 0.99))))


def test_stopping_message_states_missing_example_count():
    status = evaluate_stopping_criterion(None, {"a": 5, "b": 5}, unlabelled_count=40)
    assert describe_stopping_status(status).advice == "Label 14 more to get one."


def test_stopping_message_rounds_accuracy_down_and_interval_outwards():
    assert describe_stopping_status(StoppingStatus("below_target", 0.949, (0.908, 0.971))) == (
        "About 94% accuracy",
        "Likely range: 90% to 98%. Keep labelling: the target is 95%.",
    )


def test_spot_check_message_states_counts_and_advice():
    message = describe_spot_check(SpotCheckResult(39, 40, 30, 0.98, (0.9, 0.995)))
    assert message.headline == "Spot check: 39 of 40 predictions correct"
    assert message.advice.endswith("about 98% (95% interval 90% to 100%). You can stop.")


@pytest.mark.usefixtures("tiny_encoder")
def test_export_messages_state_model_size_and_row_counts(examples):
    labelled = read_examples(examples)
    model = fit_model(Encoder.from_name("default"), None, labelled.paths, labelled.labels)
    summary = ExportSummary(
        model, 1200, checked_count=9, rejected_count=0, unknown_count=2, copies=None, errors=[]
    )
    assert describe_export(summary, Path("model"), Path("labels.csv")) == [
        "Saved model: 3 classes from 9 examples.",
        "Wrote 1,200 labels to labels.csv (9 marked as checked).",
    ]
