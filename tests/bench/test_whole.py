import json
import shutil

import pytest
import torch

from ffncc.bench import whole
from ffncc.bench.worker import ContenderWorker
from ffncc.bench.worker_main import RequestHandler
from ffncc.cli import main
from tests import tiny_models as tiny
from tests.blocks import worst_error


class Nearby(ContenderWorker):
    """Holds a PyTorch contender in this process, which has paid for the imports already."""

    def __init__(self, contender, threads):
        super().__init__(contender, threads)
        self.handler = RequestHandler() if "whole_models" in contender.runner else None

    def _ask(self, verb, *arguments):
        return getattr(self.handler, verb)(*arguments) if self.handler else super()._ask(verb, *arguments)


@pytest.fixture(autouse=True)
def nearby(monkeypatch):
    monkeypatch.setattr(whole, "ContenderWorker", Nearby)
    with torch.enable_grad():  # The contenders turn it off.
        yield


@pytest.mark.filterwarnings("error:.*outside its compiled block")  # Then our kernel did not run.
def test_a_whole_model_races_and_every_runtime_gives_its_answer(tmp_path, capsys):
    tiny.make_model("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    result = tmp_path / "race.json"
    options = [f"--threads={torch.get_num_threads()}", "--tokens=8", "--rounds=1", "--peers=ort,openvino"]
    assert main(["bench", str(tmp_path), "--whole", *options, "-o", str(result)]) == 0, (
        capsys.readouterr().err
    )
    forward, generation = json.loads(result.read_text())["races"]
    assert list(forward["contenders"]) == [
        "ffncc",
        "ffncc-compiled",
        "ffncc-onnx",
        "torch",
        "ort",
        "openvino",
    ]
    assert all(entry["error"] < 1e-4 and entry["passes"] for entry in forward["contenders"].values())
    for name in "ffncc", "ffncc-compiled":
        entry = generation["contenders"][name]
        assert (entry["same_tokens"], entry["top1"]) == (generation["tokens"], 1) and entry["kl"] < 1e-8
    text = capsys.readouterr().out
    assert "1 × 8" in text and "\ncold " in text and "32 same" in text and "ort did not run" in text


@pytest.mark.parametrize(
    ("option", "message"), [("--peers=tflite", "tflite"), ("--rounds=1", "folder or hub id")]
)
def test_a_bad_peer_or_model_is_refused(tmp_path, capsys, option, message):
    assert main(["bench", str(tmp_path), "--whole", option]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp")
def test_llama_cpp_runs_the_same_model(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32, "tie_word_embeddings": True}
    model = tiny.make_model("llama", **sizes, attention_bias=False, mlp_bias=False, hidden_act="silu")
    model.save_pretrained(tmp_path)
    ids = torch.arange(3, 23)[None]
    with ContenderWorker(whole.PEERS[-1], 1) as worker:
        worker.load(whole.Workload(str(tmp_path), 4, True))
        made, _ = worker.call("warm_up", {"input_ids": ids.numpy()})
        assert (
            worst_error(worker.call("logits_for", ids.numpy()), model(ids).logits[0].detach().numpy()) < 0.1
        )
        assert worker.call("run").tolist() == made.tolist() and made[0] == model(ids).logits[0, -1].argmax()
