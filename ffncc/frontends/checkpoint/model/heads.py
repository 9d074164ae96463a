"""The heads of transformers' classes: classifiers, taggers and language models."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ffncc.frontends.checkpoint.family import UNSET, Config, ConfigKey, HeadColumns
from ffncc.frontends.checkpoint.model.layers import HIDDEN, BaseModel
from ffncc.frontends.checkpoint.model.weights import StackReader
from ffncc.frontends.checkpoint.recipe import read_activation
from ffncc.ir import Activation, Graph, Input, Node, Pointwise, Weight
from ffncc.ir.block import Dense
from ffncc.ir.model import Call, Pool, Step
from ffncc.support.errors import InputError, UnsupportedError
from ffncc.support.interface import Task

POOLINGS = ("mean", "first", "last", "none")
_ENDINGS: dict[str, Task] = {
    "ForSequenceClassification": "classifier",
    "ForTokenClassification": "tagger",
    **dict.fromkeys(
        ("ForCausalLM", "LMHeadModel", "DoubleHeadsModel", "ForConditionalGeneration"), "language model"
    ),
}


@dataclass(frozen=True)
class Head:
    """The steps from the last hidden state to the answers."""

    task: Task
    steps: tuple[Step, ...]
    width: int
    labels: tuple[str, ...] = ()


def pooling_head(pooling: Any, width: int) -> Head:
    """`pooling` is one of `POOLINGS`."""
    if pooling == "none":
        return Head("token embedder", (), width)
    return Head("embedder", (Pool(("pooled",), (HIDDEN,), pooling),), width)


def read_head(reader: StackReader, base: BaseModel) -> Head:
    """The head of the class that saved the checkpoint. A model with none gives the mean of its tokens."""
    classes = reader.checkpoint.config.get("architectures") or [""]
    if not isinstance(classes, list) or not isinstance(saver := classes[0], str):
        raise InputError(f"config.json has architectures = {reprlib.repr(classes)}; expected a list of names")
    task = next((task for ending, task in _ENDINGS.items() if saver.endswith(ending)), None)
    model = reader.columns
    if task is None and (model.language_model is None or "For" not in saver):
        return pooling_head("mean", base.width)
    heads = {"classifier": model.classifier, "tagger": model.tagger, "language model": model.language_model}
    if task is None or (columns := heads[task]) is None:
        raise UnsupportedError(
            f"config.json has architectures = {reprlib.repr(saver)}, a head that ffncc lacks; "
            "with `pooling` it gives embeddings"
        )
    if task == "language model" and reader.stack.prefix:
        columns = replace(columns, tied=ConfigKey(columns.tied.key, True), cap=UNSET)
    x = Input("x", base.width)
    logits = _logits(reader, columns, x, base.tokens if task == "language model" else None)
    graph = Graph(logits, f"{reader.checkpoint.name} head")
    labels = () if task == "language model" else read_labels(reader.checkpoint.config, logits.width)
    if task != "classifier":
        return Head(task, (Call(("logits",), (HIDDEN,), graph),), logits.width, labels)
    steps = (_pool(columns, reader.config), Call(("logits",), ("pooled",), graph))
    return Head(task, steps, logits.width, labels)


def _pool(columns: HeadColumns, config: Config) -> Pool:
    match columns.pooling.read(config):
        case "cls":
            return Pool(("pooled",), (HIDDEN,), "first")
        case "mean":
            return Pool(("pooled",), (HIDDEN,), "mean")
        case "last" if not columns.pooling.key:
            padding = columns.padding_id.read(config)
            return Pool(
                ("pooled",),
                (HIDDEN,),
                "last",
                padding_id=padding if type(padding) is int and padding >= 0 else None,
            )
        case other:
            raise UnsupportedError(
                f"config.json has {columns.pooling.key} = {reprlib.repr(other)}, not cls or mean"
            )


def _logits(reader: StackReader, columns: HeadColumns, x: Node, tokens: Weight | None) -> Node:
    """`tokens` is a language model's table."""
    config = reader.config
    if columns.dense:
        linear = reader.linear(
            reader.head_module(columns.dense), x.width, x.width, columns.dense_bias.read(config)
        )
        x = Activation(reader.dense("dense", linear)(x), read_activation(columns.activation, config))
    if columns.norm:
        x = reader.norm("norm", reader.head_module(columns.norm))(x)
    module, has_bias = reader.output_module(columns), columns.bias.read(config)
    if tokens and _is_tied(reader, columns, tokens):
        bias = reader.weight("b_logits", f"{module}.bias", tokens.shape[0]) if has_bias else None
        x = Dense(tokens, bias)(x)
    else:
        x = reader.dense(
            "logits", reader.linear(module, tokens.shape[0] if tokens else None, x.width, has_bias)
        )(x)
    if columns.cap.read(config) is None:
        return x
    cap = columns.cap.number(config)
    return Pointwise("multiply", (Activation(Pointwise("divide", (x, cap)), "tanh"), cap))


def _is_tied(reader: StackReader, columns: HeadColumns, tokens: Weight) -> bool:
    """transformers leaves the two apart, whatever the config says, if both were saved and they differ."""
    if not columns.tied.read(reader.checkpoint.config):
        return False
    name = f"{reader.output_module(columns)}.weight"
    if name not in reader.tensors.index:
        return True
    stored = reader.tensor(name, *tokens.shape)
    if reader.outline:
        return True
    values = stored.read()
    return all(np.array_equal(values[slab], tokens.values[slab]) for slab in tokens.slabs())


def read_labels(config: Config, count: int) -> tuple[str, ...]:
    names = ConfigKey("id2label", {}).read(config)
    if not isinstance(names, Mapping) or (names and set(names) != set(map(str, range(count)))):
        raise InputError(f"config.json's id2label must name the {count} labels of the head, from 0")
    return tuple(str(names.get(str(label), f"LABEL_{label}")) for label in range(count))
