"""Authentication, image routes and request validation of the labelling server."""

import http.client
import json
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from labelling_helpers import wait_until, wait_until_encoded

from handful.core.examples import compute_example_digest
from handful.server.server import create_listener
from handful.utils.errors import InputError

pytestmark = pytest.mark.usefixtures("tiny_encoder")


@pytest.fixture
def server(start_server, photos):
    session, server = start_server(photos)
    wait_until_encoded(session)
    return server


def send_request(server, path, fields=None, **headers):
    """Return the status code and the body. A relative `path` gets the secret prefix."""
    url = urlsplit(server.url)
    with closing(http.client.HTTPConnection(url.netloc)) as connection:
        body = None if fields is None else json.dumps(fields)
        path = path if path.startswith("/") else url.path + path
        connection.request("POST" if body else "GET", path, body, headers)
        response = connection.getresponse()
        return response.status, response.read().decode(errors="replace")


def test_requests_require_secret_loopback_host_and_same_origin(server, photos):
    image = f"image/small/{compute_example_digest(photos / 'red' / '0.png')}"
    for path, fields in (("", None), (image, None), ("get_state", {"keys": []})):
        assert send_request(server, path, fields)[0] == 200
        assert send_request(server, f"/{path}", fields)[0] == 403
        assert send_request(server, f"/wrong-secret/{path}", fields)[0] == 403
        assert send_request(server, path, fields, Host="localhost.example")[0] == 403
        assert send_request(server, path, fields, Origin="http://127.0.0.1:1")[0] == 403
        assert send_request(server, path, fields, Origin="null")[0] == 403


def test_open_browser_uses_one_time_token(server, monkeypatch):
    opened_urls = []
    monkeypatch.setattr("webbrowser.open", opened_urls.append)
    server.open_browser()
    wait_until(lambda: opened_urls)
    assert [send_request(server, urlsplit(opened_urls[0]).path)[0] for _ in range(2)] == [303, 403]


def test_image_route_rejects_files_outside_session(server, photos, examples):
    outside_path = examples / "red" / "0.png"
    for key in (compute_example_digest(outside_path), "..%2F..%2Fexamples%2Fred%2F0.png", "0"):
        assert send_request(server, f"image/small/{key}")[0] == 404


def test_image_route_rejects_changed_and_deleted_files(server, photos, examples):
    outside_path = examples / "red" / "0.png"
    changed_path, deleted_path = photos / "red" / "0.png", photos / "red" / "1.png"
    paths = [f"image/large/{compute_example_digest(path)}" for path in (changed_path, deleted_path)]
    changed_path.write_bytes(outside_path.read_bytes())
    deleted_path.unlink()
    assert send_request(server, paths[0]) == (
        410,
        f"{changed_path}: the file has changed since it was read",
    )
    assert send_request(server, paths[1]) == (410, f"{deleted_path}: the file no longer exists")


def test_malformed_request_returns_400(server):
    for fields in ([], {}, {"count": 0}, {"count": "12"}):
        status, text = send_request(server, "get_next_batch", fields)
        assert (status, "malformed" in text) == (400, True)


def test_change_to_unknown_image_returns_422(server):
    change = {"key": "other", "before": {"kind": "unlabelled"}, "after": {"kind": "negative"}}
    status, text = send_request(
        server, "apply_changes", {"changes": {"annotations": [change]}, "keys": []}
    )
    assert (status, "not in this session" in text) == (422, True)


def test_spot_check_without_model_returns_422(server):
    status, text = send_request(server, "start_spot_check", {})
    assert (status, "two classes" in text) == (422, True)


def test_errors_name_command_line_options(start_server, photos, monkeypatch):
    def raise_error(*_):
        raise InputError("Pass another `model`.")

    session, server = start_server(photos)
    monkeypatch.setattr(session.updater, "update_model", raise_error)
    expected = "Pass another --model."
    assert json.loads(send_request(server, "start_spot_check", {})[1]) == {"error": expected}

    def get_state():
        return json.loads(send_request(server, "get_state", {"keys": []})[1])

    assert wait_until(lambda: get_state()["error"]) == expected
    send_request(server, "start_export", {"copies": False})
    assert wait_until(lambda: get_state()["exportStatus"].get("error")) == expected


def test_listener_binds_to_loopback():
    with create_listener(0) as listener:
        assert listener.getsockname()[0] == "127.0.0.1"


def test_label_reports_port_in_use_before_creating_model(handful, photos, tmp_path):
    with create_listener(0) as listener:
        port = listener.getsockname()[1]
        outcome = handful("label", photos, "--model", tmp_path / "model", "--port", port)
    assert (outcome.status, f"Port {port} is in use" in outcome.err) == (1, True)
    assert not (tmp_path / "model").exists()
