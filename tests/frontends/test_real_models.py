"""Layers of public models, on the activations of real inputs, against transformers."""

import numpy as np
import pytest
import torch
import transformers

import ffncc
from tests.blocks import worst_error
from tests.tiny_models import CASES, capture

TEXT = (
    "The ferry left at 6:40, two hours late, and nobody on board knew why. By noon the fog had lifted; "
    "a child counted 17 gulls, her father slept, and the captain asked: who is paying for all this coffee?"
)
MOST_TOKENS = 200  # Whisper pads the sound's 150 frames with 1,350 of silence.
# Layer 2 of GPT-2 and layer 11 of SmolLM2 are those with the largest outliers.
MODELS = {
    "google-bert/bert-base-uncased": ("bert", 0),
    "openai-community/gpt2": ("gpt2", 2),
    "google-t5/t5-small": ("t5", 5),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", 11),
    "albert/albert-base-v2": ("albert", 7),
    "google/vit-base-patch16-224": ("vit", 5),
    "facebook/dinov2-small": ("dinov2", 11),
    "openai/whisper-tiny": ("whisper", 3),
    "google/flan-t5-small": ("t5", 7),
}


def picture():
    """A bright disc and stripes on a gradient, normalized as an image processor leaves it."""
    row, column = np.mgrid[-1:1:224j, -1:1:224j]
    disc = (row - 0.2) ** 2 + column**2 < 0.2
    channels = [
        np.where(disc, 1, row),
        np.where(disc, 0.5, column),
        np.sign(np.sin(20 * column)) * (row < -0.5),
    ]
    return torch.tensor(np.stack(channels)[None], dtype=torch.float32)


def sound():
    """Three seconds of a vowel-like tone, rising in pitch and broken into syllables."""
    time = np.arange(48_000) / 16_000
    voice = sum(np.sin(2 * np.pi * n * (120 + 15 * time) * time) / n for n in range(1, 12))
    wave = 0.2 * voice * np.maximum(np.sin(2 * np.pi * 3 * time), 0)
    return transformers.WhisperFeatureExtractor()(
        wave, sampling_rate=16_000, return_tensors="pt"
    ).input_features


@pytest.mark.hub
@pytest.mark.parametrize("model_id", MODELS)
def test_real_layers_match_transformers_on_every_backend(model_id):
    name, layer = MODELS[model_id]

    def words():
        return transformers.AutoTokenizer.from_pretrained(model_id)(TEXT, return_tensors="pt").input_ids

    makers = {
        "input_ids": words,
        "decoder_input_ids": words,
        "pixel_values": picture,
        "input_features": sound,
    }
    model = transformers.AutoModel.from_pretrained(model_id, dtype=torch.float32).eval()
    for stack, seen in capture(name, model, {key: makers[key]() for key in CASES[name].inputs}).items():
        graph, (x, _, y) = ffncc.load(model_id, layer, stack), seen[layer]
        for backend in ("numpy", "onnx", "tvm"):
            found = ffncc.compile(graph, backend=backend)(x[:MOST_TOKENS])
            assert worst_error(found, y[:MOST_TOKENS]) < 1e-5, (stack, backend)
