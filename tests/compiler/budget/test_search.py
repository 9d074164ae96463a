"""The whole-model planner, with a host that is a few lines of NumPy."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import beta

import ffncc
from ffncc.compiler.budget import search
from ffncc.compiler.budget.decisions import Alternative, Decision
from ffncc.compiler.budget.quality import Results
from ffncc.compiler.budget.sample import Split, split_indices
from ffncc.compiler.budget.sensitivity import measure_gains
from ffncc.hosts.budget import spend
from ffncc.hosts.subgraph import Subgraph
from ffncc.ir.block import Block
from ffncc.ir.reference import evaluate
from ffncc.support.limits import AnswerLimit, Promise
from ffncc.support.options import Options
from tests.blocks import Parts, worst_error

D = 64


class Branches:
    """The sum of some blocks of one input, each with a factor by which the model magnifies its error."""

    def __init__(self, factors, tolerance, widths=None):
        self.options, self.factors = Options(backend="numpy", tolerance=tolerance), factors
        self.parts = [
            Subgraph(Block(D, Parts(seed).ffn(D, width, "relu")).graph(str(seed)), self.options)
            for seed, width in enumerate(widths or [D] * len(factors))
        ]

    def __call__(self, x, blocks):
        exact = [evaluate(part.graph, x) for part in self.parts]
        found = (blocks[p](x) if p in blocks else y for p, y in zip(self.parts, exact, strict=True))
        factors = (each(x) if callable(each) else each for each in self.factors)
        return sum(y + factor * (ours - y) for y, ours, factor in zip(exact, found, factors, strict=True))

    def spend(self, held_out=None):
        pieces = tokens(0), tokens(1, 100), tokens(2, 420) if held_out is None else held_out
        for part in self.parts:
            part.record(pieces[0])

        def install(blocks):
            return lambda x: Results("y", [self(x, blocks)])

        sample = Split(*([x] for x in pieces), [len(x) for x in pieces])
        return spend(self.parts, sample, self.options, install({}), install)


def tokens(seed, count=256):
    return np.random.default_rng(seed).standard_normal((count, D), np.float32)


def formats(outcome):
    return ["+".join(sorted(set(block.report.precisions.values()))) for block in outcome.blocks.values()]


@pytest.mark.parametrize("tolerance", [1e-5, 1e-3, 0.02, 0.2])
def test_the_promise_is_what_the_held_out_inputs_showed_and_holds_on_others(tolerance):
    model = Branches([1] * 4, tolerance)
    outcome, x = model.spend(), tokens(3, 2000)
    held_out = worst_error(model(tokens(2, 420), outcome.blocks), model(tokens(2, 420), {}))
    assert outcome.promise.measured == pytest.approx(held_out) and held_out <= tolerance
    assert (outcome.promise.held_out, outcome.promise.planned_on) == (420, 356)
    errors = np.linalg.norm(model(x, outcome.blocks) - model(x, {}), axis=1) / np.linalg.norm(
        model(x, {}), axis=1
    )
    assert np.mean(errors > tolerance) <= 0.01
    assert set(formats(outcome)) == {1e-5: {"float32"}, 0.2: {"int8"}}.get(tolerance, set(formats(outcome)))


def test_most_of_the_limit_is_spent():
    assert 0.6 * 0.015 < Branches([1] * 8, 0.015).spend().promise.measured <= 0.015


def test_the_one_layer_that_moves_the_results_most_gets_the_finest_format():
    outcome = Branches([1, 1, 1, 1, 1, 30, 1, 1], 0.06).spend()
    assert formats(outcome) == ["int8"] * 5 + ["int16"] + ["int8"] * 2


def test_of_layers_that_move_the_results_alike_the_one_that_saves_most_rounds():
    outcome = Branches([1] * 4, 0.018, widths=[D, 8 * D, D, D]).spend()
    assert formats(outcome)[1] == "int8" and formats(outcome).count("int8") <= 2


def test_held_out_inputs_that_pass_have_no_part_in_the_plan():
    models = [Branches([1, 3, 1, 2], 0.05) for _ in range(2)]
    outcomes = models[0].spend(), models[1].spend(tokens(9, 300) / 7)
    assert np.array_equal(*(m(tokens(3), o.blocks) for m, o in zip(models, outcomes, strict=True)))


def test_a_plan_that_fails_its_check_is_widened_and_the_report_counts_the_tries():
    model, x = Branches([lambda x: 1 + 4 * (x[:, :1] == 1)] * 4, 0.04), tokens(2, 420)
    assert set(formats(model.spend(x))) == {"int8"}
    x[7, 0] = 1
    outcome = model.spend(x)
    assert worst_error(model(x, outcome.blocks), model(x, {})) <= 0.04 and set(formats(outcome)) != {"int8"}
    assert outcome.promise.checks > 1 and "failed there" in outcome.promise.rows()[0][1]


@pytest.mark.parametrize("place", range(6))
def test_a_rare_input_that_magnifies_one_layers_error_costs_16_bits_and_not_float32(place):
    factors, x = [1] * 6, tokens(2, 650)
    factors[place], x[7, 0] = lambda x: 1 + 100 * (x[:, :1] == 1), 1
    model = Branches(factors, 0.1)
    outcome = model.spend(x)
    assert formats(outcome)[place] == "int16" and "float32" not in formats(outcome)
    assert place >= 2 or "int8" in formats(outcome)
    assert worst_error(model(x, outcome.blocks), model(x, {})) <= 0.1


def test_a_model_that_is_wrong_even_in_float32_is_refused():
    with pytest.raises(ffncc.AccuracyError, match="even with float32 blocks"):
        Branches([1e7], 0.01).spend()


@pytest.mark.parametrize("kind", ["massive", "spiked"])
def test_the_guard_redoes_a_token_of_another_kind_and_no_ordinary_one(kind):
    model, x = Branches([1], 0.15), tokens(3, 1000)
    x[:2, : D if kind == "massive" else 1] = 100
    [block] = model.spend().blocks.values()
    errors = np.linalg.norm(block(x) - model(x, {}), axis=1) / np.linalg.norm(model(x, {}), axis=1)
    assert errors[:2].max() < 1e-5 < errors[2:].min()


@pytest.mark.parametrize("place", [0, 5, 15])
def test_a_few_runs_find_one_sensitive_layer_among_many(place):
    rounding, runs = Alternative("int8", 8, 1, 1e-6), []
    decisions = [Decision(kind, layer, (rounding,)) for layer in range(16) for kind in (1, 5)]
    truth = {each: each.kind * (1e3 if each.layer == place else 1) for each in decisions}

    def variance_with(choices):
        runs.append(choices)
        return sum(truth[decision] * each.variance for decision, each in choices.items())

    assert measure_gains(dict.fromkeys(decisions, rounding), variance_with, 4) == pytest.approx(truth)
    assert len(runs) == 10


@pytest.mark.parametrize("count", [1, 2, 13, 200, 364, 400, 601, 10_000])
def test_no_input_has_two_jobs_and_enough_are_held_out_if_there_are_enough(count):
    parts = split_indices(count)
    assert len(set(np.concatenate(parts))) == sum(map(len, parts)) == min(count, 830)
    assert len(parts[0]) and len(parts[2]) >= (300 if count >= 364 else count // 2)


@pytest.mark.parametrize("checks", [1, 2, 3])
@pytest.mark.parametrize(
    ("held_out", "past"), [(30, 0), (300, 0), (300, 1), (420, 0), (650, 1), (650, 2), (650, 3)]
)
def test_the_promise_claims_what_clopper_and_pearson_support(held_out, past, checks):
    limit, share = AnswerLimit("max_logit_error", 0.2), beta.ppf(0.05 / checks, held_out - past, past + 1)
    promise = Promise(limit, 0.25 if past else 0.1, past, held_out, 100, checks, "your inputs")
    text = dict(promise.rows())["promise"]
    assert f"{int(100 * share)} in 100 inputs" in text and ("so few" in text) == (share < 0.99)
    assert promise.holds == (not past or share >= 0.99)


def test_one_input_far_past_the_limit_fails_the_check_however_many_pass():
    assert not Promise(AnswerLimit("min_cosine", 0.999), 0.996, 1, 650, 100, 1, "your inputs").holds


def test_one_rare_input_widens_nothing_if_many_are_held_out_and_is_reported():
    rare = tokens(1, 100)[5, 0]
    outcome = Branches([lambda x: 1 + 20 * (x[:, :1] == rare)] * 2, 0.05).spend(tokens(2, 650))
    assert set(formats(outcome)) == {"int8"} and "a rare input past" in dict(outcome.promise.rows())["sample"]


def test_a_4_bit_choice_that_is_worse_than_predicted_gives_way_to_6_bits():
    forms = Alternative(8, 8, 60, 1e-6), Alternative(6, 6, 70, 9e-6), Alternative(4, 4, 80, 1e-4)
    decisions = [Decision("ffn", layer, forms) for layer in range(2)]

    def run(choices, _):
        error = np.sqrt(sum(each.variance * (100 if each.bits == 4 else 1) for each in choices.values()))
        return Results("y", [np.full((1, D), 1 + error)])

    model = SimpleNamespace(decisions=decisions, exact_time=200, run=run)
    model.expected, model.build = partial(run, {}), lambda choices, _: choices
    spent = search.spend(model, Split([0], [1], [2], [100, 100, 300]), AnswerLimit("tolerance", 0.03))
    assert [each.bits for each in spent.choices.values()] == [6, 6]


@pytest.mark.parametrize(("checks", "confidence"), [(1, 95), (2, 92), (3, 90)])
def test_the_confidence_counts_the_risk_of_every_check(checks, confidence):
    promise = Promise(AnswerLimit("max_logit_error", 0.2), 0.1, 0, 650, 100, checks, "your inputs")
    assert dict(promise.rows())["promise"].endswith(f"with {confidence}% confidence")
