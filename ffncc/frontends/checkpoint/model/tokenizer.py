"""Reads a checkpoint's tokenizer into one `tokenizers` file that gives the ids that transformers gives."""

import reprlib
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer, models, normalizers

from ffncc.frontends.checkpoint.family import MAX_COUNT, Config, ModelColumns, require
from ffncc.frontends.checkpoint.files import (
    ADDED_TOKENS,
    CHAT_TEMPLATE,
    MERGES,
    SPECIAL_TOKENS,
    TOKENIZER,
    TOKENIZER_CONFIG,
    VOCABULARY,
    WORD_PIECES,
    Files,
    optional_mapping,
    read_mapping,
)
from ffncc.frontends.checkpoint.model.tokenizer_classes import (
    TOKENIZER_CLASSES,
    TokenizerClass,
    ends_template,
    normalizer_stages,
)
from ffncc.frontends.formats import reading
from ffncc.support.errors import InputError, UnsupportedError
from ffncc.support.interface import TextSettings

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")


def read_text_settings(
    files: Files, columns: ModelColumns, config: Config, overrides: Config, lowers: bool
) -> TextSettings | None:
    """Gives None if no file holds a tokenizer that `tokenizers` can run.

    `overrides` replace settings of tokenizer_config.json, and `lowers` is a pipeline's `do_lower_case`.
    """
    settings = optional_mapping(files, TOKENIZER_CONFIG)
    if "added_tokens_decoder" not in settings:
        settings |= optional_mapping(files, SPECIAL_TOKENS)
    named = settings.get("tokenizer_class") or config.get("tokenizer_class")
    name = columns.tokenizer if columns.fixed_tokenizer or not named else str(named)
    row = TOKENIZER_CLASSES.get((name or "").removesuffix("Fast").removesuffix("Tokenizer"))
    if files.has(TOKENIZER):
        settings = {
            key: value for key, value in settings.items() if key not in ("add_bos_token", "add_eos_token")
        }
        tokenizer = _from_file(files)
        if row is TOKENIZER_CLASSES["Llama"] and "ByteLevel" in str(tokenizer.decoder):
            row = None  # Many checkpoints name that class for a vocabulary of bytes.
    elif not row or (tokenizer := _from_vocabulary(files, row)) is None:
        return None
    if row and type(tokenizer.model).__name__ != row.model:
        raise UnsupportedError(
            f"{TOKENIZER} holds a {type(tokenizer.model).__name__} model, and the tokenizer_class {name} "
            f"takes a {row.model}; set tokenizer_class in {TOKENIZER_CONFIG}"
        )
    settings = {**(row.special_tokens if row else {}), **settings, **overrides}
    require(settings, {"split_special_tokens": (False, None)}, TOKENIZER_CONFIG, "a tokenizer")
    side = settings.get("truncation_side") or (tokenizer.truncation or {}).get("direction", "right")
    require(
        {"truncation_side": side}, {"truncation_side": ("right", "left")}, TOKENIZER_CONFIG, "a tokenizer"
    )
    template = _chat_template(files, settings)
    added = {} if "added_tokens_decoder" in settings else optional_mapping(files, ADDED_TOKENS)
    try:
        special = _configure(tokenizer, row, settings, added, lowers)
        gives_types = "token_type_ids" in settings.get(
            "model_input_names", ["token_type_ids"] if row and row.gives_types else []
        )
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise InputError(
            f"{TOKENIZER_CONFIG} or {SPECIAL_TOKENS} has a setting of the wrong kind ({error})"
        ) from error
    return TextSettings(
        tokenizer.to_str(),
        _max_tokens(settings),
        side,
        gives_types,
        chat_template=template,
        special_tokens=special,
    )


def _from_file(files: Files) -> Any:
    path = files.path(TOKENIZER)
    with reading(path, "a tokenizer", Exception):  # The library has no class of its own.
        return Tokenizer.from_str(path.read_text("utf-8-sig"))


def _from_vocabulary(files: Files, row: TokenizerClass) -> Any:
    """A tokenizer with only its model, or None if the class's files are not there."""
    if row.model == "WordPiece" and files.has(WORD_PIECES):
        words = _text(files, WORD_PIECES).removesuffix("\n").split("\n")
        return Tokenizer(models.WordPiece({word.rstrip(): at for at, word in enumerate(words)}))
    if row.model == "BPE" and files.has(VOCABULARY) and files.has(MERGES):
        lines = _text(files, MERGES).split("\n")
        merges: Any = [tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")]
        vocabulary = read_mapping(files, VOCABULARY)
        with reading(files.path(MERGES), f"the merges of {VOCABULARY}", Exception):
            return Tokenizer(models.BPE(vocabulary, merges))
    return None


def _text(files: Files, name: str) -> str:
    with reading(path := files.path(name), "UTF-8 text"):
        return path.read_text("utf-8-sig")


def _configure(
    tokenizer: Any, row: TokenizerClass | None, settings: Config, added: Config, lowers: bool
) -> dict[str, str]:
    """Applies the settings to `tokenizer`, and returns its special tokens by name."""
    named = {
        key: value
        for key, value in settings.items()
        if key.endswith("_token") and isinstance(value, str | Mapping)
    }
    unnamed: list[Any] = []
    for tokens in (settings.get(key) or [] for key in _TOKEN_LISTS):
        if isinstance(tokens, Mapping):
            named |= tokens
        else:
            unnamed += tokens
    if tokenizer.padding:
        named.setdefault("pad_token", tokenizer.padding["pad_token"])
    special = {key: _token(value).content for key, value in named.items()}
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if row:
        row.stages(tokenizer, {**settings, **special})

    present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    listed = {int(at): _token(value, False) for at, value in settings.get("added_tokens_decoder", {}).items()}
    listed |= {
        at: _token(text, text in special.values()) for text, at in added.items() if text not in present
    }
    tokenizer.add_tokens([listed[at] for at in sorted(listed)])
    present |= {token.content for token in listed.values()}
    tokens = map(_token, [*named.values(), *unnamed])
    tokenizer.add_tokens([token for token in tokens if token.content not in present])

    asks_for_ends = "add_bos_token" in settings or "add_eos_token" in settings
    template = row.template if row and row.template else ends_template if asks_for_ends else None
    if template:
        tokenizer.post_processor = template(tokenizer, {**settings, **special})
    stages = normalizer_stages(tokenizer)
    if lowers and not any(stage["type"] == "Lowercase" for stage in stages):
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Lowercase(), *([tokenizer.normalizer] if stages else [])]
        )
    return special


def _token(saved: Any, special: bool = True) -> AddedToken:
    """A token that was saved as its text, or as its text and flags."""
    if isinstance(saved, str):
        return AddedToken(saved, special=special, normalized=not special)
    flags = {flag: saved[flag] for flag in _TOKEN_FLAGS if flag in saved}
    return AddedToken(saved["content"], **(flags | {"special": True} if special else flags))


def _max_tokens(settings: Config) -> int:
    """transformers saves 1e30 for no limit."""
    length = settings.get("model_max_length", settings.get("max_len"))
    if length is None:
        return MAX_COUNT
    if type(length) not in (int, float) or not length >= 1:
        raise InputError(
            f"model_max_length or max_seq_length is {reprlib.repr(length)}; expected a number of tokens"
        )
    return int(min(length, MAX_COUNT))


def _chat_template(files: Files, settings: Config) -> str | None:
    if files.has(CHAT_TEMPLATE):
        return _text(files, CHAT_TEMPLATE)
    saved = settings.get("chat_template")
    for entry in saved if isinstance(saved, list) else [{"name": "default", "template": saved}]:
        match entry:
            case {"name": "default", "template": str(template)}:
                return template
    return None
