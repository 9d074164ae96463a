"""A few unlike families as native code, against transformers, on many threads and after a fork."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ffncc
from tests import tiny_checkpoints as tiny
from tests.models.test_generate import LM, their_ids

LENGTHS = (1, 5, 15, 48, 3, 17, 2)


@pytest.mark.parametrize(
    ("case", "head", "threads"),
    [("mpnet", "tagger", 33), ("modernbert", "classifier", 7), ("mixtral", LM, 7)],
)
def test_a_family_agrees_with_transformers_alone_and_in_a_batch(checkpoint, case, head, threads):
    folder, ids = checkpoint(case, head), tiny.random_ids(LENGTHS)
    f = ffncc.compile(ffncc.load_model(folder), backend="tvm", threads=threads)
    alone, expected = np.vstack([f(text) for text in ids]), np.vstack(tiny.reference_answers(folder, ids))
    np.testing.assert_allclose(alone, expected, atol=2e-5)
    np.testing.assert_array_equal(np.vstack(f(ids * 61)), np.tile(alone, (61, 1)))


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_mixture_generates_from_eight_threads_and_after_a_fork(checkpoint, compiled):
    f, prompts = compiled("mixtral", LM, "tvm"), tiny.random_ids((1, 4, 19))
    expected = [their_ids(checkpoint("mixtral", LM), ids, max_new_tokens=12) for ids in prompts]

    def check(_=None):
        assert f.generate(prompts, max_new_tokens=12) == expected

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(check, range(24)))
    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
