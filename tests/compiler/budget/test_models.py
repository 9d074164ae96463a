"""Limits on the answers of tiny checkpoints, judged by transformers."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import entropy

import ffncc
from ffncc.backend import Abilities
from ffncc.compiler.budget.sample import shipped_texts
from ffncc.compiler.model import _measurable_abilities
from ffncc.runtime.model_report import ModelReport
from ffncc.support.batch import Batch
from tests import tiny_checkpoints as tiny


def lists_of_ids(seed, count):
    rng = np.random.default_rng(seed)
    return [rng.integers(5, tiny.VOCABULARY, rng.integers(3, 10)).tolist() for _ in range(count)]


def cosines(found, expected):
    return np.sum(found * expected, -1) / np.linalg.norm(found, axis=-1) / np.linalg.norm(expected, axis=-1)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("classifier"), "bert", "classifier")


def test_an_embedder_needs_no_sample(tmp_path):
    folder = tiny.write_embedder(tmp_path, "bert", pooling="mean")
    f = ffncc.compile(ffncc.load_model(folder), backend="numpy", quality="fast")
    assert (
        0.99 <= cosines(f.encode(tiny.TEXTS), tiny.reference_embeddings(folder, tiny.TEXTS)).min() < 1 - 1e-6
    )
    assert f.report.eight_bit_share == 1 and f.report.promise.held_out >= 300
    assert "model-written" in repr(f.report) and "99 in 100 inputs" in repr(f.report)
    assert ModelReport.from_dict(json.loads(json.dumps(f.report.to_dict()))) == f.report


def test_a_tighter_limit_widens_more_and_holds_on_other_inputs(classifier):
    model, others, shares = ffncc.load_model(classifier), lists_of_ids(1, 20), []
    expected = np.array(tiny.reference_answers(classifier, others))
    for limit in (1, 0.002):
        f = ffncc.compile(model, backend="numpy", max_logit_error=limit, sample=lists_of_ids(0, 100))
        assert 1e-6 < np.abs(f(others) - expected).max() <= limit
        assert "your inputs: 50 to plan on, and 50 held out" in repr(f.report) and "only that 9" in repr(
            f.report
        )
        shares.append(f.report.eight_bit_share)
    assert shares[0] == 1 > shares[1]


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_language_model_holds_its_mean_kl(tmp_path, family):
    folder, others = tiny.write_checkpoint(tmp_path, family, "language model"), lists_of_ids(1, 30)
    f = ffncc.compile(ffncc.load_model(folder), backend="numpy", max_kl=0.02, sample=lists_of_ids(0, 60))
    p, q = (softmax(np.concatenate(z), -1) for z in (tiny.reference_answers(folder, others), f(others)))
    assert 1e-7 < entropy(p, q, axis=-1).mean() <= 0.02


def test_an_8_bit_model_keeps_no_float32_matrix_and_its_table_is_narrow(classifier):
    model = ffncc.load_model(classifier)
    lowered = ffncc.compile(model, backend="numpy", quality="fast", sample=lists_of_ids(0, 60)).kernel.model
    guards = [graph.guard for graph in lowered.graphs if graph.matmuls]
    assert {m.w.storage for guard in guards for m in guard.exact.matmuls} <= {"int12", "float32"}
    assert {m.w.storage for guard in guards[:-1] for m in guard.exact.matmuls} == {"int12"}
    assert lowered.steps[0].table.storage == "int12"


def test_a_repeated_input_is_never_both_planned_on_and_held_out(classifier):
    f = ffncc.compile(
        ffncc.load_model(classifier), backend="numpy", quality="fast", sample=lists_of_ids(0, 40) * 20
    )
    assert (f.report.promise.planned_on, f.report.promise.held_out) == (20, 20)


def test_the_shipped_texts_are_many_and_unlike_each_other():
    words = [set(text.lower().split()) for text in shipped_texts(False)]
    assert len(words) >= 600 and all(len(pair) == 2 for pair in shipped_texts(True))
    assert max(len(a & b) / len(a | b) for at, a in enumerate(words) for b in words[:at]) <= 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quality": "best"}, "set it to 'high' or 'fast'"),
        ({"quality": "high", "tolerance": 0.1}, "quality and tolerance .* only one"),
        ({"min_cosine": 1}, "between 0 and 1"),
        ({"max_kl": float("nan")}, "over 0"),
        ({"min_cosine": 0.99}, "does not apply to this classifier; set max_logit_error"),
        ({"quality": "high", "sample": ["too short"]}, "sample: has .* tokens"),
    ],
)
def test_a_limit_that_cannot_be_met_as_given_is_refused(classifier, options, message):
    with pytest.raises(ffncc.InputError, match=message):
        ffncc.compile(ffncc.load_model(classifier), backend="numpy", **options)


def test_a_block_takes_no_limit_on_answers(classifier):
    with pytest.raises(ffncc.InputError, match="quality is for a whole model"):
        ffncc.compile(ffncc.load(classifier, layer=0), backend="numpy", quality="high")


def test_generation_has_the_logits_that_the_kl_was_measured_on(tmp_path):
    model = ffncc.load_model(tiny.write_checkpoint(tmp_path, "llama", "language model"))
    f, [ids] = ffncc.compile(model, quality="fast"), tiny.random_ids([tiny.MAX_LENGTH])
    cache = f.kernel.new_cache()
    stepped = np.concatenate([f.kernel.next_logits(Batch.of([[each]]), [cache]) for each in ids])
    assert f.report.eight_bit_share and np.array_equal(stepped, f(ids))


def test_another_target_gets_only_the_attention_that_this_machine_can_measure(monkeypatch):
    forms = {"other": {"bfloat16": 0.7, "int8": 0.5}, "native": {"int8": 0.9}}
    backend = SimpleNamespace(abilities=lambda options: Abilities(attention=forms[options.target]))
    monkeypatch.setattr("ffncc.compiler.model.find_backend", lambda _: backend)
    other, here = (SimpleNamespace(backend="tvm", target=target) for target in forms)
    assert _measurable_abilities(other, here).attention == {"int8": 0.5}
