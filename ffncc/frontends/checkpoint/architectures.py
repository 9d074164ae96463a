"""The `model` column of the table of families: embeddings, attention and heads."""

from collections.abc import Callable
from dataclasses import replace

from ffncc.frontends.checkpoint.family import (
    OFF,
    ON,
    UNSET,
    AttentionColumns,
    Config,
    ConfigKey,
    EmbeddingColumns,
    HeadColumns,
    ModelColumns,
    RotaryColumns,
)
from ffncc.support.errors import InputError, UnsupportedError

LayerTest = Callable[[Config, int], bool]

_ATTENTION_BIAS = ConfigKey("attention_bias", False)
_TIED, _UNTIED = ConfigKey("tie_word_embeddings", True), ConfigKey("tie_word_embeddings", False)
_BIDIRECTIONAL = ConfigKey("use_bidirectional_attention", False)
_IS_CAUSAL = ConfigKey("is_causal", True)
_SLIDES = ConfigKey("use_sliding_window", False)
_WINDOW = ConfigKey("sliding_window", 4096, nullable=True)
_WINDOW_LAYERS = ConfigKey("max_window_layers", 28)
_ALWAYS_CAUSAL = {"is_causal": (True,)}


def _length(default: int) -> ConfigKey:
    return ConfigKey("max_position_embeddings", default)


def _kv_heads(default: int | None) -> ConfigKey:
    return ConfigKey("num_key_value_heads", default, nullable=True)


def _by_layer_types(otherwise: LayerTest) -> LayerTest:
    """The config's `layer_types` say which layers have a window. Without them, `otherwise` does."""

    def is_local(config: Config, layer: int) -> bool:
        if (types := config.get("layer_types")) is None:
            return otherwise(config, layer)
        if not isinstance(types, list) or layer >= len(types):
            raise InputError("config.json has layer_types that do not list every layer")
        if types[layer] not in ("full_attention", "sliding_attention"):
            raise UnsupportedError(f"config.json has {types[layer]!r:.60} among its layer_types")
        return bool(types[layer] == "sliding_attention")

    return is_local


def _sliding_window(config: Config) -> int:
    """A causal window counts the query's own token. A bidirectional one reaches so far each way."""
    return _WINDOW.count(config) - bool(_IS_CAUSAL.read(config))


def _has_window(config: Config, _layer: int) -> bool:
    return config.get("sliding_window") is not None


def _qwen_slides(config: Config) -> bool:
    return _SLIDES.read(config) and _WINDOW.read(config) is not None


def _gpt2_scale(config: Config, layer: int, head_dim: int) -> float:
    scale: float = head_dim**-0.5 if ConfigKey("scale_attn_weights", True).read(config) else 1.0
    return scale / (layer + 1) if config.get("scale_attn_by_inverse_layer_idx") else scale


def _neo_is_local(config: Config, layer: int) -> bool:
    """`attention_types` lists patterns, each with the number of times that it repeats."""
    patterns = config.get("attention_types") or [[["global", "local"], 12]]
    try:
        kinds = [kind for pattern, repeats in patterns for kind in pattern * min(repeats, layer + 1)]
        return {"global": False, "local": True}[kinds[layer]]
    except (TypeError, ValueError, LookupError) as error:
        raise InputError("config.json has attention_types that do not give each layer's kind") from error


def _gemma3_window(config: Config) -> int:
    return _WINDOW.count(config) // 2 if _BIDIRECTIONAL.read(config) else _sliding_window(config)


BERT = ModelColumns(
    EmbeddingColumns(
        "embeddings.word_embeddings",
        "embeddings.position_embeddings",
        "embeddings.token_type_embeddings",
        "embeddings.LayerNorm",
    ),
    AttentionColumns(
        qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
        output="attention.output.dense",
        norms=("attention.output.LayerNorm",),
        heads=ConfigKey("num_attention_heads", 12),
        causal=lambda config: bool(config.get("is_decoder")) and _IS_CAUSAL.read(config),
    ),
    classifier=HeadColumns("classifier", dense="{base}pooler.dense"),
    tagger=HeadColumns("classifier"),
    tokenizer="Bert",
    requires={"position_embedding_type": ("absolute", None), "add_cross_attention": (False,)},
)
_ENCODER = BERT.attending(causal=lambda _config: False)
_TWO_LAYERS = HeadColumns("classifier.out_proj", dense="classifier.dense")
ROBERTA = BERT.but(
    embeddings=replace(BERT.embeddings, padding_id=ConfigKey("pad_token_id", 1)),
    classifier=_TWO_LAYERS,
    tokenizer="Roberta",
)
XLM_ROBERTA = ROBERTA.but(tokenizer="XLMRoberta")
MPNET = _ENCODER.but(
    embeddings=replace(BERT.embeddings, types=None, padding_id=ConfigKey(None, 1)),
    classifier=_TWO_LAYERS,
    tokenizer="MPNet",
    requires={},
).attending(
    qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    output="attention.attn.o",
    norms=("attention.LayerNorm",),
    distance_bias="encoder.relative_attention_bias",
)
ELECTRA = BERT.but(
    embeddings=replace(BERT.embeddings, projection="embeddings_project"),
    classifier=replace(_TWO_LAYERS, activation=ConfigKey(None, "gelu")),
).attending(heads=ConfigKey("num_attention_heads", 4))
ALBERT = _ENCODER.but(
    embeddings=replace(
        BERT.embeddings, projection="encoder.embedding_hidden_mapping_in", always_projects=True
    ),
    classifier=HeadColumns("classifier", dense="{base}pooler"),
    tokenizer="Albert",
).attending(
    qkv=("attention.query", "attention.key", "attention.value"),
    output="attention.dense",
    norms=("attention.LayerNorm",),
    heads=ConfigKey("num_attention_heads", 64),
)
DISTILBERT = _ENCODER.but(
    embeddings=replace(BERT.embeddings, types=None),
    classifier=HeadColumns("classifier", dense="pre_classifier", activation=ConfigKey(None, "relu")),
    requires={},
).attending(
    qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    output="attention.out_lin",
    norms=("sa_layer_norm",),
    heads=ConfigKey("n_heads", 12),
)
_MODERNBERT_HEAD = HeadColumns(
    "classifier",
    dense="head.dense",
    dense_bias=ConfigKey("classifier_bias", False),
    activation=ConfigKey("classifier_activation", "gelu"),
    norm="head.norm",
    pooling=ConfigKey("classifier_pooling", "cls"),
)
MODERNBERT = ModelColumns(
    EmbeddingColumns("embeddings.tok_embeddings", norm="embeddings.norm"),
    AttentionColumns(
        qkv=("attn.Wqkv",),
        output="attn.Wo",
        norms=("attn_norm",),
        bias=_ATTENTION_BIAS,
        heads=ConfigKey("num_attention_heads", 12),
        first_norm=False,
        is_local=_by_layer_types(
            lambda config, layer: layer % ConfigKey("global_attn_every_n_layers", 3).count(config) > 0
        ),
        window=lambda config: ConfigKey("sliding_window").count(
            config, ConfigKey("local_attention", 128).count(config) // 2, least=0
        ),
        rotary=RotaryColumns(
            _length(8192),
            ConfigKey("global_rope_theta", 160_000.0),
            ConfigKey("local_rope_theta", 10_000.0),
            scales_local=True,
        ),
    ),
    final_norm="final_norm",
    classifier=_MODERNBERT_HEAD,
    tagger=_MODERNBERT_HEAD,
    fixed_tokenizer=True,
)
NOMIC_BERT_IN_MEMORY = _ENCODER.but(
    embeddings=replace(BERT.embeddings, positions=None), requires={}
).attending(
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    output="self_attn.o_proj",
    norms=("post_attention_layernorm",),
    bias=OFF,
    head_dim=ConfigKey("head_dim"),
    rotary=RotaryColumns(_length(2048), ConfigKey("rope_theta", 1000.0)),
)
NOMIC_BERT = NOMIC_BERT_IN_MEMORY.but(
    embeddings=replace(NOMIC_BERT_IN_MEMORY.embeddings, norm="emb_ln")
).attending(qkv=("attn.Wqkv",), output="attn.out_proj", norms=("norm1",))

_LAST_TOKEN = HeadColumns("score", OFF, pooling=ConfigKey(None, "last"))
_TIED_HEAD, _UNTIED_HEAD = HeadColumns("lm_head", OFF, tied=_TIED), HeadColumns("lm_head", OFF, tied=_UNTIED)
_BIASED_HEAD = replace(_UNTIED_HEAD, bias=ON)
GPT2 = ModelColumns(
    EmbeddingColumns("wte", "wpe"),
    AttentionColumns(
        qkv=("attn.c_attn",),
        output="attn.c_proj",
        norms=("ln_1",),
        heads=ConfigKey("n_head", 12),
        causal=_IS_CAUSAL.read,
        scale=_gpt2_scale,
    ),
    final_norm="ln_f",
    classifier=_LAST_TOKEN,
    tagger=HeadColumns("classifier"),
    language_model=_TIED_HEAD,
    tokenizer="GPT2",
    requires={"add_cross_attention": (False,)},
)
OPENAI_GPT = GPT2.but(
    embeddings=EmbeddingColumns("tokens_embed", "positions_embed"),
    final_norm=None,
    tagger=None,
    tokenizer=None,
    requires=_ALWAYS_CAUSAL,
).attending(scale=BERT.attention.scale)
GPT_NEO = GPT2.but(requires=_ALWAYS_CAUSAL).attending(
    qkv=("attn.attention.q_proj", "attn.attention.k_proj", "attn.attention.v_proj"),
    output="attn.attention.out_proj",
    bias=OFF,
    output_bias=ON,
    heads=ConfigKey("num_heads", 16),
    is_local=_neo_is_local,
    window=lambda config: ConfigKey("window_size", 256).count(config) - 1,
    scale=lambda _config, _layer, _head_dim: 1.0,
)
GPTJ = GPT2.but(
    embeddings=EmbeddingColumns("wte"), tagger=None, language_model=_BIASED_HEAD, requires=_ALWAYS_CAUSAL
).attending(
    qkv=("attn.q_proj", "attn.k_proj", "attn.v_proj"),
    output="attn.out_proj",
    bias=OFF,
    heads=ConfigKey("n_head", 16),
    scale=BERT.attention.scale,
    rotary=RotaryColumns(
        ConfigKey("n_positions", 2048), ConfigKey(None, 10_000.0), channels=ConfigKey("rotary_dim", 64)
    ),
)
NEOX = ModelColumns(
    EmbeddingColumns("embed_in"),
    AttentionColumns(
        qkv=("attention.query_key_value",),
        output="attention.dense",
        norms=("input_layernorm",),
        bias=ConfigKey("attention_bias", True),
        heads=ConfigKey("num_attention_heads", 64),
        by_head=True,
        causal=_IS_CAUSAL.read,
        rotary=RotaryColumns(
            _length(2048), ConfigKey("rotary_emb_base", 10_000.0), fraction=ConfigKey("rotary_pct", 0.25)
        ),
    ),
    final_norm="final_layer_norm",
    classifier=_LAST_TOKEN,
    tagger=HeadColumns("classifier"),
    language_model=replace(_UNTIED_HEAD, output="embed_out", in_memory="lm_head"),
    tokenizer="GPTNeoX",
)
LLAMA = ModelColumns(
    EmbeddingColumns("embed_tokens"),
    AttentionColumns(
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        output="self_attn.o_proj",
        norms=("input_layernorm",),
        bias=_ATTENTION_BIAS,
        heads=ConfigKey("num_attention_heads", 32),
        kv_heads=_kv_heads(None),
        head_dim=ConfigKey("head_dim"),
        causal=_IS_CAUSAL.read,
        window=_sliding_window,
        rotary=RotaryColumns(_length(2048)),
    ),
    final_norm="norm",
    classifier=_LAST_TOKEN,
    tagger=HeadColumns("score", ConfigKey("token_classification_bias", True)),
    language_model=_UNTIED_HEAD,
)
OPT = LLAMA.but(
    embeddings=EmbeddingColumns(
        "decoder.embed_tokens",
        "decoder.embed_positions",
        first_position=2,
        token_projections=("decoder.project_in", "decoder.project_out"),
    ),
    final_norm="decoder.final_layer_norm",
    has_final_norm=lambda config: (
        ConfigKey("do_layer_norm_before", True).read(config) and not config.get("_remove_final_layer_norm")
    ),
    tagger=None,
    language_model=_TIED_HEAD,
    tokenizer="GPT2",
).attending(
    output="self_attn.out_proj",
    norms=("self_attn_layer_norm",),
    bias=ConfigKey("enable_bias", True),
    heads=ConfigKey("num_attention_heads", 12),
    kv_heads=UNSET,
    head_dim=UNSET,
    rotary=None,
)
PHI = LLAMA.but(
    final_norm="final_layernorm",
    language_model=_BIASED_HEAD,
    tokenizer="GPT2",
    requires={"qk_layernorm": (False,)},
).attending(
    output="self_attn.dense",
    bias=ON,
    rotary=RotaryColumns(_length(2048), fraction=ConfigKey("partial_rotary_factor", 0.5)),
)
PHI3 = LLAMA.but(fixed_tokenizer=True).attending(
    qkv=("self_attn.qkv_proj",),
    bias=OFF,
    is_local=_has_window,
    rotary=RotaryColumns(
        _length(4096),
        fraction=ConfigKey("partial_rotary_factor", 1.0),
        original_length=ConfigKey("original_max_position_embeddings", 4096),
        kinds={"su": "longrope", "yarn": "longrope"},
    ),
)
MISTRAL = LLAMA.but(fixed_tokenizer=True).attending(
    bias=OFF,
    kv_heads=_kv_heads(8),
    is_local=_by_layer_types(lambda config, _layer: _WINDOW.read(config) is not None),
    rotary=RotaryColumns(_length(131_072)),
)
MIXTRAL = MISTRAL.attending(
    is_local=_has_window, rotary=RotaryColumns(_length(131_072), ConfigKey("rope_theta", 1e6))
)
MINISTRAL3 = MISTRAL.attending(
    head_dim=ConfigKey("head_dim", 128, nullable=True),
    is_local=_has_window,
    rotary=RotaryColumns(
        _length(262_144),
        defaults={
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "original_max_position_embeddings": 16_384,
            "attention_factor": 1.0,
        },
        grows_queries=True,
    ),
)
QWEN2 = LLAMA.but(tokenizer="Qwen2", fixed_tokenizer=True).attending(
    bias=ON,
    output_bias=OFF,
    kv_heads=_kv_heads(32),
    is_local=_by_layer_types(
        lambda config, layer: _qwen_slides(config) and layer >= _WINDOW_LAYERS.count(config, least=0)
    ),
    rotary=RotaryColumns(_length(32_768)),
)
QWEN3 = QWEN2.but(fixed_tokenizer=False).attending(
    bias=_ATTENTION_BIAS,
    output_bias=None,
    head_dim=ConfigKey("head_dim", 128),
    head_norms=("self_attn.q_norm", "self_attn.k_norm"),
)
QWEN2_MOE = QWEN2.but(fixed_tokenizer=False).attending(
    bias=ConfigKey("qkv_bias", True),
    heads=ConfigKey("num_attention_heads", 16),
    kv_heads=_kv_heads(16),
    is_local=_by_layer_types(
        lambda config, layer: (
            _SLIDES.read(config) and layer % 2 == 0 and layer < _WINDOW_LAYERS.count(config, least=0)
        )
    ),
)
QWEN3_MOE = QWEN3.attending(
    kv_heads=_kv_heads(4),
    head_dim=ConfigKey("head_dim"),
    is_local=lambda config, _layer: _qwen_slides(config),
)
GEMMA = LLAMA.but(
    embeddings=EmbeddingColumns("embed_tokens", scaled=True),
    language_model=_TIED_HEAD,
    tokenizer="Gemma",
    requires={"use_bidirectional_attention": (False, None)},
).attending(
    heads=ConfigKey("num_attention_heads", 16),
    kv_heads=_kv_heads(16),
    head_dim=ConfigKey("head_dim", 256),
    rotary=RotaryColumns(_length(8192)),
)
GEMMA2 = GEMMA.but(
    language_model=replace(_TIED_HEAD, cap=ConfigKey("final_logit_softcapping", 30.0, nullable=True))
).attending(
    norms=("input_layernorm", "post_attention_layernorm"),
    heads=ConfigKey("num_attention_heads", 8),
    kv_heads=_kv_heads(4),
    is_local=_by_layer_types(lambda _config, layer: layer % 2 == 0),
    scale=lambda config, _layer, _head_dim: ConfigKey("query_pre_attn_scalar", 256).number(config) ** -0.5,
    cap=ConfigKey("attn_logit_softcapping", 50.0, nullable=True),
)
GEMMA3 = GEMMA2.but(
    language_model=replace(_TIED_HEAD, cap=ConfigKey("final_logit_softcapping")), tagger=None, requires={}
).attending(
    head_norms=QWEN3.attention.head_norms,
    causal=lambda config: _IS_CAUSAL.read(config) and not _BIDIRECTIONAL.read(config),
    is_local=_by_layer_types(
        lambda config, layer: (layer + 1) % ConfigKey("sliding_window_pattern", 6).count(config) > 0
    ),
    window=_gemma3_window,
    cap=UNSET,
    rotary=RotaryColumns(
        _length(131_072), ConfigKey("rope_theta", 1e6), ConfigKey("rope_local_base_freq", 10_000.0)
    ),
)
