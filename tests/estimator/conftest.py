import pytest

from handful import FewShotClassifier


@pytest.fixture
def model(tiny_encoder, examples):
    """An estimator that is fitted to the directory `examples`, without the feature cache."""
    return FewShotClassifier(cache=False).fit(examples)


@pytest.fixture
def labelled_paths(tiny_encoder, examples):
    """The paths in `examples`, and their labels."""
    paths = sorted(examples.glob("*/*.png"))
    return paths, [path.parent.name for path in paths]


@pytest.fixture
def photo_paths(photos):
    return sorted(photos.glob("*/*.png"))
