"""Whole models as native code, against their float64 meaning."""

import dataclasses

import numpy as np
import pytest

from ffncc import UnsupportedError
from ffncc.ir import Bias, Format, Graph, Input, MatMul, Weight
from ffncc.ir.model import Attend, Call, Lookup, Model, Pool, Positions
from ffncc.ir.model_reference import answers_of, attend
from ffncc.ir.numbers import BFLOAT16
from ffncc.passes import pipeline
from ffncc.passes.driver import run_passes
from ffncc.passes.fuse import fuse
from ffncc.passes.quantize import Rounding
from ffncc.passes.shortlist import add_shortlist
from ffncc.runtime import block
from ffncc.runtime.memory import address_of
from ffncc.support.batch import Batch
from ffncc.support.interface import Interface
from ffncc.support.machine import COMMON_L2_BYTES
from ffncc_backends.tvm.cpu.model_kernel import CpuModel
from tests.backends.cpu.kernels import INT8, guarded, runnable

VOCABULARY, MAX_LENGTH = 50, 700
LENGTHS = (1, 2, 15, 16, 17, 25, 49, 257, 600)
# A narrow product keeps about 8 bits of each operand.
TOLERANCES = {"float32": 2e-5, "bfloat16": 0.02, "int8": 0.06}


def normal(name, *shape, scale=1.0):
    seed = list(name.encode())
    return Weight(name, np.random.default_rng(seed).normal(0, scale, shape).astype(np.float32))


DENSE = Graph(MatMul(Input("x", 32), normal("dense", 5, 32)))


def model_of(steps, width, task="tagger"):
    interface = Interface(task, width, VOCABULARY, MAX_LENGTH, token_types=2)
    return Model("test", tuple(steps), interface)


def attention_model(
    heads=2, kv_heads=2, head_dim=16, angles=0, task="tagger", norms=False, bias=False, **settings
):
    widths = {"q": heads * head_dim, "k": kv_heads * head_dim, "v": kv_heads * head_dim}
    steps = [Lookup((name,), (), normal(name, VOCABULARY, width), "id") for name, width in widths.items()]
    if angles:
        turns = np.arange(MAX_LENGTH)[:, None] * 0.7 ** np.arange(angles)
        table = Weight("angles", np.hstack([np.cos(turns), np.sin(turns)]).astype(np.float32))
        steps.append(Lookup(("angles",), (), table, "position"))
    if norms:
        settings |= {"q_norm": normal("qn", head_dim), "k_norm": normal("kn", head_dim), "norm_eps": 0.1}
    if bias:
        settings |= {"bias": normal("bias", heads, 2 * MAX_LENGTH - 1)}
    inputs = tuple(step.outputs[0] for step in steps)
    steps.append(Attend(("y",), inputs, heads, kv_heads, head_dim**-0.5, **settings))
    return model_of(steps, widths["q"], task)


def texts(lengths=LENGTHS, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(VOCABULARY, size=length).tolist() for length in lengths]


def built(model, target="native", threads=2):
    return CpuModel(
        model.with_graphs(lambda graph: fuse(graph)[0]), runnable(target), threads, COMMON_L2_BYTES
    )


def assert_close(model, batch, tolerance=2e-6, **settings):
    exact = answers_of(model, batch)
    errors = np.linalg.norm(built(model, **settings)(batch) - exact, axis=-1)
    assert (errors <= tolerance * np.linalg.norm(exact, axis=-1)).all()


ATTENTIONS = {
    "full": {},
    "grouped, rotated in part, in a window": {
        "heads": 6,
        "head_dim": 20,
        "angles": 3,
        "causal": True,
        "window": 30,
    },
    "normed, capped and biased": {
        "heads": 1,
        "kv_heads": 1,
        "head_dim": 7,
        "norms": True,
        "bias": True,
        "cap": 2.0,
        "window": 40,
    },
}


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("case", ATTENTIONS)
def test_attention_agrees_with_float64(case, precision):
    model = attention_model(**ATTENTIONS[case], precision=precision)
    assert_close(model, Batch.of(texts()), TOLERANCES[precision])


@pytest.mark.parametrize(
    ("target", "precision"),
    [
        ("generic", "float32"),
        ("avx512", "float32"),
        ("avx512-vnni", "int8"),
        ("avx2-vnni", "int8"),
        ("avx512-bf16", "bfloat16"),
    ],
)
def test_attention_agrees_on_other_targets(target, precision):
    model = attention_model(**ATTENTIONS["grouped, rotated in part, in a window"], precision=precision)
    assert_close(model, Batch.of(texts()), TOLERANCES[precision], target=target)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_a_texts_bits_depend_on_no_other_text_and_on_no_thread(precision):
    model, many = attention_model(precision=precision), texts([*LENGTHS, *[40] * 100])
    batch = Batch.of(many)
    alone = np.vstack([built(model, threads=1)(Batch.of([text])) for text in many[:12]])
    for threads in (1, 2, 5):
        kernel = built(model, threads=threads)
        np.testing.assert_array_equal(kernel(batch)[: len(alone)], alone)
        np.testing.assert_array_equal(np.vstack([kernel(Batch.of([text])) for text in many[:12]]), alone)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_a_text_of_nans_leaves_its_neighbours_alone(precision):
    x = Input("x", 32)
    model = attention_model(precision=precision)
    huge = np.ones((VOCABULARY, 32), np.float32)
    huge[0] = 3e38
    overflow = Graph(MatMul(x, Weight("w", normal("w", 32, 32).values * 4)))
    steps = (
        *model.steps[:2],
        Lookup(("x",), (), Weight("x", huge), "id"),
        Call(("v",), ("x",), overflow),
        model.steps[-1],
    )
    kernel, sound = built(model_of(steps, 32), threads=1), [3, 4, 5]
    answers = kernel(Batch.of([[0] * 40, sound]))
    assert not np.isfinite(answers[:40]).all()
    np.testing.assert_array_equal(answers[40:], kernel(Batch.of([sound])))


@pytest.mark.parametrize("precision", TOLERANCES)
def test_a_cache_gives_the_bits_of_the_whole_text(precision):
    settings = ATTENTIONS["grouped, rotated in part, in a window"] | {"window": 300}
    kernel = built(attention_model(**settings, task="language model", precision=precision), threads=3)
    pair = texts([620, 620])
    whole = kernel(Batch.of(pair)).reshape(2, 620, -1)
    caches = [kernel.new_cache(), kernel.new_cache()]
    for stops in [(1, 200), (2, 201), (19, 256), (255, 257), (256, 258), (257, 513), (600, 514)]:
        new = [text[cache.length : stop] for text, cache, stop in zip(pair, caches, stops, strict=True)]
        np.testing.assert_array_equal(
            kernel.next_logits(Batch.of(new), caches), whole[[0, 1], np.array(stops) - 1]
        )
    caches[0].truncate(37)
    other = pair[0][:37] + pair[1][:5]
    logits = kernel.next_logits(Batch.of([other[caches[0].length :]]), caches[:1])
    np.testing.assert_array_equal(logits[0], kernel(Batch.of([other]))[-1])


@pytest.mark.parametrize("kind", ["first", "last", "mean", "max", "root", "weighted"])
def test_pools_agree_with_float64(kind):
    lookup = Lookup(("x",), (), normal("x", VOCABULARY, 13), "id")
    pool = Pool(
        ("y",), ("x",), kind, skips_prompt=kind != "max", padding_id=0 if kind in ("last", "mean") else None
    )
    batch = Batch.of([*texts(), [5, 6, 7, 0, 0], [0, 0]], prompt_tokens=2)
    assert_close(model_of([lookup, pool], 13, "embedder"), batch, 1e-5)


@pytest.mark.parametrize("storage", ["float16", "bfloat16", "int12", "int16"])
def test_a_lookup_reads_a_narrow_table(storage):
    table = normal("x", VOCABULARY, 13)
    dtype = {"float16": np.float16, "bfloat16": BFLOAT16}.get(storage)
    table = Weight("x", table.values.astype(dtype)) if dtype else table.rounded(Format(storage))
    model = model_of([Lookup(("x",), (), table, "id")], 13)
    assert_close(model, Batch.of(texts()))
    np.testing.assert_array_equal(built(model).unpack()[0].dense(), table.dense())


@pytest.mark.parametrize(
    "step",
    [
        Lookup(("x",), (), normal("x", 2, 5), "type"),
        Lookup(("x",), (), normal("x", MAX_LENGTH + 2, 5), "position", first_row=2, padding_id=1),
        Positions(("x",), ()),
    ],
)
def test_types_and_positions_are_each_texts_own(step):
    ids = texts()
    batch = Batch.of(ids, [[each % 2 for each in text] for text in ids])
    assert_close(model_of([step], step.table.shape[1] if isinstance(step, Lookup) else 1), batch)


def test_an_id_outside_the_table_reads_nothing_outside_it():
    model = model_of([Lookup(("x",), (), normal("x", VOCABULARY, 13), "id")], 13)
    np.testing.assert_array_equal(
        built(model)(Batch.of([[-(2**31), 2**31 - 1]])), model.weights[0].values[[0, -1]]
    )


def test_equal_layers_share_their_code_and_keep_their_weights():
    def layer(number):
        graph = Graph(Bias(MatMul(Input("x", 24), normal(f"w{number}", 24, 24)), normal(f"b{number}", 24)))
        return Call((f"x{number + 1}",), (f"x{number}",), graph)

    steps = [Lookup(("x0",), (), normal("x", VOCABULARY, 24), "id"), *map(layer, range(3))]
    model = model_of([*steps, dataclasses.replace(steps[1], outputs=("y",), inputs=("x3",))], 24)
    assert len(built(model).blocks) == 1
    assert_close(model, Batch.of(texts()), 1e-5)


def shortlisted(words=2999, width=70):
    """A language model with a shortlist, and the same model unrounded."""
    table = normal("table", words, width)
    steps = (
        Lookup(("x",), (), table, "id"),
        Attend(("mixed",), ("x", "x", "x"), 1, 1, 0.1, causal=True),
        Call(("y",), ("mixed",), Graph(MatMul(Input("x", width), normal("w", words, width)))),
    )
    exact = Model("test", steps, Interface("language model", words, words, MAX_LENGTH))
    rounded = exact.with_graphs(
        lambda g: run_passes(g, pipeline(roundings=[Rounding(("w",), INT8)]))[-1].graph
    )
    return add_shortlist(rounded, exact), exact


@pytest.mark.parametrize("best", [1, 7, 300, 5000])
def test_a_shortlist_gives_the_largest_logits_exactly(best):
    model, exact = shortlisted()
    batch, kernel = Batch.of([[token] for token in range(VOCABULARY)]), built(model)
    found = kernel.next_logits(batch, [kernel.new_cache() for _ in range(len(batch))], best)
    expected = answers_of(exact, batch)
    largest = np.argsort(-expected)[:, :best]
    # The rows are 16-bit integers.
    np.testing.assert_allclose(
        np.sort(found)[:, ::-1][:, :best], np.take_along_axis(expected, largest, 1), atol=0.01
    )
    np.testing.assert_allclose(
        *(np.take_along_axis(each, largest, 1) for each in (found, expected)), atol=0.01
    )
    assert best > 7 or np.mean(np.abs(found - expected) < 0.01) < 0.25


@pytest.fixture
def scratch_sizes(monkeypatch):
    """Gives each call just the scratch that it asks for, before a page that cannot be touched."""
    sizes = []

    def take_scratch(size):
        sizes.append(size)
        memory = guarded(size, at_end=True)
        memory[:] = 0xFF
        return size, address_of(memory), memory

    monkeypatch.setattr(block, "take_scratch", take_scratch)
    monkeypatch.setattr(block, "SPARE_SCRATCH", [])
    return sizes


def test_scratch_holds_no_values_for_cached_tokens_and_no_logits_for_each_token(scratch_sizes):
    model, _ = shortlisted()
    kernel, logits_bytes = built(model, threads=1), 4 * model.interface.width
    cache = kernel.new_cache()
    for length in (1, 600, 1):
        kernel.next_logits(Batch.of(texts([length])), [cache], 1)
    first, prompt, late = scratch_sizes
    assert prompt - first < 600 * logits_bytes / 4
    assert late - first < 600 * 1024  # A key has its own 70 + 70 numbers, and a score for 24 queries.


def test_a_shortlists_logits_depend_on_no_other_text_and_no_thread(scratch_sizes):
    model, _ = shortlisted()

    def logits(kernel, ids):
        return kernel.next_logits(Batch.of(ids), [kernel.new_cache() for _ in ids], 7)

    ids, alone = texts([1, 3, 1, 2, 5, 1, 1]), built(model, threads=1)
    expected = np.concatenate([logits(alone, [text]) for text in ids])
    np.testing.assert_array_equal(logits(built(model, threads=5), ids), expected)


def test_scratch_grows_in_proportion_to_a_long_text(scratch_sizes):
    model = attention_model(causal=True)
    model = dataclasses.replace(model, interface=dataclasses.replace(model.interface, max_length=8192))
    kernel, [text] = built(model), texts([8192])
    kernel(Batch.of([text[:2048]]))
    last = kernel(Batch.of([text]))[-1]
    assert scratch_sizes[1] <= 4 * scratch_sizes[0]
    q, k, v = (weight.dense(np.float64)[text] for weight in model.weights)
    np.testing.assert_allclose(last, attend(model.steps[-1], q[-1:], k, v)[0], atol=1e-5)


@pytest.mark.parametrize("threads", [1, 7, 33])
def test_uneven_groups_stay_within_their_scratch(scratch_sizes, threads):
    attention = attention_model()
    model = model_of(
        [*attention.steps, Pool(("z",), ("y",), "mean"), Call(("out",), ("z",), DENSE)], 5, "embedder"
    )
    for lengths in ([1], [1] * 1025, [255, 513, 255, 1, 700, 2], [1, 31, 33] * 51):
        assert_close(model, Batch.of(texts(lengths)), 2e-5, threads=threads)


def test_no_schedule_changes_a_bit():
    kernel, batch = built(attention_model(precision="int8")), Batch.of(texts([*LENGTHS, *[40] * 100]))
    first, [tokens] = kernel(batch), kernel.token_ranges
    choices = kernel.choices(tokens)
    for place in (0, -1):
        kernel.set_schedule(tokens, {knob: values[place] for knob, values in choices.items()})
        np.testing.assert_array_equal(kernel(batch), first)
    assert kernel.time(tokens) > 0
    with pytest.raises(UnsupportedError):
        kernel.set_schedule(tokens, {"query_rows": 25})
