"""The command on whole models."""

import functools
import json
import tracemalloc

import numpy as np
import pytest

import ffncc as library
from tests import tiny_checkpoints as tiny

NUMPY = ("--backend", "numpy")
LINES = [text for text in tiny.TEXTS if text and "\n" not in text]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    @functools.cache
    def write(head):
        case = "gpt2" if head == "language model" else "bert"
        return tiny.write_checkpoint(tmp_path_factory.mktemp("tiny"), case, head)

    return write


def expected(source, texts):
    return tiny.reference_answers(source, *tiny.reference_tokens(source, texts))


@pytest.fixture
def texts(tmp_path):
    (path := tmp_path / "texts.txt").write_text("\n".join(LINES), "utf-8")
    return path


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r")])
def test_run_embeds_each_line_however_the_file_was_saved(ffncc, folder, tmp_path, encoding, end):
    lines = [*LINES, LINES[0], "a\tb\tc"]
    (tmp_path / "texts.txt").write_bytes((end.join(lines) + end).encode(encoding))
    result = ffncc("run", folder("base"), "--text", tmp_path / "texts.txt", "-o", tmp_path / "y.npy", *NUMPY)
    assert "answers for 6 texts" in result.out
    assert ("blank lines" in result.out) == (len(end) > 1)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected(folder("base"), lines), atol=2e-5)


def test_run_takes_a_pair_from_each_line_with_a_tab(ffncc, folder, texts):
    pairs = [*tiny.PAIRS, ("a", "")]
    texts.write_text("\n".join(map("\t".join, pairs)), "utf-8")
    result = ffncc("run", folder("reranker"), "--text", texts, "--json", *NUMPY)
    np.testing.assert_allclose(json.loads(result.out)["y"], expected(folder("reranker"), pairs), atol=2e-5)


def test_run_prints_labels_and_saves_a_taggers_rows(ffncc, folder, texts, tmp_path):
    printed = ffncc("run", folder("classifier"), "--text", texts, *NUMPY).out.splitlines()
    labels = [tiny.LABELS[row.argmax()] for row in expected(folder("classifier"), LINES)]
    assert [line.split()[0] for line in printed] == labels
    rows = expected(folder("tagger"), LINES)
    tagged = ffncc("run", folder("tagger"), "--text", texts, *NUMPY).out.split()
    assert tagged[2] == f"cat/{tiny.LABELS[rows[0][2].argmax()]}"
    assert ffncc("run", folder("tagger"), "--text", texts, "-o", tmp_path / "y.npz", *NUMPY).status == 0
    with np.load(tmp_path / "y.npz") as saved:
        for ours, theirs in zip(saved.values(), rows, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=2e-5)


def test_run_streams_a_long_file_and_a_late_fault_loses_nothing(ffncc, folder, texts, tmp_path, monkeypatch):
    def lengths(self, sentences, **_):
        return np.repeat(np.float32(list(map(len, sentences)))[:, None], tiny.D_MODEL, 1)

    monkeypatch.setattr("ffncc.runtime.model.CompiledModel.encode", lengths)
    counts = np.arange(1, 8000)
    texts.write_text("".join("a" * count + "\n" for count in counts))
    command = "run", folder("base"), "--text", texts, "-o", tmp_path / "y.npy", *NUMPY
    assert ffncc(*command).status == 0
    with texts.open("ab") as file:
        file.write(b"\xff\n")
    tracemalloc.start()
    result = ffncc(*command)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "is not UTF-8" in result.err
    assert peak < texts.stat().st_size / 4
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy")[:, 0], counts)


def test_run_continues_a_prompt_or_a_chat(ffncc, folder):
    source = folder("language model")
    f = library.compile(library.load_model(source), backend="numpy")
    command = "run", source, "--prompt", "The cat", "--max-new-tokens", 5, *NUMPY
    assert ffncc(*command).out == f.generate("The cat", max_new_tokens=5) + "\n"
    result = ffncc(*command, "--chat", "--top-p", 0.9, "--seed", 0, "--json")
    chat = [{"role": "user", "content": "The cat"}]
    assert json.loads(result.out)["text"] == f.generate(chat, max_new_tokens=5, top_p=0.9, seed=0)


def test_compile_verify_and_explain_take_a_whole_model(ffncc, folder, texts, tmp_path):
    whole = folder("classifier"), "--whole", *NUMPY
    assert json.loads(ffncc("compile", *whole, "--pooling", "mean", "--json").out)["task"] == "embedder"
    verdict = json.loads(ffncc("verify", *whole, "--text", texts, "--tolerance", 1e-5, "--json").out)
    assert (verdict["ok"], verdict["measured_on"], verdict["tolerance"]) == (True, "4 given texts", 1e-5)
    assert ffncc("explain", *whole, "-o", tmp_path / "page.html").status == 0
    page = (tmp_path / "page.html").read_text()
    assert page.startswith("<!doctype html>")
    assert all(part in page for part in ("drop dead tokens", "only=first", "<svg", "more like it"))


def test_a_saved_model_runs_and_is_verified_against_its_checkpoint(ffncc, folder, texts, tmp_path):
    saved = tmp_path / "tagger.ffn"
    assert ffncc("compile", folder("tagger"), "--whole", "-o", saved).status == 0
    answers = json.loads(ffncc("run", saved, "--text", texts, "--threads", 1, "--json").out)["y"]
    for ours, theirs in zip(answers, expected(folder("tagger"), LINES), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)
    assert "on 4 given texts" in ffncc("verify", saved, "--text", texts).out
    assert ffncc("verify", saved).status == 0
    assert "is already compiled, so --backend" in ffncc("run", saved, "--text", texts, *NUMPY).err
    assert "--input is for a block" in ffncc("run", saved, "--input", "1,2").err


@pytest.mark.parametrize(
    ("head", "arguments", "message"),
    [
        ("base", "run", "give --input for a block, or --text or --prompt"),
        ("base", "run --prompt a", "this embedder continues no --prompt"),
        ("base", "run --text texts.txt --seed 1", "--seed is for a language model"),
        ("base", "run --text texts.txt --whole --input 1", "--input is for a block"),
        ("base", "run --text texts.txt -o texts.txt", "ends in .npy"),
        ("base", "run --text missing.txt", "missing.txt: cannot read it"),
        ("base", "compile --whole --layer 1", "--layer is for a block"),
        ("base", "compile --pooling mean", "give it with --whole"),
        ("tagger", "run --text texts.txt -o y.npy", "ends in .npz"),
        ("language model", "run --text texts.txt", "give it --prompt"),
        ("language model", "run --prompt a --max-new-tokens 99", "past the model's length"),
    ],
)
def test_a_request_that_does_not_fit_the_model_is_refused(
    ffncc, folder, texts, monkeypatch, head, arguments, message
):
    monkeypatch.chdir(texts.parent)
    verb, *rest = arguments.split()
    result = ffncc(verb, folder(head), *rest, *NUMPY)
    assert (result.status, message in result.err) == (2, True), result.err
