import numpy as np
import pytest
from tokenizers import processors

import ffncc
from ffncc.hosts.text import TextSample, open_tokenizer
from tests.tiny_text import LINES, WORDS, write_tokenizer


@pytest.fixture
def tokenizer(tmp_path):
    return open_tokenizer(str(write_tokenizer(tmp_path)))


def batch_of(tmp_path, tokenizer, content):
    (tmp_path / "text.txt").write_bytes(content)
    return TextSample.from_file(tmp_path / "text.txt", tokenizer).batch()


def test_every_word_of_a_short_file_is_in_the_batch_with_its_id(tmp_path, tokenizer):
    batch = batch_of(tmp_path, tokenizer, "\n".join(LINES).encode())
    assert [word for word in batch.words if word != "[CLS]"] == " ".join(LINES).split()
    assert [WORDS[at] for at in batch.ids[batch.mask == 1]] == batch.words
    assert set(batch.ids[:, 0]) == {WORDS.index("[CLS]")} and set(batch.ids[batch.mask == 0]) == {0}
    assert list(batch.feeds(["attention_mask", "pixel_values", "input_ids"])) == [
        "attention_mask",
        "input_ids",
    ]


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_tab_separates_a_pair(side, tmp_path, tokenizer):
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A", "[CLS] $A [CLS] $B:1", special_tokens=[("[CLS]", 1)]
    )
    tokenizer.enable_padding(direction=side)
    pairs = [(f"w{n} w5", f"w7 w8 w{n}" + " w9" * (n % 3)) for n in range(10, 40)]
    batch = batch_of(tmp_path, tokenizer, "\n".join(map("\t".join, pairs)).encode())
    feeds, expected = batch.feeds(["input_ids", "token_type_ids"]), tokenizer.encode_batch(pairs)
    assert feeds["input_ids"].tolist() == [each.ids for each in expected]
    assert feeds["token_type_ids"].tolist() == [each.type_ids for each in expected]
    assert [WORDS[at] for at in batch.ids[batch.mask == 1]] == batch.words


@pytest.mark.parametrize(("size", "length"), [(1, 8), (5, 200), (None, 512), (7, None), (64, 32)])
def test_batches_have_the_shape_that_a_model_fixes(size, length, tmp_path, tokenizer):
    (tmp_path / "text.txt").write_text("\n".join(LINES))
    batches = TextSample.from_file(tmp_path / "text.txt", tokenizer).split(size=size, length=length).pieces
    assert all(b.ids.shape == (size or len(b.ids), length or b.ids.shape[1]) for b in batches)
    assert sum(batch.mask.sum() for batch in batches) >= 256


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\r\n", "\r", " \n\n\t\n"])
def test_a_file_gives_the_same_batch_however_it_was_saved(encoding, end, tmp_path, tokenizer):
    plain = batch_of(tmp_path, tokenizer, "\n".join(LINES).encode())
    assert np.array_equal(batch_of(tmp_path, tokenizer, end.join(LINES).encode(encoding)).ids, plain.ids)


@pytest.mark.parametrize("separator", [" ", "\n"])
def test_a_long_file_gives_a_batch_of_bounded_size(separator, tmp_path, tokenizer):
    words = np.random.default_rng(0).choice(WORDS[3:], (40_000, 10))
    batch = batch_of(tmp_path, tokenizer, separator.join(map(" ".join, words)).encode())
    assert 1024 <= batch.mask.sum() <= batch.ids.size < 1300 and batch.ids.shape[1] <= 128


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "is empty"),
        (b"w3 w4", "has 3 tokens"),
        (b"caf\xe9 w3", "not UTF-8"),
        (b"\0\1", "not text"),
        (b"w3\r\nw4\tw5\t1", "line 2 has 3 columns"),
    ],
)
def test_a_file_that_cannot_serve_is_refused_with_the_cause(content, message, tmp_path, tokenizer):
    with pytest.raises(ffncc.InputError, match=f"text.txt: .*{message}"):
        batch_of(tmp_path, tokenizer, content)


def test_a_missing_or_broken_tokenizer_is_named(tmp_path):
    with pytest.raises(ffncc.InputError, match=r"tokenizer\.json: cannot read it"):
        open_tokenizer(str(tmp_path))
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(ffncc.InputError, match="is not a tokenizer"):
        open_tokenizer(str(tmp_path))


def test_a_lines_pieces_stay_together_and_count_once(tokenizer):
    rng = np.random.default_rng(0)
    lines = [" ".join(rng.choice(WORDS[4 + 4 * n : 8 + 4 * n], 150)) for n in range(10)]  # No word is in two.
    split = TextSample("sample", lines, tokenizer).split(16)
    planned, unseen = (
        {w for batch in part for w in batch.words} for part in (split.calibration, split.held_out)
    )
    assert split.counts == [5, 0, 5] and planned & unseen == {"[CLS]"}


def test_one_long_line_is_planned_on_and_supports_no_promise(tokenizer):
    split = TextSample("sample", [" ".join(LINES)], tokenizer).split(16)
    assert split.calibration and split.held_out and split.counts[2] == 0
