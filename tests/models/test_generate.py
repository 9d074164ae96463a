"""`generate`, against transformers."""

import dataclasses
import functools
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import ffncc
from ffncc.runtime.generation.chat import render_chat
from ffncc.runtime.generation.detokenizer import Detokenizer
from ffncc.runtime.generation.generator import TextGenerator
from ffncc.runtime.model import CompiledModel
from tests import tiny_checkpoints as tiny

LM = "language model"
CHAT = [{"role": "system", "content": "<b>é"}, {"role": "user", "content": "The cat?"}]
reference_model = functools.cache(tiny.reference_model)


def their_ids(folder, ids, **settings):
    given = torch.tensor([ids])
    output = reference_model(folder).generate(given, attention_mask=torch.ones_like(given), **settings)
    return output[0, len(ids) :].tolist()


class Watched:
    """A decoding kernel that records what it is asked to read, and the caches that are alive."""

    runs_here = True

    def __init__(self, kernel):
        self.kernel, self.describe, self.steps = kernel, kernel.describe, []
        self.caches, self.interrupted_at = [], None

    def __call__(self, batch):
        return self.kernel(batch)

    def new_cache(self):
        self.caches.append(weakref.ref(cache := self.kernel.new_cache()))
        return cache

    def next_logits(self, batch, caches, best=0):
        self.steps.append(batch.lengths.tolist())
        logits = self.kernel.next_logits(batch, caches)
        if len(self.steps) == self.interrupted_at:
            raise KeyboardInterrupt
        return logits


def with_kernel(f, kernel, **changes):
    return CompiledModel(kernel, dataclasses.replace(f.interface, **changes), f.report, f.options)


@pytest.fixture
def f(compiled):
    plain = compiled("mistral", LM)
    return with_kernel(plain, Watched(plain.kernel))


@pytest.mark.parametrize("case", ["gpt2", "gpt_neo", "opt", "mistral", "qwen3", "gemma3_text", "mixtral"])
def test_greedy_ids_are_those_of_transformers_across_a_windows_edge(checkpoint, compiled, case):
    prompts = tiny.random_ids((1, 4, 15))
    expected = [their_ids(checkpoint(case, LM), ids, max_new_tokens=12) for ids in prompts]
    assert compiled(case, LM).generate(prompts, max_new_tokens=12) == expected


@pytest.mark.parametrize("backend", ["tvm", "onnx"])
def test_each_backend_gives_the_ids_of_transformers_when_a_prompt_grows(checkpoint, compiled, backend):
    f, prompts = compiled("mistral", LM, backend), tiny.random_ids((2, 19))
    for _ in range(2):
        expected = [their_ids(checkpoint("mistral", LM), ids, max_new_tokens=7) for ids in prompts]
        assert f.generate(prompts, max_new_tokens=7) == expected
        prompts = [[*ids, *new, 9] for ids, new in zip(prompts, expected, strict=True)]


def test_the_penalty_and_the_end_token_work_as_in_transformers(checkpoint, f):
    folder, [ids] = checkpoint("mistral", LM), tiny.random_ids([9])
    free = f.generate(ids, max_new_tokens=30)
    for named in [
        {"repetition_penalty": 0.5},
        {"repetition_penalty": 3.0},
        {"eos_token_id": [free[3], free[6]]},
        {"eos_token_id": free[3], "min_new_tokens": 4},
    ]:
        ours = f.generate(ids, max_new_tokens=30, **named)
        assert ours == their_ids(folder, ids, max_new_tokens=30, **named)
        assert ours != free or named == {"repetition_penalty": 3.0}


@pytest.mark.parametrize("case", ["gpt2", "llama"])
def test_text_and_chats_are_those_of_transformers(checkpoint, compiled, case):
    folder, f = checkpoint(case, LM), compiled(case, LM)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    decode = functools.partial(tokenizer.decode, skip_special_tokens=True)
    ids, chat_ids = (
        tokenizer("The cat").input_ids,
        tokenizer.apply_chat_template(CHAT, add_generation_prompt=True).input_ids,
    )
    text, answer = f.generate(["The cat", CHAT], max_new_tokens=4)
    assert "The cat" + text == decode(ids + their_ids(folder, ids, max_new_tokens=4))
    assert answer == decode(their_ids(folder, chat_ids, max_new_tokens=4))
    assert f.generate(CHAT, max_new_tokens=4) == answer


def test_an_empty_text_begins_with_the_start_token(compiled):
    f = compiled("gpt2", LM)
    start = f.interface.generation["bos_token_id"]
    assert f.generate("", max_new_tokens=3) == f.tokenizer.decode(f.generate([start], max_new_tokens=3))
    assert f.generate([]) == []
    assert f.generate("a", max_new_tokens=0) == ""


def test_a_stream_has_the_same_pieces_and_reads_no_further_than_asked(compiled):
    plain = compiled("gpt2", LM)
    f = with_kernel(plain, Watched(plain.kernel))
    assert next(f.generate([7, 8], stream=True)) == plain.generate([7, 8])[0]
    assert f.kernel.steps == [[2]]
    assert "".join(f.generate("The cat", stream=True)) == f.generate("The cat")
    pieces = list(f.generate([[7, 8], [9]], max_new_tokens=3, stream=True))
    assert [[p for at, p in pieces if at == n] for n in (0, 1)] == f.generate([[7, 8], [9]], max_new_tokens=3)


def test_a_stop_string_ends_the_text_before_it(compiled):
    f, named = compiled("gpt2", LM), {"temperature": 2, "seed": 0}
    whole = f.generate("The cat", **named)
    stop = next(whole[at : at + 3] for at in range(5, len(whole)) if whole[at : at + 3].isascii())
    assert f.generate("The cat", stop=["never", stop], **named) == whole[: whole.index(stop)]
    ids = f.generate(f.tokenizer.encode("The cat").ids, stop=stop, **named)
    assert stop in f.tokenizer.decode(ids)
    assert stop not in f.tokenizer.decode(ids[:-1])


@pytest.mark.parametrize("kind", ["GPT2", "Llama"])
def test_streamed_text_is_whole_characters_and_never_part_of_a_stop_string(kind):
    tokenizer = tiny.make_tokenizer(kind).backend_tokenizer
    context = tokenizer.encode("sé", add_special_tokens=False).ids
    words = st.lists(st.sampled_from([" the", " sea", "é", "🙂", "你", "\n", " "]), min_size=1, max_size=9)

    @given(words.map("".join), st.lists(st.sampled_from(["e s", "🙂你", "\n\n", "a t"]), max_size=2))
    def check(text, stops):
        ids = tokenizer.encode("sé" + text, add_special_tokens=False).ids[len(context) :]
        stream, pieces = Detokenizer(tokenizer, context, stops), []
        for at, token in enumerate(ids, 1):
            pieces += [] if stream.stopped else [stream.add([token], at == len(ids))]
        assert "".join(pieces) == text[: min((text.index(s) for s in stops if s in text), default=None)]

    check()


def test_sampled_tokens_depend_only_on_the_prompt_and_the_seed(f):
    prompts, named = tiny.random_ids([3, 9] * 20), {"max_new_tokens": 3, "temperature": 1.5, "seed": 5}
    alone = [with_kernel(f, f.kernel.kernel).generate(ids, **named) for ids in prompts]
    assert f.generate(prompts, **named) == alone
    assert max(map(len, f.kernel.steps)) == 32
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda ids: f.generate(ids, **named), prompts)) == alone
    assert f.generate(prompts, **named | {"seed": 6}) != alone
    assert f.generate(prompts, **named | {"seed": None}) != f.generate(prompts, **named | {"seed": None})


def test_a_prompt_reads_only_what_its_cache_lacks(f):
    [first] = tiny.random_ids([12])
    reply = f.generate(first, max_new_tokens=4)
    for ids, unread in [([*first, *reply, 9, 9], 3), (first, 1), ([*first[:8], 7, 7], 2), ([7, *first], 13)]:
        f.kernel.steps.clear()
        assert f.generate(ids, max_new_tokens=2) == with_kernel(f, f.kernel.kernel).generate(
            ids, max_new_tokens=2
        )
        assert f.kernel.steps == [[unread], [1]]


def test_a_cache_that_forgets_more_than_asked_is_read_again(f, monkeypatch):
    [ids] = tiny.random_ids([12])
    expected = f.generate(ids, max_new_tokens=4)
    kind = type(f.kernel.new_cache())
    truncate = kind.truncate
    monkeypatch.setattr(kind, "truncate", lambda cache, length: truncate(cache, length // 8 * 8))
    assert f.generate(ids, max_new_tokens=4) == expected
    assert f.kernel.steps[-4] == [4]


def test_long_prompts_are_read_in_several_steps(f):
    prompts = tiny.random_ids([23, 1, 12])
    expected = with_kernel(f, f.kernel.kernel).generate(prompts, max_new_tokens=4)
    generator = TextGenerator(f.kernel, f.interface, None, tokens_at_once=10)
    assert generator.generate(prompts, False, {}, {"max_new_tokens": 4}) == expected
    assert max(map(sum, f.kernel.steps)) <= 10 + len(prompts)


def test_open_streams_have_caches_of_their_own(f):
    [ids] = tiny.random_ids([5])
    expected = f.generate(ids, max_new_tokens=6)
    streams = [f.generate(ids, max_new_tokens=6, stream=True) for _ in range(2)]
    assert list(zip(*streams, strict=True)) == list(zip(expected, expected, strict=True))


def test_caches_do_not_pile_up_and_an_interrupted_one_is_dropped(f):
    prompts = tiny.random_ids([4] * 20)
    for ids in prompts:
        next(f.generate(ids, stream=True))
    assert len(f.kernel.caches) == 1
    expected = f.generate(prompts, max_new_tokens=2)
    gc.collect()
    assert sum(cache() is not None for cache in f.kernel.caches) == 8
    f.kernel.interrupted_at = len(f.kernel.steps) + 2
    with pytest.raises(KeyboardInterrupt):
        f.generate(prompts, max_new_tokens=2)
    assert f.generate(prompts, max_new_tokens=2) == expected


def test_the_models_length_is_a_clear_limit(f):
    [ids] = tiny.random_ids([tiny.MAX_LENGTH - 2])
    assert (
        len(f.generate(ids, eos_token_id=[])) == len(f.generate(ids, max_new_tokens=3, eos_token_id=[])) == 3
    )
    with pytest.raises(ffncc.InputError, match=r"past the model's length of 48; .* at most 3"):
        f.generate(ids, max_new_tokens=4, stream=True)
    with pytest.raises(ffncc.InputError, match=r"prompt\[1\]: is longer than the model's 48 tokens"):
        f.generate(["a", "the sea " * 10_000_000])
    assert len(with_kernel(f, f.kernel, generation={"max_new_tokens": 2}).generate([7])) == 2


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([7, 400], r"prompt\[1\]: is 400"),
        ([[7], []], r"prompt\[1\]: has no tokens"),
        (None, "prompt: is None"),
        (CHAT[0], "expected a text, a list of ids or a list of chat messages"),
        ([{"text": "a"}], r"prompt\[0\]: is no message"),
    ],
)
def test_a_bad_prompt_is_named(f, prompt, message):
    with pytest.raises(ffncc.InputError, match=message):
        f.generate(prompt)


def test_a_template_renders_as_in_transformers(f):
    template = """{{ bos_token }}
    {% for message in messages %}
        {% if loop.index > 5 %}{% break %}{% endif %}
        {% generation %}{{ message | tojson }}{% endgeneration %}
    {% endfor %}
    {{ tools }} {{ mood }} {{ strftime_now('%%') }} {{ add_generation_prompt }}
"""
    text = dataclasses.replace(f.interface.text, chat_template=template)
    assert render_chat("prompt", CHAT, text, {"mood": "calm"}) == tiny.make_tokenizer(
        "Llama"
    ).apply_chat_template(
        CHAT, chat_template=template, tokenize=False, add_generation_prompt=True, mood="calm"
    )


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{{ raise_exception('no system role') }}", "failed on it: no system role"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% if %}", "failed on it"),
    ],
)
def test_a_template_stays_in_its_sandbox_and_fails_clearly(f, template, message):
    text = dataclasses.replace(f.interface.text, chat_template=template)
    with pytest.raises(ffncc.InputError, match=message):
        with_kernel(f, f.kernel, text=text).generate(CHAT)
