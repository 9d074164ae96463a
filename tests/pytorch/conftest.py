import gc
import warnings

import pytest
import torch


@pytest.fixture(autouse=True)
def inference_without_unpacking():
    """If PyTorch computes with a packed matrix, our kernel did not run: that warning fails a test."""
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*outside its compiled block")
        yield


@pytest.fixture(autouse=True)
def quick_collections():
    """`accelerate` collects garbage, and would otherwise walk all of torch and transformers each time."""
    gc.freeze()
    yield
    gc.unfreeze()
