"""Models sent to other processes."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from dask.distributed import Client

import ffncc
from examples.embed_parquet import embed_folder
from tests import tiny_checkpoints as tiny

BACKENDS = ["numpy", "onnx", "tvm"]


def test_a_loaded_model_can_be_pickled(checkpoint, compiled):
    model = pickle.loads(pickle.dumps(ffncc.load_model(checkpoint("bert", "base"))))
    f = ffncc.compile(model, backend="numpy")
    np.testing.assert_array_equal(f.encode(tiny.TEXTS), compiled("bert", "base").encode(tiny.TEXTS))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_compiled_model_can_be_pickled_after_use(compiled, backend):
    f = compiled("gpt2", "language model", backend)
    text = f.generate("The cat", max_new_tokens=4)
    assert pickle.loads(pickle.dumps(f)).generate("The cat", max_new_tokens=4) == text


def test_the_dask_example_embeds_a_folder_on_a_local_cluster(checkpoint, compiled, tmp_path, capsys):
    parts = {"a.parquet": tiny.TEXTS, "b.parquet": [None, "sand"], "c.parquet": []}
    for name, texts in parts.items():
        pq.write_table(pa.table({"text": pa.array(texts, pa.string())}), tmp_path / name)
    f, out = compiled("bert", "base", BACKENDS[-1]), tmp_path / "out"
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
        for written in (3, 0):
            embed_folder(client, f, tmp_path, out)
            assert capsys.readouterr().out.count("wrote") == written
    folder = checkpoint("bert", "base")
    expected = tiny.reference_answers(folder, *tiny.reference_tokens(folder, [*tiny.TEXTS, "sand"]))
    first, second, third = (pq.read_table(out / name).to_pydict() for name in parts)
    assert (first["text"], second["embedding"][0], third["embedding"]) == (tiny.TEXTS, None, [])
    np.testing.assert_allclose([*first["embedding"], second["embedding"][1]], expected, atol=2e-5)
