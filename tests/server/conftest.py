"""Fixtures that serve a labelling session."""

import threading
from contextlib import ExitStack, closing
from functools import partial

import pytest
from browser_fixtures import browser, open_tab  # noqa: F401 - Registers the fixtures.

from handful.cli.commands.label import label
from handful.cli.display import translate_parameters
from handful.data.discovery import find_images
from handful.encoders.encoder import Encoder
from handful.labelling.session import LabellingSession
from handful.server.label_page import LabelPage
from handful.server.server import PageServer, create_listener


@pytest.fixture
def start_server(tiny_encoder, tmp_path):
    """A function that serves a session on a directory from a thread, and returns both."""
    with ExitStack() as stack:

        def serve_directory(directory, **options):
            image_paths = find_images([directory]).images
            session = LabellingSession(
                tmp_path / "model", Encoder.from_name("default"), image_paths, **options
            )
            stack.enter_context(closing(session))
            translate_error = partial(translate_parameters, command=label)
            routes = LabelPage(session, None, None, [], translate_error).create_routes()
            server = PageServer(routes, stack.enter_context(create_listener(0)))
            thread = threading.Thread(target=server.run)
            session.start()
            thread.start()
            stack.callback(thread.join)
            stack.callback(server.stop)
            return session, server

        yield serve_directory


@pytest.fixture
def open_label_page(start_server, open_tab):  # noqa: F811 - The parameter is the fixture.
    """A function that serves a directory, and returns the session and a tab with a loaded batch."""

    def open_page(directory, **options):
        session, server = start_server(directory, **options)
        page = open_tab(server.url)
        page.wait_for_function("() => !grid.isLoading && grid.cards.length > 0")
        return session, page

    return open_page
