import os

import pytest


@pytest.fixture(scope="module", autouse=True)
def shared_cache(real_data, tmp_path_factory):
    """The directory in `HANDFUL_CACHE`, else one per module, so that graphs are built once."""
    directory = os.environ.get("HANDFUL_CACHE") or tmp_path_factory.mktemp("shared_cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HANDFUL_CACHE", str(directory))
        yield directory


@pytest.fixture(autouse=True)
def cache_root(shared_cache):
    """An override of the suite's empty cache for each test."""
    return shared_cache
