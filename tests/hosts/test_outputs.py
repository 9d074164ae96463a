"""What counts in a model's reported error, for each kind of output."""

import numpy as np
import pytest

from ffncc.compiler.budget.quality import judge
from ffncc.hosts.outputs import Outputs, Padding

REAL = np.arange(6) < np.array([[6], [2], [4]])


def judged(name, found, expected, inputs=None):
    """`found` and `expected` have one value for each call."""
    collected = Outputs(), Outputs()
    for outputs, calls in zip(collected, (found, expected), strict=True):
        for value in calls:
            outputs.add(name, value, Padding.of(inputs or {}), len(value))
    return judge(*(outputs.results(name) for outputs in collected))


def test_one_wrong_example_does_not_hide_among_a_classifiers_others():
    expected = np.tile([3.0, -4.0], (1000, 1))
    (found := expected.copy())[7, 0] += 1
    assert judged("logits", [found], [expected]).error == pytest.approx(1 / 5)


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
@pytest.mark.parametrize("calls", [1, 4])
def test_a_lone_logit_is_judged_against_the_size_of_the_whole_samples(shape, calls):
    expected, found = (np.array([logit, 2.0, -4, 4]).reshape(shape) for logit in (0, 0.3))
    assert judged("logits", np.split(found, calls), np.split(expected, calls)).error == pytest.approx(0.3 / 3)


@pytest.mark.parametrize("real", [REAL, REAL[:, ::-1]])
@pytest.mark.parametrize(
    ("name", "row"), [("states", (32,)), ("logits", (300,)), ("logits", (3,)), ("start_logits", ())]
)
@pytest.mark.parametrize("cached", [0, 2])
def test_only_real_tokens_count(name, row, real, cached):
    inputs = {"input_ids": real, "attention_mask": np.pad(real, [(0, 0), (cached, 0)], constant_values=1)}
    expected = np.random.default_rng(0).standard_normal((*real.shape, *row))
    (found := expected.copy())[~real] = np.nan
    quality = judged(name, [found], [expected], inputs)
    assert (
        (quality.error, quality.tokens) == (0, 12) and quality.kl in (0, None) and quality.top1 in (1, None)
    )
    found[1, real[1].argmax()] *= 2
    assert judged(name, [found], [expected], inputs).error > 0.01


def test_an_encoders_mask_hides_none_of_the_decoders_tokens():
    states = [np.ones((3, 6, 32))]
    assert judged("y", states, states, {"attention_mask": REAL, "decoder_input_ids": REAL}).tokens == 18


@pytest.mark.parametrize(
    ("found", "expected", "error"),
    [
        ([np.ones((2, 32)), np.full((1, 32), 1.5)], [np.ones((2, 32)), np.ones((1, 32))], 0.5),
        ([{"no": 0.6, "yes": 0.9}], [{"no": 0.6, "yes": 0.8}], 0.1),
        (np.array(["no", "yes"], object), np.array(["no", "yes"], object), 0),
        (np.array([4, 5]), np.array([4, 6]), 1),
    ],
)
def test_sequences_maps_and_labels_are_judged(found, expected, error):
    assert judged("y", [found], [expected]).error == pytest.approx(error)
