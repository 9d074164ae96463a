"""Reads a checkpoint as a whole model: its layers, its head and its tokenizer."""

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ffncc.frontends.checkpoint import Checkpoint, open_files
from ffncc.frontends.checkpoint.families import FAMILIES, TEXT_WRAPPERS
from ffncc.frontends.checkpoint.family import MAX_COUNT, Config, ModelColumns, require
from ffncc.frontends.checkpoint.files import CONFIG, GENERATION, MODULES, Files, optional_mapping
from ffncc.frontends.checkpoint.model.heads import POOLINGS, pooling_head, read_head
from ffncc.frontends.checkpoint.model.layers import read_base_model
from ffncc.frontends.checkpoint.model.modules import Pipeline
from ffncc.frontends.checkpoint.model.tokenizer import read_text_settings
from ffncc.frontends.checkpoint.model.weights import StackReader
from ffncc.frontends.checkpoint.recipe import ModelStack
from ffncc.frontends.spec.blueprint import check_memory
from ffncc.frontends.wording import blaming, suggest
from ffncc.ir.model import Model
from ffncc.support.errors import InputError, OutOfMemoryError, UnsupportedError
from ffncc.support.interface import Interface, TextSettings

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# What sentence-transformers' CrossEncoder leaves in config.json.
_RERANKER_KEYS = ("sbert_ce_default_activation_function", "sentence_transformers")


def read_model(source: Path | str, revision: str | None, pooling: str | None) -> Model:
    """`source` is a folder as a Path, or a hub id."""
    if pooling is not None and pooling not in POOLINGS:
        raise InputError(f"pooling is {reprlib.repr(pooling)}; {suggest(pooling, POOLINGS)}")
    name = str(source)
    with blaming(name), _pointing_to_accelerate():
        files = open_files(source, revision)
        pipeline = Pipeline(files)
        checkpoint = Checkpoint(name, pipeline.transformer_files)
        stack, columns = _text_stack(checkpoint)
        lowers = bool(pipeline.options.get("do_lower_case"))
        text = read_text_settings(
            pipeline.transformer_files, columns, checkpoint.config, pipeline.tokenizer_options, lowers
        )
        # The outline finds every fault in names, shapes and settings before a weight is downloaded or read.
        outline = _assemble(StackReader(checkpoint, stack.side, outline=True), pipeline, text, pooling)
        if outline.interface.task == "embedder" and not pooling and not files.knows(MODULES):
            raise InputError(
                f"the hub cannot be reached, and its cache does not say whether this model has a {MODULES}, "
                "which decides its embeddings; load it once online, or give `pooling`"
            )
        check_memory(name, outline.weights)
        model = _assemble(StackReader(checkpoint, stack.side, outline=False), pipeline, text, pooling)
        is_generative = model.interface.task == "language model"
        interface = replace(
            model.interface,
            generation=_generation(files, {**stack.config, **checkpoint.config}) if is_generative else {},
            source=str(source.absolute()) if isinstance(source, Path) else source,
            revision=files.revision,
            pooling=pooling,
        )
        return replace(model, interface=interface)


@contextmanager
def _pointing_to_accelerate() -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        if not isinstance(error, OutOfMemoryError):
            error.args = (f"{error}. `ffncc.accelerate` takes any model as a PyTorch module or an ONNX file",)
        raise


def _text_stack(checkpoint: Checkpoint) -> tuple[ModelStack, ModelColumns]:
    """The model's only stack, or the language model of one that also sees images."""
    model_type = checkpoint.config["model_type"]
    if model_type in TEXT_WRAPPERS:
        stack = checkpoint.stacks["text"]
    elif model_type in FAMILIES and FAMILIES[model_type].model:
        (stack,) = checkpoint.stacks.values()
    else:
        whole = ", ".join(sorted(name for name, family in FAMILIES.items() if family.model))
        raise UnsupportedError(
            f"model_type {model_type!r} cannot be read as a whole model, as these can: {whole}"
        )
    if not (columns := stack.family.model):
        raise UnsupportedError(
            f"has a text model of model_type {stack.model_type!r}, which is not read whole"
        )
    require(stack.config, columns.requires, CONFIG, stack.model_type)
    if stack.config.get("per_layer_config"):
        raise UnsupportedError(f"{CONFIG} has per_layer_config, and ffncc needs one config for all layers")
    return stack, columns


def _assemble(
    reader: StackReader, pipeline: Pipeline, text: TextSettings | None, pooling: str | None
) -> Model:
    name, config = reader.checkpoint.name, reader.checkpoint.config
    # A pipeline's own length holds even past the config's.
    is_stated = text and text.max_tokens < MAX_COUNT and "model_max_length" in pipeline.tokenizer_options
    base = read_base_model(reader, text.max_tokens if text and is_stated else 0)
    head = pooling_head(pooling, base.width) if pooling else pipeline.head(name, base.width, reader.outline)
    head = head or read_head(reader, base)
    if text:
        text = replace(
            text,
            max_tokens=min(text.max_tokens, base.reference_length),
            uses_types=text.uses_types and base.token_types > 0,
        )
        if pipeline.is_saved or head.task == "embedder":
            prompts, default = pipeline.prompts()
            text = replace(text, prompts=prompts, default_prompt=default)
    takes_pairs = head.task == "classifier" and (
        pipeline.is_reranker
        or any(key in config for key in _RERANKER_KEYS)
        or "entailment" in map(str.lower, head.labels)
    )
    interface = Interface(
        head.task,
        head.width,
        vocabulary=base.tokens.shape[0],
        max_length=base.max_length,
        token_types=base.token_types,
        labels=head.labels,
        takes_pairs=takes_pairs,
        text=text,
    )
    return Model(name, (*base.steps, *head.steps), interface)


def _generation(files: Files, config: Config) -> dict[str, Any]:
    """generation_config.json, with config.json's ids for the special tokens that it does not give."""
    saved = optional_mapping(files, GENERATION)
    return saved | {
        key: config[key] for key in _TOKEN_IDS if saved.get(key) is None and config.get(key) is not None
    }
