"""What a whole model takes and gives, as plain data. A saved model keeps it in its header."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Task = Literal["embedder", "token embedder", "classifier", "tagger", "language model"]


@dataclass(frozen=True)
class TextSettings:
    """How the model's reference library turns text into token ids."""

    tokenizer: str  # the JSON of a `tokenizers.Tokenizer`, with no padding and no truncation
    max_tokens: int  # A longer text is cut to this, special tokens included.
    cut_side: Literal["left", "right"] = "right"
    uses_types: bool = False  # whether the model is given the tokenizer's token types, or zeros
    prompts: Mapping[str, str] = field(default_factory=dict)  # an embedder's, by name
    default_prompt: str | None = None  # a name among `prompts`
    chat_template: str | None = None
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # as a chat template names them


@dataclass(frozen=True)
class Interface:
    """The inputs that a model accepts, the kind of answer that it gives, and where it came from."""

    task: Task
    width: int  # of an answer's row
    vocabulary: int  # Ids lie below this.
    max_length: int  # the most tokens in a text
    token_types: int = 0  # Types lie below this; 0 if the model ignores them.
    labels: tuple[str, ...] = ()  # of a classifier or a tagger
    takes_pairs: bool = False  # whether it is known to be a reranker or another model of two texts
    text: TextSettings | None = None  # None if the checkpoint has no tokenizer
    generation: Mapping[str, Any] = field(default_factory=dict)  # a language model's generation_config.json
    source: str | None = None  # the hub id or folder, as `load_model` takes it
    revision: str | None = None  # the hub's commit
    pooling: str | None = None  # as `load_model` was given it

    @property
    def answers_tokens(self) -> bool:
        """Whether an answer has a row for each token, and not one for the whole text."""
        return self.task not in ("embedder", "classifier")

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Interface":
        text = fields["text"] and TextSettings(**fields["text"])
        return cls(**{**fields, "labels": tuple(fields["labels"]), "text": text})
