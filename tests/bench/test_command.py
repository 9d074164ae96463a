"""Real races, on blocks so small that their times mean nothing."""

import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

import ffncc
from ffncc.bench import studies
from ffncc.bench.blocks import Method, race
from ffncc.bench.contenders import PEERS, lineup
from ffncc.bench.race import Contender
from ffncc.bench.stack import Stack
from ffncc.bench.suite import SUITE, shape_block
from ffncc.cli import main
from ffncc.compiler.roofline import Roofline
from tests.blocks import make_graph


def bench(capsys, *arguments):
    assert main(["bench", *map(str, arguments), "--json"]) == 0, capsys.readouterr().err
    return json.loads(capsys.readouterr().out)


def test_a_source_is_raced_checked_charted_and_saved(capsys, tmp_path):
    chart, saved = tmp_path / "roofline.svg", tmp_path / "results.json"
    options = "--tokens", "1,70", "--peers", "ORT", "--rounds", 2, "--chart", chart, "-o", saved
    data = bench(capsys, "examples/swiglu.yaml", "--stack-mb", 25, *options)
    assert [cell["tokens"] for cell in data["cells"]] == [1, 70]
    for cell in data["cells"]:
        ours, ort = cell["entries"]["ffncc"], cell["entries"]["ort"]
        assert ours["layers"] == ort["layers"] == 3  # of 10.6 MB
        assert 0 < ours["error"] < 1e-5 and 0 < ort["error"] < 1e-5
        assert cell["ratio"] == ort["median_seconds"] / ours["median_seconds"]
        assert cell["roof"]["flops"] == cell["tokens"] * 2 * 3 * 576 * 1536
    assert json.loads(saved.read_text()) == data
    assert len(ElementTree.parse(chart).findall("{*}circle")) == 4 + 3  # and the legend's


class Wrong(Stack):
    version, layers = "1", (lambda x: x,)


class Picky(Wrong):
    def specialize(self, inputs):
        if len(inputs[0]) == 1:
            raise ValueError("needs a batch")


def test_missing_failing_and_wrong_peers_are_all_reported():
    peers = [
        Contender("absent", "no_such_runtime:Stack"),
        Contender("picky", f"{__name__}:Picky"),
        PEERS["openvino-w16"],  # It has no part where weights are float32.
    ]
    contenders = [*lineup({"backend": "numpy"}, []), *peers]
    one, two = race([shape_block("relu:8x16")], [1, 2], contenders, Method(1, 0, 1, 0)).cells
    assert one.failures == {
        "absent": "no_such_runtime is not installed; install ffncc with its extra `bench`",
        "picky": "ValueError: needs a batch",
    }
    assert one.ratio() is None
    assert two.entries.keys() == {"ffncc", "picky"}
    assert two.entries["picky"].verdict.error > 0.1 and two.entries["picky"].verdict.ok is False


def test_a_loose_tolerance_races_beside_our_own_float32(capsys):
    options = "--tolerance", 0.05, "--tokens", 16, "--rounds", 1, "--stack-mb", 1, "--peers", "none"
    [cell] = bench(capsys, "--shapes", "relu:256x512", *options)["cells"]
    assert cell["entries"]["ffncc-float32"]["error"] < 1e-5
    assert 1e-5 < cell["entries"]["ffncc"]["error"] < 0.05 and cell["entries"]["ffncc"]["layers"] > 1
    assert 0 < cell["entries"]["ffncc"]["predicted"] < 1


class Gauged(Wrong):
    """Its peak's digits are the turns that it had had at each reading."""

    turns, digits = 0, ""

    def run(self):
        self.turns += 1

    def roof(self, tokens, seconds):
        self.digits += str(self.turns)
        return Roofline(1, 1, 1, int(self.digits), 1)


def test_the_limits_are_read_after_every_round():
    subject = Contender("ffncc", f"{__name__}:Gauged", "subject")
    [cell] = race([shape_block("relu:8x16")], [1], [subject], Method(1, 0, 3, 0)).cells
    assert cell.roof.fma_flops == 123


def test_a_baseline_runs_the_compiler_and_the_backends_of_its_own_checkout(capsys, tmp_path):
    for part in ("ffncc", "backends"):
        shutil.copytree(Path(ffncc.__file__).parents[1] / part, tmp_path / part)
    shutil.rmtree(tmp_path / "ffncc/bench")  # It may have changed in any way, so it must go unused.
    with (tmp_path / "backends/ffncc_backends/numpy.py").open("a") as backend:
        backend.write("\nimport pathlib\npathlib.Path(__file__).with_name('imported').touch()\n")
    with (tmp_path / "ffncc/__init__.py").open("a") as package:
        package.write("\n__version__ = '9.9'\n")
    options = "--backend", "numpy", "--tokens", 2, "--rounds", 1, "--peers", "none", "--baseline", tmp_path
    data = bench(capsys, "--shapes", "relu:8x16,swiglu:8x16", *options)
    assert data["versions"] == {"ffncc": ffncc.__version__, "baseline": f"9.9 in {tmp_path}"}
    assert (tmp_path / "backends/ffncc_backends/imported").exists()
    assert [cell["entries"]["baseline"]["ok"] for cell in data["cells"]] == [True, True]
    assert data["ratios"]["baseline"]["cells"] == 2


def test_the_compile_study_times_both_caches_and_both_layers(capsys):
    assert (
        main(["bench", "--study", "compile", "--backend", "numpy", "--shapes", "relu:8x16", "--markdown"])
        == 0
    )
    rows = re.findall(r"\| relu:8x16 \| (\w+)(?: \| [\d.]+ [mu]?s){2} \|", capsys.readouterr().out)
    assert rows == ["empty", "warm"]


def test_the_memory_study_counts_the_weights_in_its_peak(capsys):
    steps = bench(capsys, "examples/swiglu.yaml", "--study", "memory")["steps"]
    assert [step["step"] for step in steps] == ["load", "compile", "run", "export"]
    assert steps[-1]["peak_bytes"] >= steps[0]["peak_bytes"] > 4 * 3 * 576 * 1536


@pytest.mark.parametrize(
    ("study", "cells", "others"),
    [
        ("threads", [(name, 1024) for name in SUITE], [("ffncc-1-thread", 1)]),
        ("overhead", [("relu:8x16", 1)], [("ort", None)]),
        (
            "experts",
            [("64-experts", tokens) for tokens in (1, 128, 1024)],
            [("transformers", None), ("transformers-grouped", None), ("ffncc-dense", None)],
        ),
    ],
)
def test_each_racing_study_asks_for_its_own_blocks_and_contenders(monkeypatch, study, cells, others):
    def record(blocks, tokens, contenders, method):
        assert [(block.name, count) for block in blocks for count in tokens] == cells
        assert [(contender.name, contender.threads) for contender in contenders] == [("ffncc", None), *others]
        raise ffncc.Error("asked")

    monkeypatch.setattr(studies, "race", record)
    with pytest.raises(ffncc.Error, match="asked"):
        studies.STUDIES[study](studies.StudyRequest([], [], {}, Method(2, 0, 1)))


def test_a_mixtures_dense_equal_does_its_experts_arithmetic():
    mixture = make_graph("mixtral")
    router_flops = 2 * 24 * 8
    assert studies._dense_equal(mixture).flops_per_token == mixture.flops_per_token - router_flops


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "nothing to race"),
        ("--shapes berd", "transformer, minilm, bert"),
        ("--shapes gleu:8x16", "gelu"),
        ("--suite --tokens 0", "from 1 to"),
        ("--suite --tokens 1.5", "from 1 to"),
        ("--suite --tokens 99999999999", "from 1 to"),
        ("--suite --peers tensorrt", "ort, openvino"),
        ("--suite examples/swiglu.yaml", "does not go with"),
        ("--suite --layer 3", "SOURCE"),
        ("--suite --target cuda", "CPU runtimes"),
        ("--suite --tolerance 2", "between 0 and 1"),
        ("--suite --chart no/such/folder.svg", "cannot write"),
        ("--suite --baseline examples", "root of a checkout"),
        ("--study memory --baseline .", "does not go with"),
        ("--study speed", "threads, overhead"),
        ("--study experts --shapes relu:8x16", "has no experts"),
        ("--shapes relu:8x16 --peers none --backend tmv", "numpy, onnx, tvm"),
        ("missing.yaml", "missing.yaml"),
    ],
)
def test_bad_input_gets_one_clear_error(capsys, arguments, message):
    assert main(["bench", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
