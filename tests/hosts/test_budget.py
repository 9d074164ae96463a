"""The budget, with a host that is a few lines of NumPy."""

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import entropy

import ffncc
from ffncc.backend import Abilities
from ffncc.hosts.budget import spend
from ffncc.hosts.outputs import Outputs, Padding
from ffncc.hosts.quality import Results, errors, judge
from ffncc.hosts.sensitivity import Sensitivity, measure_sensitivity
from ffncc.hosts.subgraph import Subgraph
from ffncc.ir import Format, Precision
from ffncc.ir.block import Block
from ffncc.ir.reference import evaluate
from ffncc.support.options import Options
from ffncc_backends import numpy as numpy_backend
from tests.blocks import Parts, worst_error

D = 64


@pytest.fixture(autouse=True)
def integers_are_faster(monkeypatch):
    times = {Precision(Format(kind), Format(kind)): time for kind, time in (("int16", 0.7), ("int8", 0.3))}
    abilities = Abilities(times, byte_time=0, value_time=0, guards=True)
    monkeypatch.setattr(numpy_backend, "abilities", lambda options: abilities)


class Branches:
    """The sum of some blocks of one input, each with a factor by which the model magnifies its error."""

    def __init__(self, factors, tolerance, widths=None):
        options, self.factors = Options(backend="numpy", tolerance=tolerance), factors
        self.parts = [
            Subgraph(Block(D, Parts(seed).ffn(D, width, "relu")).graph(str(seed)), options)
            for seed, width in enumerate(widths or [D] * len(factors))
        ]

    def __call__(self, x, blocks):
        exact = [evaluate(part.graph, x) for part in self.parts]
        found = (blocks[p](x) if p in blocks else y for p, y in zip(self.parts, exact, strict=True))
        factors = (each(x) if callable(each) else each for each in self.factors)
        return sum(y + factor * (ours - y) for y, ours, factor in zip(exact, found, factors, strict=True))

    def spend(self, x):
        for part in self.parts:
            part.record(x)
        return spend(self.parts, Results("y", [self(x, {})]), lambda blocks: Results("y", [self(x, blocks)]))


def tokens(seed, count=256):
    return np.random.default_rng(seed).standard_normal((count, D), np.float32)


def formats(outcome):
    return ["+".join(sorted(set(block.report.precisions.values()))) for block in outcome.blocks.values()]


@pytest.mark.parametrize(
    ("tolerance", "expected"), [(1e-5, {"float32"}), (1e-3, {"int16"}), (0.02, {"int16"}), (0.2, {"int8"})]
)
def test_the_sample_holds_half_the_tolerance_and_other_tokens_all_of_it(tolerance, expected):
    model = Branches([1] * 4, tolerance)
    outcome = model.spend(tokens(0))
    seen, unseen = (worst_error(model(x, outcome.blocks), model(x, {})) for x in (tokens(0), tokens(1, 2000)))
    assert outcome.quality.error == pytest.approx(seen) and seen <= tolerance / 2 and unseen <= tolerance
    assert set(formats(outcome)) == expected


def test_most_of_the_budget_is_spent():
    outcome = Branches([1] * 8, 0.04).spend(tokens(0))
    assert 0.04 / 3.5 < outcome.quality.error <= 0.04 / 2


def test_the_one_layer_that_moves_the_results_most_gets_the_finest_format():
    outcome = Branches([1, 1, 1, 1, 1, 30, 1, 1], 0.15).spend(tokens(0))
    assert formats(outcome) == ["int8"] * 5 + ["int16"] + ["int8"] * 2


def test_a_model_that_magnifies_rare_tokens_errors_holds_the_tolerance_past_its_sample():
    model = Branches([lambda x: np.exp(x[:, :1]) / 2] * 8, 0.15)
    outcome, x = model.spend(tokens(0)), tokens(1)
    x[:, 0] = tokens(0)[:, 0].max() + np.log(3)
    assert worst_error(model(x, outcome.blocks), model(x, {})) <= 0.15
    assert "float32" not in formats(outcome)


def test_of_layers_that_move_the_results_alike_the_one_that_saves_most_rounds():
    outcome = Branches([1] * 4, 0.028, widths=[D, 8 * D, D, D]).spend(tokens(0))
    rounded = ["int8" in each for each in formats(outcome)]
    assert rounded[1] and sum(rounded) <= 2


def test_the_same_sample_gives_the_same_bits():
    models = [Branches([1, 3, 1, 2], 0.05) for _ in range(2)]
    assert np.array_equal(*(model(tokens(1), model.spend(tokens(0)).blocks) for model in models))


def test_a_model_that_is_wrong_even_in_float32_is_refused():
    with pytest.raises(ffncc.AccuracyError, match="even with float32 blocks"):
        Branches([1e7], 0.01).spend(tokens(0))


def test_a_token_with_massive_values_is_redone_since_a_later_layer_may_take_them_away():
    x = tokens(0)
    x[:2] *= 1000
    [block] = Branches([1], 0.15).spend(x).blocks.values()
    graph = Block(D, Parts(0).ffn(D, D, "relu")).graph()
    assert (
        worst_error(block(x[:2]), evaluate(graph, x[:2])) < 1e-5 < worst_error(block(x), evaluate(graph, x))
    )


@pytest.mark.parametrize("place", [0, 37, 63])
def test_a_few_runs_find_one_sensitive_part_among_many(place):
    truth, runs = np.where(np.arange(64) == place, 1e3, 1), []

    def with_only(places):
        runs.append(places)
        return np.full(10, np.sqrt(truth[places].sum() * 1e-6))

    found = with_only(list(range(64)))
    gains = measure_sensitivity(
        ["ffn"] * 64, np.full(64, 1e-6), np.ones(64), found, with_only, 0.05, 12
    ).measured
    assert gains / np.median(gains) == pytest.approx(truth) and len(runs) <= 13


def test_results_that_a_part_never_reaches_are_no_sign_of_a_heavy_tail():
    reached = np.linspace(0.01, 0.02, 20)
    assert Sensitivity.alike(1, np.concatenate([np.zeros(80), reached])).caution(np.ones(1)) == 1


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
    found = errors(Results("y", states, [moved]), Results("y", states, [logits]))
    assert found == pytest.approx([0, 0, 0.1, 0])
