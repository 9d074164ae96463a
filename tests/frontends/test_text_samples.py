"""`--text`: a layer's real inputs, from running its model."""

import html
import json
import re
import shutil

import numpy as np
import pytest

import ffncc
from ffncc.cli import main
from ffncc.hosts.text import PaddedBatch
from ffncc.pytorch.planning.capture import capture
from tests import tiny_models
from tests.tiny_text import LINES, WORDS, write_tokenizer

OF_TEXT = [name for name, case in tiny_models.CASES.items() if set(case.inputs) <= set(tiny_models.TWO_TEXTS)]


@pytest.mark.parametrize("name", OF_TEXT)
def test_the_captured_rows_are_those_that_the_layer_gets(name, tiny):
    (model, folder), ids = tiny(name), tiny_models.make_inputs(name)["input_ids"]
    batch = PaddedBatch(ids.numpy(), np.ones(ids.shape, np.int64), [])
    seen = tiny_models.capture(name, model, dict.fromkeys(tiny_models.CASES[name].inputs, ids))
    for stack, layers in seen.items():
        x, residual, _ = layers[-1]
        rows = capture(model, ffncc.load(folder, len(layers) - 1, stack), len(layers) - 1, batch)
        for found, expected in zip(rows.values(), [x] if residual is None else [x, residual], strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.fixture
def files(tiny, tmp_path):
    def make(name):
        folder = write_tokenizer(shutil.copytree(tiny(name)[1], tmp_path / name))
        (tmp_path / "text.txt").write_text("\n".join(LINES))
        return [str(folder), "--layer", "1", "--backend", "numpy", "--text", str(tmp_path / "text.txt")]

    return make


def test_compile_and_verify_measure_on_the_texts_tokens(files, capsys):
    arguments = files("bert")
    assert main(["compile", *arguments, "--json"]) == 0
    tokens, words = json.loads(capsys.readouterr().out)["measured_on"].split(" ", 1)
    assert words == "sample tokens" and int(tokens) > len(" ".join(LINES).split()) * 0.9
    assert main(["verify", *arguments]) == 0
    assert f"{tokens} sample tokens" in capsys.readouterr().out


def test_the_page_shows_the_words_that_fire_each_unit(files, tmp_path):
    assert main(["explain", *files("llama"), "-o", str(tmp_path / "page.html")]) == 0
    page = (tmp_path / "page.html").read_text("utf-8")
    shown = set(re.findall("<bdi>(.*?)</bdi>", page))
    assert len(shown) > 20 and shown <= set(map(html.escape, WORDS))


def test_text_is_refused_where_it_cannot_give_inputs(files, capsys):
    images = files("vit")
    for arguments, message in [
        (images, "does not run on text alone"),
        ([*images, "--sample", "x.npy"], "not both"),
        (["examples/swiglu.yaml", *images[-2:]], "needs a whole model"),
    ]:
        assert main(["compile", *arguments]) == 2
        assert message in capsys.readouterr().err
