"""Makes a sample from texts, with no PyTorch."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tokenizers import Encoding, Tokenizer

from ffncc.compiler.budget.sample import GIVEN, SHIPPED, Split, Text, shipped_texts, split_indices
from ffncc.compiler.planner.sample import MIN_TOKENS
from ffncc.frontends.wording import blaming
from ffncc.hosts.examples import POSITIONS_AT_ONCE
from ffncc.ir import Array
from ffncc.support.errors import InputError, reason
from ffncc.support.inputs import AnyPath, protect
from ffncc.support.lines import SAMPLE_CHARACTERS, read_lines
from ffncc.support.options import Options

TOKENS = 1024  # of text in a block's sample, which bounds the time to plan however long the file
LONGEST, _SHORTEST = 128, 16  # sequences
WHOLE_LONGEST = 512  # for a whole model
_MANY = 64  # lines. Fewer are cut as short as a block's, which gives more inputs.
_MOST_PIECES = 360  # of all lines together, unless each gives only one. This bounds the time to plan.
_MOST_CHARACTERS = 16  # for each token of a pair, whose text is cut before it is tokenized
TOKENIZER_FILE = "tokenizer.json"
_PADDINGS = ("[PAD]", "<pad>", "<|pad|>")

_Line = tuple[str, ...]  # one text, or a pair


@dataclass(frozen=True)
class PaddedBatch:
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


class TextSample:
    """Sample texts and their tokenizer. `name` is for messages, and `source` says whose the texts are."""

    def __init__(self, name: str, texts: Sequence[Text], tokenizer: Tokenizer, source: str = GIVEN) -> None:
        self.name, self.source = name, source
        self._lines = list(dict.fromkeys((text,) if isinstance(text, str) else tuple(text) for text in texts))
        self._tokenizer = tokenizer = Tokenizer.from_str(tokenizer.to_str())
        padding, usual = tokenizer.padding or {}, map(tokenizer.token_to_id, _PADDINGS)
        self._pad_id = padding.get("pad_id", next((at for at in usual if at is not None), 0))
        self._pads_left = padding.get("direction") == "left"
        self._limit = (tokenizer.truncation or {}).get("max_length", WHOLE_LONGEST)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        # So that one long line does not leave the batch mostly padding.
        self._usual = int(np.quantile(list(map(len, self._encode(self._lines))), 0.75))
        has_pairs = any(len(line) == 2 for line in self._lines)
        self.shortest: int = tokenizer.num_special_tokens_to_add(has_pairs) + 1 + has_pairs

    @classmethod
    def from_file(cls, path: AnyPath, tokenizer: Tokenizer) -> "TextSample":
        """Each line is a text, or a pair with a tab between."""
        return cls(
            str(path), [line[0] if len(line) == 1 else (line[0], line[1]) for line in _lines(path)], tokenizer
        )

    @classmethod
    def of(cls, sample: Sequence[Text] | None, tokenizer: Tokenizer, pairs: bool) -> "TextSample":
        """The user's texts, or for None those that ffncc ships, as `pairs` if the model takes those."""
        if sample is None:
            return cls("sample", shipped_texts(pairs), tokenizer, SHIPPED)
        return cls("sample", sample, tokenizer)

    def batch(self, longest: int = LONGEST) -> PaddedBatch:
        """Draws about `TOKENS` tokens for one block, in sequences of at most `longest`."""
        pieces = self._pieces(min(longest, LONGEST, self._limit, max(_SHORTEST, self._usual)))
        lengths = np.array([len(piece) for _, piece in pieces])
        # Longer pieces are likelier to be drawn, since they need less padding.
        order = np.argsort(np.random.default_rng(0).exponential(size=len(pieces)) / lengths**3)
        count = int((np.cumsum([0, *lengths[order]])[:-1] < TOKENS).sum())
        return self._padded([pieces[at] for at in np.sort(order[:count])], None)

    def split(
        self, longest: int = WHOLE_LONGEST, size: int | None = None, length: int | None = None
    ) -> Split[PaddedBatch]:
        """Makes a whole model's sample, in sequences of at most `longest`.

        A model of fixed shape gives the `size` of its batches, or the `length` of its sequences, or both.
        """
        longest = length or min(longest, self._limit, WHOLE_LONGEST if len(self._lines) >= _MANY else LONGEST)
        distinct: dict[tuple[int, ...], tuple[_Line, Encoding]] = {}
        for each in self._pieces(longest):
            distinct.setdefault(tuple(each[1].ids), each)
        pieces = list(distinct.values())

        def part(indices: Sequence[int]) -> list[PaddedBatch]:
            groups: list[list[tuple[_Line, Encoding]]] = []
            # From the longest down, so that a batch has little padding.
            for piece in sorted((pieces[at] for at in indices), key=lambda piece: -len(piece[1])):
                width = groups and (length or len(groups[-1][0][1]))
                if not width or len(groups[-1]) >= (size or POSITIONS_AT_ONCE // 2 // width):
                    groups.append([])
                groups[-1].append(piece)
            full = [[group[at % len(group)] for at in range(size or len(group))] for group in groups]
            return [self._padded(full[at], length) for at in np.random.default_rng(0).permutation(len(full))]

        indices, counts = _split_by_line(pieces)
        calibration, steering, held_out = map(part, indices)
        return Split(calibration, steering, held_out, counts, self.source)

    def _encode(self, lines: Sequence[_Line]) -> list[Encoding]:
        return list(self._tokenizer.encode_batch([line if len(line) == 2 else line[0] for line in lines]))

    def _pieces(self, longest: int) -> list[tuple[_Line, Encoding]]:
        """Cuts each text into pieces. A pair keeps only its start, since its pieces would multiply."""
        if longest < self.shortest:
            raise InputError(
                f"{self.name}: needs sequences of {self.shortest} tokens; the model takes {longest}"
            )
        self._tokenizer.enable_truncation(longest)
        most = _MOST_CHARACTERS * longest
        lines = [line if len(line) == 1 else tuple(text[:most] for text in line) for line in self._lines]
        pieces = [
            (line, piece)
            for line, start in zip(lines, self._encode(lines), strict=True)
            for piece in (start, *(start.overflowing if len(line) == 1 else ()))
            if len(piece)
        ]
        if (tokens := sum(len(piece) for _, piece in pieces)) < MIN_TOKENS:
            raise InputError(
                f"{self.name}: has {tokens} tokens; give at least {MIN_TOKENS}, and {TOKENS} is better"
            )
        return pieces

    def _padded(self, pieces: Sequence[tuple[_Line, Encoding]], length: int | None) -> PaddedBatch:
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
        return PaddedBatch(ids, mask.astype(np.int64), words, types)


def _split_by_line(pieces: Sequence[tuple[_Line, Encoding]]) -> tuple[list[list[int]], list[int]]:
    """Gives the indices of each part's pieces, and its count of inputs. A line's pieces are one input.

    If whole lines leave too little to plan on or none to hold out, the pieces are split. Then only a line
    with no piece in the plan counts as held out.
    """
    by_line: dict[_Line, list[int]] = {}
    for at, (line, _) in enumerate(pieces):
        by_line.setdefault(line, []).append(at)
    lines, most = list(by_line.values()), math.ceil(_MOST_PIECES / len(by_line))
    drawn = split_indices(len(lines))
    parts = [[at for number in numbers for at in lines[number][:most]] for numbers in drawn]
    if parts[2] and sum(len(pieces[at][1]) for at in parts[0]) >= MIN_TOKENS // 2:
        return parts, list(map(len, drawn))
    parts = [each.tolist() for each in split_indices(len(pieces))]
    unseen = {pieces[at][0] for at in parts[2]} - {pieces[at][0] for at in parts[0] + parts[1]}
    return parts, [len(parts[0]), len(parts[1]), len(unseen)]


def is_text(sample: object) -> bool:
    """Tells whether a sample is a list of texts, or of pairs of texts."""

    def is_one(item: object) -> bool:
        is_pair = isinstance(item, list | tuple) and len(item) == 2 and all(isinstance(t, str) for t in item)
        return is_pair or isinstance(item, str)

    return isinstance(sample, list) and bool(sample) and all(map(is_one, sample))


def needs_texts(options: Options) -> bool:
    """Tells whether the model must be given texts: the user's, or those that ffncc ships."""
    return is_text(options.sample) or (options.sample is None and options.limit_name is not None)


def tokenizer_beside(model: AnyPath) -> Path | None:
    """Finds an ONNX file's tokenizer. A model from the hub lies in a folder of its own beside it."""
    beside = (folder / TOKENIZER_FILE for folder in Path(model).expanduser().absolute().parents[:2])
    return next(filter(Path.is_file, beside), None)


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
