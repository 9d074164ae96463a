"""Each step of a model on the onnx backend, against its meaning in float64."""

import numpy as np
import pytest

from ffncc.ir import BFLOAT16, Weight
from ffncc.ir.model import Attend, Lookup, Model, Pool, Positions
from ffncc.ir.model_reference import answers_of
from ffncc.support.batch import Batch
from ffncc.support.interface import Interface
from ffncc.support.options import Options
from ffncc_backends import onnx as backend
from ffncc_backends.onnx import runtime

WORDS, LONGEST, HEAD = 6, 12, 4


@pytest.fixture(autouse=True)
def small_groups(monkeypatch):
    monkeypatch.setattr(runtime, "_TOKENS_AT_ONCE", 3 * LONGEST)


def weight(rng, *shape, dtype=np.float32):
    return Weight("w", rng.standard_normal(shape).astype(dtype))


def assert_as_defined(rng, steps, width, per_text):
    task = "embedder" if per_text else "token embedder"
    model = Model("steps", tuple(steps), Interface(task, width, WORDS, LONGEST, token_types=2))
    kernel = backend.build_model(model, Options(backend="onnx", threads=1))
    for prompt_tokens in 0, 2:
        lengths = [1, LONGEST, 2, *rng.integers(1, LONGEST, 4)]
        ids, types = ([rng.integers(count, size=n) for n in lengths] for count in (WORDS, 2))
        batch = Batch.of([*ids, [1, 1], [2, 1, 3, 1, 1]], [*types, [0, 1], [0] * 5], prompt_tokens)
        np.testing.assert_allclose(kernel(batch), answers_of(model, batch), atol=1e-5)


@pytest.mark.parametrize("seed", range(40))
def test_attention_with_any_settings(seed):
    rng = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    (heads, kv_heads), only = one_of((1, 1), (2, 2), (4, 2), (3, 1)), one_of(None, None, "first", "last")
    widths = {"q": heads * HEAD, "k": kv_heads * HEAD, "v": kv_heads * HEAD}
    steps = [Lookup((name,), (), weight(rng, WORDS, width), "id") for name, width in widths.items()]
    steps.append(Lookup(("angles",), (), weight(rng, LONGEST, one_of(2, HEAD)), "position"))
    steps += [Pool(("one q",), ("q",), only)] if only else []
    settings = {
        "causal": one_of(False, True),
        "window": one_of(None, 0, 3),
        "cap": one_of(None, 2),
        "bias": one_of(None, weight(rng, heads, 2 * LONGEST - 1)),
        "q_norm": one_of(None, weight(rng, HEAD)),
        "k_norm": one_of(None, weight(rng, HEAD)),
    }
    inputs = ("one q" if only else "q", "k", "v", "angles")[: one_of(3, 4)]
    steps.append(Attend(("y",), inputs, heads, kv_heads, 0.4, norm_eps=0.1, only=only, **settings))
    assert_as_defined(rng, steps, heads * HEAD, bool(only))


@pytest.mark.parametrize("kind", ["first", "last", "mean", "max", "root", "weighted"])
@pytest.mark.parametrize(("skips_prompt", "padding_id"), [(False, None), (True, None), (True, 1)])
def test_pooling(kind, skips_prompt, padding_id):
    rng = np.random.default_rng(0)
    rows = Lookup(("x",), (), weight(rng, LONGEST, 3), "position")
    assert_as_defined(rng, [rows, Pool(("y",), ("x",), kind, skips_prompt, padding_id)], 3, True)


@pytest.mark.parametrize("how", [("id",), ("type",), ("position", 2), ("position", 2, 1)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
def test_lookups(how, dtype):
    rng = np.random.default_rng(0)
    assert_as_defined(rng, [Lookup(("y",), (), weight(rng, LONGEST + 2, 3, dtype=dtype), *how)], 3, False)


def test_positions():
    assert_as_defined(np.random.default_rng(0), [Positions(("y",), ())], 1, False)
