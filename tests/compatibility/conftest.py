import logging

import pytest

from tests.compatibility.program import Program
from tests.compatibility.release import unpack


@pytest.fixture
def files(tmp_path):
    """A copy of the release's files, in another folder than they were written in."""
    return unpack(tmp_path / "files")


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    return Program(unpack(tmp_path_factory.mktemp("program") / "files"))


@pytest.fixture
def warned():
    """The warnings that dino-extend logs."""
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("dino_extend")
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)
