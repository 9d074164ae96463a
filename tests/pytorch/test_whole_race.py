import json

import pytest
import torch

from ffncc.bench import whole
from ffncc.bench.host import Host
from ffncc.bench.turns import Worker
from ffncc.cli import main
from tests import tiny_models as tiny


class Nearby(Worker):
    """Holds a PyTorch contender in this process, which has paid for the imports already."""

    def __init__(self, threads, environment):
        self.host, self.process = Host(), None

    def load(self, factory, *arguments):
        if factory in whole.RUNTIMES.values():
            self.process = Worker(1)
        super().load(factory, *arguments)

    def _ask(self, verb, *arguments):
        return self.process._ask(verb, *arguments) if self.process else getattr(self.host, verb)(*arguments)

    def close(self):
        if self.process:
            self.process.close()


def test_a_whole_model_races_and_every_runtime_gives_its_answer(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(whole, "Worker", Nearby)
    tiny.make_model("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    result = tmp_path / "race.json"
    options = [f"--threads={torch.get_num_threads()}", "--tokens=8", "--rounds=1", "--peers=ort,openvino"]
    assert main(["bench", str(tmp_path), "--whole", *options, "-o", str(result)]) == 0, (
        capsys.readouterr().err
    )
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
