"""Real text for whole models: Python's reference manual, which comes with Python."""

import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tokenizers import Tokenizer

from ffncc.hosts.text import Batch, text_batch
from ffncc.ir import Array

# No paragraph is in both.
_SAMPLED = ("compound", "execmodel", "import", "types")
_RACED = ("objects", "customization", "calls", "assignment", "comparisons", "formatstrings", "debugger")
_SHORTEST = 200  # characters in a paragraph of prose


def _paragraphs(names: tuple[str, ...]) -> list[str]:
    texts = (text for name in names for text in topics[name].split("\n\n") if not text.startswith("  "))
    return [" ".join(text.split()) for text in texts if len(text) >= _SHORTEST]


def sampled(tokenizer: Tokenizer) -> Batch:
    """Makes the sample to plan on, as `--text` would."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "sample.txt")).write_text("\n".join(_paragraphs(_SAMPLED)), "utf-8")
        return text_batch(path, tokenizer)


def raced(tokenizer: Tokenizer, sequences: int, length: int) -> Array:
    """Makes the ids to time: other text than the sample's, between special tokens and with no padding."""
    tokenizer = Tokenizer.from_str(tokenizer.to_str())
    tokenizer.no_padding()
    tokenizer.no_truncation()
    marked = tokenizer.encode(" ".join(_paragraphs(_RACED)))
    ids, [words] = np.array(marked.ids), np.nonzero(np.logical_not(marked.special_tokens_mask))
    before, after = ids[: words[0]], ids[words[-1] + 1 :]
    rows = np.resize(ids[words], (sequences, max(0, length - len(before) - len(after))))
    return np.stack([np.concatenate([before, row, after])[:length] for row in rows])
