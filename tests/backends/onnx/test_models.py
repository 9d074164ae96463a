"""Whole models on the onnx backend and as exported files, against transformers."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ffncc
from ffncc_backends.onnx import storage
from tests import tiny_checkpoints as tiny


def padded(lists, left, filler=0):
    longest = 2 + max(map(len, lists))
    gaps = [[filler] * (longest - len(each)) for each in lists]
    return np.array([gap + each if left else each + gap for each, gap in zip(lists, gaps, strict=True)])


def feeds(ids, types, left):
    given = {"input_ids": padded(ids, left, 7), "attention_mask": padded([[1] * len(t) for t in ids], left)}
    return given | ({"token_type_ids": padded(types, left)} if types else {})


def assert_close(found, expected):
    expected = np.vstack(expected)
    np.testing.assert_allclose(np.vstack(found), expected, rtol=0, atol=3e-5 * np.abs(expected).max())


def inputs_for(model):
    ids = tiny.random_ids()
    types = [[int(at > len(text) // 2) for at in range(len(text))] for text in ids]
    return ids, types if model.interface.token_types > 1 else None


@pytest.mark.parametrize("case", tiny.ENCODERS | tiny.DECODERS)
def test_every_family_agrees_with_transformers(tmp_path, case):
    head = "classifier" if case in tiny.ENCODERS else "language model"
    model = ffncc.load_model(tiny.write_checkpoint(tmp_path, case, head, tokenizer=False))
    ids, types = inputs_for(model)
    f = ffncc.compile(model, backend="onnx", threads=1)
    assert_close(f(ids, token_types=types), tiny.reference_answers(tmp_path, ids, types))


@pytest.mark.parametrize(
    ("case", "head", "pooling", "output"),
    [
        ("bert", "reranker", None, "logits"),
        ("roberta", "tagger", None, "logits"),
        ("mpnet", "base", None, "embeddings"),
        ("qwen3", "base", "last", "embeddings"),
        ("gemma2", "language model", None, "logits"),
    ],
)
def test_an_export_is_right_with_padding_on_either_side(tmp_path, case, head, pooling, output):
    model = ffncc.load_model(tiny.write_checkpoint(tmp_path, case, head, tokenizer=False), pooling=pooling)
    report = ffncc.export_onnx(model, path := tmp_path / "model.onnx")
    assert 0 < report.error < 1e-5 and {node.domain for node in onnx.load(path).graph.node} == {""}
    ids, types = inputs_for(model)
    expected, session = tiny.reference_answers(tmp_path, ids, types, pooling), ort.InferenceSession(path)
    for left in False, True:
        # The last row is all padding.
        given = feeds([*ids, []], types and [*types, []], left)
        [y] = session.run([output], given)
        is_token = given["attention_mask"] == 1
        assert_close(y[is_token] if y.ndim == 3 else y[:-1], expected)
        assert np.isfinite(y).all() and (y.ndim == 2 or not y[~is_token].any())


def test_openvino_runs_an_export(tmp_path):
    from ffncc.bench.peers.open_vino import compile_model

    model = ffncc.load_model(tiny.write_checkpoint(tmp_path, "llama", "classifier", tokenizer=False))
    ffncc.export_onnx(model, path := tmp_path / "model.onnx")
    ids = tiny.random_ids()
    assert_close(compile_model(path, 1)(feeds(ids, None, True))[0], tiny.reference_answers(tmp_path, ids))


def test_an_export_can_leave_a_prompt_out_of_its_pooling(tmp_path):
    tiny.write_embedder(tmp_path, "mpnet", include_prompt=False, dense=8)
    ffncc.export_onnx(ffncc.load_model(tmp_path), path := tmp_path / "model.onnx")
    session, prompt, texts = ort.InferenceSession(path), "the cat ", tiny.TEXTS[:1]
    given = feeds(tiny.reference_tokens(tmp_path, [prompt + texts[0]])[0], None, False)
    skipped = np.array(len(tiny.reference_tokens(tmp_path, [prompt])[0][0]) - 1)
    assert_close(session.run(None, given), tiny.reference_embeddings(tmp_path, [prompt + texts[0]]))
    found = session.run(None, given | {"prompt_tokens": skipped})
    assert_close(found, tiny.reference_embeddings(tmp_path, texts, prompt=prompt))


def test_large_weights_go_beside_the_model_and_a_failed_export_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "MAX_INLINE_BYTES", 0)
    model = ffncc.load_model(tiny.write_checkpoint(tmp_path, "gpt2", "language model", tokenizer=False))
    (folder := tmp_path / "out").mkdir()
    ffncc.export_onnx(model, path := folder / "model.onnx")
    before = {file: file.read_bytes() for file in folder.iterdir()}
    assert sorted(file.suffix for file in before) == [".data", ".onnx"]
    with pytest.raises(ffncc.InputError, match="rank is for a block"):
        ffncc.export_onnx(model, path, rank=2)
    with pytest.raises(ffncc.AccuracyError, match="gelu=sigmoid"):
        ffncc.export_onnx(model, path, gelu="sigmoid")
    assert {file: file.read_bytes() for file in folder.iterdir()} == before
    ids = tiny.random_ids([9])
    [y] = ort.InferenceSession(path).run(None, feeds(ids, None, False))
    assert_close(y[:, :9], tiny.reference_answers(tmp_path, ids))


def test_a_quality_rounds_an_exports_large_matmuls_and_holds_in_onnx_runtime(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 1}
    model = ffncc.load_model(tiny.write_checkpoint(tmp_path, "bert", **sizes))
    sample = [" ".join(np.random.default_rng(seed).choice(list("abcdefgh"), 12)) for seed in range(48)]
    ffncc.export_onnx(model, path := tmp_path / "model.onnx", quality="high", sample=sample)
    assert "MatMulInteger" in {node.op_type for node in onnx.load(path).graph.node}
    ids, types = tiny.reference_tokens(tmp_path, ["a b c d e f g h h g f e", "b a d c a b e d f a c e"])
    [y] = ort.InferenceSession(path).run(None, feeds(ids, types, True))
    for found, exact in zip(y, tiny.reference_answers(tmp_path, ids, types), strict=True):
        assert found @ exact / np.linalg.norm(found) / np.linalg.norm(exact) > 0.999
