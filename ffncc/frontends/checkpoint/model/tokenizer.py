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
from ffncc.support.errors import InputError, reason
from ffncc.support.interface import TextSettings

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_END_FLAGS = ("add_bos_token", "add_eos_token")
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "split_special_tokens": (False, None),
    "truncation_side": ("right", "left"),
}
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
    row = _tokenizer_class(columns, settings.get("tokenizer_class") or config.get("tokenizer_class"))
    if files.has(TOKENIZER):
        # The file's post-processor decides which tokens stand around a text.
        settings = {key: value for key, value in settings.items() if key not in _END_FLAGS}
        tokenizer = _from_file(files)
        row = row if row and row.fits(tokenizer) else None
    elif not row or (tokenizer := _from_vocabulary(files, row)) is None:
        return None
    side = (tokenizer.truncation or {}).get("direction", "right")
    settings = {"truncation_side": side, **(row.defaults if row else {}), **settings, **overrides}
    require(settings, _ALLOWED, TOKENIZER_CONFIG, "a tokenizer")
    added = {} if "added_tokens_decoder" in settings else optional_mapping(files, ADDED_TOKENS)
    try:
        special = _configure(tokenizer, row, settings, added)
        uses_types = "token_type_ids" in settings.get("model_input_names", ())
    except Exception as error:  # The library has no class of its own.
        raise InputError(f"{TOKENIZER_CONFIG} does not fit the tokenizer ({reason(error)})") from error
    if lowers:
        _lower_case_first(tokenizer)
    return TextSettings(
        tokenizer.to_str(),
        _max_tokens(settings),
        settings["truncation_side"],
        uses_types,
        chat_template=_chat_template(files, settings),
        special_tokens=special,
    )


def _tokenizer_class(columns: ModelColumns, named: object) -> TokenizerClass | None:
    """The class that transformers would choose. With None, tokenizer.json holds as it is."""
    name = columns.tokenizer if columns.fixed_tokenizer or not named else named
    return TOKENIZER_CLASSES.get(str(name).removesuffix("Fast").removesuffix("Tokenizer"))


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


def _configure(tokenizer: Any, row: TokenizerClass | None, settings: Config, added: Config) -> dict[str, str]:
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
    tokens = [_token(saved) for saved in (*named.values(), *unnamed)]
    tokenizer.add_tokens([token for token in tokens if token.content not in present])
    if row and row.resets_flags:
        tokenizer.add_tokens([_token(token.content) for token in tokens])

    if row and row.template:
        tokenizer.post_processor = row.template(tokenizer, {**settings, **special})
    elif any(flag in settings for flag in _END_FLAGS):
        tokenizer.post_processor = ends_template(tokenizer, {**settings, **special})
    return special


def _lower_case_first(tokenizer: Any) -> None:
    stages = normalizer_stages(tokenizer)
    if not any(stage["type"] == "Lowercase" for stage in stages):
        rest = [tokenizer.normalizer] if stages else []
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *rest])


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
