"""The table of supported model types. Defaults are those of transformers' config classes."""

from collections.abc import Mapping
from dataclasses import replace

from ffncc.frontends.checkpoint import architectures
from ffncc.frontends.checkpoint.family import (
    STACKED_EXPERTS,
    Config,
    ConfigKey,
    ExpertColumns,
    Family,
    StackColumns,
    Tower,
    When,
)


def _projections(module: str) -> tuple[str, ...]:
    return (f"{module}.gate_proj", f"{module}.up_proj", f"{module}.down_proj")


def _t5_defaults(projection: str, config: Config) -> Config:
    projection = str(config.get("feed_forward_proj", projection))
    return {
        "dense_act_fn": "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-"),
        "is_gated_act": projection.startswith("gated-"),
        "num_decoder_layers": config.get("num_layers"),
    }


def _qwen_is_sparse(config: Config, layer: int) -> bool:
    return layer not in (config.get("mlp_only_layers") or ()) and not (
        (layer + 1) % ConfigKey("decoder_sparse_step", 1).read(config)
    )


BERT = Family(
    stacks={"encoder": StackColumns("encoder.layer.{layer}")},
    form="post",
    norm="layer",
    activation=ConfigKey("hidden_act", "gelu"),
    eps=ConfigKey("layer_norm_eps", 1e-12),
    matrices=("intermediate.dense", "output.dense"),
    norms=("output.LayerNorm",),
)
GPT2 = Family(
    stacks={"decoder": StackColumns("h.{layer}", "n_layer", "n_inner")},
    form="pre",
    norm="layer",
    activation=ConfigKey("activation_function", "gelu_new"),
    eps=ConfigKey("layer_norm_epsilon", 1e-5),
    matrices=("mlp.c_fc", "mlp.c_proj"),
    norms=("ln_2",),
    d_model="n_embd",
    transposed=True,
)
BART = Family(
    stacks={
        side: StackColumns(f"{side}.layers.{{layer}}", f"{side}_layers", f"{side}_ffn_dim")
        for side in ("encoder", "decoder")
    },
    form="post",
    norm="layer",
    activation=ConfigKey("activation_function", "gelu"),
    eps=ConfigKey(None, 1e-5),
    matrices=("fc1", "fc2"),
    norms=("final_layer_norm",),
    d_model="d_model",
)
T5 = Family(
    stacks={
        "encoder": StackColumns("encoder.block.{layer}.layer.1", "num_layers", "d_ff"),
        "decoder": StackColumns("decoder.block.{layer}.layer.2", "num_decoder_layers", "d_ff"),
    },
    form="pre",
    norm="rms",
    activation=ConfigKey("dense_act_fn"),
    eps=ConfigKey("layer_norm_epsilon", 1e-6),
    matrices=("DenseReluDense.wi", "DenseReluDense.wo"),
    norms=("layer_norm",),
    bias=False,
    d_model="d_model",
    variants=(
        When(
            "is_gated_act", True, {"matrices": tuple(f"DenseReluDense.{w}" for w in ("wi_0", "wi_1", "wo"))}
        ),
    ),
    derived=lambda config: _t5_defaults("relu", config),
)
CLIP = Family(
    stacks={"encoder": StackColumns("encoder.layers.{layer}")},
    form="pre",
    norm="layer",
    activation=ConfigKey("hidden_act", "quick_gelu"),
    eps=ConfigKey("layer_norm_eps", 1e-5),
    matrices=("mlp.fc1", "mlp.fc2"),
    norms=("layer_norm2",),
)
SIGLIP = CLIP.but(
    activation=ConfigKey("hidden_act", "gelu_pytorch_tanh"), eps=ConfigKey("layer_norm_eps", 1e-6)
)
NEOX = Family(
    stacks={"decoder": StackColumns("layers.{layer}")},
    form="parallel",
    norm="layer",
    activation=ConfigKey("hidden_act", "gelu"),
    eps=ConfigKey("layer_norm_eps", 1e-5),
    matrices=("mlp.dense_h_to_4h", "mlp.dense_4h_to_h"),
    norms=("post_attention_layernorm",),
)
MISTRAL = Family(
    stacks={"decoder": StackColumns("layers.{layer}")},
    form="pre",
    norm="rms",
    activation=ConfigKey("hidden_act", "silu"),
    eps=ConfigKey("rms_norm_eps", 1e-6),
    matrices=_projections("mlp"),
    norms=("post_attention_layernorm",),
    bias=False,
)
GEMMA2 = MISTRAL.but(
    form="sandwich",
    norm="rms1",
    activation=ConfigKey("hidden_activation", "gelu_pytorch_tanh"),
    norms=("pre_feedforward_layernorm", "post_feedforward_layernorm"),
)

_MLP_BIAS = When("mlp_bias", True, {"bias": True})
_SOFTMAX = {"score": ConfigKey(None, "softmax"), "normalize": ConfigKey(None, True)}
_QWEN3_EXPERTS = ExpertColumns(
    router="mlp.gate",
    matrices=_projections("mlp.experts.{expert}"),
    rule=_SOFTMAX
    | {
        "count": ConfigKey("num_experts"),
        "top_k": ConfigKey("num_experts_per_tok", 8),
        "normalize": ConfigKey("norm_topk_prob", False),
    },
    d_ff="moe_intermediate_size",
    sparse=_qwen_is_sparse,
)
_DEEPSEEK2_RULE = _SOFTMAX | {
    "count": ConfigKey("n_routed_experts"),
    "top_k": ConfigKey("num_experts_per_tok"),
    "normalize": ConfigKey(None, False),
    "scale": ConfigKey("routed_scaling_factor", 1.0),
}
_DEEPSEEK2_EXPERTS = replace(
    _QWEN3_EXPERTS,
    rule=_DEEPSEEK2_RULE,
    sparse=lambda config, layer: layer >= ConfigKey("first_k_dense_replace", 0).read(config),
    shared=_projections("mlp.shared_experts"),
    shared_d_ff=("n_shared_experts", "moe_intermediate_size"),
)
_DEEPSEEK2_GROUPED = replace(
    _DEEPSEEK2_EXPERTS,
    rule=_DEEPSEEK2_RULE | {"groups": ConfigKey("n_group"), "top_groups": ConfigKey("topk_group")},
)

FAMILIES: dict[str, Family] = {
    "bert": BERT.but(model=architectures.BERT),
    "roberta": BERT.but(model=architectures.ROBERTA),
    "xlm-roberta": BERT.but(model=architectures.XLM_ROBERTA),
    "mpnet": BERT.but(model=architectures.MPNET),
    "electra": BERT.but(model=architectures.ELECTRA),
    "albert": BERT.but(
        stacks={
            "encoder": StackColumns(
                "encoder.albert_layer_groups.{layer}.albert_layers.0",
                groups=ConfigKey("num_hidden_groups", 1),
            )
        },
        activation=ConfigKey("hidden_act", "gelu_new"),
        matrices=("ffn", "ffn_output"),
        norms=("full_layer_layer_norm",),
        requires={"inner_group_num": (1,)},
        derived=lambda _config: {"num_hidden_layers": 12},
        model=architectures.ALBERT,
    ),
    "distilbert": BERT.but(
        stacks={"encoder": StackColumns("transformer.layer.{layer}", "n_layers", "hidden_dim")},
        activation=ConfigKey("activation", "gelu"),
        eps=ConfigKey(None, 1e-12),
        matrices=("ffn.lin1", "ffn.lin2"),
        norms=("output_layer_norm",),
        d_model="dim",
        model=architectures.DISTILBERT,
    ),
    "modernbert": Family(
        stacks={"encoder": StackColumns("layers.{layer}")},
        form="pre",
        norm="layer",
        activation=ConfigKey("hidden_activation", "gelu"),
        eps=ConfigKey("norm_eps", 1e-5),
        matrices=("mlp.Wi", "mlp.Wi", "mlp.Wo"),
        norms=("mlp_norm",),
        bias=False,
        norm_bias=False,
        variants=(_MLP_BIAS, When("norm_bias", True, {"norm_bias": True})),
        model=architectures.MODERNBERT,
    ),
    "nomic_bert": BERT.but(
        stacks={"encoder": StackColumns("encoder.layers.{layer}")},
        activation=ConfigKey("hidden_act", "silu"),
        matrices=("mlp.fc12", "mlp.fc11", "mlp.fc2"),
        norms=("norm2",),
        bias=False,
        model=architectures.NOMIC_BERT,
        in_memory={
            "stacks": {"encoder": StackColumns("layers.{layer}")},
            "matrices": _projections("mlp"),
            "norms": ("post_mlp_layernorm",),
            "model": architectures.NOMIC_BERT_IN_MEMORY,
        },
    ),
    "openai-gpt": GPT2.but(
        stacks={"decoder": StackColumns("h.{layer}", "n_layer", None)},
        form="post",
        activation=ConfigKey("afn", "gelu"),
        gelu_is_tanh=True,
        model=architectures.OPENAI_GPT,
    ),
    "gpt2": GPT2.but(model=architectures.GPT2),
    "gpt_neo": GPT2.but(
        stacks={"decoder": StackColumns("h.{layer}", "num_layers")},
        d_model="hidden_size",
        transposed=False,
        model=architectures.GPT_NEO,
    ),
    "gptj": GPT2.but(
        form="parallel",
        matrices=("mlp.fc_in", "mlp.fc_out"),
        norms=("ln_1",),
        transposed=False,
        model=architectures.GPTJ,
    ),
    "gpt_neox": NEOX.but(
        variants=(When("use_parallel_residual", False, {"form": "pre"}),), model=architectures.NEOX
    ),
    "phi": NEOX.but(
        activation=ConfigKey("hidden_act", "gelu_new"),
        matrices=("mlp.fc1", "mlp.fc2"),
        norms=("input_layernorm",),
        model=architectures.PHI,
    ),
    "opt": BART.but(
        stacks={"decoder": StackColumns("decoder.layers.{layer}", d_ff="ffn_dim")},
        form="pre",
        activation=ConfigKey("activation_function", "relu"),
        d_model="hidden_size",
        variants=(
            When("do_layer_norm_before", False, {"form": "post"}),
            When("enable_bias", False, {"bias": False}),
            When("layer_norm_elementwise_affine", False, {"norms": ()}),
        ),
        model=architectures.OPT,
    ),
    **dict.fromkeys(("bart", "marian"), BART),
    **dict.fromkeys(("whisper", "mbart"), BART.but(form="pre")),
    "trocr": BART.but(stacks={"decoder": BART.stacks["decoder"]}),
    "t5": T5,
    "mt5": T5.but(derived=lambda config: _t5_defaults("gated-gelu", config)),
    "vit": BERT.but(
        form="pre",
        norms=("layernorm_after",),
        in_memory={"stacks": {"encoder": StackColumns("layers.{layer}")}, "matrices": ("mlp.fc1", "mlp.fc2")},
    ),
    "dinov2": BERT.but(
        stacks={"encoder": StackColumns("encoder.layer.{layer}", d_ff=None)},
        form="pre",
        eps=ConfigKey("layer_norm_eps", 1e-6),
        matrices=("mlp.fc1", "mlp.fc2"),
        norms=("norm2",),
        layer_scale="layer_scale2.lambda1",
        variants=(
            When(
                "use_swiglu_ffn",
                True,
                {
                    "activation": ConfigKey(None, "silu"),
                    "matrices": ("mlp.weights_in", "mlp.weights_in", "mlp.weights_out"),
                    "in_memory": {"matrices": _projections("mlp")},
                },
            ),
        ),
    ),
    **dict.fromkeys(("clip_text_model", "clip_vision_model"), CLIP),
    **dict.fromkeys(("siglip_text_model", "siglip_vision_model"), SIGLIP),
    "llama": MISTRAL.but(variants=(_MLP_BIAS,), model=architectures.LLAMA),
    **dict.fromkeys(("mistral", "ministral"), MISTRAL.but(model=architectures.MISTRAL)),
    "ministral3": MISTRAL.but(eps=ConfigKey("rms_norm_eps", 1e-5), model=architectures.MINISTRAL3),
    "qwen2": MISTRAL.but(model=architectures.QWEN2),
    "qwen3": MISTRAL.but(model=architectures.QWEN3),
    "phi3": MISTRAL.but(
        eps=ConfigKey("rms_norm_eps", 1e-5),
        matrices=("mlp.gate_up_proj", "mlp.gate_up_proj", "mlp.down_proj"),
        model=architectures.PHI3,
    ),
    "gemma": MISTRAL.but(
        norm="rms1",
        activation=ConfigKey("hidden_act", "gelu_pytorch_tanh"),
        gelu_is_tanh=True,
        model=architectures.GEMMA,
    ),
    "gemma2": GEMMA2.but(model=architectures.GEMMA2),
    "gemma3_text": GEMMA2.but(model=architectures.GEMMA3),
    "mixtral": MISTRAL.but(
        model=architectures.MIXTRAL,
        eps=ConfigKey("rms_norm_eps", 1e-5),
        experts=ExpertColumns(
            router="block_sparse_moe.gate",
            matrices=tuple(f"block_sparse_moe.experts.{{expert}}.{w}" for w in ("w1", "w3", "w2")),
            rule=_SOFTMAX
            | {"count": ConfigKey("num_local_experts"), "top_k": ConfigKey("num_experts_per_tok", 2)},
        ),
    ),
    "qwen2_moe": MISTRAL.but(
        experts=replace(
            _QWEN3_EXPERTS,
            rule={**_QWEN3_EXPERTS.rule, "top_k": ConfigKey("num_experts_per_tok", 4)},
            shared=_projections("mlp.shared_expert"),
            shared_d_ff=("shared_expert_intermediate_size",),
            shared_switch="mlp.shared_expert_gate",
        ),
        model=architectures.QWEN2_MOE,
    ),
    "qwen3_moe": MISTRAL.but(
        experts=_QWEN3_EXPERTS,
        derived=lambda config: {"num_experts": config.get("num_local_experts")},
        model=architectures.QWEN3_MOE,
    ),
    "deepseek_v2": MISTRAL.but(
        experts=_DEEPSEEK2_EXPERTS,
        variants=(_MLP_BIAS, When("topk_method", "group_limited_greedy", {"experts": _DEEPSEEK2_GROUPED})),
        requires={"topk_method": ("greedy", "group_limited_greedy"), "scoring_func": ("softmax",)},
    ),
    "deepseek_v3": MISTRAL.but(
        experts=replace(
            _DEEPSEEK2_EXPERTS,
            rule={
                "count": ConfigKey("n_routed_experts"),
                "top_k": ConfigKey("num_experts_per_tok", 8),
                "score": ConfigKey(None, "sigmoid"),
                "normalize": ConfigKey("norm_topk_prob", True),
                "scale": ConfigKey("routed_scaling_factor", 2.5),
                "groups": ConfigKey("n_group", 8),
                "top_groups": ConfigKey("topk_group", 4),
                "group_top": ConfigKey(None, 2),
            },
            sparse=lambda config, layer: layer >= ConfigKey("first_k_dense_replace", 3).read(config),
            choice_bias="mlp.gate.e_score_correction_bias",
        ),
        requires={"topk_method": ("noaux_tc",), "scoring_func": ("sigmoid",)},
    ),
    "gpt_oss": MISTRAL.but(
        activation=ConfigKey(None, "quick_gelu"),
        eps=ConfigKey("rms_norm_eps", 1e-5),
        slope=ConfigKey("swiglu_alpha", 1.702),
        limit=ConfigKey("swiglu_limit", 7.0),
        transposed=True,
        interleaved=True,
        experts=ExpertColumns(
            router="mlp.router",
            matrices=STACKED_EXPERTS,
            bare_names=True,
            rule=_SOFTMAX
            | {"count": ConfigKey("num_local_experts"), "top_k": ConfigKey("num_experts_per_tok", 4)},
            bias=True,
        ),
    ),
}


def _dual_encoder(name: str) -> dict[str, Tower]:
    return {
        side: Tower(f"{side}_config", f"{name}_{side}_model", f"{side}_model") for side in ("text", "vision")
    }


def _vision_language(text: str, vision: str) -> dict[str, Tower]:
    return {
        "text": Tower("text_config", text, "language_model"),
        "vision": Tower("vision_config", vision, "vision_tower"),
    }


_ENCODER_AND_DECODER = {side: Tower(side, None, side) for side in ("encoder", "decoder")}

# Models that are made of the families above. `stack` names the tower.
WRAPPERS: dict[str, Mapping[str, Tower]] = {
    "clip": _dual_encoder("clip"),
    "siglip": _dual_encoder("siglip"),
    **dict.fromkeys(("llava", "llava_next"), _vision_language("llama", "clip_vision_model")),
    "paligemma": _vision_language("gemma", "siglip_vision_model"),
    "gemma3": _vision_language("gemma3_text", "siglip_vision_model"),
    "mistral3": _vision_language("mistral", "pixtral"),
    **dict.fromkeys(("encoder-decoder", "vision-encoder-decoder"), _ENCODER_AND_DECODER),
}
# Those whose text tower, given no image, is the whole model. Their head is tied by default, with no cap.
TEXT_WRAPPERS = ("gemma3", "mistral3")
