"""A spot check belongs to its image pool, drops missing files and can be cancelled."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from helpers import COLORS, write_classes
from labelling_helpers import label_images

from handful.labelling.annotations import NEGATIVE_ANNOTATION, SKIPPED, Annotation
from handful.labelling.spot_check import SampledPrediction, SpotCheck


def list_remaining_paths(session):
    keys = session.get_spot_check().list_remaining_keys(session.get_annotations())
    return [Path(session.get_path(key)) for key in keys]


@pytest.fixture
def sample_paths(session):
    session.start_spot_check()
    return list_remaining_paths(session)


def test_spot_check_applies_only_to_its_pool(sample_paths, open_session, photos):
    assert open_session(directory=photos).get_spot_check() is None
    assert list_remaining_paths(open_session()) == sample_paths


def test_spot_check_does_not_apply_to_enlarged_pool(
    session, sample_paths, open_session, pool_directory
):
    label_images(session, sample_paths)
    write_classes(pool_directory / "later", COLORS, first_seed=900)
    assert open_session().get_spot_check() is None


def test_deleted_file_is_removed_from_sample(session, sample_paths, open_session):
    label_images(session, sample_paths[:1], SKIPPED)
    for path in sample_paths[:2]:
        path.unlink()
    assert list_remaining_paths(session) == sample_paths[2:]
    label_images(session := open_session(), sample_paths[2:])
    result = session.get_spot_check().compute_result(
        session.get_annotations(), session.state.classes
    )
    assert (result.correct_count, result.sample_size) == (25, 25)


def test_cancel_preserves_labels(session, sample_paths, open_session):
    label_images(session, sample_paths[:2])
    session.cancel_spot_check()
    session = open_session()
    assert (session.get_spot_check(), session.state.count_examples().total()) == (None, 11)


def test_release_0_5_spot_check_is_resumed(session, sample_paths, open_session):
    session.close()
    with closing(sqlite3.connect(session.store.path)) as database, database:
        database.execute(
            "UPDATE notes SET key = 'spot_check', "
            "value = json_remove(json_extract(value, '$[0]'), '$.pool') WHERE key = 'spot_checks'"
        )
    assert list_remaining_paths(open_session()) == sample_paths


@pytest.mark.parametrize(
    ("prediction", "annotation", "expected"),
    [
        (SampledPrediction("a", "ok", True, "reject"), Annotation("class", "ok"), False),
        (SampledPrediction("a", "ok", True, "reject"), Annotation("class", "crack"), True),
        (SampledPrediction("a", "crack", False, "reject"), NEGATIVE_ANNOTATION, True),
        (SampledPrediction("a", "ok", False, "pass"), NEGATIVE_ANNOTATION, False),
    ],
)
def test_is_correct_compares_verdicts(prediction, annotation, expected):
    assert prediction.is_correct(annotation, prediction.label) is expected


def test_result_accounts_for_merge_and_counts_skip_as_incorrect():
    sample = [SampledPrediction(key, "cat", unknown=key == "d") for key in "abcd"]
    check = SpotCheck(sample, 50, 50, example_keys_by_class={"cat": ["example"]})
    pet = Annotation("class", "pet")
    annotations = {
        "example": pet,
        "a": pet,
        "b": Annotation("class", "car"),
        "c": SKIPPED,
        "d": NEGATIVE_ANNOTATION,
    }
    result = check.compute_result(annotations, ["pet", "car"])
    assert result.accuracy == 0.75
    assert result.interval == pytest.approx((0.575, 0.925), abs=0.001)
