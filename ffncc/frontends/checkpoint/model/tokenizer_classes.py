"""The table of transformers' tokenizer classes.

Such a class takes only the vocabulary from tokenizer.json, and sets the stages around it from
tokenizer_config.json. Where the two files disagree, the class decides the ids.
"""

import base64
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from ffncc.frontends.checkpoint.family import Config

_SPACE = "▁"
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class TokenizerClass:
    """A row of the table. `stages` and `template` take the settings, with special tokens as plain text."""

    model: Literal["WordPiece", "BPE", "Unigram"]
    defaults: Config  # of the settings
    stages: Callable[[Tokenizer, Config], None]  # sets what comes before the model, and the decoder
    template: Callable[[Tokenizer, Config], Any] | None = None  # if it replaces the file's post-processor
    resets_flags: bool = False  # whether special tokens lose flags such as `lstrip`

    def fits(self, tokenizer: Tokenizer) -> bool:
        """Whether the class can use a file's vocabulary. LLaMA's is often named for bytes, and cannot."""
        if self.stages is _llama and "ByteLevel" in f"{tokenizer.pre_tokenizer} {tokenizer.decoder}":
            return False
        return type(tokenizer.model).__name__ in (
            self.model,
            "WordLevel" if self.model == "WordPiece" else None,
        )


def _word_pieces(tokenizer: Tokenizer, settings: Config) -> None:
    tokenizer.model = models.WordPiece(
        tokenizer.get_vocab(with_added_tokens=False), unk_token=settings["unk_token"]
    )
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()


def _bytes(tokenizer: Tokenizer, settings: Config) -> None:
    tokenizer.model.unk_token = tokenizer.model.dropout = tokenizer.normalizer = None
    tokenizer.model.ignore_merges = False
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(
        add_prefix_space=bool(settings.get("add_prefix_space"))
    )
    tokenizer.decoder = decoders.ByteLevel()


def _neox(tokenizer: Tokenizer, settings: Config) -> None:
    _bytes(tokenizer, settings)
    tokenizer.normalizer = normalizers.NFC()


def _qwen(tokenizer: Tokenizer, settings: Config) -> None:
    _neox(tokenizer, settings)
    as_bytes = pre_tokenizers.ByteLevel(
        add_prefix_space=bool(settings.get("add_prefix_space")), use_regex=False
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated"), as_bytes]
    )


def _byte_fallback(tokenizer: Tokenizer, unknown: str | None, *last_decoders: Any) -> None:
    tokenizer.model.unk_token, tokenizer.model.dropout = unknown, None
    tokenizer.model.byte_fallback = tokenizer.model.fuse_unk = True
    stages = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *last_decoders]
    tokenizer.decoder = decoders.Sequence(stages)


def _llama(tokenizer: Tokenizer, settings: Config) -> None:
    adds_space = settings.get("add_prefix_space") is not False
    _byte_fallback(tokenizer, None, *([decoders.Strip(" ", left=1)] if adds_space else []))
    scheme = ("always" if settings.get("legacy") else "first") if adds_space else "never"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)


def _gemma(tokenizer: Tokenizer, settings: Config) -> None:
    _byte_fallback(tokenizer, settings["unk_token"])
    tokenizer.normalizer = normalizers.Replace(" ", _SPACE)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")


def normalizer_stages(tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """The JSON of each of a tokenizer's normalizers."""
    if tokenizer.normalizer is None:
        return []
    described = json.loads(tokenizer.normalizer.__getstate__())
    return list(described.get("normalizers", [described]))


def _sentence_pieces(tokenizer: Tokenizer, settings: Config, *first: Any) -> None:
    maps = [
        each["precompiled_charsmap"] for each in normalizer_stages(tokenizer) if each["type"] == "Precompiled"
    ]
    stages = [*first, *(normalizers.Precompiled(base64.b64decode(each)) for each in maps[:1])]
    tokenizer.normalizer = normalizers.Sequence(stages) if stages else None
    scheme = "always" if settings.get("add_prefix_space", True) else "never"
    words = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(_SPACE, scheme)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(words)
    tokenizer.decoder = decoders.Metaspace(_SPACE, scheme)


def _albert(tokenizer: Tokenizer, settings: Config) -> None:
    quotes = [normalizers.Replace(quote, '"') for quote in ("``", "''")]
    accents = [] if settings.get("keep_accents") else [normalizers.NFKD(), normalizers.StripAccents()]
    case = [normalizers.Lowercase()] if settings.get("do_lower_case", True) else []
    _sentence_pieces(tokenizer, settings, *quotes, *accents, *case)


def _template(single: str, pair: str) -> Callable[[Tokenizer, Config], Any]:
    """In these, `cls` stands for the setting `cls_token`, and so on."""

    def build(tokenizer: Tokenizer, settings: Config) -> Any:
        names = {piece.partition(":")[0] for piece in pair.split() if not piece.startswith("$")}
        tokens = {name: settings[f"{name}_token"] for name in sorted(names)}
        special = [
            {"id": name, "ids": [tokenizer.token_to_id(text)], "tokens": [text]}
            for name, text in tokens.items()
        ]
        return processors.TemplateProcessing(single, pair, special)

    return build


def ends_template(tokenizer: Tokenizer, settings: Config) -> Any:
    """The post-processor that `add_bos_token` and `add_eos_token` ask for."""
    bos, eos = (settings.get(f"add_{end}_token") and settings.get(f"{end}_token") for end in ("bos", "eos"))
    first, second = (
        f"{f'bos:{at} ' if bos else ''}${text}:{at}{f' eos:{at}' if eos else ''}"
        for at, text in enumerate("AB")
    )
    return _template(first, f"{first} {second}")(tokenizer, settings)


def _named(**tokens: str) -> dict[str, str]:
    return {f"{name}_token": text for name, text in tokens.items()}


_BERT_TOKENS = _named(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_ROBERTA_TOKENS = _named(
    bos="<s>", eos="</s>", unk="<unk>", sep="</s>", pad="<pad>", cls="<s>", mask="<mask>"
)
_END = "<|endoftext|>"
_BERT_TEMPLATE = _template("cls $A sep", "cls $A sep $B:1 sep:1")
_ROBERTA_TEMPLATE = _template("cls $A sep", "cls $A sep sep $B sep")
_BERT = TokenizerClass(
    "WordPiece", {**_BERT_TOKENS, "model_input_names": ["token_type_ids"]}, _word_pieces, _BERT_TEMPLATE
)
_ROBERTA = TokenizerClass("BPE", _ROBERTA_TOKENS, _bytes, _ROBERTA_TEMPLATE)
_GPT2 = TokenizerClass("BPE", _named(bos=_END, eos=_END, unk=_END), _bytes)

# By the class's name, less `Tokenizer` or `TokenizerFast`.
TOKENIZER_CLASSES = {
    **dict.fromkeys(("Bert", "Electra"), _BERT),
    "DistilBert": TokenizerClass("WordPiece", _BERT_TOKENS, _word_pieces, _BERT_TEMPLATE),
    "MPNet": TokenizerClass(
        "WordPiece", _ROBERTA_TOKENS | _named(unk="[UNK]"), _word_pieces, _ROBERTA_TEMPLATE
    ),
    **dict.fromkeys(("Roberta", "Bart"), _ROBERTA),
    "XLMRoberta": TokenizerClass(
        "Unigram", _ROBERTA_TOKENS, _sentence_pieces, _template("bos $A eos", "bos $A eos eos $B eos")
    ),
    "Albert": TokenizerClass(
        "Unigram",
        _BERT_TOKENS | _named(bos="[CLS]", eos="[SEP]", unk="<unk>", pad="<pad>"),
        _albert,
        _BERT_TEMPLATE,
    ),
    **dict.fromkeys(("GPT2", "CodeGen"), _GPT2),
    "GPTNeoX": TokenizerClass("BPE", {**_GPT2.defaults, **_named(pad="<|padding|>")}, _neox, ends_template),
    "Qwen2": TokenizerClass("BPE", _named(eos=_END, unk=_END, pad=_END), _qwen, resets_flags=True),
    "Llama": TokenizerClass("BPE", _named(bos="<s>", eos="</s>", unk="<unk>"), _llama),
    "Gemma": TokenizerClass(
        "BPE", _named(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>"), _gemma
    ),
}
