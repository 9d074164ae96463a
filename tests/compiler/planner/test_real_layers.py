import json
import runpy

import pytest


@pytest.mark.hub
def test_plans_for_gpt2s_outlier_layer_hold_on_unrelated_texts_where_onnx_runtimes_int8_does_not(
    tmp_path, capsys
):
    main = runpy.run_path("examples/accuracy_table.py")["main"]
    chosen = ["--models", "GPT-2", "--layers", "2", "--tolerances", "0.02"]
    assert main([*chosen, "--json", str(tmp_path / "layers.json")]) == 0
    results = json.loads((tmp_path / "layers.json").read_text())
    assert [result["tolerance"] for result in results] == [0.02]
    for result in results:
        assert max(result["worst"], result["worst_distorted"]) <= result["tolerance"]
        assert result["redone"] < 0.05 and result["onnxruntime_int8_worst"] > 5e-2
    assert capsys.readouterr().out.count("| GPT-2 |") == 1
