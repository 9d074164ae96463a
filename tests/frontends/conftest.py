from functools import cache

import pytest


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A case's model and the folder that it is saved in. Neither may be changed."""
    from tests.tiny_models import make_model

    @cache
    def saved(name):
        model, folder = make_model(name), tmp_path_factory.mktemp("tiny")
        model.save_pretrained(folder)
        return model, folder

    return saved
