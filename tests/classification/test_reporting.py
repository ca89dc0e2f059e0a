"""The cross-validation report, as `FewShotClassifier.review_`."""

import pytest
from feature_helpers import create_clusters, fit_estimator


@pytest.fixture(scope="module")
def mislabelled_report():
    """The report of separable classes in which example 0, of class 0, has the label 2."""
    features, labels = create_clusters()
    labels[0] = 2
    return fit_estimator(features, labels).review_


def test_report_of_separable_classes_has_no_label_issues():
    assert fit_estimator(*create_clusters()).review_.suspects == []


def test_report_names_mislabelled_example_and_both_classes(mislabelled_report):
    [issue] = mislabelled_report.suspects
    assert (issue.example, issue.label, issue.looks_like) == ("example 0", 2, 0)


def test_report_counts_mislabelled_example_as_error(mislabelled_report):
    assert (0, 2, 1) in mislabelled_report.count_confused_pairs()
    assert mislabelled_report.interval[0] < mislabelled_report.accuracy < 1


def test_one_shot_report_warns_of_too_few_examples():
    report = fit_estimator(*create_clusters(class_size=1)).review_
    assert "too few examples" in report.lines()[0]


def test_report_lists_singleton_classes():
    features, labels = create_clusters()
    report = fit_estimator(features[5:], labels[5:]).review_
    assert report.untested == [0]
    assert "which have only one: 0" in report.lines()[1]
