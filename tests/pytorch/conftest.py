import gc
import warnings

import pytest
import torch
import xxhash


@pytest.fixture(autouse=True)
def inference_without_unpacking():
    """If PyTorch computes with a packed matrix, our kernel did not run: that warning fails a test."""
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*outside its compiled block")
        yield


@pytest.fixture
def hashed(monkeypatch):
    """The size of each weight that is read to see whether it changed."""
    sizes, digest = [], xxhash.xxh3_128_intdigest
    monkeypatch.setattr(xxhash, "xxh3_128_intdigest", lambda data: sizes.append(len(data)) or digest(data))
    return sizes


@pytest.fixture(autouse=True)
def quick_collections():
    """`accelerate` collects garbage, and would otherwise walk all of torch and transformers each time."""
    gc.freeze()
    yield
    gc.unfreeze()
