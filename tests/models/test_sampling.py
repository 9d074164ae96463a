"""Choosing a token from logits, against the logits processors of transformers."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

import ffncc
from ffncc.runtime.generation.sampling import TokenChooser, allowed_tokens
from ffncc.runtime.generation.settings import GenerationSettings


def their_chances(logits, settings):
    warpers = [transformers.TemperatureLogitsWarper(float(settings.temperature))]
    warpers += [transformers.TopKLogitsWarper(settings.top_k)] if settings.top_k else []
    warpers += [transformers.TopPLogitsWarper(settings.top_p)] if settings.top_p < 1 else []
    warpers += [transformers.MinPLogitsWarper(settings.min_p)]
    scores = transformers.LogitsProcessorList(warpers)(None, torch.tensor(logits[None]).double())
    return scores.softmax(-1)[0].numpy()


def random_logits(size, spread, seed=0):
    return (spread * np.random.default_rng(seed).standard_normal(size)).astype(np.float32)


@given(
    logits=st.builds(
        random_logits, st.sampled_from([1, 7, 1500, 20_011]), st.sampled_from([0.5, 3, 8]), st.integers(0, 99)
    ),
    temperature=st.sampled_from([0.1, 0.7, 1, 3]),
    top_k=st.sampled_from([0, 1, 5, 50, 1400, 10**6]),
    top_p=st.sampled_from([0, 0.3, 0.9, 0.99, 1]),
    min_p=st.sampled_from([0, 0, 0.05]),
)
def test_each_token_has_the_chance_that_transformers_gives_it(logits, **named):
    settings = GenerationSettings.parse(named, {})
    tokens, weights = allowed_tokens(logits, float(logits.max()), settings)
    chances = np.zeros(len(logits))
    chances[slice(None) if tokens is None else tokens] = weights / weights.sum(dtype=np.float64)
    np.testing.assert_allclose(chances, their_chances(logits, settings), rtol=1e-4, atol=1e-12)


@pytest.mark.parametrize("named", [{"top_k": 0}, {"top_k": 20, "temperature": 2}, {"top_k": 0, "top_p": 0.8}])
def test_draws_follow_the_chances(named):
    logits, settings = random_logits(700, 1), GenerationSettings.parse({"seed": 0, **named}, {})
    logits[::3] = -np.inf
    choose, chances = TokenChooser(settings, [0], len(logits)), their_chances(logits, settings)
    counts = np.bincount([choose(logits) for _ in range(8000)], minlength=len(logits))
    assert not counts[chances == 0].any()
    assert chisquare(counts[chances > 0], 8000 * chances[chances > 0]).pvalue > 0.001


@pytest.mark.parametrize("temperature", [0, 1e-300, 1e-3])
def test_a_temperature_near_zero_is_greedy(temperature):
    choose = TokenChooser(GenerationSettings.parse({"temperature": temperature}, {}), [0], 3)
    assert choose(np.float32([-9, 30, 29])) == 1


def test_a_logit_that_is_not_a_number_is_an_error():
    with pytest.raises(ffncc.AccuracyError, match="a logit of nan"):
        TokenChooser(GenerationSettings(), [0], 3)(np.float32([1, np.nan, 2]))


def test_the_user_overrides_the_checkpoint_which_overrides_the_defaults():
    config = {
        "do_sample": True,
        "top_k": 7,
        "top_p": None,
        "eos_token_id": 2,
        "stop_strings": "x",
        "use_cache": True,
    }
    assert GenerationSettings.parse({"temperature": 0.5, "top_k": None}, config) == GenerationSettings(
        do_sample=True, temperature=0.5, top_k=7, eos_token_id=(2,), stop=("x",)
    )
    assert not GenerationSettings.parse({}, {"temperature": 0.5}).samples
    assert not GenerationSettings.parse({"do_sample": False, "top_p": 0.5}, config).samples


@pytest.mark.parametrize(("name", "value", "idle"), [("num_beams", 4, 1), ("forced_bos_token_id", 0, None)])
def test_a_checkpoints_setting_that_is_not_done_is_refused_by_name(name, value, idle):
    with pytest.raises(
        ffncc.UnsupportedError, match=f"{name} is {value} in generation_config.*{name}={idle}"
    ):
        GenerationSettings.parse({}, {name: value})
    assert GenerationSettings.parse({name: idle}, {name: value}) == GenerationSettings()


@pytest.mark.parametrize(
    "named",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"top_k": 2.5},
        {"seed": -1},
        {"stop": ""},
        {"repetition_penalty": 0},
        {"max_new_tokens": "9"},
        {"max_tokens": 9},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(named):
    with pytest.raises(ffncc.InputError, match=next(iter(named))):
        GenerationSettings.parse(named, {})
