import copy
import sys

import pytest
import torch

import ffncc
from ffncc.backend import Abilities
from ffncc.compiler.budget.sample import shipped_texts
from ffncc.ir import Format, Precision
from ffncc.pytorch import restore
from ffncc_backends import numpy as numpy_backend
from tests import tiny_checkpoints as checkpoints
from tests import tiny_models as tiny
from tests.pytorch.models import error, mlp, pair, same_state, tokens, written


@pytest.fixture(autouse=True)
def narrower_is_faster(monkeypatch):
    """NumPy computes every precision on any CPU. With made-up costs, a plan does not depend on a clock."""
    offered = [Precision(format, format) for format in (Format("bfloat16"), Format("int8"))]
    abilities = Abilities(dict(zip(offered, (0.5, 0.3), strict=True)))
    monkeypatch.setattr(numpy_backend, "abilities", lambda options: abilities)


def text(seed):
    return {
        "input_ids": torch.randint(
            3, tiny.VOCABULARY, (12, 16), generator=torch.Generator().manual_seed(seed)
        )
    }


def precisions(model):
    return {name for each in model.ffncc_report.replaced.values() for name in each.report.precisions.values()}


@pytest.mark.parametrize("tolerance", [1e-5, 0.02, 0.1])
def test_the_tolerance_holds_on_the_final_states_of_unseen_text(tolerance):
    original, model = pair(tiny.make_model("bert"), backend="numpy", tolerance=tolerance, sample=text(0))
    seen, unseen = (error(model.bert(**text(seed))[0], original.bert(**text(seed))[0]) for seed in (0, 1))
    assert unseen <= tolerance
    assert (model.ffncc_report.error, model.ffncc_report.tokens) == (pytest.approx(seen), 192)
    assert (precisions(model) == {"float32"}) == (tolerance == 1e-5)


def test_blocks_are_tightened_when_the_model_magnifies_their_error():
    def magnified(self, x):
        return torch.sin(40 * self.net(x))

    plain = ffncc.accelerate(mlp(), backend="numpy", tolerance=0.05, sample=tokens(200))
    original, model = pair(written(magnified, net=mlp()), backend="numpy", tolerance=0.05, sample=tokens(200))
    assert precisions(plain) != {"float32"} == precisions(model)
    assert error(model(tokens(200)), original(tokens(200))) <= 0.05
    assert "of the tolerance" in model.ffncc_report.replaced["net"].why_float32


def test_layers_after_the_hidden_states_are_judged_too():
    def headed(self, input_ids):
        return torch.sin(40 * self.head(self.bert(input_ids).last_hidden_state))

    bert = tiny.make_model("bert").bert
    original, model = pair(
        written(headed, bert=bert, head=mlp()), backend="numpy", tolerance=0.05, sample=text(0)
    )
    assert error(model(**text(1)), original(**text(1))) <= 0.05


def test_masked_results_and_rows_of_nan_leave_the_rest_to_be_judged():
    def masked(self, x):
        return torch.sin(gain * self.net(x)).masked_fill(torch.arange(x.shape[-1]) < 3, -torch.inf)

    x = torch.cat([tokens(200), tokens(1) * torch.nan])
    for gain in 1, 40:
        original, model = pair(written(masked, net=mlp()), backend="numpy", tolerance=0.05, sample=x)
        assert error(model(x)[:-1, 3:], original(x)[:-1, 3:]) <= 0.025
        assert (precisions(model) == {"float32"}) == (gain == 40)


def test_a_block_that_the_sample_never_reaches_stays_exact():
    model = written(
        lambda self, x, spare=False: (self.spare if spare else self.net)(x), net=mlp(), spare=mlp()
    )
    ffncc.accelerate(model, backend="numpy", tolerance=0.1, sample=lambda model: model(tokens(200)))
    formats = {
        path: set(each.report.precisions.values()) for path, each in model.ffncc_report.replaced.items()
    }
    assert formats["net"] != formats["spare"] == {"float32"}
    assert "spare: matmul bias gelu matmul bias; float32 (the sample never reaches it)" in repr(
        model.ffncc_report
    )
    assert model.ffncc_report.replaced["net"].why_float32 is None


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (torch.ones(3, 5), "does not run on it"),
        (tokens(200) * torch.nan, "no finite"),
        (tokens(20), "no block sees 128"),
    ],
)
def test_a_bad_sample_is_refused_and_the_model_is_as_it_was(sample, message):
    model = mlp()
    with pytest.raises(ffncc.InputError, match=f"sample: .*{message}"):
        ffncc.accelerate(model, backend="numpy", tolerance=0.02, sample=sample)
    assert vars(model).keys() == vars(mlp()).keys()


@pytest.mark.parametrize("options", [{}, {"sample": tokens(200)}])
def test_a_block_with_rounded_weights_still_has_its_originals(options):
    original, model = pair(mlp(), backend="numpy", tolerance=0.1, **options)
    assert "float32" not in precisions(model)
    assert ("for each block" in repr(model.ffncc_report)) == (not options)
    with model[1].register_forward_hook(lambda *_: None):
        assert torch.equal(model(tokens(3)), original(tokens(3)))
    same_state(model, original)
    same_state(restore(model), original)


@pytest.mark.parametrize("return_dict", [True, False])
def test_the_error_is_that_of_hidden_states_even_if_the_sample_pools_them(return_dict):
    def states(model):
        return torch.cat([model.forward(**text(seed), return_dict=return_dict)[0] for seed in (0, 1)])

    encoder = tiny.make_model("bert").bert
    original, model = pair(
        encoder, backend="numpy", tolerance=0.1, sample=lambda m: states(m).mean(1).numpy()
    )
    assert model.ffncc_report.error == pytest.approx(error(states(model), states(original)))
    assert "on the worst of 384 tokens of the final hidden states" in repr(model.ffncc_report)


@pytest.mark.parametrize(
    ("sample", "measured", "count"),
    [
        (lambda model: model(tokens(200)).mean(0), "the model's outputs", 200),
        (lambda model: model.net(tokens(200)).mean(0), "what the sample's function returns", 1),
    ],
)
def test_the_report_names_what_was_measured(sample, measured, count):
    model = written(lambda self, x: self.net(x).sin(), net=mlp())
    report = ffncc.accelerate(model, backend="numpy", tolerance=0.1, sample=sample).ffncc_report
    assert (report.measured, report.tokens) == (measured, count)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, "the tolerance allows no rounding"),
        ({"tolerance": 1e-3}, "without a sample"),
        ({"tolerance": 1e-3, "sample": tokens(200)}, "lose more than its share"),
    ],
)
def test_the_report_says_why_a_block_is_float32(options, reason):
    model = ffncc.accelerate(mlp(), backend="numpy", **options)
    assert precisions(model) == {"float32"} and reason in repr(model.ffncc_report)


def test_the_report_says_when_a_target_has_nothing_narrower(monkeypatch):
    monkeypatch.setattr(numpy_backend, "abilities", lambda options: Abilities())
    model = ffncc.accelerate(mlp(), backend="numpy", tolerance=0.1, sample=tokens(200))
    assert "has no narrower arithmetic" in repr(model.ffncc_report)


def test_planning_shows_its_progress_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    ffncc.accelerate(mlp(), backend="numpy", tolerance=0.1, sample=tokens(200))
    assert "Planning, round 1" in capsys.readouterr().err


def test_a_language_model_reports_its_kl_and_its_agreement():
    model = tiny.make_model("llama", tie_word_embeddings=True)
    original, model = pair(model, backend="numpy", tolerance=0.2, sample=text(0))
    ours, theirs = (each(**text(0)).logits.double().log_softmax(-1) for each in (model, original))
    report = model.ffncc_report
    assert report.kl == pytest.approx(float((theirs.exp() * (theirs - ours)).sum(-1).mean()), rel=1e-3)
    assert report.top1 == (ours.argmax(-1) == theirs.argmax(-1)).double().mean() and report.kl > 1e-7
    assert "top-1 agreement" in repr(report) and report.least_cosine is None


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_counts_in_no_figure(side):
    real = torch.arange(16) < torch.arange(5, 17)[:, None]
    real = real.flip(-1) if side == "left" else real
    sample = (text(0)["input_ids"], real.long())
    original, model = pair(tiny.make_model("llama"), backend="numpy", tolerance=0.2, sample=sample)
    ours, theirs = (each(*sample).logits[real].double().log_softmax(-1) for each in (model, original))
    report = model.ffncc_report
    # The planner ran the examples in smaller batches, where PyTorch's last bits flip a few roundings.
    assert report.kl == pytest.approx(float((theirs.exp() * (theirs - ours)).sum(-1).mean()), rel=0.02)
    assert report.top1 == (ours.argmax(-1) == theirs.argmax(-1)).double().mean()
    assert report.error == pytest.approx(error(*(each.model(*sample)[0][real] for each in (model, original))))
    assert report.tokens == real.sum()


@pytest.mark.parametrize("labels", [1, 2])
def test_the_reported_error_covers_the_worst_example_of_a_classifier(labels):
    def classify(self, input_ids):
        return torch.sin(30 * self.bert(input_ids).last_hidden_state[:, -1, -labels:]).squeeze(-1)

    classifier = written(classify, bert=tiny.make_model("bert").bert)
    original, model = pair(classifier, backend="numpy", tolerance=0.3, sample=text(0))
    ours, theirs = (each(**text(0)).reshape(12, labels) for each in (model, original))
    sizes = theirs.norm(dim=-1) if labels > 1 else theirs.square().mean().sqrt()
    worst = float(((ours - theirs).norm(dim=-1) / sizes).max())
    states = error(*(each.bert(**text(0))[0] for each in (model, original)))
    assert model.ffncc_report.error == pytest.approx(worst, rel=1e-3) and worst > states


def test_an_encoder_reports_the_least_cosine_of_its_embeddings_without_padding():
    mask = torch.arange(16) < torch.arange(5, 17)[:, None]
    sample = text(0) | {"attention_mask": mask}
    models = pair(tiny.make_model("bert").bert, backend="numpy", tolerance=0.1, sample=sample)
    least = torch.cosine_similarity(
        *((m(**sample)[0].double() * mask[..., None]).sum(1) for m in models)
    ).min()
    assert 1 - models[1].ffncc_report.least_cosine == pytest.approx(1 - float(least), rel=0.01)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["llama", "whisper"])
def test_a_16_bit_model_is_judged_against_its_own_float32_maths(name, dtype):
    narrow = tiny.make_model(name).base_model.to(dtype)
    wide, generator = copy.deepcopy(narrow).float(), torch.Generator().manual_seed(0)
    sample = text(0)
    if name == "whisper":
        sounds = torch.randn(32, 5, 12, generator=generator).to(dtype)
        sample = {"input_features": sounds, "decoder_input_ids": text(0)["input_ids"].view(32, 6)}
    expected = wide(**{key: x.float() if x.is_floating_point() else x for key, x in sample.items()})
    narrow, model = pair(narrow, backend="numpy", tolerance=0.1, sample=sample)

    def worst(model):
        found = model(**sample)
        return max(error(found[key].float(), expected[key]) for key in found if "last_hidden_state" in key)

    assert "float32" not in precisions(model) and model.dtype == dtype
    assert model.ffncc_report.error == pytest.approx(worst(model), rel=0.01) and worst(model) <= 0.1
    assert model.ffncc_report.plain_error == pytest.approx(worst(narrow), rel=0.01)


@pytest.mark.parametrize(
    ("case", "head", "limit"),
    [
        ("bert", "base", "min_cosine"),
        ("bert", "reranker", "max_logit_error"),
        ("llama", "language model", "max_kl"),
    ],
)
def test_a_quality_takes_the_limit_that_suits_a_checkpoint_and_its_tokenizer(tmp_path, case, head, limit):
    folder = checkpoints.write_checkpoint(tmp_path, case, head)
    sample = None if head == "base" else shipped_texts(head == "reranker")[:30]
    model = checkpoints.reference_model(folder).float()
    promise = ffncc.accelerate(model, backend="numpy", quality="fast", sample=sample).ffncc_report.promise
    assert promise.limit.name == limit and promise.holds and precisions(model) != {"float32"}
    assert (promise.held_out >= 15) if sample else (promise.supported_percent == 99)


@pytest.mark.parametrize(
    ("sample", "message"),
    [(None, "no tokenizer .* give sample="), (tokens(200), "cannot tell what kind of answer")],
)
def test_a_quality_is_never_guessed(sample, message):
    with pytest.raises(ffncc.InputError, match=message):
        ffncc.accelerate(mlp(), backend="numpy", quality="high", sample=sample)


def test_a_limit_by_name_holds_on_any_models_outputs():
    original, model = pair(mlp(), backend="numpy", min_cosine=0.99, sample=tokens(400))
    least = torch.cosine_similarity(model(tokens(400)), original(tokens(400)), dim=-1).min()
    assert 0.99 <= least < 1 - 1e-6 and model.ffncc_report.promise.held_out == 300
