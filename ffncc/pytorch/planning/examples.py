"""Turns a PyTorch model's sample into calls, and splits them so that some examples can be held out."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from ffncc.compiler.budget.sample import Split
from ffncc.hosts.examples import split_calls
from ffncc.hosts.outputs import Padding
from ffncc.hosts.text import WHOLE_LONGEST, PaddedBatch, TextSample, needs_texts, open_tokenizer
from ffncc.support.errors import InputError
from ffncc.support.options import Options

_RESERVED_POSITIONS = 2  # RoBERTa and its kin count from there.
_NO_TEXTS = "so it cannot be planned on texts; give sample= with its inputs"


def split_sample(model: nn.Module, options: Options, runs: Callable[[Any], bool]) -> Split[Any]:
    """Each piece is a sample that `run_sample` takes. `runs` tells whether the model runs on one."""
    sample = options.sample
    if needs_texts(options):
        return _from_texts(model, sample)
    if callable(sample) or not options.allows_rounding:
        return Split([sample], [], [], [1, 0, 0])
    if isinstance(sample, Mapping):
        return split_calls([sample], runs)
    arguments = sample if isinstance(sample, tuple) else (sample,)
    if isinstance(sample, np.ndarray):
        arguments = (torch.from_numpy(sample),)
    split = split_calls([dict(enumerate(arguments))], lambda call: runs(tuple(call.values())))
    return split.map(lambda call: tuple(call.values()))


def padding_of(piece: Any) -> Padding | None:
    """Where a piece's padding is, if it names its mask."""
    mask = piece.get("attention_mask") if isinstance(piece, Mapping) else None
    return (
        Padding.of({"attention_mask": mask.float().numpy(force=True)}) if isinstance(mask, Tensor) else None
    )


def _from_texts(model: nn.Module, texts: Any) -> Split[Any]:
    inner: Any = next((module for module in model.modules() if hasattr(module, "base_model_prefix")), None)
    own = getattr(
        getattr(model, "tokenizer", None), "backend_tokenizer", None
    )  # as sentence-transformers has
    if inner is None or (inner is not model and own is None):
        raise InputError(f"{type(model).__name__} has no tokenizer that ffncc knows, {_NO_TEXTS}")
    config = inner.config
    if inner.main_input_name != "input_ids" or config.is_encoder_decoder:
        raise InputError(f"{type(model).__name__} takes more than one text's tokens, {_NO_TEXTS}")
    labels = [str(label).lower() for label in config.id2label.values()]
    pairs = type(inner).__name__.endswith("SequenceClassification") and (
        len(labels) == 1 or "entailment" in labels
    )
    positions = getattr(config, "max_position_embeddings", None) or 0
    longest = getattr(model, "max_seq_length", None) or positions - _RESERVED_POSITIONS
    names = ["input_ids", "attention_mask"]
    if (
        getattr(config, "type_vocab_size", 0) > 1
        and "token_type_ids" in inspect.signature(inner.forward).parameters
    ):
        names.append("token_type_ids")

    def call(batch: PaddedBatch) -> dict[str, Tensor]:
        return {name: torch.tensor(x, device=inner.device) for name, x in batch.feeds(names).items()}

    sample = TextSample.of(texts, own or _checkpoint_tokenizer(inner), pairs)
    return sample.split(longest if longest > 0 else WHOLE_LONGEST).map(call)


def _checkpoint_tokenizer(model: Any) -> Tokenizer:
    """The tokenizer of the folder or hub model that `from_pretrained` read."""
    if not model.name_or_path:
        raise InputError(f"{type(model).__name__} came from no checkpoint with a tokenizer, {_NO_TEXTS}")
    try:
        return open_tokenizer(model.name_or_path, getattr(model.config, "_commit_hash", None))
    except InputError as error:
        raise InputError(f"{error}, {_NO_TEXTS}") from error
