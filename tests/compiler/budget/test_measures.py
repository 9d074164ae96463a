import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import entropy

from ffncc.compiler.budget.quality import Comparison, Results, judge
from ffncc.hosts.outputs import Outputs, Padding
from ffncc.support.limits import AnswerLimit
from tests.blocks import worst_error


def test_the_measures_are_those_that_users_know():
    rng = np.random.default_rng(0)
    states, logits = rng.standard_normal((2, 3, 5, 16)), 3 * rng.standard_normal((2, 100, 40))
    logits[1] = logits[0] + 0.3 * logits[1] + 7
    mask = np.arange(5) < np.array([[5], [2], [3]])
    collected = Outputs(), Outputs()
    for outputs, s, z in zip(collected, states, logits, strict=True):
        outputs.add_states(s, Padding.of({"attention_mask": mask}), pool=True)
        outputs.add_logits(z, None)
    quality = judge(*(outputs.results("y") for outputs in collected))
    means = [[each[row][mask[row]].mean(0) for each in states] for row in range(3)]
    assert quality.least_cosine == pytest.approx(
        min(a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in means)
    )
    assert quality.kl == pytest.approx(
        entropy(softmax(logits[1], -1), softmax(logits[0], -1), axis=-1).mean()
    )
    assert quality.top1 == np.mean(logits[0].argmax(-1) == logits[1].argmax(-1)) < 1
    assert (quality.error, quality.tokens) == (pytest.approx(worst_error(*states[:, mask])), 10)


def test_logits_count_without_their_common_offset_or_the_words_that_are_barred():
    states, logits = [np.ones((2, 3))], np.array([[1000, 1002, -np.inf], [5, 9, -np.inf]])
    moved = logits + np.array([[-0.1, 0.1, 0], [50, 50, 0]])
    found = Comparison([(Results("y", states, [moved]), Results("y", states, [logits]))]).values("tolerance")
    assert found == pytest.approx([0, 0, 0.1, 0])


@pytest.mark.parametrize("noise", [1e-3, 0.1, 5])
def test_the_kl_of_float32_logits_is_that_of_float64(noise):
    expected, change = np.random.default_rng(0).standard_normal((2, 20, 5000), np.float32)
    found = (expected := 4 * expected + 100) + np.float32(noise) * change
    exact = entropy(*(softmax(z.astype(np.float64), -1) for z in (expected, found)), axis=-1)
    comparison = Comparison([(Results("y", logits=[found]), Results("y", logits=[expected]))])
    assert comparison.values("max_kl") == pytest.approx(exact, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("min_cosine", "embeddings"),
        ("max_logit_error", "scores"),
        ("max_kl", "logits"),
        ("tolerance", "states"),
    ],
)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_answer_that_is_no_number_breaks_every_limit(name, field, value):
    expected, limit = np.random.default_rng(0).standard_normal((50, 20)), AnswerLimit(name, 0.5)
    (found := expected.copy())[7, 3] = value
    with np.errstate(all="ignore"):
        comparison = Comparison([(Results("y", **{field: [found]}), Results("y", **{field: [expected]}))])
    assert not limit.shares(comparison.summary(limit)) <= 1
