"""Tiny transformers models of every family, and what their own forward pass makes of each FFN sublayer.

Every parameter is random, and each setting that a family reads is away from its default in some case.
"""

import copy
from dataclasses import dataclass, field

import torch
import transformers

D_MODEL, D_FF, DEPTH, HEADS, VOCABULARY, TOKENS = 24, 40, 2, 2, 50, 9
EPS = 0.03  # Large enough that the default in its place fails a test.


@dataclass(frozen=True)
class Tap:
    """Where a layer's sublayer starts: at the input of `entry`.

    `attention` is the module whose output a parallel block adds too.
    """

    entry: str
    attention: str | None = None


@dataclass(frozen=True)
class Case:
    """`stacks` gives, for each, its layers' class and their tap."""

    model_type: str
    config: dict
    stacks: dict
    inputs: tuple = ("input_ids",)
    maker: str = "AutoModel"
    within: dict = field(default_factory=dict)  # for each stack, a part of its modules' paths

    def but(self, tap=None, maker=None, **config):
        stacks = {name: (layers, tap or old) for name, (layers, old) in self.stacks.items()}
        return Case(
            self.model_type, self.config | config, stacks, self.inputs, maker or self.maker, self.within
        )


WORDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {
    "hidden_size": D_MODEL,
    "intermediate_size": D_FF,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": HEADS,
}
ENCODER = SIZES | {"layer_norm_eps": EPS, "hidden_act": "silu"}
TEXT, IMAGE = ENCODER | WORDS, ENCODER | {"image_size": 12, "patch_size": 4}
GPT = WORDS | {"n_embd": D_MODEL, "n_layer": DEPTH, "n_head": HEADS, "layer_norm_epsilon": EPS}
DECODER = (
    SIZES | WORDS | {"num_key_value_heads": HEADS, "head_dim": 12, "rms_norm_eps": EPS, "hidden_act": "gelu"}
)
SEQ2SEQ = WORDS | {"d_model": D_MODEL, "activation_function": "silu", "decoder_start_token_id": 1}
for side, depth in (("encoder", DEPTH), ("decoder", DEPTH + 1)):
    SEQ2SEQ |= {f"{side}_layers": depth, f"{side}_ffn_dim": D_FF, f"{side}_attention_heads": HEADS}
T5 = WORDS | {"d_model": D_MODEL, "d_ff": D_FF, "d_kv": 8, "num_heads": HEADS, "layer_norm_epsilon": EPS}
T5 |= {"num_layers": DEPTH, "num_decoder_layers": DEPTH + 1}
ROUTED = DECODER | {"hidden_act": "silu", "num_experts_per_tok": 3, "moe_intermediate_size": D_FF}
DEEPSEEK = ROUTED | {"n_routed_experts": 12, "n_shared_experts": 3, "first_k_dense_replace": 1}
DEEPSEEK |= {
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 4,
    "v_head_dim": 4,
}
DEEPSEEK |= {"head_dim": 4, "routed_scaling_factor": 1.75, "n_group": 3, "topk_group": 2}
TWO_TEXTS = ("input_ids", "decoder_input_ids")
TEXT_AND_IMAGE = ("input_ids", "pixel_values")


def encoder(model_type, config, layers, entry, *inputs, **options):
    return Case(model_type, config, {"encoder": (layers, Tap(entry))}, inputs or ("input_ids",), **options)


def decoder(model_type, config, layers, entry="post_attention_layernorm", attention=None):
    stacks = {"decoder": (layers, Tap(entry, attention=attention))}
    return Case(model_type, config, stacks, maker="AutoModelForCausalLM")


def seq2seq(model_type, name, entry, config=SEQ2SEQ, inputs=TWO_TEXTS):
    stacks = {side: (f"{name}{side.title()}Layer", Tap(entry)) for side in ("encoder", "decoder")}
    return Case(model_type, config, stacks, inputs)


def t5(model_type, name, **config):
    sides = ("encoder", "decoder")
    stacks = dict.fromkeys(sides, (f"{name}LayerFF", Tap("layer_norm")))
    return Case(model_type, T5 | config, stacks, TWO_TEXTS, within={side: side for side in sides})


def wrapper(model_type, text, vision, within=("language_model", "vision_tower"), **config):
    inner = {"text": CASES[text], "vision": CASES[vision]}
    configs = {
        f"{side}_config": case.config | {"model_type": case.model_type} for side, case in inner.items()
    }
    stacks = {side: next(iter(case.stacks.values())) for side, case in inner.items()}
    maker = "AutoModelForImageTextToText" if within[0] == "language_model" else "AutoModel"
    return Case(
        model_type, configs | config, stacks, TEXT_AND_IMAGE, maker, dict(zip(inner, within, strict=True))
    )


def pair(model_type, name, first, second, inputs):
    inner = {"encoder": CASES[first], "decoder": CASES[second]}
    configs = {side: case.config | {"model_type": case.model_type} for side, case in inner.items()}
    configs["decoder"] |= {"is_decoder": True, "add_cross_attention": True}
    stacks = {side: next(iter(case.stacks.values())) for side, case in inner.items()}
    return Case(model_type, configs, stacks, inputs, name, {side: side for side in inner})


CASES = {
    "bert": encoder("bert", TEXT, "BertLayer", "intermediate", maker="AutoModelForMaskedLM"),
    "roberta": encoder("roberta", TEXT, "RobertaLayer", "intermediate"),
    "xlm-roberta": encoder("xlm-roberta", TEXT, "XLMRobertaLayer", "intermediate"),
    "mpnet": encoder("mpnet", TEXT, "MPNetLayer", "intermediate"),
    "electra": encoder("electra", TEXT, "ElectraLayer", "intermediate"),
    "albert": encoder(
        "albert", TEXT | {"num_hidden_layers": 5, "num_hidden_groups": 2}, "AlbertLayer", "ffn"
    ),
    "distilbert": encoder(
        "distilbert",
        WORDS
        | {"dim": D_MODEL, "hidden_dim": D_FF, "n_layers": DEPTH, "n_heads": HEADS, "activation": "silu"},
        "TransformerBlock",
        "ffn",
    ),
    "modernbert": encoder(
        "modernbert",
        SIZES | WORDS | {"norm_eps": EPS, "hidden_activation": "silu"},
        "ModernBertEncoderLayer",
        "mlp_norm",
    ),
    "nomic_bert": encoder("nomic_bert", TEXT | {"hidden_act": "gelu"}, "NomicBertLayer", "mlp"),
    "openai-gpt": decoder("openai-gpt", GPT, "Block", "mlp"),
    "gpt2": decoder("gpt2", GPT | {"n_inner": D_FF, "activation_function": "silu"}, "GPT2Block", "ln_2"),
    "gpt_neo": decoder(
        "gpt_neo",
        WORDS
        | {"hidden_size": D_MODEL, "intermediate_size": D_FF, "num_layers": DEPTH, "num_heads": HEADS}
        | {
            "attention_types": [[["global"], DEPTH]],
            "layer_norm_epsilon": EPS,
            "activation_function": "silu",
        },
        "GPTNeoBlock",
        "ln_2",
    ),
    "gptj": decoder(
        "gptj",
        GPT | {"n_inner": D_FF, "rotary_dim": 4, "activation_function": "silu"},
        "GPTJBlock",
        "ln_1",
        "attn",
    ),
    "gpt_neox": decoder("gpt_neox", TEXT, "GPTNeoXLayer", attention="attention"),
    "phi": decoder("phi", TEXT, "PhiDecoderLayer", "input_layernorm", "self_attn"),
    "opt": decoder(
        "opt",
        SIZES | WORDS | {"ffn_dim": D_FF, "activation_function": "silu"},
        "OPTDecoderLayer",
        "final_layer_norm",
    ),
    "bart": seq2seq("bart", "Bart", "fc1"),
    "marian": seq2seq("marian", "Marian", "fc1"),
    "mbart": seq2seq("mbart", "MBart", "final_layer_norm"),
    "whisper": seq2seq(
        "whisper",
        "Whisper",
        "final_layer_norm",
        SEQ2SEQ | {"num_mel_bins": 5, "max_source_positions": 6, "begin_suppress_tokens": None},
        ("input_features", "decoder_input_ids"),
    ),
    "trocr": decoder("trocr", SEQ2SEQ, "TrOCRDecoderLayer", "fc1"),
    "t5": t5("t5", "T5", feed_forward_proj="gelu"),
    "t5:gated": t5("t5", "T5", feed_forward_proj="gated-gelu"),
    "mt5": t5("mt5", "MT5", feed_forward_proj="gated-gelu"),
    "vit": encoder(
        "vit", IMAGE, "ViTLayer", "layernorm_after", "pixel_values", maker="AutoModelForImageClassification"
    ),
    "dinov2": encoder("dinov2", IMAGE | {"mlp_ratio": 2}, "Dinov2Layer", "norm2", "pixel_values"),
    "clip_text_model": encoder(
        "clip_text_model", TEXT, "CLIPEncoderLayer", "layer_norm2", maker="CLIPTextModel"
    ),
    "clip_vision_model": encoder(
        "clip_vision_model",
        IMAGE | {"hidden_act": "quick_gelu"},
        "CLIPEncoderLayer",
        "layer_norm2",
        "pixel_values",
    ),
    "siglip_text_model": encoder(
        "siglip_text_model", TEXT, "SiglipEncoderLayer", "layer_norm2", maker="SiglipTextModel"
    ),
    "siglip_vision_model": encoder(
        "siglip_vision_model", IMAGE, "SiglipEncoderLayer", "layer_norm2", "pixel_values"
    ),
    "llama": decoder("llama", DECODER, "LlamaDecoderLayer"),
    "mistral": decoder("mistral", DECODER, "MistralDecoderLayer"),
    "ministral": decoder("ministral", DECODER, "MinistralDecoderLayer"),
    "ministral3": decoder("ministral3", DECODER, "Ministral3DecoderLayer"),
    "qwen2": decoder("qwen2", DECODER, "Qwen2DecoderLayer"),
    "qwen3": decoder("qwen3", DECODER, "Qwen3DecoderLayer"),
    "phi3": decoder("phi3", DECODER, "Phi3DecoderLayer"),
    "gemma": decoder("gemma", DECODER, "GemmaDecoderLayer"),
    "gemma2": decoder(
        "gemma2", DECODER | {"hidden_activation": "silu"}, "Gemma2DecoderLayer", "pre_feedforward_layernorm"
    ),
    "gemma3_text": decoder(
        "gemma3_text",
        DECODER | {"hidden_activation": "silu"},
        "Gemma3DecoderLayer",
        "pre_feedforward_layernorm",
    ),
    "mixtral": decoder(
        "mixtral", ROUTED | {"num_local_experts": 12, "hidden_act": "gelu"}, "MixtralDecoderLayer"
    ),
    "qwen2_moe": decoder(
        "qwen2_moe",
        ROUTED | {"num_experts": 12, "shared_expert_intermediate_size": 56, "mlp_only_layers": [1]},
        "Qwen2MoeDecoderLayer",
    ),
    "qwen3_moe": decoder(
        "qwen3_moe",
        ROUTED | {"num_experts": 12, "norm_topk_prob": True, "decoder_sparse_step": 2},
        "Qwen3MoeDecoderLayer",
    ),
    "deepseek_v2": decoder("deepseek_v2", DEEPSEEK, "DeepseekV2DecoderLayer"),
    "deepseek_v3": decoder("deepseek_v3", DEEPSEEK, "DeepseekV3DecoderLayer"),
    "gpt_oss": decoder(
        "gpt_oss",
        ROUTED | {"num_local_experts": 12, "swiglu_limit": 1.25, "swiglu_alpha": 1.3},
        "GptOssDecoderLayer",
    ),
}
CASES |= {
    "gpt_neox:sequential": CASES["gpt_neox"].but(
        Tap("post_attention_layernorm"), use_parallel_residual=False
    ),
    "opt:post": CASES["opt"].but(
        Tap("fc1"), do_layer_norm_before=False, enable_bias=False, layer_norm_elementwise_affine=False
    ),
    "dinov2:swiglu": CASES["dinov2"].but(use_swiglu_ffn=True, hidden_act="relu"),
    "llama:bias": CASES["llama"].but(maker="AutoModel", mlp_bias=True),
    "deepseek_v2:groups": CASES["deepseek_v2"].but(topk_method="group_limited_greedy", mlp_bias=True),
    "deepseek_v3:unnormalized": CASES["deepseek_v3"].but(norm_topk_prob=False),
    "clip": wrapper("clip", "clip_text_model", "clip_vision_model", ("text_model", "vision_model")),
    "siglip": wrapper("siglip", "siglip_text_model", "siglip_vision_model", ("text_model", "vision_model")),
    "llava": wrapper("llava", "llama", "clip_vision_model"),
    "llava_next": wrapper("llava_next", "mistral", "clip_vision_model"),
    "paligemma": wrapper("paligemma", "gemma", "siglip_vision_model", projection_dim=D_MODEL),
    "gemma3": wrapper("gemma3", "gemma3_text", "siglip_vision_model", mm_tokens_per_image=9),
    "mistral3": wrapper("mistral3", "mistral", "clip_vision_model"),
    "encoder-decoder": pair("encoder-decoder", "EncoderDecoderModel", "bert", "bert", TWO_TEXTS),
    "vision-encoder-decoder": pair(
        "vision-encoder-decoder",
        "VisionEncoderDecoderModel",
        "vit",
        "gpt2",
        ("pixel_values", "decoder_input_ids"),
    ),
}


def make_model(name, seed=0, **changes):
    """The case's model in float32 and in evaluation mode. `changes` go into its config."""
    case = CASES[name]
    config = transformers.AutoConfig.for_model(case.model_type, **copy.deepcopy(case.config | changes))
    maker = getattr(transformers, case.maker)
    model = (maker.from_config(config) if case.maker.startswith("Auto") else maker(config)).float().eval()
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                noise = torch.randn(tensor.shape, generator=generator)
                is_scale = tensor.ndim == 1 and not key.endswith("bias")
                tensor.copy_(is_scale + noise * (0.3 if tensor.ndim == 1 else D_MODEL**-0.5))
    return model


def make_inputs(name, seed=1):
    """Keyword arguments for the model's forward pass."""
    generator = torch.Generator().manual_seed(seed)
    inputs = {
        "input_ids": torch.randint(3, VOCABULARY, (2, TOKENS), generator=generator),
        "decoder_input_ids": torch.randint(3, VOCABULARY, (2, TOKENS), generator=generator),
        "pixel_values": torch.randn(2, 3, 12, 12, generator=generator),
        "input_features": torch.randn(2, 5, 12, generator=generator),
    }
    return {key: inputs[key] for key in CASES[name].inputs}


def run(name, model, inputs=None):
    """One forward pass. A vision-language model's towers run apart, with no image tokens to match."""
    inputs = inputs or make_inputs(name)
    with torch.no_grad():
        if CASES[name].maker == "AutoModelForImageTextToText":
            model.model.vision_tower(inputs["pixel_values"])
            return model(input_ids=inputs["input_ids"])
        return model(**inputs)


def capture(name, model, inputs=None):
    """For each stack, each layer's (x, residual or None, y) as arrays of shape (tokens, d_model)."""
    case, hooks = CASES[name], []
    seen = {stack: {"x": [], "attention": [], "y": []} for stack in case.stacks}

    def record(module, values, at_input):
        def hook(_, arguments, output):
            value = arguments if at_input else output
            value = value[0] if isinstance(value, tuple | list) else value
            values.append(value.reshape(-1, value.shape[-1]).numpy().copy())

        hooks.append(module.register_forward_hook(hook))

    for stack, (layers, tap) in case.stacks.items():
        for path, module in model.named_modules():
            if type(module).__name__ == layers and case.within.get(stack, "") in ["", *path.split(".")[:2]]:
                record(module.get_submodule(tap.entry), seen[stack]["x"], True)
                record(module, seen[stack]["y"], False)
                if tap.attention:
                    record(module.get_submodule(tap.attention), seen[stack]["attention"], False)
    run(name, model, inputs)
    for hook in hooks:
        hook.remove()
    return {
        stack: [
            (x, x + values["attention"][layer] if values["attention"] else None, y)
            for layer, (x, y) in enumerate(zip(values["x"], values["y"], strict=True))
        ]
        for stack, values in seen.items()
    }
