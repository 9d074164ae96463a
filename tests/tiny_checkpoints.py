"""Tiny random checkpoints of every family and head, with tokenizers, and the reference libraries' answers.

    folder = write_checkpoint(tmp_path, "bert", "classifier")
    expected = reference_answers(folder, [[2, 7, 3]])
    folder = write_embedder(tmp_path, "mpnet", pooling="mean", dense=8)
    expected = reference_embeddings(folder, TEXTS)

Every parameter is random, and each setting that a family reads is away from its default in some case.
"""

import functools
import json

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

VOCABULARY, MAX_LENGTH, WINDOW = 400, 48, 6
D_MODEL, D_FF, DEPTH, HEADS = 32, 40, 3, 4
EPS = 0.03  # Large enough that the default in its place fails a test.
LABELS = ("yes", "no", "maybe")
TEXTS = [
    "The cat sat on the mat.",
    "",
    "  Spaces   around,\tand a TAB\n",
    "Héllo, wörld! 你好 🙂 ``quoted'' ﬁne 12345",
    "a",
    "Rivers carry sand to the sea, and the sea gives some of it back. " * 8,
]
PAIRS = [(TEXTS[0], TEXTS[3]), (TEXTS[4], TEXTS[5]), (TEXTS[5], TEXTS[5])]
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)

_SIZES = {"hidden_size": D_MODEL, "intermediate_size": D_FF, "num_hidden_layers": DEPTH}
_SIZES |= {"num_attention_heads": HEADS, "max_position_embeddings": MAX_LENGTH}
_ENCODER = _SIZES | {"layer_norm_eps": EPS}
_OFFSET = _ENCODER | {"max_position_embeddings": MAX_LENGTH + 2}
_GPT = {
    "n_embd": D_MODEL,
    "n_layer": DEPTH,
    "n_head": HEADS,
    "n_positions": MAX_LENGTH,
    "layer_norm_epsilon": EPS,
}
_DECODER = _SIZES | {"num_key_value_heads": 2, "head_dim": 12, "rms_norm_eps": EPS, "rope_theta": 50.0}
_SLIDING = _DECODER | {"sliding_window": WINDOW}
_QWEN = _SLIDING | {"use_sliding_window": True, "max_window_layers": 1}
_ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_GEMMA = _SLIDING | {
    "query_pre_attn_scalar": 20,
    "final_logit_softcapping": 3.0,
    "attn_logit_softcapping": 2.0,
}
_GEMMA3 = _GEMMA | {"sliding_window_pattern": 2, "rope_local_base_freq": 20.0}
_OPT = {key: _SIZES[key] for key in _SIZES if key != "intermediate_size"} | {"ffn_dim": D_FF}

# Each case's tokenizer class and config. Its name starts with its model_type.
ENCODERS = {
    "bert": ("Bert", _ENCODER),
    "roberta": ("Roberta", _OFFSET | {"type_vocab_size": 1}),
    "xlm-roberta": ("XLMRoberta", _OFFSET | {"type_vocab_size": 1}),
    "mpnet": ("MPNet", _OFFSET),
    "distilbert": (
        "DistilBert",
        {
            "dim": D_MODEL,
            "hidden_dim": D_FF,
            "n_layers": DEPTH,
            "n_heads": HEADS,
            "max_position_embeddings": MAX_LENGTH,
        },
    ),
    "albert": ("Albert", _ENCODER | {"embedding_size": 16, "num_hidden_layers": 6, "num_hidden_groups": 2}),
    "electra": ("Bert", _ENCODER | {"embedding_size": 16}),
    "modernbert": (
        "Bert",
        _SIZES
        | {"norm_eps": EPS, "local_attention": WINDOW, "global_attn_every_n_layers": 2}
        | {"global_rope_theta": 50.0, "local_rope_theta": 20.0},
    ),
    "nomic_bert": ("Bert", _ENCODER | {"head_dim": 12}),
}
DECODERS = {
    "gpt2": ("GPT2", _GPT | {"scale_attn_by_inverse_layer_idx": True}),
    "openai-gpt": ("GPT2", _GPT),
    "gpt_neo": (
        "GPT2",
        {
            "hidden_size": D_MODEL,
            "num_layers": DEPTH,
            "num_heads": HEADS,
            "max_position_embeddings": MAX_LENGTH,
        }
        | {"attention_types": [[["global", "local"], 1], [["local"], 1]], "window_size": WINDOW},
    ),
    "gptj": ("GPT2", _GPT | {"rotary_dim": 6}),
    "gpt_neox": ("GPTNeoX", _ENCODER | {"rotary_pct": 0.5, "rotary_emb_base": 50}),
    "phi": ("GPT2", _ENCODER | {"num_key_value_heads": 2}),
    "opt": ("GPT2", _OPT),
    "llama": ("Llama", _DECODER),
    "mistral": ("Llama", _SLIDING),
    "ministral": (
        "Llama",
        _SLIDING | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    ),
    "ministral3": ("Llama", _SLIDING),
    "qwen2": ("Qwen2", _QWEN | {"tie_word_embeddings": True}),
    "qwen3": ("Qwen2", _QWEN),
    "phi3": ("Llama", _SLIDING | {"partial_rotary_factor": 0.5}),
    "gemma": ("Gemma", _DECODER),
    "gemma2": ("Gemma", _GEMMA),
    "gemma3_text": ("Gemma", _GEMMA3),
    "mixtral": ("Llama", _SLIDING | {"num_local_experts": 4}),
    "qwen2_moe": ("Qwen2", _QWEN | _ROUTED | {"shared_expert_intermediate_size": 16, "mlp_only_layers": [1]}),
    "qwen3_moe": ("Qwen2", _QWEN | _ROUTED),
}
VARIANTS = {
    "bert:causal": ("Bert", _ENCODER | {"is_decoder": True}),
    "electra:wide": ("Bert", _ENCODER | {"embedding_size": D_MODEL}),
    "modernbert:biases": (
        "Bert",
        ENCODERS["modernbert"][1]
        | dict.fromkeys(("norm_bias", "mlp_bias", "attention_bias", "classifier_bias"), True)
        | {"classifier_pooling": "mean", "classifier_activation": "silu"},
    ),
    "gpt_neox:sequential": ("GPTNeoX", _ENCODER | {"use_parallel_residual": False, "attention_bias": False}),
    "opt:post": (
        "GPT2",
        _OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 16, "enable_bias": False},
    ),
    "opt:bare": ("GPT2", _OPT | {"layer_norm_elementwise_affine": False}),
    "llama:biases": (
        "Llama",
        _DECODER | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "mistral:bidirectional": ("Llama", _SLIDING | {"is_causal": False}),
    "gemma3_text:bidirectional": ("Gemma", _GEMMA3 | {"use_bidirectional_attention": True}),
}
CASES = ENCODERS | DECODERS | VARIANTS

_MAKERS = {
    "base": "AutoModel",
    "classifier": "AutoModelForSequenceClassification",
    "reranker": "AutoModelForSequenceClassification",
    "tagger": "AutoModelForTokenClassification",
    "language model": "AutoModelForCausalLM",
}
_ANGLED = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
_SQUARE = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_WORDS = sorted(
    {word for text in TEXTS[::5] for word in text.lower().replace(",", "").replace(".", "").split()}
)
_LETTERS = [*"abcdefghijklmnopqrstuvwxyzTHRS.,!'\"0123456789é"]


def _merges(special, pre_tokenizer, alphabet):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    size = VOCABULARY - 10
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(TEXTS[::5], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return {"vocab": model["vocab"], "merges": [tuple(pair) for pair in model["merges"]]}


@functools.cache
def _vocabulary(kind):
    if kind in ("Bert", "DistilBert", "MPNet"):
        special = [*_ANGLED, "[UNK]"] if kind == "MPNet" else _SQUARE
        pieces = dict.fromkeys([*special, *_LETTERS, *(f"##{letter}" for letter in _LETTERS), *_WORDS])
        return {"vocab": {piece: at for at, piece in enumerate(pieces)}}
    if kind in ("XLMRoberta", "Albert"):
        special = _ANGLED if kind == "XLMRoberta" else ["<pad>", "<unk>", *_SQUARE[2:]]
        pieces = ["▁", *_LETTERS, *(f"▁{word}" for word in _WORDS)]
        return {"vocab": [(piece, 0.0) for piece in special] + [(piece, -3.0) for piece in pieces]}
    if kind in ("Llama", "Gemma"):
        special = _ANGLED if kind == "Llama" else ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
        return _merges(special + _BYTES, pre_tokenizers.Metaspace(), _LETTERS)
    special = _ANGLED if kind == "Roberta" else ["<|endoftext|>", "<|padding|>"]
    return _merges(
        special, pre_tokenizers.ByteLevel(add_prefix_space=False), pre_tokenizers.ByteLevel.alphabet()
    )


def make_tokenizer(kind, **settings):
    """One of transformers' tokenizer classes, such as "Bert", with a small vocabulary."""
    padding = {"GPT2": "<|padding|>", "Qwen2": "<|padding|>", "Llama": "<pad>"}
    defaults = {"pad_token": padding[kind]} if kind in padding else {}
    defaults |= {"add_bos_token": True} if kind in ("Llama", "Gemma") else {}
    return getattr(transformers, f"{kind}Tokenizer")(**_vocabulary(kind), **defaults | settings)


def _randomize(module, seed):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim > 1:
                parameter.copy_(noise * parameter.shape[-1] ** -0.5)
            else:
                parameter.copy_(0.3 * noise + (1 if name.endswith("weight") else 0))
    return module


def write_checkpoint(
    folder, case, head="base", *, dtype=torch.float32, seed=0, tokenizer=True, save=None, **config
):
    """Saves one of `CASES`. `head` is base, classifier, reranker, tagger or language model."""
    kind, settings = CASES[case]
    words = make_tokenizer(kind, **({"chat_template": CHAT_TEMPLATE} if head == "language model" else {}))
    settings = settings | {
        f"{name}_token_id": getattr(words, f"{name}_token_id") for name in ("pad", "bos", "eos")
    }
    if head in ("classifier", "tagger", "reranker"):
        settings |= {"id2label": dict(enumerate(LABELS[:1] if head == "reranker" else LABELS))}
    if head == "reranker":
        settings |= {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    settings = json.loads(json.dumps({"vocab_size": VOCABULARY} | settings | config))
    config = transformers.AutoConfig.for_model(case.partition(":")[0], **settings)
    model = _randomize(getattr(transformers, _MAKERS[head]).from_config(config), seed)
    model.to(dtype).save_pretrained(folder, **save or {})
    if kind in ("Roberta", "XLMRoberta", "MPNet"):  # Their first two positions are never a token's.
        words.model_max_length = config.max_position_embeddings - 2
    if tokenizer:
        words.save_pretrained(folder)
    return folder


def write_embedder(
    folder, case="bert", *, pooling="mean", include_prompt=True, dense=None, normalize=True, modules=(),
    max_seq_length=None, prompts=None, default_prompt_name=None, **config,
):  # fmt: skip
    """Saves a sentence-transformers model. `dense` is a projection's width, and `modules` come after it."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules as library

    write_checkpoint(folder, case, **config)
    stages = [library.Transformer(str(folder), max_seq_length=max_seq_length)]
    stages.append(library.Pooling(stages[0].get_embedding_dimension(), pooling, include_prompt))
    stages += [library.Dense(stages[1].get_embedding_dimension(), dense)] if dense else []
    stages += [*modules, *([library.Normalize()] if normalize else [])]
    _randomize(torch.nn.ModuleList(stages[2:]), 1)
    model = SentenceTransformer(
        modules=stages, prompts=prompts, default_prompt_name=default_prompt_name, device="cpu"
    )
    model.save(str(folder), create_model_card=False)
    return folder


def edit_json(path, *dropped, **changes):
    """Changes some keys of a JSON file, and drops others."""
    saved = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({key: saved[key] for key in saved if key not in dropped} | changes))


def random_ids(lengths=(1, 5, 2 * WINDOW + 3, MAX_LENGTH), seed=0):
    """Texts as ids, on both sides of the windows' length. None has a special token."""
    rng = np.random.default_rng(seed)
    return [rng.integers(6, VOCABULARY, length).tolist() for length in lengths]


def reference_model(source, base=False):
    """The class that saved the checkpoint, or its base model, in float64."""
    saver = transformers.AutoConfig.from_pretrained(source).architectures[0]
    maker = transformers.AutoModel if base else getattr(transformers, saver)
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return maker.from_pretrained(source, dtype=torch.float64, **options).eval()


def reference_answers(source, ids, types=None, pooling=None):
    """transformers' answer for each list of ids, alone and in float64. A base model's is its tokens' mean."""
    model, answers = reference_model(source, base=bool(pooling)), []
    pools = {"mean": lambda rows: rows.mean(0), "first": lambda rows: rows[0], "last": lambda rows: rows[-1]}
    for at, text in enumerate(ids):
        typed = {} if types is None else {"token_type_ids": torch.tensor([types[at]])}
        with torch.no_grad():
            output = model(input_ids=torch.tensor([text]), **typed)
        if "logits" in output:
            answers.append(output.logits[0].numpy())
        else:
            rows = output.last_hidden_state[0].numpy()
            answers.append(rows if pooling == "none" else pools[pooling or "mean"](rows))
    return answers


def reference_tokens(source, texts, max_length=MAX_LENGTH):
    """transformers' ids for texts or pairs, and its token types if it gives any."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    encoded = tokenizer(list(texts), truncation=True, max_length=min(max_length, tokenizer.model_max_length))
    return encoded["input_ids"], encoded.get("token_type_ids")


def reference_embeddings(source, texts, **options):
    """What sentence-transformers' `encode` gives, computed in float64 with each text alone."""
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(source), device="cpu", model_kwargs={"attn_implementation": "eager"})
    return model.double().encode(texts, batch_size=1, **options)
