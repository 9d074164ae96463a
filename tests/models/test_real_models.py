"""Real models on text, against their reference libraries."""

import numpy as np
import pytest
import torch
import transformers

import ffncc
from tests.tiny_checkpoints import TEXTS

pytestmark = pytest.mark.hub


def test_minilm_embeds_as_sentence_transformers_does():
    from sentence_transformers import SentenceTransformer

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", [*TEXTS, TEXTS[-1] * 40]
    expected = SentenceTransformer(name, device="cpu").encode(texts)
    np.testing.assert_allclose(ffncc.compile(ffncc.load_model(name)).encode(texts), expected, atol=1e-5)


def test_gpt2_writes_the_greedy_text_of_transformers():
    name, prompt = "openai-community/gpt2", "A compiler is a program that"
    writer = transformers.pipeline("text-generation", name, dtype=torch.float32, device="cpu")
    [expected] = writer(prompt, max_new_tokens=12, do_sample=False)
    text = ffncc.compile(ffncc.load_model(name)).generate(prompt, max_new_tokens=12)
    assert prompt + text == expected["generated_text"]
