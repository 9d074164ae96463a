import functools

import pytest

import ffncc
from tests.tiny_checkpoints import write_checkpoint


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of a tiny checkpoint, which is written once and must not be changed."""
    return functools.cache(lambda case, head: write_checkpoint(tmp_path_factory.mktemp("tiny"), case, head))


@pytest.fixture(scope="session")
def compiled(checkpoint):
    @functools.cache
    def compile(case, head, backend="numpy"):
        return ffncc.compile(ffncc.load_model(checkpoint(case, head)), backend=backend)

    return compile
