import hashlib
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import load_file, save

from handful.encoders import specs, towers
from handful.encoders.towers import Tower, find_tower
from handful.encoders.weights import (
    PINNED_WEIGHTS,
    PinnedWeights,
    find_weights,
    get_manual_weights_path,
)
from handful.utils.errors import InputError

ARRAYS = {
    name: np.random.default_rng(seed).random(50_000, np.float32)
    for seed, name in enumerate(["text.a", "text.b", "vision.a", "vision.b", "z"])
}
FULL_CHECKPOINT = save(ARRAYS)
# safetensors writes the same file as a tower download, except for the order of the header keys.
TOWER_CHECKPOINT = save(
    {name: array for name, array in ARRAYS.items() if name.startswith("vision.")}
)
HEADER = towers._locate_tower(lambda start, stop: [FULL_CHECKPOINT[start:stop]], ("vision.",))[0]
DIGEST = hashlib.sha256(HEADER + TOWER_CHECKPOINT[-400_000:]).hexdigest()
TOWER = Tower("the tower", "maker/model", "a" * 40, ("vision.",), len(TOWER_CHECKPOINT), DIGEST)


@pytest.fixture(autouse=True)
def served_checkpoint(hub):
    hub.content = FULL_CHECKPOINT


@pytest.fixture(params=["full checkpoint", "tower"])
def downloader(request):
    if request.param == "tower":
        return lambda: find_tower(TOWER)
    return lambda: find_weights("model", "maker/model")


def assert_contains_tower(path):
    np.testing.assert_equal(load_file(path), {n: ARRAYS[n] for n in ("vision.a", "vision.b")})


def write_manual_weights(content):
    get_manual_weights_path("model").parent.mkdir()
    get_manual_weights_path("model").write_bytes(content)


def test_tower_download_requests_only_its_byte_range(hub):
    assert_contains_tower(find_tower(TOWER))
    assert hub.bytes_sent < len(TOWER_CHECKPOINT) + 1000
    assert set(hub.paths) == {f"/maker/model/resolve/{TOWER.revision}/model.safetensors"}


def test_download_logs_size_and_runs_once(hub, downloader, caplog):
    with caplog.at_level(logging.INFO, "handful"):
        path = downloader()
        request_count = len(hub.paths)
        assert (downloader(), len(hub.paths)) == (path, request_count)
    assert caplog.text.count(" MB), once.") == 1


def test_download_accepts_very_large_timeout(downloader, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    assert downloader().is_file()


def test_tower_download_works_without_range_support(hub):
    hub.supports_ranges = False
    assert_contains_tower(find_tower(TOWER))


def test_failed_download_resumes_on_next_call(hub, tmp_path):
    hub.truncation_sizes = [50_000]
    hub.error_statuses = [None] * 3 + [0] * 3
    with pytest.raises(InputError, match="the connection was interrupted"):
        find_tower(TOWER)
    assert not list(tmp_path.rglob("*.safetensors"))
    assert_contains_tower(find_tower(TOWER))
    assert hub.bytes_sent < len(TOWER_CHECKPOINT) + 5000


def test_progress_resets_retry_budget(hub):
    hub.truncation_sizes = [30_000] * 12
    assert_contains_tower(find_tower(TOWER))
    assert hub.retry_delays == [1] * 12


def test_interruption_without_progress_consumes_retry_budget(hub):
    hub.supports_ranges = False
    hub.truncation_sizes = [500_000] * 20
    with pytest.raises(InputError, match="the connection was interrupted"):
        find_tower(TOWER)
    assert hub.retry_delays == [1, 4, 10]


def test_failed_reconnection_is_retried(hub):
    hub.truncation_sizes = [50_000]
    hub.error_statuses = [None] * 3 + [0, 503]
    assert_contains_tower(find_tower(TOWER))
    assert hub.retry_delays == [1, 4, 10]


def test_connection_error_after_response_is_retried(hub, downloader):
    hub.error_statuses = [503, 0]
    assert "vision.a" in load_file(downloader())


def test_concurrent_calls_download_once(hub):
    with ThreadPoolExecutor(3) as pool:
        [path] = set(pool.map(find_tower, [TOWER] * 3))
    assert_contains_tower(path)
    assert hub.bytes_sent < len(TOWER_CHECKPOINT) + 1000


@pytest.mark.parametrize(
    "content", [FULL_CHECKPOINT[:-300_000] + bytes(300_000), b"<html>Log in</html>"], ids=len
)
def test_download_with_invalid_content_is_deleted(hub, content):
    hub.content = content
    with pytest.raises(InputError, match="is not the tower, and was deleted"):
        find_tower(TOWER)
    hub.content = FULL_CHECKPOINT
    assert_contains_tower(find_tower(TOWER))


@pytest.mark.parametrize(
    "content", [FULL_CHECKPOINT, TOWER_CHECKPOINT], ids=["full checkpoint", "tower only"]
)
def test_manually_saved_file_is_used(hub, downloader, content):
    write_manual_weights(content)
    assert (downloader(), hub.paths) == (get_manual_weights_path("model"), [])


@pytest.mark.parametrize(
    "content", [FULL_CHECKPOINT[:-300_000], b"", b"<html>Log in</html>"], ids=len
)
def test_corrupt_manually_saved_file_is_reported(content):
    write_manual_weights(content)
    with pytest.raises(InputError, match=r"model\.safetensors is damaged or does not hold"):
        find_tower(TOWER)


def test_manually_saved_file_without_tower_does_not_prevent_download():
    write_manual_weights(save({"text.a": ARRAYS["text.a"]}))
    assert_contains_tower(find_tower(TOWER))


def test_downloaded_tower_is_found_in_manual_weights_directory(hub):
    write_manual_weights(save({"text.a": ARRAYS["text.a"]}))
    downloaded_path = find_tower(TOWER)
    copied_path = downloaded_path.rename(
        get_manual_weights_path("model").with_name(downloaded_path.name)
    )
    hub.paths.clear()
    assert (find_tower(TOWER), hub.paths) == (copied_path, [])


@pytest.fixture
def pin_weights(monkeypatch):
    def pin_content(content):
        pinned = PinnedWeights("b" * 40, hashlib.sha256(content).hexdigest())
        monkeypatch.setitem(PINNED_WEIGHTS, "maker/model", pinned)

    return pin_content


def test_all_builtin_timm_weights_are_pinned():
    sources = {design.source for design in specs.BACKBONE_SPECS.values()}
    assert {source for source in sources if isinstance(source, str)} == PINNED_WEIGHTS.keys()


def test_pinned_weights_are_downloaded_from_pinned_revision(hub, pin_weights):
    pin_weights(FULL_CHECKPOINT)
    find_weights("model", "maker/model")
    assert set(hub.paths) == {f"/maker/model/resolve/{'b' * 40}/model.safetensors"}


def test_cached_main_branch_is_used_if_digest_matches(hub, pin_weights):
    cached_path = find_weights("model", "maker/model")
    pin_weights(FULL_CHECKPOINT)
    hub.paths.clear()
    assert (find_weights("model", "maker/model"), hub.paths) == (cached_path, [])


def test_cached_main_branch_is_ignored_if_digest_differs(hub, pin_weights):
    find_weights("model", "maker/model")
    pin_weights(TOWER_CHECKPOINT)
    hub.content = TOWER_CHECKPOINT
    hub.headers = {"X-Repo-Commit": "b" * 40}
    assert find_weights("model", "maker/model").read_bytes() == TOWER_CHECKPOINT


def test_mirror_main_branch_is_used_if_digest_matches(hub, pin_weights):
    pin_weights(FULL_CHECKPOINT)
    hub.missing_revisions = ("b" * 40,)
    assert find_weights("model", "maker/model").read_bytes() == FULL_CHECKPOINT


def test_mirror_main_branch_is_rejected_if_digest_differs(hub, pin_weights):
    pin_weights(TOWER_CHECKPOINT)
    hub.missing_revisions = ("b" * 40,)
    with pytest.raises(InputError, match="does not have the file"):
        find_weights("model", "maker/model")


def test_tower_is_found_in_cached_full_checkpoint(hub):
    checkpoint_path = find_weights("model", "maker/model")
    request_count = len(hub.paths)
    assert (find_tower(replace(TOWER, revision="c" * 40)), len(hub.paths)) == (
        checkpoint_path,
        request_count,
    )


@pytest.mark.parametrize(
    ("status", "cause", "retry_count"),
    [
        (401, "refused access", 0),
        (403, "refused access", 0),
        (404, "does not have the file", 0),
        (429, "too many requests", 3),
        (503, "out of service", 3),
    ],
)
def test_http_error_is_reported_and_retried_if_transient(
    hub, downloader, status, cause, retry_count
):
    hub.error_statuses = [status] * 10
    with pytest.raises(InputError, match=rf"{cause}.*\({status}\)") as error_info:
        downloader()
    assert "Connect to the internet" not in str(error_info.value)
    assert (len(hub.paths), len(hub.retry_delays)) == (retry_count + 1, retry_count)


@pytest.mark.parametrize(
    ("headers", "expected_delays"),
    [
        ({"Retry-After": "7"}, [7, 7]),
        ({"RateLimit": '"resolvers";r=0;t=240'}, [241, 241]),
        ({"RateLimit": '"resolvers";r=2999;t=240'}, [1, 4]),
        ({"Retry-After": "86400"}, [301, 301]),
    ],
)
def test_retry_delay_follows_response_headers(hub, downloader, headers, expected_delays):
    hub.error_statuses = [429, 503]
    hub.headers = headers
    assert "vision.a" in load_file(downloader())
    assert hub.retry_delays == expected_delays


def test_unreachable_server_fails_immediately_with_manual_instructions(hub, downloader):
    hub.server.shutdown()
    hub.server.server_close()
    with pytest.raises(InputError, match="Connect to the internet") as error_info:
        downloader()
    assert "https://huggingface.co/maker/model/resolve/" in str(error_info.value)
    assert str(get_manual_weights_path("model")) in str(error_info.value)
    assert not hub.retry_delays


def test_offline_mode_sends_no_request(hub, downloader, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE is set"):
        downloader()
    assert not hub.paths


def test_unwritable_directory_is_reported_as_write_error(downloader, tmp_path):
    for name in ("hub", "assets"):
        (tmp_path / name).write_text("not a directory")
    with pytest.raises(InputError, match="they cannot be saved"):
        downloader()
