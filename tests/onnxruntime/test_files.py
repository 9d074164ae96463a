"""What `ffncc accelerate` writes, used as it would be where there is no ffncc."""

import dataclasses
import json
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import tokenizers

from ffncc.cli import main
from ffncc.compiler.bundle import bundle
from ffncc.onnxruntime import library
from ffncc.runtime.targets import TARGETS
from tests.onnxruntime.models import WIDTH, WORDS, assert_same, encoder, opened, plain, text

FILES = ["libffncc_ops.so", "model.onnx", "model.onnx.data"]
LEAST = "generic" if platform.machine() == "x86_64" else "aarch64"


def accelerate(model, folder, *options):
    return main(["accelerate", str(model), "-o", str(folder), *map(str, options)])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    onnx.save(encoder(), path := tmp_path_factory.mktemp("source") / "model.onnx")
    return path


@pytest.fixture(scope="module")
def fast(source):
    folder = source.parent / "fast"
    assert accelerate(source, folder, "--also", LEAST) == 0
    return folder


@pytest.fixture
def copy(fast, tmp_path):
    return shutil.copytree(fast, tmp_path / "copy")


def test_the_folder_has_packed_weights_on_pages_and_none_of_the_originals(source, fast):
    assert sorted(path.name for path in fast.iterdir()) == FILES
    assert_same(opened(fast), plain(source), text(3, 20))
    stored = onnx.load(fast / "model.onnx", load_external_data=False).graph.initializer
    assert not any(tensor.dims[:] in ([WIDTH, WIDTH], [WIDTH, 64]) for tensor in stored)
    offsets = [
        int(entry.value) for tensor in stored for entry in tensor.external_data if entry.key == "offset"
    ]
    assert len(offsets) > 3 and not any(offset % 4096 for offset in offsets)


PROGRAM = r"""
#include <stdint.h>
#include <stdio.h>
struct { void **(*table)(uint32_t); } *OrtGetApiBase(void);
#define CALL(place, ...) \
  if ((status = ((void *(*)())table[place])(__VA_ARGS__))) \
    return fputs(((char *(*)())table[2])(status), stderr), 1
int main(void) {
  void **table = OrtGetApiBase()->table(17), *env, *options, *session, *memory, *inputs[2], *output = NULL;
  int64_t ids[] = {5, 6, 7}, mask[] = {1, 1, 0}, shape[] = {1, 3};
  const char *names[] = {"input_ids", "attention_mask", OUTPUT};
  void *status;
  float *y;
  CALL(3, 4, "test", &env);
  CALL(10, &options);
  CALL(228, options, "./libffncc_ops.so");
  CALL(7, env, "model.onnx", options, &session);
  CALL(69, 0, 0, &memory);
  CALL(49, memory, ids, sizeof ids, shape, (size_t)2, 7, inputs);
  CALL(49, memory, mask, sizeof mask, shape, (size_t)2, 7, inputs + 1);
  CALL(9, session, NULL, names, inputs, (size_t)2, names + 2, (size_t)1, &output);
  CALL(51, output, &y);
  return fwrite(y, sizeof *y, 3 * WIDTH, stdout) != 3 * WIDTH;
}
"""


@pytest.fixture(scope="module")
def program(source):
    folder, [runtime] = source.parent, Path(ort.__file__).parent.glob("capi/libonnxruntime.so.*")
    (folder / "libonnxruntime.so.1").symlink_to(runtime)
    (folder / "main.c").write_text(PROGRAM)
    names = [f'-DOUTPUT="{plain(source).get_outputs()[0].name}"', f"-DWIDTH={WIDTH}"]
    subprocess.run(
        ["cc", "-std=gnu17", *names, "main.c", runtime, "-Wl,-rpath,$ORIGIN"], cwd=folder, check=True
    )
    return folder / "a.out"


def test_a_c_program_runs_it(source, fast, program):
    original, printed = plain(source), subprocess.check_output([program], cwd=fast)
    [expected] = original.run(
        None, {"input_ids": np.array([[5, 6, 7]]), "attention_mask": np.array([[1, 1, 0]])}
    )
    np.testing.assert_allclose(np.frombuffer(printed, np.float32), expected.ravel(), atol=1e-5)


def test_the_libraries_of_two_models_share_a_session_and_neither_runs_the_others(source, copy, tmp_path):
    onnx.save(encoder(seed=1), other := tmp_path / "other.onnx")
    second = tmp_path / "second"
    assert accelerate(other, second) == 0
    assert_same(opened(copy, second), plain(source), text(2, 9))
    assert_same(opened(second, copy), plain(other), text(2, 9))
    shutil.copy(second / "libffncc_ops.so", third := shutil.copytree(copy, tmp_path / "third"))
    with pytest.raises(Exception, match=r"ai\.ffncc\..* is not a registered"):
        opened(third)


def first(model, operator):
    return next(node for node in model.graph.node if node.op_type == operator)


def weights(model):
    return next(
        tensor for tensor in model.graph.initializer if tensor.name == first(model, "Partition").input[0]
    )


def shorten(model):
    weights(model).raw_data, weights(model).dims[0] = (
        weights(model).raw_data[:-64],
        weights(model).dims[0] - 64,
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shorten, "another size"),
        (lambda model: setattr(weights(model), "raw_data", b"\1" + weights(model).raw_data[1:]), "checksum"),
        (lambda model: setattr(first(model, "Partition").attribute[0], "i", -1), "no such partition"),
        (lambda model: setattr(first(model, "Partition").attribute[0], "i", 1), "other ports"),
        (lambda model: first(model, "Attention").attribute[0].ints.__setitem__(0, 7), "malformed"),
        (
            lambda model: first(model, "Attention").input.extend([*first(model, "Attention").input]),
            "malformed",
        ),
        (
            lambda model: first(model, "Partition").input.__setitem__(2, first(model, "Cast").output[0]),
            "rows of",
        ),
    ],
)
def test_the_library_refuses_a_model_that_was_changed(copy, damage, message):
    model = onnx.load(copy / "model.onnx")
    damage(model)
    onnx.save(model, copy / "model.onnx")
    with pytest.raises(Exception, match=f"ffncc: .*{message}"):
        opened(copy).run(None, text(2, 9))


@pytest.mark.skipif(
    not shutil.which("qemu-x86_64") or not TARGETS["avx2"].runs_here, reason="needs QEMU on x86"
)
def test_an_old_cpu_gets_code_that_it_runs_or_an_error(source, fast, program, tmp_path):
    emulated = ["qemu-x86_64", "-cpu", "Nehalem", program]
    old, new = (subprocess.check_output(command, cwd=fast) for command in (emulated, [program]))
    np.testing.assert_allclose(np.frombuffer(old, np.float32), np.frombuffer(new, np.float32), atol=1e-5)
    assert accelerate(source, tmp_path) == 0
    assert b"runs none of" in subprocess.run(emulated, cwd=tmp_path, capture_output=True).stderr


@pytest.mark.parametrize("off_by", [0, 1])
def test_code_that_could_not_be_run_checks_itself(source, tmp_path, monkeypatch, capsys, off_by):
    def unrun(*arguments):
        made = bundle(*arguments)
        probes = dataclasses.replace(made.probes, exact=made.probes.exact + off_by)
        return dataclasses.replace(made, errors=[None] * len(made.errors), probes=probes)

    monkeypatch.setattr(library, "bundle", unrun)
    assert bool(accelerate(source, tmp_path, "--also", LEAST)) == bool(off_by) != any(tmp_path.iterdir())
    assert ("wrong answers on its stored probes" in capsys.readouterr().err) == bool(off_by)


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_the_operators_compile_for_each_architecture(machine, tmp_path):
    if machine != platform.machine() and not shutil.which(f"{machine}-linux-gnu-gcc"):
        pytest.skip("needs a cross compiler")
    assert b"RegisterCustomOps" in library._operators(machine, tmp_path)


def test_text_is_a_sample_with_the_tokenizer_beside_the_model(source, tmp_path, capsys):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(WORDS)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    lines = np.random.default_rng(0).integers(WORDS, size=(10, 30))
    (lined := tmp_path / "text.txt").write_text("\n".join(" ".join(f"w{n}" for n in line) for line in lines))
    model, options = (
        shutil.copy(source, tmp_path),
        ["--text", lined, "--tolerance=0.1", "--tokens=128", "--json"],
    )
    assert accelerate(model, tmp_path / "fast", *options) == 2 and "--tokenizer" in capsys.readouterr().err
    words.save(str(tmp_path / "tokenizer.json"))
    assert accelerate(model, tmp_path / "fast", *options) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["tokens"] == 300 and 1e-4 < report["error"] < 0.05
    assert_same(opened(tmp_path / "fast"), plain(source), text(4, 50), tolerance=0.1)
    damaged = onnx.load(path := tmp_path / "fast/model.onnx")
    for tensor in damaged.graph.initializer:
        if tensor.name in [node.input[1] for node in damaged.graph.node if node.op_type == "Partition"]:
            tensor.raw_data = bytes(len(tensor.raw_data))
        if tensor.dims[:1] == [WORDS]:  # The guard has a token of NaN redone, which reads those weights.
            tensor.raw_data = b"\xff" * 4 + tensor.raw_data[4:]
    onnx.save(damaged, path)
    session, ones = opened(path.parent), np.ones((1, 3), np.int64)
    assert np.isfinite(session.run(None, {"input_ids": ones, "attention_mask": ones})[0]).all()
    with pytest.raises(Exception, match="checksum"):
        session.run(None, {"input_ids": 0 * ones, "attention_mask": ones})


def test_no_input_and_no_strangers_file_is_replaced(source, copy, tmp_path, capsys):
    before = source.read_bytes()
    assert accelerate(source, source.parent) == 2 and "replace the input" in capsys.readouterr().err
    assert source.read_bytes() == before and not (source.parent / FILES[0]).exists()
    assert accelerate(source, source) == 2 and "is a file" in capsys.readouterr().err
    (tmp_path / "model.onnx.data").write_text("mine")
    assert accelerate(source, tmp_path) == 2 and "did not write" in capsys.readouterr().err
    assert accelerate(copy / "model.onnx", tmp_path / "again") == 2 and "already" in capsys.readouterr().err
    np.savez(feeds := tmp_path / "feeds.npz", **text(2, 9))
    running = opened(copy)
    real = text(2, 9)["attention_mask"].sum()
    assert accelerate(source, copy, "--sample", feeds) == 0 and f"{real} tokens" in capsys.readouterr().out
    assert_same(running, plain(source), text(2, 9))


def test_a_quality_needs_a_tokenizer_and_a_known_output_and_no_sample(source, tmp_path, capsys):
    model = onnx.load(source)
    onnx.save(model, path := tmp_path / "model.onnx")
    assert (
        accelerate(path, tmp_path / "fast", "--quality=fast") == 2
        and "--tokenizer" in capsys.readouterr().err
    )
    letters = tokenizers.models.BPE({chr(ord("a") + n % 26) * (1 + n // 26): n for n in range(WORDS)}, [])
    tokenizers.Tokenizer(letters).save(str(tmp_path / "tokenizer.json"))
    assert (
        accelerate(path, tmp_path / "fast", "--quality=fast") == 2
        and "kind of answer" in capsys.readouterr().err
    )
    model.graph.node.append(
        onnx.helper.make_node("Identity", [model.graph.output[0].name], ["last_hidden_state"])
    )
    model.graph.output[0].name = "last_hidden_state"
    onnx.save(model, path)
    assert accelerate(path, tmp_path / "fast", "--quality=fast", "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert report["promise"]["limit"]["name"] == "min_cosine" and report["promise"]["held_out"] >= 300
    ours, theirs = (
        each.run(None, text(1, 50))[0].mean(1)[0] for each in (opened(tmp_path / "fast"), plain(path))
    )
    assert ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs) > 0.99
