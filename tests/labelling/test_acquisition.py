from pathlib import Path

import numpy as np
import pytest
from helpers import read_rows

from handful.labelling.acquisition import select_images


def create_clusters(sizes, noise=0.1):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    return np.eye(32)[labels] + np.random.default_rng(0).normal(0, noise, (len(labels), 32)), labels


def test_cold_start_covers_small_clusters():
    features, labels = create_clusters([300, 200, 100, 30, 8], noise=0.05)
    assert set(labels[select_images(features, features[:0], 6)]) == {0, 1, 2, 3, 4}


def test_cold_start_skips_labelled_clusters():
    features, labels = create_clusters([50, 50, 50])
    assert labels[10:][select_images(features[10:], features[:10], 2)].min() > 0


def test_batch_combines_distinct_uncertain_images_with_exploration():
    features, labels = create_clusters([100, 100, 6])
    features[1:6] = features[0] + 1e-3
    probabilities = np.tile([0.99, 0.01], (len(features), 1))
    probabilities[:6], probabilities[10:20] = [0.5, 0.5], [0.6, 0.4]
    selected = select_images(
        features, features[[*range(60, 80), *range(100, 120)]], 12, probabilities
    )
    assert (selected < 6).sum() == 1
    assert set(range(10, 20)) < set(selected)
    assert (labels[selected] == 2).sum() == 1


@pytest.mark.parametrize("probabilities", [None, np.full((5, 2), 0.5)])
def test_identical_candidates_are_each_selected_once(probabilities):
    selected = select_images(np.ones((5, 4)), np.ones((30, 4)), 40, probabilities)
    assert sorted(selected) == list(range(5))


@pytest.mark.usefixtures("tiny_encoder")
def test_suggest_excludes_images_labelled_from_its_earlier_output(
    handful, pool_directory, monkeypatch
):
    monkeypatch.chdir(pool_directory.parent)
    assert handful("suggest", "pool", "--count", 6, "-o", "lists/first.csv").status == 0
    rows = read_rows(Path("lists/first.csv").read_text())
    assert [row["label"] for row in rows] == [""] * 6
    labelled_rows = [f"{row['path']},{Path(row['path']).parent.name}\n" for row in rows]
    Path("lists/first.csv").write_text("path,label\n" + "".join(labelled_rows))
    assert "3 classes from 6" in handful("fit", "lists/first.csv", "-o", "model").err

    labelled = {(Path("lists") / row["path"]).resolve() for row in rows}
    (pool_directory / "copy.png").write_bytes(min(labelled).read_bytes())
    (pool_directory / "broken.png").touch()
    outcome = handful("suggest", "pool", "--model", "model", "--count", 100)
    suggested = [Path(row["path"]).resolve() for row in outcome.rows]
    assert sorted(suggested) == sorted(set(pool_directory.glob("*/*.png")) - labelled)
    assert outcome.status == 1
    assert "broken.png" in outcome.err


@pytest.mark.usefixtures("tiny_encoder")
def test_suggest_backs_up_typed_labels(handful, pool_directory, tmp_path):
    handful("suggest", pool_directory, "--count", 2, "-o", table := tmp_path / "list.csv")
    table.write_bytes(edited := table.read_bytes().replace(b".png,", b".png,red", 1))
    handful("suggest", pool_directory, "--count", 2, "-o", table)
    assert (tmp_path / "list.edited.csv").read_bytes() == edited


@pytest.mark.usefixtures("tiny_encoder")
def test_suggest_quotes_the_next_command(handful, pool_directory, monkeypatch):
    monkeypatch.chdir(pool_directory.parent)
    outcome = handful("suggest", pool_directory, "--count", 2, "-o", "my list.csv")
    assert "handful fit 'my list.csv' --output MODEL" in outcome.err
