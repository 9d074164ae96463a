import json
import shutil
from pathlib import Path

import ffncc
from ffncc.cli import main
from tests.blocks import make_graph

EXAMPLES = Path(__file__).parents[2] / "examples"


def rows(capsys, *arguments):
    assert main(["list", *map(str, arguments)]) == 0
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[1:]]


def test_like_layers_share_a_row(capsys, tiny):
    assert rows(capsys, tiny("t5:gated")[1]) == [
        "encoder 0-1 24 -> 40 gated gelu_tanh pre RMSNorm, residual 2,904",
        "decoder 0-2 24 -> 40 gated gelu_tanh pre RMSNorm, residual 2,904",
    ]


def test_dense_and_routed_layers_are_told_apart(capsys, tiny):
    assert rows(capsys, tiny("deepseek_v3")[1]) == [
        "decoder 0 24 -> 40 gated silu pre RMSNorm, residual 2,904",
        "decoder 1 24 -> 40, 3 of 12 experts gated silu pre RMSNorm, residual 43,524",
    ]


def test_each_form_has_its_name(capsys, tiny):
    assert "sandwich RMSNorm, residual" in rows(capsys, tiny("gemma2")[1])[0]
    assert "pre LayerNorm, parallel residual" in rows(capsys, tiny("phi")[1])[0]
    assert "pre LayerNorm, layer scale, residual" in rows(capsys, tiny("dinov2")[1])[0]


def test_a_spec_is_listed_without_making_its_weights(capsys):
    assert rows(capsys, EXAMPLES / "gpt3.yaml") == [
        "- - 12288 -> 49152 gelu_tanh pre LayerNorm, residual 1,208,045,568"
    ]


def test_an_onnx_file_is_listed(capsys, tmp_path):
    ffncc.export_onnx(make_graph("bert"), tmp_path / "block.onnx")
    assert rows(capsys, tmp_path / "block.onnx") == ["- 0 24 -> 40 gelu post LayerNorm, residual 2,032"]


def test_a_saved_block_is_listed(capsys, tmp_path):
    ffncc.compile(make_graph("llama")).save(tmp_path / "block.ffn")
    assert rows(capsys, tmp_path / "block.ffn") == ["- - 24 -> 40 gated silu pre RMSNorm, residual 2,904"]


def test_json_has_a_record_for_each_block(capsys, tiny):
    assert main(["list", str(tiny("bart")[1]), "--stack", "decoder", "--json"]) == 0
    sizes = {"d_model": 24, "d_ff": 40, "experts": None, "top_k": None, "parameters": 2032}
    form = {"stack": "decoder", "form": "post LayerNorm, residual", "activation": "silu", "gated": False}
    assert json.loads(capsys.readouterr().out)["blocks"] == [form | sizes | {"layer": n} for n in range(3)]


def test_an_unsupported_tower_is_named_and_the_other_is_listed(capsys, tiny, tmp_path):
    folder = shutil.copytree(tiny("mistral3")[1], tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vision_config": {"model_type": "pixtral"}}))
    assert main(["list", str(folder)]) == 0
    printed = capsys.readouterr()
    assert "text" in printed.out
    assert "'pixtral' is not supported" in printed.err
    assert main(["list", str(folder), "--stack", "vision"]) == 2
