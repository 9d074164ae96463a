import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from ffncc.bench.results import Cell, Timings, Verdict
from ffncc.bench.whole import generation, padded, text_race
from ffncc.bench.whole.corpus import Corpus, sample
from ffncc.bench.whole.job import Job, RacedModel
from ffncc.bench.whole.text_results import TextResults
from ffncc.bench.worker import ContenderWorker, Worker
from ffncc.bench.worker_main import RequestHandler
from ffncc.cli import main
from tests import tiny_checkpoints as tiny


class Nearby(ContenderWorker):
    """Holds a contender in this process, which has paid for the imports already."""

    def __init__(self, contender, threads):
        super().__init__(contender, threads)
        # ONNX Runtime's global thread pool can only be set up in a new process.
        self.handler = None if contender.runner.endswith("OnnxRuntime") else RequestHandler()

    def _ask(self, verb, *arguments):
        return getattr(self.handler, verb)(*arguments) if self.handler else super()._ask(verb, *arguments)


@pytest.fixture(autouse=True)
def nearby(monkeypatch):
    for race in text_race, generation:
        monkeypatch.setattr(race, "ContenderWorker", Nearby)
    monkeypatch.setattr(Worker, "evaluate", lambda self, function, *arguments: function(*arguments))
    monkeypatch.setattr(text_race, "_TURN_SECONDS", 0)
    monkeypatch.setattr(padded, "_TRIAL_SECONDS", 0)
    with torch.enable_grad():  # The contenders turn it off.
        yield


@pytest.fixture
def race(tmp_path, capsys):
    def run(model, *options):
        result = tmp_path / "race.json"
        common = ["--whole", f"--threads={torch.get_num_threads()}", "--rounds=1", f"--output={result}"]
        assert main(["bench", str(model), *common, *options]) == 0, capsys.readouterr().err
        return json.loads(result.read_text()), capsys.readouterr().out

    return run


def test_every_runtime_gives_an_embedders_answers_and_a_rerun_prepares_nothing(tmp_path, race):
    model = tiny.write_embedder(tmp_path / "model", num_hidden_layers=1)
    prepared, chart = tmp_path / "prepared", tmp_path / "race.svg"
    names = ["ffncc", "ort", "openvino", "ort-int8", "sentence-transformers"]
    options = ["--backend=onnx", f"--prepared={prepared}", "--workloads=sentences,documents"]
    data, text = race(model, *options, "--tokens=8", f"--peers={','.join(names)}", f"--chart={chart}")
    sentences, documents, fixed = data["cells"]
    assert list(sentences["entries"]) == names and list(fixed["entries"]) == names[:-1]
    assert (documents["tokens"], fixed["workload"]) == (tiny.MAX_LENGTH, "1 × 8")
    for cell in data["cells"]:
        for name, entry in cell["entries"].items():
            assert 1e-4 < entry["error"] < 0.2 if "int8" in name else entry["error"] < 1e-5
    assert sentences["entries"]["ort"]["padded_seconds"] > 0 and "least cosine" in text
    assert data["standings"][0]["geometric_mean"] == pytest.approx(data["ratio"]["geometric_mean"])
    assert "ort-int8" in "".join(ElementTree.parse(chart).getroot().itertext())

    files = {path: path.stat().st_mtime_ns for path in prepared.rglob("*.*")}
    race(model, *options, "--peers=ffncc,openvino")
    assert files == {path: path.stat().st_mtime_ns for path in prepared.rglob("*.*")}


def test_a_reranker_races_on_pairs_and_is_judged_by_its_logits(tmp_path, race):
    model = tiny.write_checkpoint(tmp_path / "model", "bert", "reranker", num_hidden_layers=1)
    peers = "--peers=ffncc,ffncc-onnx,openvino-int8,sentence-transformers"
    data, text = race(model, "--workloads=query", peers)
    errors = {name: worst["logit_error"] for name, worst in data["accuracy"].items()}
    assert 1e-4 < errors.pop("openvino-int8") < 0.5 and "worst logit error" in text
    assert len(errors) == 3 and max(errors.values()) < 1e-5


@pytest.mark.filterwarnings("error:.*outside its compiled block")  # Then our kernel did not run.
def test_a_model_of_images_races_through_accelerate(tmp_path, race):
    from transformers import ViTConfig, ViTModel

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    ViTModel(ViTConfig(**sizes, image_size=8, patch_size=4)).save_pretrained(tmp_path / "model")
    data, text = race(tmp_path / "model", "--tokens=8", "--peers=ffncc,ffncc-torch,torch")
    [cell] = data["cells"]
    assert list(cell["entries"]) == ["ffncc-torch", "torch"] and cell["entries"]["ffncc-torch"]["ok"]
    assert "2 × 3 × 8 × 8, random" in text and "Only accelerate's routes ran" in text


def test_a_language_model_races_at_generation(tmp_path, race):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32, "num_hidden_layers": 1}
    model = tiny.write_checkpoint(
        tmp_path / "model", "llama", "language model", max_position_embeddings=256, **sizes
    )
    data, text = race(model, "--peers=ffncc,llama.cpp")
    [figures] = data["generation"].values()
    assert figures["kl"] < 1e-8 and figures["share_of_floor"] and figures["first_token_seconds"] > 0
    assert [cell["workload"] for cell in data["races"]] == list(generation.WORKLOADS)
    if shutil.which("llama-bench"):
        assert not data["races"][0]["failures"]
        peer = data["races"][0]["entries"]["llama.cpp"]
        assert 0 < peer["kl"] < 1e-3 and peer["top1"] > 0.9 and "best flags" in text


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--peers=tflite", "tflite"),
        ("--workloads=poems", "poems"),
        ("--llama-cpp=.", "llama-bench"),
        ("--rounds=1", "folder or hub id"),
    ],
)
def test_a_bad_choice_or_model_is_refused(tmp_path, capsys, option, message):
    assert main(["bench", str(tmp_path), "--whole", option]) == 2
    assert message in capsys.readouterr().err


def test_a_tolerance_stands_in_for_the_quality_and_released_names_are_known():
    job = Job({"tolerance": 0.15}, 1, 1, names=["ort-optimized-int8"], baseline=Path("other"))
    chosen = {each.name: each.options for each in text_race.lineup(job)}
    assert chosen["ffncc"] == {} and chosen["ffncc-onnx-high"] == {"tolerance": 0.15}
    assert "ort-int8" in chosen and "ort" not in chosen and "baseline-onnx-high" in chosen


def test_a_failed_preparation_leaves_nothing_and_other_weights_are_prepared_again(tmp_path):
    (model := tmp_path / "model").mkdir()
    (model / "config.json").write_text("{}")
    raced = RacedModel.find(str(model), None, tmp_path / "prepared")
    with pytest.raises(ZeroDivisionError):
        raced.prepared("a.txt", 1, lambda path: path.write_text("half") / 0)
    assert raced.prepared("a.txt", 1, lambda path: path.write_text("whole")).read_text() == "whole"
    (model / "config.json").write_text("{ }")
    assert RacedModel.find(str(model), None, tmp_path / "prepared").folder != raced.folder


def test_the_raced_texts_are_unsorted_and_outside_the_sample():
    corpus = Corpus(tiny.make_tokenizer("Bert").backend_tokenizer.to_str())
    for workload in "sentences", "passages":
        [texts] = corpus.calls(workload, 512, pairs=False)
        assert len(set(texts) - set(sample(pairs=False))) == 32 and texts != sorted(texts, key=len)


def test_a_peer_gets_its_fastest_setting_and_batching(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(padded.time, "perf_counter", lambda: clock[0])

    class Simulated(padded.PaddedRunner):
        version = "1"

        def forwards(self, fixed):
            def forward(scale, feeds):
                clock[0] += scale * (10 + feeds["input_ids"].size)
                return feeds["attention_mask"].sum(-1, keepdims=True)

            return {"slow": lambda feeds: forward(2, feeds), "fast": lambda feeds: forward(1, feeds)}

    tokenizer = tiny.make_tokenizer("Bert").backend_tokenizer.to_str()
    signature = padded.Signature(
        ("input_ids", "attention_mask"), False, tokenizer, 99, 0, "", False, "", 1, 1
    )
    words = np.random.default_rng(0).permutation([1, 11, 21, 31] * 4)
    answers, facts = Simulated(signature).warm_up([["cat " * count for count in words]])
    assert np.concatenate(answers).tolist() == (words + 2).tolist()
    assert (facts["setting"], facts["batching"], facts["padded_seconds"]) == (
        "fast",
        "sorted fours",
        10 + 16 * 33,
    )


def test_standings_take_the_fastest_peer_of_each_kind_in_each_cell():
    def cell(workload, **found):
        entries = {
            name.replace("_", "-"): Timings([[seconds]], Verdict(0, None, {"least_cosine": cosine}), {})
            for name, (seconds, cosine) in found.items()
        }
        return Cell("model", 1, {}, entries, {}, workload=workload)

    cells = [
        cell(
            "a", ffncc=(4, 1), ffncc_high=(1, 1), ort=(8, 1), ort_int8=(2, 0.9995), openvino_int8=(3, 0.9995)
        ),
        cell(
            "b", ffncc=(2, 1), ffncc_high=(1, 1), ort=(16, 1), ort_int8=(9, 0.99), openvino_int8=(8, 0.9995)
        ),
    ]
    found = [(s.contender, s.geometric_mean, s.minimum, s.worst_cell) for s in TextResults(cells).standings()]
    assert found == [
        ("ffncc-high", pytest.approx(4), 2, "model, a"),
        ("ffncc-high", pytest.approx(24**0.5), 3, "model, a"),
        ("ffncc", pytest.approx(4), 2, "model, a"),
    ]
