"""Each family and head, read as a whole model, against transformers."""

import numpy as np
import pytest

import ffncc
from ffncc.frontends.checkpoint.families import FAMILIES
from ffncc.ir.model_reference import answers_of
from ffncc.support.batch import Batch
from tests.tiny_checkpoints import CASES, random_ids, reference_answers, write_checkpoint

# transformers keeps some norms, angles and softmaxes in float32, even in a float64 model.
TOLERANCE = 1e-5


def assert_agrees(folder, ids=None, pooling=None):
    ids = ids or random_ids()
    model = ffncc.load_model(folder, pooling=pooling)
    types = None
    if model.interface.token_types > 1:
        types = [[int(at > len(text) // 2) for at in range(len(text))] for text in ids]
    expected = np.vstack(reference_answers(folder, ids, types, pooling))
    found = answers_of(model, Batch.of(ids, types))
    np.testing.assert_allclose(found, expected, rtol=0, atol=TOLERANCE * np.abs(expected).max())
    return model


def heads_of(case):
    columns = FAMILIES[case.partition(":")[0]].model
    heads = {
        "classifier": columns.classifier,
        "tagger": columns.tagger,
        "language model": columns.language_model,
    }
    return [head for head in heads if heads[head]]


def test_every_whole_family_has_a_case():
    assert {case.partition(":")[0] for case in CASES} == {name for name in FAMILIES if FAMILIES[name].model}


@pytest.mark.parametrize(("case", "head"), [(case, head) for case in CASES for head in heads_of(case)])
def test_a_family_agrees_with_transformers(tmp_path, case, head):
    assert assert_agrees(write_checkpoint(tmp_path, case, head, tokenizer=False)).interface.task == head
