"""A sentence-transformers pipeline: its settings, and the modules that follow the transformer."""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ffncc.frontends.checkpoint.family import Config, require
from ffncc.frontends.checkpoint.files import (
    CONFIG,
    LIBRARY_CONFIG,
    MAX_JSON_BYTES,
    MODULES,
    Files,
    Subfolder,
    first_of,
    optional_mapping,
    protect_checkpoint,
    read_mapping,
    stays_inside,
)
from ffncc.frontends.checkpoint.model.heads import Head, read_labels
from ffncc.frontends.checkpoint.model.layers import HIDDEN
from ffncc.frontends.checkpoint.model.weights import WeightReader
from ffncc.frontends.checkpoint.quantized import Dequantizer
from ffncc.frontends.checkpoint.tensor_index import TensorIndex
from ffncc.frontends.spec.schema import find_activation
from ffncc.frontends.text import read_json
from ffncc.ir import Activation, Concat, Graph, Input, Node, Norm, Pointwise, Reduce, Residual, Slice
from ffncc.ir.model import Call, Pool, Step
from ffncc.support.errors import InputError, UnsupportedError

_TOKENS, _SENTENCE, _SCORES = "token_embeddings", "sentence_embedding", "scores"
_TRANSFORMER_CONFIGS = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta")
)
# Each mode's `Pool`, and the flag that older releases saved for it, in the order in which they are joined.
_MODES: dict[str, tuple[Any, str]] = {
    "cls": ("first", "pooling_mode_cls_token"),
    "max": ("max", "pooling_mode_max_tokens"),
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "mean_sqrt_len_tokens": ("root", "pooling_mode_mean_sqrt_len_tokens"),
    "weightedmean": ("weighted", "pooling_mode_weightedmean_tokens"),
    "lasttoken": ("last", "pooling_mode_lasttoken"),
}
_TEXT_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", _TOKENS),
    "sequence-classification": ("logits", _SCORES),
}
# The Transformer module's options. Any other must be empty, but for arguments that change no maths.
_READ_OPTIONS = {
    *("transformer_task", "max_seq_length", "do_lower_case", "tokenizer_args", "processor_kwargs"),
    *("unpad_inputs", "backend"),
}
_LOADING_OPTIONS = ("trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "add_pooling_layer")
_NORMALIZE_FLOOR, _LAYER_NORM_EPS = 1e-12, 1e-5  # PyTorch's defaults


@dataclass(frozen=True)
class ModuleEntry:
    """One entry of modules.json. `kind` is its class, by its short name if it is the library's own."""

    kind: str
    folder: str
    files: Files

    @property
    def config_file(self) -> str:
        return f"{self.folder}/{CONFIG}".lstrip("/")

    def config(self) -> Config:
        return read_mapping(self.files, first_of(self.files, (CONFIG,)))

    def weights(self, outline: bool) -> WeightReader:
        protect_checkpoint(self.files.root)
        return WeightReader(Dequantizer(TensorIndex(self.files, {}), {}), outline)


class Pipeline:
    """What sentence-transformers saved beside a model. A plain checkpoint has no modules and no settings."""

    def __init__(self, files: Files) -> None:
        self.modules: list[ModuleEntry] = []
        self.transformer_files = files
        self.library: Config = {}  # config_sentence_transformers.json
        self.options: Config = {}  # the Transformer module's
        self.options_file = _TRANSFORMER_CONFIGS[0]
        self.is_saved = files.has(MODULES)
        if not self.is_saved:
            return
        first, *self.modules = _read_modules(files)
        if first.kind != "Transformer":
            raise UnsupportedError(
                f"{MODULES} starts with {reprlib.repr(first.kind)}, not with a Transformer"
            )
        protect_checkpoint(files.root)
        self.transformer_files, self.library = first.files, optional_mapping(files, LIBRARY_CONFIG)
        self.options_file = next(filter(first.files.has, _TRANSFORMER_CONFIGS), self.options_file)
        self.options = optional_mapping(first.files, self.options_file)
        self._check_options()

    def _check_options(self) -> None:
        options: Config = {
            key: {name: each for name, each in value.items() if name not in _LOADING_OPTIONS} or None
            if isinstance(value, Mapping)
            else value
            for key, value in self.options.items()
        }
        require(options, {"transformer_task": tuple(_TEXT_OUTPUTS)}, self.options_file, "a Transformer")
        output, feature = _TEXT_OUTPUTS[options.get("transformer_task", "feature-extraction")]
        modalities = options.get("modality_config")
        if isinstance(modalities, Mapping) and (extra := [key for key in modalities if key != "text"]):
            raise UnsupportedError(
                f"{self.options_file} has {reprlib.repr(extra[0])} in its modality_config, "
                "and ffncc reads only plain text"
            )
        allowed: dict[str, tuple[Any, ...]] = dict.fromkeys(options.keys() - _READ_OPTIONS, (None,))
        allowed["modality_config"] = ({"text": {"method": "forward", "method_output_name": output}},)
        allowed["module_output_name"] = (feature,)
        require(options, allowed, self.options_file, "a Transformer")

    @property
    def is_reranker(self) -> bool:
        return self.library.get("model_type") == "CrossEncoder"

    @property
    def tokenizer_options(self) -> Config:
        """The settings that replace those of tokenizer_config.json."""
        options = self.options.get("tokenizer_args", self.options.get("processor_kwargs")) or {}
        if not isinstance(options, Mapping):
            raise InputError(f"{self.options_file} has tokenizer settings that are not a JSON object")
        length = self.options.get("max_seq_length")
        return options if length is None else {"model_max_length": length, **options}

    def prompts(self) -> tuple[dict[str, str], str | None]:
        """The prompts by name, and the name of the default one."""
        saved, default = self.library.get("prompts") or {}, self.library.get("default_prompt_name")
        if not isinstance(saved, Mapping) or not all(isinstance(text, str | None) for text in saved.values()):
            raise InputError(f"{LIBRARY_CONFIG} has prompts = {reprlib.repr(saved)}; expected texts by name")
        built_in = {} if self.is_reranker else {"query": "", "document": ""}
        prompts = built_in | {name: text or "" for name, text in saved.items()}
        if default is not None and not (isinstance(default, str) and default in prompts):
            raise InputError(
                f"{LIBRARY_CONFIG} has default_prompt_name = {reprlib.repr(default)}, and no such prompt"
            )
        return prompts, default

    def head(self, name: str, width: int, outline: bool) -> Head | None:
        """The modules after the transformer, or None if the head is the transformer's own."""
        kinds = {"model_type": ("SentenceTransformer", "CrossEncoder")}
        require(self.library, kinds, LIBRARY_CONFIG, "a pipeline")
        modules = [module for module in self.modules if module.kind != "Dropout"]
        for module in modules:
            if module.kind not in ("Pooling", *_ON_SENTENCES):
                raise UnsupportedError(f"{MODULES} has the module {module.kind!r:.200}, which ffncc lacks")
        has_own_head = self.options.get("transformer_task") == "sequence-classification"
        if not modules and (has_own_head or not self.is_saved):
            return None
        order = [module.kind for module in modules]
        if has_own_head or order[:1] != ["Pooling"] or "Pooling" in order[1:]:
            raise UnsupportedError(
                f"{MODULES} has {', '.join(order) or 'nothing'} after its Transformer, "
                "and ffncc needs one Pooling first"
            )
        pools = _pools(modules[0])
        inputs = [Input(f"x{at or ''}", width) for at in range(len(pools))]
        x: Node = Concat(tuple(inputs)) if len(inputs) > 1 else inputs[0]
        for module in modules[1:]:
            gives = _SCORES if self.is_reranker and module is modules[-1] else _SENTENCE
            config = optional_mapping(module.files, CONFIG) if module.kind == "Normalize" else module.config()
            names = {"module_input_name": (_SENTENCE,), "module_output_name": (gives, None)}
            require(config, names, module.config_file, module.kind)
            x = _ON_SENTENCES[module.kind](x, module, config, f"module{modules.index(module)}", outline)
        x = self._truncated(x)
        steps: list[Step] = [*pools]
        if x is not inputs[0]:
            pooled = tuple(pool.outputs[0] for pool in pools)
            steps.append(Call(("answers",), pooled, Graph(x, f"{name} head", inputs)))
        if self.is_reranker:
            return Head("classifier", tuple(steps), x.width, read_labels({}, x.width))
        return Head("embedder", tuple(steps), x.width)

    def _truncated(self, x: Node) -> Node:
        if (width := self.library.get("truncate_dim")) is None:
            return x
        if type(width) is not int or width < 1:
            raise InputError(f"{LIBRARY_CONFIG} has truncate_dim = {reprlib.repr(width)}; expected a width")
        return Slice(x, 0, width) if width < x.width else x


def _read_modules(files: Files) -> list[ModuleEntry]:
    entries = read_json(files.path(MODULES), MAX_JSON_BYTES)
    modules = []
    for entry in entries if isinstance(entries, list) and entries else [entries]:
        match entry:
            case {"type": str(kind), "path": str(folder)} if stays_inside(folder):
                kind = (
                    kind.rpartition(".")[2]
                    if kind.startswith("sentence_transformers.")
                    else f"{kind} (custom code)"
                )
                modules.append(ModuleEntry(kind, folder, Subfolder(files, folder) if folder else files))
            case _:
                raise InputError(
                    f"{MODULES} has {reprlib.repr(entry)}; expected a list of modules, "
                    "each with a type and a path inside the folder"
                )
    return modules


def _pools(module: ModuleEntry) -> list[Pool]:
    config = module.config()
    known = {"pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension"}
    for key in config.keys() - known - {flag for _, flag in _MODES.values()}:
        if config[key]:
            raise UnsupportedError(
                f"{module.config_file} has {reprlib.repr(key)}, a setting that ffncc lacks"
            )
    modes = (
        config.get("pooling_mode")
        or [mode for mode, (_, flag) in _MODES.items() if config.get(flag)]
        or "mean"
    )
    modes = modes if isinstance(modes, list) else [modes]
    for mode in modes:
        require({"pooling_mode": mode}, {"pooling_mode": tuple(_MODES)}, module.config_file, "Pooling")
    skips_prompt = not config.get("include_prompt", True)
    return [
        Pool((f"pooled{at or ''}",), (HIDDEN,), _MODES[mode][0], skips_prompt)
        for at, mode in enumerate(modes)
    ]


def _dense(x: Node, module: ModuleEntry, config: Config, role: str, outline: bool) -> Node:
    word = str(config.get("activation_function", "torch.nn.Tanh"))
    function = find_activation(word.rpartition(".")[2]) if word.startswith("torch.") else None
    if function is None:
        raise UnsupportedError(
            f"{module.config_file} has activation_function = {word!r:.200}, which ffncc lacks"
        )
    reader = module.weights(outline)
    y = reader.dense(role, reader.linear("linear", None, x.width, bool(config.get("bias", True))))(x)
    y = y if function == "identity" else Activation(y, function)
    if not config.get("use_residual"):
        return y
    if x.width != y.width:
        x = reader.dense(f"{role}_residual", reader.linear("residual", y.width, x.width, False))(x)
    return Residual(y, x)


def _layer_norm(x: Node, module: ModuleEntry, _config: Config, role: str, outline: bool) -> Node:
    reader = module.weights(outline)
    scale = reader.weight(f"{role}_scale", "norm.weight", x.width)
    return Norm(x, "layer", _LAYER_NORM_EPS, scale, reader.weight(f"{role}_bias", "norm.bias", x.width))


def _normalize(x: Node, _module: ModuleEntry, _config: Config, _role: str, _outline: bool) -> Node:
    length = Pointwise("sqrt", (Reduce(Pointwise("multiply", (x, x)), "sum"),))
    return Pointwise("divide", (x, Pointwise("maximum", (length, _NORMALIZE_FLOOR))))


_ON_SENTENCES: dict[str, Callable[[Node, ModuleEntry, Config, str, bool], Node]] = {
    "Dense": _dense,
    "LayerNorm": _layer_norm,
    "Normalize": _normalize,
}
