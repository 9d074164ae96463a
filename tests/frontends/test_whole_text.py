"""A whole model's tokenizer and sentence-transformers modules, against the reference libraries."""

import json

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer

import ffncc
from ffncc.ir.model_reference import answers_of
from ffncc.support.batch import Batch
from tests import tiny_text
from tests.tiny_checkpoints import (
    CHAT_TEMPLATE,
    D_MODEL,
    MAX_LENGTH,
    PAIRS,
    TEXTS,
    edit_json,
    make_tokenizer,
    reference_embeddings,
    write_checkpoint,
    write_embedder,
)

SPECIAL = "a [SEP] b <mask> c<s> d <|endoftext|>e <bos> [mask] <new> F"
# One case for each tokenizer class.
CLASSES = [
    "bert",
    "distilbert",
    "mpnet",
    "roberta",
    "xlm-roberta",
    "albert",
    "gpt2",
    "gpt_neox",
    "qwen2",
    "llama",
    "gemma",
]


def plain_tokenizer(model):
    text = model.interface.text
    tokenizer = Tokenizer.from_str(text.tokenizer)
    assert tokenizer.padding is None and tokenizer.truncation is None
    tokenizer.enable_truncation(text.max_tokens, direction=text.cut_side)
    return tokenizer


def batch_of(model, texts, prompt_tokens=0):
    encodings = plain_tokenizer(model).encode_batch(texts)
    types = [each.type_ids for each in encodings] if model.interface.text.uses_types else None
    return Batch.of([each.ids for each in encodings], types, prompt_tokens)


def assert_same_tokens(source, texts=(*TEXTS, SPECIAL), model=None):
    model, theirs = model or ffncc.load_model(source), transformers.AutoTokenizer.from_pretrained(source)
    ours, text = plain_tokenizer(model), model.interface.text
    for inputs in (list(texts), PAIRS):
        expected, found = (
            theirs(inputs, truncation=True, max_length=text.max_tokens),
            ours.encode_batch(inputs),
        )
        assert [each.ids for each in found] == expected["input_ids"]
        assert text.uses_types == ("token_type_ids" in expected and model.interface.token_types > 0)
        if text.uses_types:
            assert [each.type_ids for each in found] == expected["token_type_ids"]
        assert ours.decode_batch(expected["input_ids"]) == theirs.backend_tokenizer.decode_batch(
            expected["input_ids"]
        )
    assert text.special_tokens == theirs.special_tokens_map
    return ours, theirs


@pytest.mark.parametrize("case", CLASSES)
def test_a_saved_tokenizer_gives_transformers_ids(tmp_path, case):
    ours, theirs = assert_same_tokens(write_checkpoint(tmp_path, case))

    @settings(max_examples=20)
    @given(st.text(max_size=40))
    def same_ids(text):
        assert ours.encode(text).ids == theirs(text, truncation=True, max_length=MAX_LENGTH)["input_ids"]

    same_ids()


@pytest.mark.parametrize("case", CLASSES)
def test_the_class_and_its_settings_win_over_the_stages_in_the_file(tmp_path, case):
    write_checkpoint(tmp_path, case)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer.enable_padding(length=20, pad_token=tokenizer.id_to_token(1))
    tokenizer.enable_truncation(7, direction="left")
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    edit_json(tmp_path / "tokenizer.json", normalizer={"type": "NFKC"}, pre_tokenizer={"type": "Whitespace"})
    edit_json(
        tmp_path / "tokenizer_config.json",
        do_lower_case=False,
        strip_accents=True,
        keep_accents=True,
        tokenize_chinese_chars=False,
        add_prefix_space=case in ("roberta", "gpt2", "gpt_neox", "qwen2"),
        add_eos_token=True,
        additional_special_tokens=["<new>"],
        model_max_length=30,
    )
    assert_same_tokens(tmp_path)
    assert ffncc.load_model(tmp_path).interface.text.max_tokens == 30


@pytest.mark.parametrize("case", ["bert", "mpnet", "roberta", "gpt2", "qwen2"])
@pytest.mark.parametrize("has_settings", [False, True])
def test_a_vocabulary_alone_is_enough(tmp_path, case, has_settings):
    write_checkpoint(tmp_path, case)
    Tokenizer.from_file(str(tmp_path / "tokenizer.json")).model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    if has_settings:
        edit_json(tmp_path / "tokenizer_config.json", add_bos_token=True, do_lower_case=False)
        edit_json(tmp_path / "added_tokens.json", **{"<new>": 399})
        edit_json(tmp_path / "special_tokens_map.json", mask_token={"content": "[mask]", "lstrip": True})
    else:
        (tmp_path / "tokenizer_config.json").unlink()
    assert_same_tokens(tmp_path)


def test_a_vocabulary_with_a_bom_and_crlf_is_the_same_vocabulary(tmp_path):
    write_checkpoint(tmp_path, "bert")
    expected = ffncc.load_model(tmp_path)
    Tokenizer.from_file(str(tmp_path / "tokenizer.json")).model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    path = tmp_path / "vocab.txt"
    path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    texts = [*TEXTS, "[PAD]"]
    assert batch_of(ffncc.load_model(tmp_path), texts).ids.tolist() == batch_of(expected, texts).ids.tolist()


@pytest.mark.parametrize(
    ("case", "kind", "named"),
    [
        ("xlm-roberta", "Bert", "BertTokenizerFast"),
        ("bert", "XLMRoberta", "PreTrainedTokenizerFast"),
        ("bert", "DistilBert", "DistilBertTokenizer"),
        ("llama", "GPT2", "LlamaTokenizerFast"),
        ("qwen2", "GPT2", "LlamaTokenizerFast"),
        ("mistral", "Gemma", "LlamaTokenizer"),
        ("modernbert", "Roberta", "BertTokenizer"),
    ],
)
def test_the_class_is_chosen_as_transformers_chooses_it(tmp_path, case, kind, named):
    make_tokenizer(kind).save_pretrained(write_checkpoint(tmp_path, case, tokenizer=False))
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class=named)
    assert_same_tokens(tmp_path)


def test_a_tokenizer_json_of_whole_words_is_read_as_berts_class_reads_it(tmp_path):
    tiny_text.write_tokenizer(write_checkpoint(tmp_path, "bert", tokenizer=False))
    assert_same_tokens(tmp_path, tiny_text.LINES)


def test_a_sentencepiece_file_alone_leaves_a_model_of_ids(tmp_path):
    (write_checkpoint(tmp_path, "llama", tokenizer=False) / "tokenizer.model").write_bytes(b"pieces")
    assert ffncc.load_model(tmp_path).interface.text is None


def test_a_language_model_has_its_chat_template_and_its_ends(tmp_path):
    write_checkpoint(tmp_path, "llama", "language model")
    edit_json(tmp_path / "tokenizer_config.json", chat_template=[{"name": "default", "template": "older"}])
    edit_json(tmp_path / "generation_config.json", eos_token_id=[2, 9], top_k=7)
    interface = ffncc.load_model(tmp_path).interface
    assert (interface.text.chat_template, interface.generation["eos_token_id"]) == (CHAT_TEMPLATE, [2, 9])
    (tmp_path / "chat_template.jinja").unlink()
    edit_json(tmp_path / "generation_config.json", "eos_token_id")
    interface = ffncc.load_model(tmp_path).interface
    assert interface.text.chat_template == "older"
    assert (interface.generation["eos_token_id"], interface.generation["top_k"]) == (2, 7)


def assert_same_embeddings(folder, prompt="", prompt_tokens=0):
    model = ffncc.load_model(folder)
    found = answers_of(model, batch_of(model, [prompt + text for text in TEXTS], prompt_tokens))
    np.testing.assert_allclose(found, reference_embeddings(folder, TEXTS), atol=1e-5)
    return model


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode_at_once_with_a_prompt(tmp_path, include_prompt):
    prompts = {"ask": "the cat ", "query": None}
    modes = modules.Pooling.POOLING_MODES[::-1]
    write_embedder(
        tmp_path, pooling=modes, include_prompt=include_prompt, prompts=prompts, default_prompt_name="ask"
    )
    text = assert_same_embeddings(tmp_path, "the cat ", prompt_tokens=3).interface.text
    assert (text.prompts, text.default_prompt) == (SentenceTransformer(str(tmp_path)).prompts, "ask")


def test_the_modules_after_pooling(tmp_path):
    later = [
        modules.Dropout(),
        modules.LayerNorm(20),
        modules.Dense(20, 20, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Dense(20, 12, bias=False, activation_function=None, use_residual=True),
    ]
    write_embedder(tmp_path, "gemma3_text:bidirectional", dense=20, modules=later, max_seq_length=20)
    edit_json(tmp_path / "config_sentence_transformers.json", truncate_dim=9)
    interface = assert_same_embeddings(tmp_path).interface
    assert (interface.width, interface.text.max_tokens) == (9, 20)


@pytest.mark.parametrize(("case", "length"), [("roberta", 11), ("nomic_bert", MAX_LENGTH + 20)])
def test_a_pipeline_as_older_releases_saved_it(tmp_path, case, length):
    write_checkpoint(tmp_path / "0_Transformer", case)
    edit_json(tmp_path / "0_Transformer/sentence_bert_config.json", max_seq_length=length, do_lower_case=True)
    (tmp_path / "1_Pooling").mkdir()
    flags = {
        "pooling_mode_mean_tokens": True,
        "pooling_mode_cls_token": True,
        "pooling_mode_max_tokens": False,
    }
    edit_json(tmp_path / "1_Pooling/config.json", word_embedding_dimension=D_MODEL, **flags)
    entries = [
        {"idx": at, "name": str(at), "path": f"{at}_{kind}", "type": f"sentence_transformers.models.{kind}"}
        for at, kind in enumerate(["Transformer", "Pooling", "Normalize"])
    ]
    (tmp_path / "modules.json").write_text(json.dumps(entries))
    assert assert_same_embeddings(tmp_path).interface.text.max_tokens == length


@pytest.mark.parametrize("saved_by", ["transformers", "CrossEncoder", "modules"])
def test_a_reranker_gives_the_cross_encoders_logits(tmp_path, saved_by):
    write_checkpoint(tmp_path, "bert", "reranker")
    if saved_by == "modules":
        head = modules.Dense(D_MODEL, 1, activation_function=None, module_output_name="scores")
        reference = CrossEncoder(
            modules=[modules.Transformer(str(tmp_path)), modules.Pooling(D_MODEL, "cls"), head]
        )
    else:
        reference = CrossEncoder(str(tmp_path))
    if saved_by != "transformers":
        reference.save(str(tmp_path := tmp_path / "saved"), create_model_card=False)
    model = ffncc.load_model(tmp_path)
    assert (model.interface.task, model.interface.takes_pairs) == ("classifier", True)
    expected = reference.predict(PAIRS, activation_fn=torch.nn.Identity())
    np.testing.assert_allclose(answers_of(model, batch_of(model, PAIRS))[:, 0], expected, atol=1e-5)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "intfloat/e5-small-v2",
    ],
)
def test_a_real_embedder(name):
    model, reference = ffncc.load_model(name), SentenceTransformer(name, device="cpu")
    assert model.interface.text.max_tokens == reference.max_seq_length
    assert_same_tokens(name, model=model)
    found = answers_of(model, batch_of(model, TEXTS), np.float32)
    np.testing.assert_allclose(found, reference.encode(TEXTS, batch_size=1), atol=1e-4)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "classifier"),
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "classifier"),
        ("dslim/bert-base-NER", "tagger"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "language model"),
    ],
)
def test_a_real_head(name, task):
    model = ffncc.load_model(name)
    assert (model.interface.task, model.interface.takes_pairs) == (task, "cross-encoder" in name)
    _, tokenizer = assert_same_tokens(name, model=model)
    text = PAIRS[0] if model.interface.takes_pairs else TEXTS[0] + TEXTS[3]
    saver = transformers.AutoConfig.from_pretrained(name).architectures[0]
    reference = getattr(transformers, saver).from_pretrained(name, dtype=torch.float64)
    with torch.no_grad():
        expected = reference(**tokenizer([text], return_tensors="pt")).logits[0].numpy()
    found = answers_of(model, batch_of(model, [text])).reshape(expected.shape)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)
