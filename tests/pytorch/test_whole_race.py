import json

import pytest

from ffncc.cli import main
from tests import tiny_models as tiny


def test_a_whole_model_races_and_every_runtime_gives_its_answer(tmp_path, capsys):
    tiny.make_model("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    result = tmp_path / "race.json"
    options = [
        "--backend=numpy",
        "--threads=1",
        "--tokens=8",
        "--rounds=1",
        "--peers=ort,openvino",
        "-o",
        str(result),
    ]
    assert main(["bench", str(tmp_path), "--whole", *options]) == 0
    forward, generation = json.loads(result.read_text())["races"]
    assert list(forward["contenders"]) == ["ffncc", "torch", "ort", "openvino"]
    assert all(entry["error"] < 1e-4 and entry["passes"] for entry in forward["contenders"].values())
    assert generation["contenders"]["ffncc"]["same_tokens"] == generation["tokens"]
    text = capsys.readouterr().out
    assert "input of 1 × 8" in text and "With a cold cache" in text and "ort did not run" in text


@pytest.mark.parametrize(
    ("option", "message"), [("--peers=tflite", "tflite"), ("--rounds=1", "folder or hub id")]
)
def test_a_bad_peer_or_model_is_refused(tmp_path, capsys, option, message):
    assert main(["bench", str(tmp_path), "--whole", option]) == 2
    assert message in capsys.readouterr().err
