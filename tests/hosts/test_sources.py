"""`ffncc accelerate` on exporters' folders, and on text for models that limit its shape."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import ffncc
from ffncc.cli import main
from tests.onnxruntime.models import WIDTH, Builder, assert_same, plain
from tests.tiny_text import LINES, WORDS, write_tokenizer


def embedder(shape=("batch", "length"), positions=64, rows=0):
    """With `rows`, the batch size is fixed inside the graph, whatever the input declares."""
    b = Builder()
    ids = b.input("input_ids", *shape, kind=TensorProto.INT64)
    places = b("Slice", b.rng.standard_normal((1, positions, WIDTH)), [0], b("Shape", ids, start=1), [1])
    x = b(
        "Add", b("Gather", b.rng.standard_normal((len(WORDS), WIDTH)), b("Reshape", ids, [rows, 0])), places
    )
    return b.model(b.dense(x))


@pytest.mark.parametrize(
    "model", [embedder(positions=9), embedder((4, 12)), embedder((1, 64)), embedder(positions=9, rows=1)]
)
def test_text_takes_its_shape_from_the_model_and_its_padding_does_not_count(model, tmp_path, capsys):
    (tmp_path / "onnx").mkdir()
    onnx.save(model, write_tokenizer(tmp_path) / "onnx/model.onnx")
    (text := tmp_path / "text.txt").write_text("\n".join(LINES))
    assert (
        main(["accelerate", str(tmp_path), "-o", str(tmp_path / "fast"), "--text", str(text), "--json"]) == 0
    )
    words = len(" ".join(LINES).split())
    # The texts that the kernels were fitted to are not judged.
    assert 0.4 * words < json.loads(capsys.readouterr().out)["tokens"] < 0.7 * words


def test_a_folder_stands_for_its_one_model(tmp_path):
    with pytest.raises(ffncc.InputError, match=r"has no \.onnx file"):
        ffncc.accelerate(tmp_path)
    onnx.save(embedder(), tmp_path / "encoder.ONNX", format="protobuf")
    assert_same(ffncc.accelerate(tmp_path), plain(embedder()), {"input_ids": np.array([[3, 4]])})
    onnx.save(embedder(), tmp_path / "decoder.onnx")
    with pytest.raises(ffncc.InputError, match=r"several models \(decoder.onnx, encoder.ONNX\)"):
        ffncc.accelerate(tmp_path)
