"""`verify` and the page, for a model with a limit."""

import json
import shutil

import numpy as np
import pytest

import ffncc
from ffncc.cli import main
from ffncc.compiler.budget.sample import shipped_texts
from ffncc.compiler.budget.verdict import judge_answers
from ffncc.explain import explain_model
from ffncc.support.batch import Batch
from ffncc.support.interface import Interface
from ffncc.support.limits import AnswerLimit
from tests import tiny_checkpoints as tiny

SAMPLE, OTHERS = shipped_texts(False)[:40], shipped_texts(False)[40:70]


def verdict(task, limit, found, expected, ids=None, types=None):
    batch = Batch.of(ids or [[at] for at in range(len(found))], types)
    kernels = (lambda _: np.float32(found)), (lambda _: np.float32(expected))
    return judge_answers(
        kernels, ("a", "b"), Interface(task, len(found[0]), 999, 9), limit, batch, "given", str
    )


@pytest.mark.parametrize(("wrong", "ok"), [(2, True), (3, False)])
def test_it_fails_if_over_one_in_a_hundred_is_past_and_names_the_worst(wrong, ok):
    expected = np.tile([0.25, 0], (200, 1))
    (found := expected.copy())[10 : 10 + wrong, 1] = np.arange(1, wrong + 1)
    result = verdict("classifier", AnswerLimit("max_logit_error", 0.2), found, expected)
    assert (result.ok, result.past, result.measured) == (ok, wrong, wrong)
    assert result.worst[0].text == f"[{9 + wrong}]"
    assert result.task_measures == {"labels that changed": pytest.approx(wrong / 200)}


def test_an_embedder_reports_the_neighbours_that_it_keeps():
    expected = np.repeat(np.eye(2), 11, axis=0)  # Two clusters, in which each text has ten neighbours.
    found = expected[[21, *range(1, 21), 0]]  # Two texts change sides.
    result = verdict("embedder", AnswerLimit("min_cosine", 0.99), found, expected)
    assert list(result.task_measures.values()) == [pytest.approx(20 * 9 / 220)] and result.past == 2


def test_a_reranker_reports_the_order_of_each_querys_passages():
    ids = [[query, 50 + passage] for query in (1, 2) for passage in range(3)]
    found, expected = np.array([[[1, 3, 2, 14, 15, 16]], [[1, 2, 3, 4, 5, 6]]]).swapaxes(1, 2)
    result = verdict("classifier", AnswerLimit("max_logit_error", 20), found, expected, ids, [[0, 1]] * 6)
    assert list(result.task_measures.values()) == [pytest.approx(5 / 6)]


def test_a_language_model_is_judged_by_its_mean():
    expected = np.tile([0.1, 0], (100, 1))
    (found := expected.copy())[:10] = 0, 0.1
    result = verdict("language model", AnswerLimit("max_kl", 0.001), found, expected, [[1] * 10] * 10)
    assert result.ok and result.past == 1 and list(result.task_measures.values()) == [0.9]


def test_the_measure_is_that_of_transformers_and_the_page_shows_it(tmp_path):
    folder = tiny.write_checkpoint(tmp_path, "bert", "classifier")
    options = {"backend": "numpy", "quality": "fast", "sample": SAMPLE}
    f = ffncc.compile(model := ffncc.load_model(folder), **options)
    errors = np.abs(
        f.predict(OTHERS) - tiny.reference_answers(folder, *tiny.reference_tokens(folder, OTHERS))
    )
    result = ffncc.verify(f, OTHERS)
    assert result.ok and result.measured == pytest.approx(errors.max(), abs=1e-5)
    assert not ffncc.verify(f, OTHERS, max_logit_error=errors.max() / 2)
    page = explain_model(model, **options)[0]
    assert "labels that changed" in page and "on 20 held-out inputs" in page


def test_a_saved_model_keeps_its_promise_and_no_text_and_is_judged_against_a_checkpoint(tmp_path, capsys):
    folder, saved, texts = (
        tiny.write_checkpoint(tmp_path / "model", "bert"),
        tmp_path / "m.ffn",
        tmp_path / "t.txt",
    )
    texts.write_text("\n".join(SAMPLE), "utf-8")

    def run(*arguments):
        return main(list(map(str, arguments))), capsys.readouterr()

    assert run("compile", folder, "--whole", "--quality", "high", "--text", texts, "-o", saved)[0] == 0
    assert not any(text.encode() in saved.read_bytes() for text in SAMPLE)
    status, printed = run("verify", saved, "--text", texts, "--json")
    assert status == 0 and json.loads(printed.out)["limit"] == {"name": "min_cosine", "value": 0.999}
    shutil.move(folder, moved := tmp_path / "moved")
    status, printed = run("verify", saved, "--text", texts)
    assert status == 2 and "--against" in printed.err
    assert run("verify", saved, "--text", texts, "--against", moved)[0] == 0
    assert run("verify", saved, "--text", texts, "--against", saved)[0] == 2
    status, printed = run(
        "verify", saved, "--text", texts, "--against", tiny.write_checkpoint(folder, "bert", seed=1)
    )
    assert status == 1 and "FAILED" in printed.out


def test_one_embedding_of_nan_fails_however_many_are_right():
    expected = np.random.default_rng(0).standard_normal((200, 4))
    (found := expected.copy())[7] = np.nan
    result = verdict("embedder", AnswerLimit("min_cosine", 0.99), found, expected)
    assert not result.ok and result.past == 1 and result.worst[0].text == "[7]"


def test_a_repeated_input_makes_no_pair_to_keep_in_order():
    found, expected, limit = [[1], [1], [3], [2]], [[1], [1], [2], [3]], AnswerLimit("max_logit_error", 20)
    result = verdict("classifier", limit, found, expected, [[5], [5], [6], [7]])
    assert result.task_measures == {"pairs of inputs that keep their order": pytest.approx(4 / 5)}
    assert verdict("classifier", limit, found[:2], expected[:2], [[5], [5]]).task_measures == {}
