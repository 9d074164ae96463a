"""Makes a sample from a file of text, with no PyTorch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tokenizers import Encoding, Tokenizer

from ffncc.compiler.planner.sample import MIN_TOKENS
from ffncc.frontends.wording import blaming
from ffncc.ir import Array
from ffncc.support.errors import InputError, reason
from ffncc.support.inputs import AnyPath, protect
from ffncc.support.lines import SAMPLE_CHARACTERS, read_lines

TOKENS = 1024  # of text in a sample, which bounds the time to plan however long the file
_MOST_POSITIONS = 8 * TOKENS  # padding included, in a model of fixed length
LONGEST, _SHORTEST = 128, 16  # sequences
_MOST_CHARACTERS = 16  # for each token of a pair, whose text is cut before it is tokenized
TOKENIZER_FILE = "tokenizer.json"
_PADDINGS = ("[PAD]", "<pad>", "<|pad|>")

_Line = tuple[str, ...]  # one text, or a pair


@dataclass(frozen=True)
class Batch:
    """Padded sequences of tokens. `words` has the text of each real token, and `types` its side of a pair."""

    ids: Array
    mask: Array
    words: list[str]
    types: Array | None = None

    def feeds(self, names: Iterable[str]) -> dict[str, Array]:
        """Gives those of a model's inputs that text determines, as int64."""
        known = {
            "input_ids": self.ids,
            "attention_mask": self.mask,
            "token_type_ids": np.zeros_like(self.ids) if self.types is None else self.types,
            "position_ids": np.maximum(self.mask.cumsum(-1) - 1, 0),
        }
        return {name: known[name] for name in names if name in known}


class TextFile:
    """A file of sample text and its tokenizer. Each line is a text, or a pair with a tab between."""

    def __init__(self, path: AnyPath, tokenizer: Tokenizer) -> None:
        self.path, self._lines = path, _lines(path)
        self._tokenizer = tokenizer = Tokenizer.from_str(tokenizer.to_str())
        padding, usual = tokenizer.padding or {}, map(tokenizer.token_to_id, _PADDINGS)
        self._pad_id = padding.get("pad_id", next((at for at in usual if at is not None), 0))
        self._pads_left = padding.get("direction") == "left"
        self._limit = (tokenizer.truncation or {}).get("max_length", LONGEST)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        # So that one long line does not leave the batch mostly padding.
        self._usual = int(np.quantile(list(map(len, self._encode(self._lines))), 0.75))
        has_pairs = any(len(line) == 2 for line in self._lines)
        self.shortest: int = tokenizer.num_special_tokens_to_add(has_pairs) + 1 + has_pairs

    def batches(
        self, longest: int = LONGEST, size: int | None = None, length: int | None = None
    ) -> list[Batch]:
        """Draws about `TOKENS` tokens, in sequences of at most `longest`. Long texts are cut into pieces.

        A model of fixed shape gives the `size` of its batches, or the `length` of its sequences, or both.
        """
        longest = length or min(longest, LONGEST, self._limit, max(_SHORTEST, self._usual))
        if longest < self.shortest:
            raise InputError(
                f"{self.path}: needs sequences of {self.shortest} tokens; the model takes {longest}"
            )
        pieces = self._pieces(longest)
        lengths = np.array([len(piece) for _, piece in pieces])
        # Longer pieces are likelier to be drawn, since they need less padding.
        order = np.argsort(np.random.default_rng(0).exponential(size=len(pieces)) / lengths**3)
        totals = np.cumsum([0, *lengths[order]])
        if totals[-1] < MIN_TOKENS:
            raise InputError(
                f"{self.path}: has {totals[-1]} tokens; give at least {MIN_TOKENS}, and {TOKENS} is better"
            )
        count = int((totals[:-1] < TOKENS).sum())
        if length:
            count = min(count, max(_MOST_POSITIONS // length, int((totals[:-1] < 2 * MIN_TOKENS).sum())))
        size = size or count
        chosen = np.sort(np.resize(order, -(-count // size) * size)).reshape(-1, size)
        return [self._padded([pieces[at] for at in row], length) for row in chosen]

    def _encode(self, lines: Sequence[_Line]) -> list[Encoding]:
        return list(self._tokenizer.encode_batch([line if len(line) == 2 else line[0] for line in lines]))

    def _pieces(self, longest: int) -> list[tuple[_Line, Encoding]]:
        """Cuts each text into pieces. A pair keeps only its start, since its pieces would multiply."""
        self._tokenizer.enable_truncation(longest)
        most = _MOST_CHARACTERS * longest
        lines = [line if len(line) == 1 else tuple(text[:most] for text in line) for line in self._lines]
        return [
            (line, piece)
            for line, start in zip(lines, self._encode(lines), strict=True)
            for piece in (start, *(start.overflowing if len(line) == 1 else ()))
            if len(piece)
        ]

    def _padded(self, pieces: Sequence[tuple[_Line, Encoding]], length: int | None) -> Batch:
        lengths = np.array([len(piece) for _, piece in pieces])
        mask = np.arange(length or lengths.max()) < lengths[:, None]
        mask = mask[:, ::-1] if self._pads_left else mask
        ids, types = np.full(mask.shape, self._pad_id, np.int64), np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate([piece.ids for _, piece in pieces])
        types[mask] = np.concatenate([piece.type_ids for _, piece in pieces])
        words = [
            line[side or 0][start:stop].strip() or token
            for line, piece in pieces
            for side, (start, stop), token in zip(
                piece.sequence_ids, piece.offsets, piece.tokens, strict=True
            )
        ]
        return Batch(ids, mask.astype(np.int64), words, types)


def text_batch(path: AnyPath, tokenizer: Tokenizer, longest: int = LONGEST) -> Batch:
    """Draws one batch from a file, for a model that takes any shape."""
    return TextFile(path, tokenizer).batches(longest)[0]


def _lines(path: AnyPath) -> list[_Line]:
    lines = read_lines(path, SAMPLE_CHARACTERS)
    return list(dict.fromkeys(tuple(map(str.strip, line.columns())) for line in lines))


def open_tokenizer(source: str, revision: str | None = None) -> Tokenizer:
    """Opens a tokenizer.json, the one in a folder, or a hub model's. None of these runs code."""
    path = Path(source).expanduser()
    if path.is_dir():
        path /= TOKENIZER_FILE
    elif not path.exists() and path.suffix.lower() != ".json":
        from ffncc.frontends.checkpoint.hub import Repository  # Slow to import.

        with blaming(source):
            path = Repository(source, revision).path(TOKENIZER_FILE)
    protect(path)
    try:
        return Tokenizer.from_str(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {reason(error)}") from error
    except Exception as error:  # The library has no class of its own.
        raise InputError(f"{path}: is not a {TOKENIZER_FILE} ({error})") from error
