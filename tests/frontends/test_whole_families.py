"""Each family and head, read as a whole model, against transformers."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ffncc
from ffncc.frontends.checkpoint.families import FAMILIES, TEXT_WRAPPERS
from ffncc.ir.model import Attend, Call
from ffncc.ir.model_reference import answers_of
from ffncc.support.batch import Batch
from tests import tiny_models
from tests.tiny_checkpoints import (
    CASES,
    DEPTH,
    LABELS,
    MAX_LENGTH,
    WINDOW,
    edit_json,
    random_ids,
    reference_answers,
    write_checkpoint,
)

# transformers keeps some norms, angles and softmaxes in float32, even in a float64 model.
TOLERANCE = 1e-5


def assert_agrees(folder, ids=None, pooling=None):
    ids = ids or random_ids()
    model = ffncc.load_model(folder, pooling=pooling)
    types = None
    if model.interface.token_types > 1:
        types = [[int(at > len(text) // 2) for at in range(len(text))] for text in ids]
    expected = np.vstack(reference_answers(folder, ids, types, pooling))
    found = answers_of(model, Batch.of(ids, types))
    np.testing.assert_allclose(found, expected, rtol=0, atol=TOLERANCE * np.abs(expected).max())
    return model


def heads_of(case):
    columns = FAMILIES[case.partition(":")[0]].model
    heads = {
        "classifier": columns.classifier,
        "tagger": columns.tagger,
        "language model": columns.language_model,
    }
    found = [head for head in heads if heads[head]]
    return found[-1:] if ":" in case and "modernbert" not in case else found


def test_every_whole_family_has_a_case_and_is_in_the_docs():
    docs = (Path(__file__).parents[2] / "docs/checkpoints.md").read_text("utf-8")
    table = docs.partition("| Kind | model_type |")[2].partition("\n\n")[0]
    assert set(re.findall("`(.+?)`", table)) == {case.partition(":")[0] for case in CASES} | {*TEXT_WRAPPERS}
    assert {case.partition(":")[0] for case in CASES} == {name for name in FAMILIES if FAMILIES[name].model}


@pytest.mark.parametrize(("case", "head"), [(case, head) for case in CASES for head in heads_of(case)])
def test_a_family_agrees_with_transformers(tmp_path, case, head):
    assert assert_agrees(write_checkpoint(tmp_path, case, head, tokenizer=False)).interface.task == head


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, {"format": "pt"})


@pytest.mark.parametrize("case", ["bert", "mistral", "gemma3_text"])
def test_the_comparison_notices_a_window_that_is_one_too_wide_or_a_wrong_eps(tmp_path, case):
    write_checkpoint(tmp_path, case, tokenizer=False)
    ids = random_ids()
    expected = np.vstack(reference_answers(tmp_path, ids))
    edit_json(tmp_path / "config.json", "layer_norm_eps", sliding_window=WINDOW + 1)
    assert np.abs(answers_of(ffncc.load_model(tmp_path), Batch.of(ids)) - expected).max() > 1e-3


@pytest.mark.parametrize("pooling", [None, "mean", "first", "last", "none"])
def test_pooling_makes_an_embedder_and_a_bare_model_gives_its_mean(tmp_path, pooling):
    write_checkpoint(tmp_path, "llama", "language model" if pooling else "base", tokenizer=False)
    interface = assert_agrees(tmp_path, pooling=pooling).interface
    assert interface.task == ("token embedder" if pooling == "none" else "embedder")
    assert (interface.pooling, interface.source, interface.text) == (pooling, str(tmp_path), None)


@pytest.mark.parametrize("case", ["roberta", "mpnet", "llama"])
def test_a_padding_id_inside_a_text_counts_as_it_does_in_transformers(tmp_path, case):
    write_checkpoint(tmp_path, case, "classifier", tokenizer=False)
    model = assert_agrees(tmp_path, [[0, 9, 1, 8, 2], [7, 8, 1, 1], [1, 1]])
    assert (model.interface.max_length, model.interface.labels) == (MAX_LENGTH, LABELS)


def test_mpnets_bias_is_right_at_every_distance(tmp_path):
    write_checkpoint(tmp_path, "mpnet", "tagger", tokenizer=False, max_position_embeddings=202)
    assert_agrees(tmp_path, random_ids([200]))


SHORT = {"original_max_position_embeddings": 16}
LONGROPE = {"short_factor": [1, 1.5, 2], "long_factor": [2, 4, 8]}


@pytest.mark.parametrize(
    ("case", "config", "max_length"),
    [
        ("llama", {"rope_scaling": {"type": "linear", "factor": 3.0}}, MAX_LENGTH),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 3.0}, "rope_theta": 30.0}, MAX_LENGTH),
        ("llama", {"partial_rotary_factor": 0.5}, MAX_LENGTH),
        (
            "llama",
            {
                "rope_scaling": {
                    "rope_type": "llama3",
                    "factor": 4.0,
                    "low_freq_factor": 0.3,
                    "high_freq_factor": 2.0,
                }
                | SHORT
            },
            MAX_LENGTH,
        ),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 3.0} | SHORT}, MAX_LENGTH),
        (
            "qwen2",
            {
                "rope_scaling": {
                    "type": "yarn",
                    "factor": 3.0,
                    "beta_fast": 2,
                    "truncate": False,
                    "mscale": 2.0,
                    "mscale_all_dim": 0.5,
                }
            }
            | SHORT,
            MAX_LENGTH,
        ),
        (
            "phi3",
            {"rope_scaling": {"type": "su"} | LONGROPE | SHORT, "head_dim": 12, "hidden_size": 48} | SHORT,
            16,
        ),
        (
            "ministral3",
            {"rope_parameters": {"rope_type": "yarn", "factor": 3.0, "llama_4_scaling_beta": 0.5} | SHORT},
            16,
        ),
        ("gpt_neox", {"rotary_pct": 0.75, "rotary_emb_base": 30}, MAX_LENGTH),
        (
            "gemma3_text",
            {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 9.0},
            MAX_LENGTH,
        ),
        (
            "modernbert",
            {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "local_rope_theta": 9.0},
            MAX_LENGTH,
        ),
    ],
)
def test_rope_scaling_as_older_releases_saved_it(tmp_path, case, config, max_length):
    sizes = {key: config[key] for key in ("hidden_size",) if key in config}
    write_checkpoint(tmp_path, case, heads_of(case)[-1], tokenizer=False, **sizes)
    edit_json(tmp_path / "config.json", "rope_parameters", **config)
    assert assert_agrees(tmp_path, random_ids([3, max_length])).interface.max_length == max_length


@pytest.mark.parametrize("case", [case for case in CASES if ":" not in case])
def test_a_key_that_is_left_out_has_transformers_default(tmp_path, case):
    head = heads_of(case)[-1]
    write_checkpoint(tmp_path, case, head, tokenizer=False)
    dropped = ["rope_parameters", "layer_types", "rope_theta", "max_window_layers", "query_pre_attn_scalar"]
    dropped += [
        "attn_logit_softcapping",
        "final_logit_softcapping",
        "partial_rotary_factor",
        "attention_bias",
    ]
    dropped += ["_sliding_window_pattern", "sliding_window_pattern", "global_attn_every_n_layers"]
    edit_json(tmp_path / "config.json", *dropped, *(["tie_word_embeddings"] if case != "qwen2" else []))
    assert_agrees(tmp_path, random_ids([2 * WINDOW]))


@pytest.mark.parametrize("case", ["nomic_bert", "gpt_neox", "mixtral", "qwen3_moe"])
def test_transformers_own_layout_loads_too(tmp_path, case):
    save = {"save_original_format": False, "max_shard_size": "40KB"}
    assert_agrees(write_checkpoint(tmp_path, case, heads_of(case)[-1], tokenizer=False, save=save))


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize("wrapper", TEXT_WRAPPERS)
def test_a_model_that_also_sees_images_gives_its_logits_for_text(tmp_path, wrapper, original_format):
    model = tiny_models.make_model(wrapper)
    model.config.text_config.final_logit_softcapping = 0.5
    model.save_pretrained(tmp_path, save_original_format=original_format)
    assert_agrees(tmp_path, [[5, 9, 30, 11]])


def test_weights_keep_their_type_and_a_tied_head_shares_the_table(tmp_path):
    write_checkpoint(tmp_path, "gemma3_text", "language model", tokenizer=False, dtype=torch.bfloat16)
    model = ffncc.load_model(tmp_path)
    assert model.steps[-1].graph.matmuls[0].w is model.steps[0].table
    assert {weight.values.dtype for weight in model.weights if weight.values.ndim > 1} == {
        np.dtype(ml_dtypes.bfloat16)
    }
    assert_agrees(tmp_path)


@pytest.mark.parametrize("stored", ["equal", "different", "only the head"])
def test_a_saved_head_is_tied_only_where_transformers_ties_it(tmp_path, stored):
    def change(tensors):
        table = "model.embed_tokens.weight"
        tensors["lm_head.weight"] = tensors[table] * (2 if stored == "different" else 1)
        if stored == "only the head":
            del tensors[table]

    edit_tensors(write_checkpoint(tmp_path, "qwen2", "language model", tokenizer=False), change)
    model = assert_agrees(tmp_path)
    assert (model.steps[-1].graph.matmuls[0].w is model.steps[0].table) == (stored != "different")


def test_an_fp8_checkpoint_is_its_decoded_twin(tmp_path):
    def quantize(tensors, keep_scales):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            rounded = (tensors[name] * 8).to(torch.float8_e4m3fn)
            tensors[name] = rounded if keep_scales else rounded.float() / 8
            if keep_scales:
                tensors[f"{name}_scale_inv"] = torch.full((1, 1), 1 / 8)

    fp8, twin = (write_checkpoint(tmp_path / name, "phi3", tokenizer=False) for name in ("fp8", "twin"))
    edit_tensors(fp8, lambda tensors: quantize(tensors, True))
    edit_tensors(twin, lambda tensors: quantize(tensors, False))
    edit_json(fp8 / "config.json", quantization_config={"quant_method": "fp8"})
    found = answers_of(ffncc.load_model(fp8), Batch.of(ids := random_ids()))
    np.testing.assert_allclose(found, reference_answers(twin, ids), atol=TOLERANCE)


@pytest.mark.parametrize("case", ["bert", "gpt_neox", "gemma3_text"])
def test_one_call_lies_between_two_attentions_and_equal_layers_have_equal_graphs(tmp_path, case):
    steps = ffncc.load_model(write_checkpoint(tmp_path, case, tokenizer=False), pooling="none").steps
    layers = steps[next(at for at, step in enumerate(steps) if isinstance(step, Attend)) :]
    assert list(map(type, layers)) == [Attend, Call] * DEPTH
    assert str(layers[1].graph) == str(layers[3].graph)
    assert len({weight.name for weight in layers[1].weights}) == len(layers[1].weights)


def test_alberts_layers_share_their_graphs_and_weights(tmp_path):
    model = ffncc.load_model(write_checkpoint(tmp_path, "albert", tokenizer=False, num_hidden_groups=1))
    assert (
        len(model.graphs) == 3
    )  # the embeddings, the layer, and the last layer, which has no q, k or v after it
    reference = transformers.AutoModel.from_pretrained(tmp_path, add_pooling_layer=False)
    assert model.parameters == reference.num_parameters()


def test_a_long_context_adds_no_weights(tmp_path):
    before = ffncc.load_model(write_checkpoint(tmp_path, "gemma3_text", tokenizer=False))
    edit_json(tmp_path / "config.json", max_position_embeddings=1 << 20)
    after = ffncc.load_model(tmp_path)
    assert (after.interface.max_length, after.parameters) == (1 << 20, before.parameters)


def test_the_model_outlives_its_files(tmp_path):
    write_checkpoint(tmp_path, "gpt2", "language model", tokenizer=False)
    model, expected = ffncc.load_model(tmp_path), reference_answers(tmp_path, [[7, 8]])[0]
    path = tmp_path / "model.safetensors"
    path.write_bytes(bytes(path.stat().st_size))
    np.testing.assert_allclose(answers_of(model, Batch.of([[7, 8]])), expected, atol=TOLERANCE)
