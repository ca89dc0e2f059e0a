import logging
import os
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import create_color_image, save_image, write_classes
from pyarrow import fs

_EXPIRED_TOKEN = (
    b"<Error><Code>ExpiredToken</Code><Message>The token has expired.</Message></Error>"
)


class MockS3:
    """An S3 server on loopback, with the bucket `album`.

    Attributes:
        should_fail: A predicate on a request's method and path that selects ExpiredToken errors.
    """

    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import WSGIRequestHandler, make_server

        class SilentHandler(WSGIRequestHandler):
            def log(self, *arguments):
                pass

        self._application = DomainDispatcherApplication(create_backend_app)
        self.should_fail = lambda method, path: False
        self.server = make_server(
            "127.0.0.1", 0, self._handle_request, threaded=True, request_handler=SilentHandler
        )
        self._options = (
            f"scheme=http&region=us-east-1&endpoint_override=127.0.0.1:{self.server.port}"
        )

    def _handle_request(self, environment, start_response):
        if not self.should_fail(environment["REQUEST_METHOD"], environment["PATH_INFO"]):
            return self._application(environment, start_response)
        start_response("400 Bad Request", [("Content-Type", "application/xml")])
        return [_EXPIRED_TOKEN]

    def build_address(self, path):
        return f"s3://key:s3cr/et+1@album/{path}?{self._options}"

    def open_file_system(self):
        uri = f"s3://key:s3cr@album?{self._options}&allow_bucket_creation=true"
        return fs.FileSystem.from_uri(uri)[0]

    def upload_images(self, directory):
        """Copy the PNG files below the relative path `directory` to the same keys."""
        file_system = self.open_file_system()
        file_system.create_dir("album")
        for path in directory.rglob("*.png"):
            with file_system.open_output_stream(f"album/{path.as_posix()}") as stream:
                stream.write(path.read_bytes())


@pytest.fixture
def s3(monkeypatch):
    """A running `MockS3`. No real credentials or instance metadata are used."""
    from moto.core.models import reset_model_data
    from moto.s3.models import s3_backends

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    mock = MockS3()
    threading.Thread(target=mock.server.serve_forever, args=(0.01,), daemon=True).start()
    yield mock
    mock.server.shutdown()
    s3_backends.reset()
    reset_model_data()


@pytest.fixture
def inject_read_errors(monkeypatch):
    """A function that makes the next `count` attempts to open any 1.png fail with errno `code`."""
    open_path = Path.open

    def patch_open(code, count):
        remaining_codes = [code] * count

        def open_or_fail(path, *arguments, **keywords):
            if path.name == "1.png" and remaining_codes:
                raise OSError(remaining_codes.pop(), os.strerror(code))
            return open_path(path, *arguments, **keywords)

        monkeypatch.setattr(Path, "open", open_or_fail)

    return patch_open


@pytest.fixture
def photos(examples, tmp_path, monkeypatch):
    """The relative path of a directory with 20 readable images, a corrupt one and a hidden file."""
    monkeypatch.chdir(tmp_path)
    directory = write_classes(Path("photos"), count=6, first_seed=100)
    save_image(create_color_image((255, 255, 255)), directory / "Möwe 1%20.png")
    shutil.copy(examples / "red" / "0.png", directory / "an example.png")
    (directory / "green" / "broken.png").write_text("no image")
    (directory / ".hidden.png").touch()
    return directory


@pytest.fixture
def model(handful, tiny_encoder, examples, photos):
    """The directory of a classifier of three colors, named as in the guide's example."""
    assert handful("fit", examples, "-o", "birds").status == 0
    return Path("birds")


@pytest.fixture
def anomaly_model(handful, tiny_patch_network, examples, photos):
    """The directory of a model with the good class `red`, and blue negative examples."""
    (examples / "blue").rename(examples / "_unknown")
    assert handful("fit", examples, "--good", "red", "-o", "anomaly-model").status == 0
    return Path("anomaly-model")


@pytest.fixture
def fake_object_store(monkeypatch):
    """Replaces Ray's object store with pickling, so that actors can run in this process."""
    import ray

    context = SimpleNamespace(get_assigned_resources=lambda: {"CPU": 1})
    monkeypatch.setattr(ray, "put", ray.cloudpickle.dumps)
    monkeypatch.setattr(ray, "get", ray.cloudpickle.loads)
    monkeypatch.setattr(ray, "get_runtime_context", lambda: context)
    # An actor changes these process-wide settings, which are restored after the test.
    monkeypatch.setenv("HANDFUL_PROGRESS", "0")
    monkeypatch.setattr(logging.getLogger("handful"), "handlers", [])
