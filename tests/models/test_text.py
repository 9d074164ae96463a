"""`encode` and `predict`, against sentence-transformers and transformers."""

import dataclasses
import multiprocessing
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models

import ffncc
from ffncc.runtime.model import CompiledModel
from ffncc.runtime.tokenizer import TextTokenizer
from tests import tiny_checkpoints as tiny
from tests.tiny_checkpoints import PAIRS, TEXTS

PROMPTS = {"query": "the sea: ", "passage": "sand "}


def close(ours, theirs):
    assert np.shape(ours) == np.shape(theirs)
    np.testing.assert_allclose(ours, theirs, atol=2e-5)


def on_numpy(folder, **options):
    return ffncc.compile(ffncc.load_model(folder, **options), backend="numpy")


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tiny.write_embedder(
        tmp_path_factory.mktemp("embedder"),
        include_prompt=False,
        normalize=False,
        max_seq_length=20,
        prompts=PROMPTS,
        default_prompt_name="passage",
    )
    return folder, on_numpy(folder)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prompt_name": "query"},
        {"prompt_name": "document"},
        {"prompt": "a cat, ", "normalize_embeddings": True},
        {"prompt": "", "truncate_dim": 5, "normalize_embeddings": True},
        {"truncate_dim": 500},
    ],
    ids=str,
)
def test_encode_stands_in_for_sentence_transformers(embedder, options):
    folder, f = embedder
    expected = tiny.reference_embeddings(folder, TEXTS, **options)
    close(f.encode(TEXTS, batch_size=2, **options), expected)
    close(f.encode(np.array(TEXTS), **options), expected)
    close(f.encode(TEXTS[0], **options), expected[0])
    assert f.encode([], **options).shape == (0, expected.shape[1])


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["a", None], {}, r"texts\[1\]: is None; expected a text"),
        (["a", float("nan")] * 20_000, {}, r"texts\[1\]: is nan"),
        (["a", "b\udc80"], {}, r"texts\[1\]: has the lone surrogate"),
        (b"a", {}, "texts: is b'a'"),
        ([[1, 2]], {}, "expected a text, or a pair"),
        ("a", {"prompt_name": "qeury"}, "set it to one of: query, document, passage"),
        ("a", {"truncate_dim": 0}, "truncate_dim is 0"),
        ("a", {"batch_size": -1}, "batch_size is -1"),
    ],
    ids=range(8),
)
def test_bad_texts_and_options_are_named(embedder, texts, options, message):
    with pytest.raises(ffncc.InputError, match=message):
        embedder[1].encode(texts, **options)


def test_the_wrong_verb_names_the_right_one(embedder, compiled):
    with pytest.raises(ffncc.InputError, match="this embedder cannot predict; use encode"):
        embedder[1].predict(["a"])
    with pytest.raises(ffncc.InputError, match="this classifier cannot generate; use predict"):
        compiled("bert", "reranker").generate("a")


def test_a_checkpoint_without_a_tokenizer_takes_only_ids(tmp_path):
    with pytest.raises(ffncc.InputError, match="has no tokenizer; call it on token ids"):
        on_numpy(tiny.write_checkpoint(tmp_path, "bert", tokenizer=False)).encode("a")


@pytest.mark.parametrize(
    ("case", "head"), [("bert", "reranker"), ("roberta", "classifier"), ("distilbert", "tagger")]
)
def test_predict_gives_the_logits_of_transformers(checkpoint, compiled, case, head):
    folder, f = checkpoint(case, head), compiled(case, head)
    for inputs in (TEXTS, PAIRS):
        expected = tiny.reference_answers(folder, *tiny.reference_tokens(folder, inputs))
        for ours, theirs in zip(f.predict(inputs), expected, strict=True):
            close(ours, theirs)
    close(f.predict(TEXTS[0]), f.predict(TEXTS)[0])
    assert len(f.predict([])) == 0


def test_only_a_reranker_takes_a_bare_pair(compiled):
    reranker, classifier = compiled("bert", "reranker"), compiled("roberta", "classifier")
    close(reranker.predict(PAIRS[0]), reranker.predict(PAIRS)[0])
    close(classifier.predict(PAIRS[0]), classifier.predict(list(PAIRS[0])))


def test_a_text_with_no_tokens_has_a_zero_embedding(tmp_path):
    folder = tiny.write_embedder(tmp_path, "gpt2")
    f = on_numpy(folder)
    close(f.encode(["", TEXTS[0], ""])[1], tiny.reference_embeddings(folder, TEXTS[0]))
    assert not f.encode(["", TEXTS[0], ""])[::2].any()
    assert not f.encode("").any()


@pytest.mark.parametrize("baked", ["padding", "truncation"])
def test_settings_baked_into_the_tokenizer_change_nothing(tmp_path, baked):
    folder = tiny.write_checkpoint(tmp_path, "bert")
    expected = on_numpy(folder).encode(TEXTS)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding(length=40) if baked == "padding" else tokenizer.enable_truncation(4)
    tokenizer.save(str(folder / "tokenizer.json"))
    np.testing.assert_array_equal(on_numpy(folder).encode(TEXTS), expected)


_RUNS = st.tuples(
    st.sampled_from(["the sea ", "sand, ", "cat", " ", "x" * 101 + " ", "你好", "12", "\n"]),
    st.sampled_from([1, 9, 300, 1200]),
)
_LONG_TEXTS = st.lists(_RUNS, max_size=3).map(lambda runs: "".join(text * count for text, count in runs))


@pytest.mark.parametrize(("case", "side"), [("bert", "right"), ("roberta", "left"), ("xlm-roberta", "right")])
def test_long_texts_and_pairs_are_cut_as_transformers_cuts_them(compiled, case, side):
    interface = compiled(case, "classifier").interface
    ours = TextTokenizer(interface, dataclasses.replace(interface.text, cut_side=side))
    theirs = tiny.make_tokenizer(tiny.CASES[case][0], truncation_side=side)

    # When both texts are too long, the one with more tokens keeps one more.
    @example(("the sea " * 300, "the sand " * 301))
    @example(("the sand " * 300, "the sea " * 301))
    @example(("the sea " * 301, "the sand " * 300))
    @example(("the sand " * 300, "the sea " * 300))
    @settings(max_examples=25)
    @given(_LONG_TEXTS | st.tuples(st.just("the cat sat"), _LONG_TEXTS))
    def check(item):
        expected = theirs([item], truncation=True, max_length=tiny.MAX_LENGTH)
        batch = ours.batch([item], range(1), "", False)
        assert batch.ids.tolist() == expected["input_ids"][0]
        assert batch.types.tolist() == expected.get("token_type_ids", [[0] * len(batch.ids)])[0]

    check()


@pytest.mark.parametrize("length", [20000, 20001, 20002])
def test_a_long_repeat_is_split_as_a_whole(compiled, length):
    """The letters that no piece of three takes go with the first one, so the start depends on the end."""
    whole = Tokenizer(models.Unigram([("b", -1.0), ("ba", -1.0), ("baa", -1.0), ("aaa", -1.0), ("a", -9.0)]))
    interface, text = compiled("xlm-roberta", "classifier").interface, "b" + "a" * length
    ours = TextTokenizer(interface, dataclasses.replace(interface.text, tokenizer=whole.to_str()))
    assert ours.single(text, "").ids.tolist() == whole.encode(text).ids[: tiny.MAX_LENGTH]


@pytest.mark.parametrize("filler", ["the sea ", "abcdefg", " "])
def test_a_text_of_100_megabytes_is_cut_quickly(compiled, filler):
    f = compiled("bert", "reranker")
    huge, short = (f"sand {filler * (size // len(filler))} cat" for size in (100_000_000, 1000))
    start = time.process_time()
    close(f.predict([huge, ("a", huge)]), f.predict([short, ("a", short)]))
    assert time.process_time() - start < 3


class CountingKernel:
    """Answers with each text's length, so that long lists take no time."""

    def __init__(self, width):
        self.width, self.calls, self.interrupted_at = width, 0, None

    def __call__(self, batch):
        self.calls += 1
        if self.calls == self.interrupted_at:
            raise KeyboardInterrupt
        return np.repeat(batch.lengths[:, None], self.width, 1).astype(np.float32)


@pytest.fixture
def counting(compiled):
    f = compiled("bert", "base")
    report = dataclasses.replace(f.report, flops_per_token=10**9)
    return CompiledModel(CountingKernel(f.interface.width), f.interface, report, f.options)


def test_many_texts_keep_their_order_and_need_only_the_answers_memory(counting):
    lengths = np.random.default_rng(0).integers(3, size=100_000)
    texts = ["a " * length for length in lengths]
    counting.encode(texts[:1000])
    tracemalloc.start()
    answers = counting.encode(texts)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(answers[:, 0], lengths + 2)
    assert peak < answers.nbytes + 1e6


def test_ctrl_c_ends_a_long_list_and_its_thread(counting):
    threads, counting.kernel.interrupted_at = threading.active_count(), 3
    with pytest.raises(KeyboardInterrupt):
        counting.encode(TEXTS * 10_000)
    assert threading.active_count() == threads
    assert counting.encode("a")[0] == 3


@pytest.mark.parametrize(
    ("terminal", "wanted", "shown"),
    [(True, None, True), (False, None, False), (True, False, False), (False, True, True)],
)
def test_a_long_list_shows_its_progress(counting, monkeypatch, capsys, terminal, wanted, shown):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    counting.encode(TEXTS * 100, show_progress_bar=wanted)
    assert ("%" in capsys.readouterr().err) == shown


def test_threads_and_forked_processes_get_the_same_answers(embedder):
    f, texts = embedder[1], TEXTS * 20
    names = ["query", "passage"] * 3
    expected = [f.encode(texts, prompt_name=name) for name in names]
    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_array_equal(
            list(pool.map(lambda n: f.encode(texts, prompt_name=n), names)), expected
        )
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(f.encode(texts)), daemon=True)
    child.start()
    np.testing.assert_array_equal(results.get(timeout=60), expected[1])
    child.join()
