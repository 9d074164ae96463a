"""The contenders that run a model in PyTorch. `Eager` is the reference, and exports the peers' files."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer

from ffncc.bench.peers.llama_cpp import write_gguf
from ffncc.bench.stack import Setup
from ffncc.bench.whole import corpus
from ffncc.bench.whole.job import RacedModel
from ffncc.bench.whole.padded import AXES, Feeds, Forward, PaddedRunner, Signature, TimedCall
from ffncc.ir import Array
from ffncc.support.errors import InputError, UnsupportedError

_LONGEST = 128  # More tokens than this make a batch of sequences.
_SAMPLE_TEXTS, _SAMPLE_TOKENS = 32, 512  # for `accelerate`: texts, or else random tokens
_HEADS = {
    "ForSequenceClassification": "AutoModelForSequenceClassification",
    "ForTokenClassification": "AutoModelForTokenClassification",
}


def _tensors(feeds: Feeds) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in feeds.items()}


def _shape(tokens: int) -> tuple[int, int]:
    return -(-tokens // _LONGEST), min(tokens, _LONGEST)


class _Answers(torch.nn.Module):
    """A model from its inputs, in order, to its answers: embeddings, logits or else final hidden states."""

    def __init__(self, model: Any, names: tuple[str, ...], key: str) -> None:
        super().__init__()
        self.model, self.names, self.key = model, names, key

    def forward(self, *tensors: torch.Tensor) -> Any:
        inputs = dict(zip(self.names, tensors, strict=True))
        return (self.model(inputs) if self.key == "sentence_embedding" else self.model(**inputs))[self.key]


class Eager(PaddedRunner):
    """The model as transformers and sentence-transformers compute it in float32."""

    version = str(torch.__version__)

    def __init__(self, raced: RacedModel, setup: Setup) -> None:
        torch.set_num_threads(setup.threads)
        torch.set_grad_enabled(False)
        self.raced, self.where = raced, {"revision": raced.revision, "trust_remote_code": False}
        try:
            self.config = transformers.AutoConfig.from_pretrained(raced.source, **self.where)
            ends = (self.config.architectures or [""])[0].endswith
            self.head = next((maker for suffix, maker in _HEADS.items() if ends(suffix)), None)
            self.tokenizer = self._tokenizer()
            self.embeds = bool(self.tokenizer and not self.head and not self.config.is_encoder_decoder)
            self.model = self._load()
        except (OSError, ValueError) as error:
            raise InputError(f"{raced.name}: transformers cannot load it ({error})") from error
        self.signature = self._signature()
        super().__init__(self.signature)
        self.module = self._module(self.model)

    def _tokenizer(self) -> Any:
        """None if the model has none, and so gets random inputs."""
        with suppress(OSError, ValueError, AttributeError, KeyError):
            found = transformers.AutoTokenizer.from_pretrained(self.raced.source, **self.where)
            return found if len(found) > len(found.all_special_ids) else None
        return None

    def _load(self, **options: Any) -> Any:
        options["dtype"] = torch.float32
        if self.embeds:
            from sentence_transformers import SentenceTransformer

            model = SentenceTransformer(self.raced.source, device="cpu", model_kwargs=options, **self.where)
            model[0].auto_model.config.use_cache = False
            return model
        maker = getattr(transformers, self.head or "AutoModel")
        model = maker.from_pretrained(self.raced.source, **self.where, **options)
        model.config.use_cache = False
        return model

    def _module(self, model: Any) -> Any:
        key = "sentence_embedding" if self.embeds else "logits" if self.head else "last_hidden_state"
        return _Answers(model, self.signature.inputs, key).eval()

    def _signature(self) -> Signature:
        config, model = self.config, self.model
        first = "input_ids" if self.embeds else model.main_input_name
        if first != "pixel_values" and (first != "input_ids" or not hasattr(config, "vocab_size")):
            raise UnsupportedError(
                f"{self.raced.name}: only a model of text alone or of images alone can race"
            )
        inputs = [first, "attention_mask"] if first == "input_ids" else [first]
        inputs += ["token_type_ids"] * (getattr(config, "type_vocab_size", 0) > 1)
        inputs += ["decoder_input_ids"] * config.is_encoder_decoder
        longest, as_json = getattr(config, "max_position_embeddings", _SAMPLE_TOKENS), None
        if self.tokenizer:
            longest = model.max_seq_length if self.embeds else min(longest, self.tokenizer.model_max_length)
            backend = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
            backend.no_padding()
            backend.enable_truncation(longest)
            as_json = backend.to_str()
        return Signature(
            inputs=tuple(inputs),
            gives_logits=bool(self.head),
            tokenizer=as_json,
            max_tokens=longest,
            pad_id=getattr(config, "pad_token_id", None) or 0,
            prompt=model.prompts.get(model.default_prompt_name, "") if self.embeds else "",
            takes_pairs=bool(self.head and "Sequence" in self.head and config.num_labels == 1),
            family=config.model_type,
            heads=config.num_attention_heads,
            width=config.hidden_size,
        )

    def describe(self) -> Signature:
        return self.signature

    def forwards(self, fixed: Feeds | None) -> Mapping[str, Forward]:
        return {"": self._forward}

    def _forward(self, feeds: Feeds) -> Array:
        with torch.inference_mode():
            return np.asarray(self.module(*_tensors(feeds).values()))

    def expected(self, calls: list[TimedCall]) -> list[Array]:
        """The right answers, with each text run by itself."""
        return [y for call in calls for y in self._answers(self._forward, call, 1)]

    def fixed(self, tokens: int) -> Feeds:
        """One batch of so many tokens, with no padding."""
        if self.signature.tokenizer:
            return self.signature.feeds(corpus.Corpus(self.signature.tokenizer).ids(*_shape(tokens)))
        return self._made_up(tokens, seed=0)

    def sample(self) -> Feeds:
        """One batch to plan on, with none of the raced text."""
        if self.padder:
            return self.padder.pad(
                self.padder.encode(corpus.sample(self.signature.takes_pairs)[:_SAMPLE_TEXTS])
            )
        return self._made_up(_SAMPLE_TOKENS, seed=1)

    def _made_up(self, tokens: int, seed: int) -> Feeds:
        config, rng = self.config, np.random.default_rng(seed)
        if "pixel_values" not in self.signature.inputs:
            return self.signature.feeds(rng.integers(config.vocab_size, size=_shape(tokens)))
        side = config.image_size
        images = max(1, tokens // (side // config.patch_size) ** 2)
        return {"pixel_values": rng.standard_normal((images, config.num_channels, side, side), np.float32)}

    @cached_property
    def _example(self) -> tuple[torch.Tensor, ...]:
        return tuple(tensor[:2] for tensor in _tensors(self.sample()).values())

    @cached_property
    def _open_axes(self) -> dict[int, str]:
        return dict(enumerate(AXES[: 1 if "pixel_values" in self.signature.inputs else 2]))

    def onnx_file(self) -> Path:
        return self.raced.prepared("float32.onnx", [self.version, version("transformers")], self._write_onnx)

    def _write_onnx(self, path: Path) -> None:
        """ONNX Runtime's optimizer fuses attention only in its eager form, from the tracing exporter."""
        module, names = self._module(self._load(attn_implementation="eager")), list(self.signature.inputs)
        axes = dict.fromkeys(names, self._open_axes)
        torch.onnx.export(
            module,
            self._example,
            path,
            input_names=names,
            output_names=[module.key],
            dynamic_axes=axes,
            dynamo=False,
            opset_version=17,
        )
        if self.signature.tokenizer:  # `accelerate` finds it there, and plans on ffncc's own texts.
            path.with_name("tokenizer.json").write_text(self.signature.tokenizer, "utf-8")

    def openvino_file(self) -> Path:
        from ffncc.bench.peers.open_vino import convert

        key = [self.version, version("transformers"), version("openvino")]
        example = dict(zip(self.signature.inputs, self._example, strict=True))
        return self.raced.prepared(
            "float32.xml", key, partial(convert, self.module, example, len(self._open_axes))
        )


class TorchCompiled(Eager):
    """`torch.compile`, built anew for each shape."""

    def __init__(self, raced: RacedModel, setup: Setup) -> None:
        super().__init__(raced, setup)
        self.plain = self.module

    def forwards(self, fixed: Feeds | None) -> Mapping[str, Forward]:
        from ffncc.bench.peers.pytorch import compiled

        if fixed is None:
            raise UnsupportedError("it is built for one shape, so it needs --tokens")
        torch.compiler.reset()
        self.module = compiled(self.plain)
        return super().forwards(fixed)


class AcceleratedModule(Eager):
    """`ffncc.accelerate` in PyTorch. Its form "compiled" then goes through `torch.compile`."""

    def __init__(self, raced: RacedModel, setup: Setup) -> None:
        super().__init__(raced, setup)
        ffncc, self.version = setup.import_ffncc()
        inner = self.model[0].auto_model if self.embeds else self.model
        sample = {"sample": _tensors(self.sample())} if "tolerance" in setup.options else {}
        start = time.perf_counter()
        ffncc.accelerate(inner, **setup.options, **sample)
        self.facts["start_seconds"] = time.perf_counter() - start
        if setup.form == "compiled":
            inner.forward = torch.compile(inner.forward, backend="ffncc")


class SentenceTransformers:
    """`encode`, or a cross-encoder's `predict`, with the library's defaults."""

    def __init__(self, work: tuple[RacedModel, Signature], setup: Setup) -> None:
        import sentence_transformers as library

        (raced, signature), self.version = work, library.__version__
        torch.set_num_threads(setup.threads)
        settings: dict[str, Any] = {"revision": raced.revision, "device": "cpu"}
        settings["model_kwargs"] = {"dtype": torch.float32}
        self.answer: Any
        if signature.takes_pairs:
            ranker = library.CrossEncoder(raced.source, **settings, activation_fn=torch.nn.Identity())
            self.answer = lambda pairs: ranker.predict(pairs)[:, None]
        elif signature.gives_logits or "decoder_input_ids" in signature.inputs:
            raise UnsupportedError("it runs embedders and rerankers")
        else:
            self.answer = library.SentenceTransformer(raced.source, **settings).encode

    def warm_up(self, calls: list[TimedCall]) -> tuple[list[Array], dict[str, Any]]:
        self.run: Callable[[], list[Array]] = lambda: [y for texts in calls for y in self.answer(texts)]
        return self.run(), {"version": self.version, "calls": len(calls)}


def write_logits(raced: RacedModel, ids: Array, positions: slice, path: Path) -> None:
    """Saves a language model's logits at some positions, as (sequences, positions, vocabulary)."""
    with torch.inference_mode():
        np.save(path, _language_model(raced)(torch.from_numpy(ids)).logits[:, positions].numpy())


def write_as_gguf(raced: RacedModel, path: Path) -> None:
    write_gguf(_language_model(raced), path)


def _language_model(raced: RacedModel) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(
        raced.source, revision=raced.revision, dtype=torch.float32, trust_remote_code=False
    )
