import json
import pickle
import platform
import random
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ffncc
import ffncc_backends
from ffncc.cli import main
from ffncc.ir.reference import evaluate
from ffncc.runtime.container import Writer
from tests.backends.cpu.kernels import D_FF, D_MODEL, RUNNABLE
from tests.blocks import make_graph, make_inputs, two_ports, worst_error

FOREIGN = "aarch64" if platform.machine() == "x86_64" else "generic"
STORED = Path(__file__).parent / "formats"
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 host")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    graph = make_graph("transformer", D_MODEL, D_FF)
    path, f = tmp_path_factory.mktemp("saved") / "block.ffn", ffncc.compile(graph)
    f.save(path)
    return graph, f, path


def rewritten(source, target, change):
    """A copy whose header and data `change` has edited, with a checksum to match."""
    data = source.read_bytes()
    [size] = struct.unpack_from("<I", data, 12)
    header, sections = json.loads(data[48 : 48 + size]), bytearray(data[48 + size :])
    change(header, sections)
    writer = Writer()
    writer.add(bytes(sections))
    target.write_bytes(b"".join(writer.parts(header)))
    return target


@pytest.mark.parametrize("form", ["parallel", "gpt_oss"])
def test_a_loaded_block_gives_the_same_bits_and_report(tmp_path, form):
    graph = make_graph(form, D_MODEL, D_FF)
    f, (x, residual) = ffncc.compile(graph), make_inputs(graph, 50)
    f.save(tmp_path / "block.ffn")
    loaded = ffncc.load_compiled(tmp_path / "block.ffn", threads=1)
    (tmp_path / "block.ffn").write_bytes(b"overwritten in place")
    assert loaded(x, residual).tobytes() == f(x, residual).tobytes()
    assert (loaded.report.error, loaded.report.ir_after) == (f.report.error, f.report.ir_after)


def test_loading_needs_only_numpy(saved, tmp_path):
    graph, f, path = saved
    x, _ = make_inputs(graph, 9)
    np.save(tmp_path / "x.npy", x)
    site = Path(np.__file__).parents[1]
    for package in (*site.glob("numpy*"), Path(ffncc.__file__).parent, Path(ffncc_backends.__path__[0])):
        (tmp_path / package.name).symlink_to(package)
    script = "import sys, numpy, ffncc; f = ffncc.load_compiled(sys.argv[1]); "
    script += "sys.stdout.buffer.write(f(numpy.load('x.npy')))"
    done = subprocess.run([sys.executable, "-S", "-E", "-c", script, path], cwd=tmp_path, capture_output=True)
    assert done.stdout == f(x).tobytes(), done.stderr


def test_the_best_target_that_runs_here_is_chosen(saved, tmp_path):
    graph, f, _ = saved
    ffncc.compile(graph, target=RUNNABLE[-1]).save(tmp_path / "fat.ffn", also=[FOREIGN, RUNNABLE[0]])
    loaded, (x, _) = ffncc.load_compiled(tmp_path / "fat.ffn"), make_inputs(graph, 9)
    assert loaded.report.target == RUNNABLE[0]
    assert loaded(x).tobytes() == f(x).tobytes()


def test_a_cross_build_is_unchecked_and_says_why_it_cannot_run(saved, tmp_path):
    graph, _, _ = saved
    f, (x, _) = ffncc.compile(graph, target=FOREIGN), make_inputs(graph, 2)
    assert f.report.error is None
    assert "unchecked" in str(f.report)
    with pytest.raises(ffncc.UnsupportedError, match=f"built for {FOREIGN}"):
        f(x)
    f.save(tmp_path / "other.ffn")
    with pytest.raises(ffncc.UnsupportedError, match=f"holds code for {FOREIGN}"):
        ffncc.load_compiled(tmp_path / "other.ffn")
    rebuilt = ffncc.compile(ffncc.load(tmp_path / "other.ffn"))
    assert worst_error(rebuilt(x), evaluate(graph, x)) < 1e-6


def test_an_unchecked_build_checks_itself_at_load(saved, tmp_path):
    def forget(header, _):
        for build in header["builds"]:
            build["error"] = None

    def spoil(header, sections):
        offset, _ = header["builds"][0]["weights"]
        sections[offset : offset + 4096] = bytes(4096)

    report = ffncc.load_compiled(rewritten(saved[2], tmp_path / "a.ffn", forget)).report
    assert 0 < report.error < 1e-6
    assert "at load" in report.measured_on
    with pytest.raises(ffncc.AccuracyError, match="is off by"):
        ffncc.load_compiled(rewritten(saved[2], tmp_path / "b.ffn", spoil))


@on_x86
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
def test_a_cpu_without_avx512_takes_the_avx2_build_or_gives_an_error(saved, tmp_path):
    graph, _, _ = saved
    f = ffncc.compile(graph, target="avx512")
    f.save(tmp_path / "new.ffn")
    f.save(tmp_path / "both.ffn", also=["avx2"])
    script = """
import ffncc
print(ffncc.load_compiled("both.ffn").report.target)
try:
    ffncc.load_compiled("new.ffn")
except ffncc.UnsupportedError as error:
    print(error)
"""
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.stdout.startswith("avx2\nnew.ffn: holds code for avx512"), done.stderr


def test_the_graph_is_read_without_running_the_code(saved, tmp_path):
    def trap(header, sections):
        offset, size = header["builds"][0]["code"]
        sections[offset : offset + size] = b"\xcc" * size

    graph, path = saved[0], rewritten(saved[2], tmp_path / "trap.ffn", trap)
    for found, weight in zip(ffncc.load(path).weights, graph.weights, strict=True):
        np.testing.assert_array_equal(found.values, weight.values)


def test_a_narrow_plan_is_rebuilt_from_its_file_without_its_sample(tmp_path):
    graph = make_graph("layer_scale", D_MODEL, D_FF)
    sample, _ = make_inputs(graph, 256)
    f = ffncc.compile(graph, tolerance=0.05, sample=sample)
    f.save(tmp_path / "narrow.ffn")
    assert not any(token.tobytes() in (tmp_path / "narrow.ffn").read_bytes() for token in sample)
    rebuilt = ffncc.compile(ffncc.load(tmp_path / "narrow.ffn"), tolerance=0.05)
    assert rebuilt.report.precisions == f.report.precisions or set(f.report.precisions.values()) == {
        "float32"
    }
    assert worst_error(rebuilt(sample), evaluate(graph, sample)) < 0.05


@pytest.mark.parametrize("path", sorted(STORED.glob("version?.ffn")), ids=lambda path: path.name)
def test_every_released_format_still_runs_and_rebuilds(path):
    for f in (ffncc.load_compiled(path), ffncc.compile(ffncc.load(path))):
        assert f([2, 1, 3]).tolist() == [13, 18, 17]


@on_x86
def test_a_version_1_block_with_grouped_integers_keeps_its_bits_and_its_meaning():
    """The file is make_graph("parallel", 70, 72) in int8/64, and the array is what release 0.1.0 gave."""
    path, stored = STORED / "version1_int8.ffn", np.load(STORED / "version1_int8.npy")
    original = make_graph("parallel", 70, 72)
    inputs, graph = make_inputs(original, 3), ffncc.load(path)
    assert ffncc.load_compiled(path)(*inputs).tobytes() == stored.tobytes()
    assert (
        worst_error(stored, evaluate(graph, *inputs))
        < 1e-5
        < worst_error(stored, evaluate(original, *inputs))
    )
    assert worst_error(ffncc.compile(graph)(*inputs), stored) < 1e-5


def test_a_block_with_several_ports_and_a_guard_is_saved_whole(tmp_path):
    graph, (x, skip) = two_ports(), np.random.default_rng(0).standard_normal((2, 200, 64), np.float32)
    f = ffncc.compile(graph, tolerance=0.05, sample=(x, skip))
    f.save(tmp_path / "block.ffn")
    loaded, x[7] = ffncc.load_compiled(tmp_path / "block.ffn"), 1e25
    assert [y.tobytes() for y in loaded(x, skip=skip)] == [y.tobytes() for y in f(x, skip=skip)]
    assert loaded.redone == f.redone >= 1
    assert str(ffncc.load(tmp_path / "block.ffn").guard.exact.ports) == "x: 64, skip: 64 -> 64, 128"


def test_the_command_saves_and_runs_a_block(tmp_path, capsys):
    spec = Path(__file__).parents[2] / "examples/worked_example.yaml"
    assert main(["compile", str(spec), "-o", str(tmp_path / "w.ffn"), "--also", FOREIGN]) == 0
    assert main(["run", str(tmp_path / "w.ffn"), "--input", "2,1,3"]) == 0
    assert capsys.readouterr().out.endswith("[13, 18, 17]\n")


def test_other_backends_refuse_to_save_and_leave_the_file_alone(saved, tmp_path):
    (tmp_path / "block.ffn").write_text("earlier")
    with pytest.raises(ffncc.UnsupportedError, match="tvm backend"):
        ffncc.compile(saved[0], backend="numpy").save(tmp_path / "block.ffn")
    assert (tmp_path / "block.ffn").read_text() == "earlier"


def test_any_damage_is_a_clear_error(saved, tmp_path):
    data, rng, path = saved[2].read_bytes(), random.Random(0), tmp_path / "bad.ffn"
    places = [*range(48), *rng.sample(range(len(data)), 40)]
    flipped = [data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :] for at in places]
    for damaged in [*flipped, *(data[:at] for at in places[::4]), data + b"\0", data.replace(b"\r\n", b"\n")]:
        path.write_bytes(damaged)
        for read in (ffncc.load_compiled, ffncc.load):
            with pytest.raises(ffncc.InputError, match=r"bad\.ffn: "):
                read(path)


def test_a_header_of_nonsense_gives_a_graph_or_an_error(tmp_path):
    ffncc.compile(make_graph("gpt_oss"), target=RUNNABLE[0]).save(tmp_path / "good.ffn")
    rng, junk = (
        random.Random(0),
        [None, -1, 0, 1, 3, 2**40, 10**30, 0.5, "x", "object", [], {}, [2**31] * 3, {"node": 0}],
    )

    def slots(value):
        keys = range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
        return [slot for key in keys for slot in [(value, key), *slots(value[key])]]

    def mutate(header, _):
        owner, key = rng.choice(
            slots([header["graph"], header["builds"][0]["places"], header["weight_names"]])
        )
        owner[key] = rng.choice(junk)

    refused = 0
    for _ in range(600):
        try:
            graph = ffncc.load(rewritten(tmp_path / "good.ffn", tmp_path / "bad.ffn", mutate))
            assert evaluate(graph, np.ones((2, graph.d_model))).shape == (2, graph.d_out)
        except ffncc.Error:
            refused += 1
    assert 300 < refused < 600


def test_a_block_whose_maths_cancels_loads_whenever_it_compiles(tmp_path):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        weights = {"w1": rng.standard_normal((256, 1)), "w2": rng.standard_normal((1, 256))}
        f = ffncc.compile(ffncc.load({"activation": "gelu", "weights": weights}))
        f.save(tmp_path / "block.ffn")
        assert ffncc.load_compiled(tmp_path / "block.ffn")([0.5]) == f([0.5])


def test_pickling_points_at_save(saved):
    with pytest.raises(ffncc.UnsupportedError, match="save"):
        pickle.dumps(saved[1])
