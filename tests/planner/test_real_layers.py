import json
import runpy

import pytest


@pytest.mark.hub
def test_plans_for_gpt2s_outlier_layer_hold_on_unrelated_texts_where_onnx_runtimes_int8_does_not(
    tmp_path, capsys
):
    main = runpy.run_path("examples/accuracy_table.py")["main"]
    assert main(["--models", "GPT-2", "--layers", "2", "--json", str(tmp_path / "layers.json")]) == 0
    results = json.loads((tmp_path / "layers.json").read_text())
    assert [result["tolerance"] for result in results] == [1e-3, 1e-2, 5e-2]
    for result in results:
        assert result["within"] >= 0.999 and result["worst"] <= 2 * result["tolerance"]
        assert result["onnxruntime_int8_worst"] > 5e-2
    assert capsys.readouterr().out.count("| GPT-2 |") == 3
