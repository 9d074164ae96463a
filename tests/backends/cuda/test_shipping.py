"""A block for a GPU as an .ffn file, and as an emitted folder."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import ffncc
from ffncc import emit
from ffncc.cli import main
from ffncc.runtime.container import reading
from ffncc_backends.tvm.cuda import driver, nvrtc, tiles
from ffncc_backends.tvm.cuda.schedules import CUBLAS
from tests.backends.cuda import stand_ins
from tests.backends.cuda.graphs import error_of, force
from tests.backends.cuda.test_graphs import errors_of, repeats_and_an_unread_input
from tests.blocks import Parts, make_graph

SPEC = {"d_model": 8, "d_ff": 16, "activation": "swiglu", "weights": "random", "dtype": "bfloat16"}


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    path = tmp_path_factory.mktemp("spec") / "block.json"
    path.write_text(json.dumps(SPEC))
    return str(path)


@pytest.fixture
def few_tiles(monkeypatch):
    """A saved block has a build of each."""
    for name in ("EXACT_TILES", "ROUNDED_TILES"):
        monkeypatch.setattr(tiles, name, getattr(tiles, name)[:1])


def without_a_compiler(monkeypatch):
    monkeypatch.setitem(sys.modules, "ffncc_backends.tvm.cuda.codegen", None)
    monkeypatch.delattr("ffncc_backends.tvm.cuda.backend.sources_for")


def test_a_file_is_built_with_no_gpu_and_then_runs_on_one_of_any_architecture(
    emulator, few_tiles, spec, tmp_path, monkeypatch, capsys
):
    emulator.controls.set_start_status(100)
    try:
        assert (
            main(["compile", spec, "--target", "cuda", "--arch", "sm_120", "-o", str(tmp_path / "b.ffn")])
            == 0
        )
        assert "unchecked" in capsys.readouterr().out
        with pytest.raises(ffncc.UnsupportedError, match="finds no GPU"):
            ffncc.load_compiled(tmp_path / "b.ffn")
    finally:
        emulator.controls.set_start_status(0)
    with reading(tmp_path / "b.ffn") as file:
        cubins = [file.section(where).tobytes() for where in file.header["builds"][0]["cubins"].values()]
    assert len(cubins) == 12 and all(each.startswith(b"\x7fELF") and b"sm_120" in each for each in cubins)

    stand_ins.connect(monkeypatch, emulator)
    stand_ins.install(monkeypatch, emulator.gpu())
    without_a_compiler(monkeypatch)
    f = ffncc.load_compiled(tmp_path / "b.ffn")
    assert error_of(f, ffncc.load(SPEC), 5) < 1e-5 and f.report.error < 1e-5
    assert [note.split(",")[0] for note in f.report.notes] == ["bfloat16 tensors take one product"]
    assert f.kernel.adopted == {"bfloat16"} and f.report.schedule["device"].startswith("Emulator")


def test_a_file_keeps_its_builds_and_for_the_same_device_its_tuning(
    emulator, installed, few_tiles, tmp_path, monkeypatch
):
    graph = repeats_and_an_unread_input(Parts())
    f = ffncc.compile(graph, target="cuda")
    force(f.kernel, 8, tile=0)
    f.save(tmp_path / "b.ffn")
    without_a_compiler(monkeypatch)
    monkeypatch.setattr(nvrtc, "cubin_for", lambda source, arch: pytest.fail("it builds"))
    loaded = ffncc.load_compiled(tmp_path / "b.ffn")
    assert loaded.kernel.schedule(8) == f.kernel.schedule(8) and max(errors_of(loaded, graph)) < 1e-5
    monkeypatch.setattr(driver, "current_gpu", lambda: emulator.gpu(processors=5))
    assert CUBLAS in ffncc.load_compiled(tmp_path / "b.ffn").kernel.schedule(8).values()
    for found, weight in zip(ffncc.load(tmp_path / "b.ffn").weights, graph.weights, strict=True):
        assert found.name == weight.name and np.array_equal(found.values, weight.values)


def test_a_file_whose_kernel_is_wrong_is_refused_at_load(installed, few_tiles, tmp_path, monkeypatch):
    build = nvrtc.cubin_for
    monkeypatch.setattr(
        nvrtc, "cubin_for", lambda source, arch: build(source.replace("max.NaN", "min.NaN"), arch)
    )
    ffncc.compile(make_graph("bare"), target="cuda", arch="sm_80").save(tmp_path / "b.ffn")
    with pytest.raises(ffncc.AccuracyError, match=r"b\.ffn: is off by .* on this GPU"):
        ffncc.load_compiled(tmp_path / "b.ffn")


def test_a_block_for_another_gpu_says_what_it_cannot_do(installed, tmp_path):
    f = ffncc.compile(make_graph("linear"), target="cuda", arch="SM_80")
    for action, message in [
        (lambda: f(np.ones(24)), "no sm_80 GPU"),
        (lambda: f.save(tmp_path / "b.ffn", also=["avx2"]), "also: adds CPU targets"),
        (lambda: f.export_c(tmp_path), "only one for a CPU as a C library"),
        (
            lambda: ffncc.compile(make_graph("linear"), target="cuda", arch="sm_80", tune=1),
            "tune on one with",
        ),
    ]:
        with pytest.raises(ffncc.Error, match=message):
            action()
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def original(tmp_path_factory, spec):
    folder = tmp_path_factory.mktemp("emitted") / "new" / "block"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, nvrtc.__name__, None)  # It needs none of NVIDIA's packages.
        assert main(["compile", spec, "--target", "cuda", "--arch", "sm_90", "--emit", str(folder)]) == 0
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "block"))


def test_an_emitted_block_builds_and_runs_from_its_own_files(installed, folder, monkeypatch):
    without_a_compiler(monkeypatch)
    for f in (emit.load(folder), ffncc.load_compiled(folder / emit.BLOCK)):
        assert error_of(f, ffncc.load(SPEC), 5) < 1e-5
        assert f.report.error < 1e-5 and f.report.schedule["device"].startswith("Emulator")


def test_an_edited_kernel_is_built_and_if_wrong_is_caught(installed, folder):
    for file in folder.glob("ffncc_1_*.cu"):
        file.write_text(file.read_text().replace("max.NaN", "min.NaN"))
    with pytest.raises(ffncc.AccuracyError, match="past the tolerance"):
        emit.load(folder)


def test_a_damaged_block_is_named(installed, folder):
    (folder / emit.BLOCK).write_bytes((folder / emit.BLOCK).read_bytes()[:100])
    with pytest.raises(ffncc.InputError, match=r"block\.ffn: is damaged"):
        emit.load(folder)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--arch", "sm_75"], "sm_80 or later"),
        (["--arch", "hopper"], "such as sm_90"),
        (["--tune", "5"], "tune on the GPU's machine"),
    ],
)
def test_a_bad_request_writes_nothing(spec, tmp_path, capsys, arguments, message):
    assert main(["compile", spec, "--target", "cuda", "--emit", str(tmp_path / "out"), *arguments]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_file_in_place_of_the_folder_is_an_error(spec, capsys):
    assert main(["compile", spec, "--target", "cuda", "--emit", spec]) == 2
    assert "cannot make this folder" in capsys.readouterr().err
