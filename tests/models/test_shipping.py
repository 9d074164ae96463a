"""Whole models as saved files and as C libraries, against transformers."""

import ctypes
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers

import ffncc
import ffncc_backends
from ffncc.cli import main
from ffncc.runtime.container import reading
from ffncc.runtime.targets import TARGETS
from tests import tiny_checkpoints as tiny
from tests.compiler.test_c_library import ARM, build_example, needs
from tests.onnxruntime.models import residual_block
from tests.tiny_checkpoints import MAX_LENGTH, PAIRS, VOCABULARY

pytestmark = pytest.mark.skipif(not TARGETS["avx2"].runs_here, reason="needs AVX2")

ARGUMENT, CHECK, ID, TYPE, LENGTH = 1, 4, 5, 6, 7


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint("bert", "reranker")


@pytest.fixture(scope="module")
def reranker(folder):
    return ffncc.compile(ffncc.load_model(folder), target="avx2", threads=2)


@pytest.fixture(scope="module")
def expected(folder):
    return np.array(tiny.reference_answers(folder, *tiny.reference_tokens(folder, PAIRS)))


@pytest.fixture(scope="module")
def saved(reranker, tmp_path_factory):
    reranker.save(path := tmp_path_factory.mktemp("saved") / "model.ffn")
    return path


@pytest.fixture(scope="module")
def exported(folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("exported")
    assert main(["export", str(folder), "--whole", "--target", "avx2", "--format", "c", "-o", str(out)]) == 0
    return out


class Library:
    def __init__(self, path):
        self.functions, self.model = ctypes.CDLL(path), ctypes.c_void_p()
        self.functions.ffn_run.argtypes = [*[ctypes.c_void_p] * 4, *[ctypes.c_size_t] * 2, ctypes.c_void_p]
        self.status = self.functions.ffn_create(2, ctypes.byref(self.model))

    def __del__(self):
        self.functions.ffn_destroy(self.model)

    def run(self, answers, ids, types=None, prompt_tokens=0):
        arrays = [each and np.int32([x for text in each for x in text]) for each in (ids, types)]
        arrays.append(np.uintp([len(text) for text in ids]))
        addresses = (None if array is None else array.ctypes.data for array in arrays)
        return self.functions.ffn_run(self.model, *addresses, len(ids), prompt_tokens, answers.ctypes.data)


def test_a_saved_model_keeps_its_tokenizer_and_its_bits(reranker, saved, expected):
    loaded = ffncc.load_compiled(saved)
    np.testing.assert_allclose(loaded.predict(PAIRS), expected, atol=2e-5)
    assert loaded.predict(PAIRS).tobytes() == reranker.predict(PAIRS).tobytes()
    assert loaded.interface == reranker.interface


def test_a_saved_model_needs_only_numpy_and_tokenizers(saved, expected, tmp_path):
    packages = [*Path(np.__file__).parents[1].glob("numpy*"), Path(ffncc_backends.__path__[0])]
    for package in (*packages, *(Path(each.__file__).parent for each in (ffncc, tokenizers))):
        (tmp_path / package.name).symlink_to(package)
    script = (
        f"import sys, ffncc; sys.stdout.buffer.write(ffncc.load_compiled(sys.argv[1]).predict({PAIRS!a}))"
    )
    done = subprocess.run(
        [sys.executable, "-S", "-E", "-c", script, saved], cwd=tmp_path, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(np.frombuffer(done.stdout, np.float32), expected.ravel(), atol=2e-5)


def test_another_target_repacks_the_weights_and_the_tables(checkpoint, tmp_path):
    """The table of tokens is also the last matrix, so it is packed in strips."""
    folder, ids = checkpoint("gpt2", "language model"), tiny.random_ids()
    f = ffncc.compile(ffncc.load_model(folder), target="generic")
    f.save(tmp_path / "model.ffn", also=["avx2"])
    with reading(tmp_path / "model.ffn") as file:
        repacks = {build["target"]: bool(build.get("repack")) for build in file.header["builds"]}
    loaded = ffncc.load_compiled(tmp_path / "model.ffn")
    assert (repacks, loaded.report.target) == ({"avx2": True, "generic": False}, "avx2")
    logits = np.concatenate(loaded(ids))
    np.testing.assert_allclose(logits, np.concatenate(tiny.reference_answers(folder, ids)), atol=1e-4)
    assert loaded.generate(ids[1], max_new_tokens=4) == f.generate(ids[1], max_new_tokens=4)
    library, answers = Library(f.export_c(tmp_path, also=["avx2"])[0]), np.zeros_like(logits)
    assert library.run(answers, ids) == 0
    assert answers.tobytes() == logits.tobytes()


def test_a_damaged_file_is_refused_and_an_overwritten_one_disturbs_nothing(saved, expected, tmp_path):
    data, path = saved.read_bytes(), tmp_path / "model.ffn"
    path.write_bytes(data)
    loaded, middle = ffncc.load_compiled(path), len(data) // 2
    for damaged in (data[:-1], data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :], data[:60]):
        path.write_bytes(damaged)
        with pytest.raises(ffncc.InputError, match=r"model\.ffn: is damaged"):
            ffncc.load_compiled(path)
    np.testing.assert_allclose(loaded.predict(PAIRS), expected, atol=2e-5)


def test_a_compiled_and_a_loaded_model_can_be_pickled(reranker, saved):
    for f in (reranker, ffncc.load_compiled(saved)):
        assert pickle.loads(pickle.dumps(f)).predict(PAIRS).tobytes() == reranker.predict(PAIRS).tobytes()


@pytest.mark.parametrize(
    "command",
    [
        "compile {model} -o {out}.ffn",
        "export {model} -o {out}.onnx",
        "export {model} --format c -o {out}",
        "run {model} --input {x} -o {out}.npy",
        "bench {model}",
    ],
)
def test_commands_for_a_block_refuse_a_models_file(saved, command, tmp_path, capsys):
    np.save(x := tmp_path / "x.npy", np.ones((1, tiny.D_MODEL), np.float32))
    assert main([word.format(model=saved, out=tmp_path / "out", x=x) for word in command.split()]) != 0
    assert "whole model" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [x]


def test_functions_for_a_block_or_a_plan_refuse_a_models_file(saved):
    for function in (ffncc.load, lambda path: ffncc.accelerate(residual_block(8), plan=path)):
        with pytest.raises(ffncc.InputError, match="holds a whole model"):
            function(saved)


def test_a_c_program_scores_a_pair_by_its_token_types(folder, exported, expected):
    build_example(exported, example="run_model.c")
    [ids], [types] = tiny.reference_tokens(folder, PAIRS[:1])

    def run(arguments):
        return subprocess.run([exported / "run", *arguments], capture_output=True, text=True)

    assert float(run(map("{}:{}".format, ids, types)).stdout) == pytest.approx(expected[0, 0], abs=2e-5)
    assert abs(float(run(map(str, ids)).stdout) - expected[0, 0]) > 1e-3
    assert run(["2", str(VOCABULARY)]).stderr == "a token id is outside the vocabulary\n"


@needs("qemu-aarch64", "aarch64-linux-gnu-gcc")
def test_a_language_model_is_right_on_an_emulated_arm(checkpoint, tmp_path):
    folder, [ids] = checkpoint("qwen3", "language model"), tiny.random_ids([MAX_LENGTH - 1])
    ffncc.compile(ffncc.load_model(folder), target="aarch64").export_c(tmp_path)
    program = build_example(tmp_path, "aarch64-linux-gnu-gcc", "run_model.c")
    lines = subprocess.check_output([*ARM, "-cpu", "cortex-a53", program, *map(str, ids)]).splitlines()
    np.testing.assert_allclose(np.loadtxt(lines), tiny.reference_answers(folder, [ids])[0], atol=1e-4)


def test_a_library_gives_the_bits_of_python_as_its_texts_grow(reranker, exported):
    library, rng = Library(exported / "libffn.so"), np.random.default_rng(0)
    for lengths in ([1], [5, 20], [MAX_LENGTH], rng.integers(1, MAX_LENGTH + 1, 60), [2]):
        ids, answers = tiny.random_ids(lengths), np.zeros((len(lengths), 1), np.float32)
        for types in (None, [rng.integers(2, size=length).tolist() for length in lengths]):
            assert library.run(answers, ids, types) == 0
            assert answers.tobytes() == reranker(ids, types).tobytes()


def test_a_library_refuses_bad_ids_types_and_lengths(exported):
    library, answers = Library(exported / "libffn.so"), np.full((2, 1), 7, np.float32)
    for status, ids, types in [
        (ID, [[2], [2, VOCABULARY]], None),
        (ID, [[-1], [2]], None),
        (TYPE, [[2], [2, 3]], [[0], [0, 2]]),
        (TYPE, [[2], [2, 3]], [[-1], [0, 0]]),
        (LENGTH, [[2], []], None),
        (LENGTH, [[2], [2] * (MAX_LENGTH + 1)], None),
    ]:
        assert library.run(answers, ids, types) == status
    ids, lengths, y = np.int32([2, 3]), np.uintp([2]), answers.ctypes.data
    x, n, run = ids.ctypes.data, lengths.ctypes.data, library.functions.ffn_run
    for arguments in [(None, None, n, 1, 0, y), (x, None, None, 1, 0, y), (x, None, n, 1, 0, x + 4)]:
        assert run(library.model, *arguments) == ARGUMENT
    assert run(library.model, None, None, None, 0, 0, None) == 0
    assert (answers == 7).all()


def test_a_library_leaves_an_embedders_prompt_out_of_its_pool(tmp_path):
    folder = tiny.write_embedder(tmp_path / "embedder", include_prompt=False)
    f, prompt, text = ffncc.compile(ffncc.load_model(folder), target="avx2"), "the sea ", tiny.TEXTS[0]
    ids, answers = f.tokenizer.encode(prompt + text).ids, np.zeros((1, tiny.D_MODEL), np.float32)
    assert Library(f.export_c(tmp_path)[0]).run(answers, [ids], prompt_tokens=3) == 0  # with [CLS]
    np.testing.assert_allclose(answers, tiny.reference_embeddings(folder, [text], prompt=prompt), atol=2e-5)


def test_a_library_with_damaged_weights_fails_its_own_check(reranker, exported, tmp_path):
    weights, path = reranker.kernel.build.weights, tmp_path / "libffn.so"
    piece = weights[len(weights) // 2 :][:8192].tobytes()
    path.write_bytes((exported / "libffn.so").read_bytes().replace(piece, bytes(len(piece))))
    assert Library(path).status == CHECK
