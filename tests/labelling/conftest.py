import pytest
from helpers import COLORS, write_classes
from labelling_helpers import label_images, wait_until_encoded

from handful.data.discovery import find_images
from handful.encoders.encoder import Encoder
from handful.labelling.session import LabellingSession


@pytest.fixture
def pool_directory(tmp_path):
    for index, (name, colour) in enumerate(COLORS.items()):
        write_classes(tmp_path / "pool", {name: colour}, count=12, first_seed=100 * index + 50)
    return tmp_path / "pool"


@pytest.fixture
def open_session(tiny_encoder, pool_directory, tmp_path):
    """A function that closes the previous session, opens another and waits until it is encoded."""
    sessions = []

    def start_session(directory=pool_directory, **options):
        if sessions:
            sessions.pop().close()
        image_paths = find_images([directory]).images
        session = LabellingSession(
            tmp_path / "model", Encoder.from_name("default"), image_paths, **options
        )
        sessions.append(session)
        session.start()
        wait_until_encoded(session)
        return session

    yield start_session
    for session in sessions:
        session.close()


@pytest.fixture
def session(open_session, pool_directory):
    """A session whose saved model has three examples of each class."""
    session = open_session()
    label_images(session, sorted(pool_directory.glob("*/[012].png")))
    session.save_model()
    return session
