"""What `load_model` refuses, and what it rightly ignores."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import ffncc
from ffncc.ir.model_reference import answers_of
from ffncc.support.batch import Batch
from tests.tiny_checkpoints import edit_json, random_ids, write_checkpoint, write_embedder


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    write_embedder(root / "embedder", dense=8)
    write_checkpoint(root / "gemma", "gemma3_text", "language model")
    write_checkpoint(root / "llama", "llama", "language model")
    write_checkpoint(root / "modernbert", "modernbert", "classifier")
    return root


@pytest.fixture
def copy_of(saved, tmp_path):
    return lambda name: shutil.copytree(saved / name, tmp_path / name)


@pytest.mark.parametrize(
    ("name", "file", "changes", "named"),
    [
        ("embedder", "config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("embedder", "config.json", {"hidden_act": "gelu_10"}, "hidden_act"),
        ("embedder", "config.json", {"model_type": "t5"}, "t5"),
        ("embedder", "config.json", {"model_type": "deberta-v2"}, "deberta-v2"),
        ("embedder", "1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("embedder", "1_Pooling/config.json", {"pooling_mode_median_tokens": True}, "pooling_mode_median"),
        ("embedder", "2_Dense/config.json", {"activation_function": "torch.nn.Softmax"}, "Softmax"),
        ("embedder", "2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("embedder", "sentence_bert_config.json", {"config_args": {"num_hidden_layers": 1}}, "config_args"),
        ("embedder", "sentence_bert_config.json", {"modality_config": {"message": {}}}, "message"),
        ("embedder", "sentence_bert_config.json", {"transformer_task": "fill-mask"}, "transformer_task"),
        ("embedder", "config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("embedder", "tokenizer_config.json", {"split_special_tokens": True}, "split_special_tokens"),
        ("llama", "config.json", {"rope_scaling": {"rope_type": "proportional"}}, "proportional"),
        ("llama", "config.json", {"architectures": ["LlamaForQuestionAnswering"]}, "QuestionAnswering"),
        ("llama", "config.json", {"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ("llama", "config.json", {"quantization_config": {"quant_method": "awq"}}, "awq"),
        ("gemma", "config.json", {"layer_types": ["chunked_attention"] * 3}, "chunked_attention"),
        ("modernbert", "config.json", {"classifier_pooling": "last"}, "classifier_pooling"),
    ],
)
def test_a_setting_that_is_not_understood_is_refused_by_name(copy_of, name, file, changes, named):
    edit_json((folder := copy_of(name)) / file, **changes)
    with pytest.raises(ffncc.UnsupportedError, match=f"{named}.*accelerate"):
        ffncc.load_model(folder)


@pytest.mark.parametrize(
    ("at", "kind"),
    [(0, "custom_st.Transformer"), (2, "sentence_transformers.models.LSTM"), (3, "mine.Normalize")],
)
def test_a_module_that_is_not_understood_is_refused_by_name(copy_of, at, kind):
    path = copy_of("embedder") / "modules.json"
    entries = json.loads(path.read_text())
    entries[at]["type"] = kind
    path.write_text(json.dumps(entries))
    with pytest.raises(ffncc.UnsupportedError, match=f"{kind.rpartition('.')[2]}.*accelerate"):
        ffncc.load_model(path.parent)


def test_a_module_cannot_lie_outside_the_folder(copy_of):
    path = copy_of("embedder") / "modules.json"
    path.write_text(path.read_text().replace("2_Dense", "../embedder/2_Dense"))
    with pytest.raises(ffncc.InputError, match="inside the folder"):
        ffncc.load_model(path.parent)


def test_a_tensor_in_a_layer_that_the_config_does_not_explain_is_refused(copy_of):
    path = copy_of("llama") / "model.safetensors"
    tensors = load_file(path) | {"model.layers.1.self_attn.rotary_emb.inv_freq": np.ones(6, np.float32)}
    save_file(tensors, path)
    ffncc.load_model(path.parent)
    save_file(tensors | {"model.layers.1.self_attn.sinks": np.ones(4, np.float32)}, path)
    with pytest.raises(ffncc.UnsupportedError, match=r"self_attn\.sinks.*accelerate"):
        ffncc.load_model(path.parent)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"num_key_value_heads": 4}, r"k_proj.weight has shape \(24, 32\).*\(48, 32\)"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads = 3"),
        ("llama", {"num_attention_heads": "4"}, "num_attention_heads = '4'"),
        ("llama", {"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ("embedder", {"num_attention_heads": 5}, r"has shape \(32, 32\)"),
        ("modernbert", {"id2label": {"0": "one"}}, "id2label"),
    ],
)
def test_a_config_that_does_not_fit_is_an_error_that_names_the_key_or_tensor(copy_of, name, changes, message):
    edit_json((folder := copy_of(name)) / "config.json", **changes)
    with pytest.raises(ffncc.InputError, match=message):
        ffncc.load_model(folder)


def test_keys_that_transformers_never_reads_change_nothing(copy_of):
    folder, batch = copy_of("llama"), Batch.of(random_ids())
    expected = answers_of(ffncc.load_model(folder), batch)
    unread = {
        "sliding_window": 2,
        "rope_interleaved": True,
        "attn_logit_softcapping": 0.1,
        "is_llama_config": 1,
    }
    edit_json(folder / "config.json", **unread, auto_map={"AutoModel": "mine.Model"})
    np.testing.assert_array_equal(answers_of(ffncc.load_model(folder), batch), expected)


def test_wrong_arguments(saved):
    with pytest.raises(ffncc.InputError, match="mean, first, last, none"):
        ffncc.load_model(saved / "llama", pooling="cls")
    with pytest.raises(ffncc.InputError, match="has no revision"):
        ffncc.load_model(saved / "llama", revision="main")
    with pytest.raises(ffncc.InputError, match="is a spec; load_model takes"):
        ffncc.load_model("examples/gpt3.yaml")


ODD_VALUES = [None, True, 0, -1, 3, 1e300, 10**30, float("nan"), "", "x", [], [[]], ["x"], {}, {"x": []}]


@settings(max_examples=80)
@given(data=st.data())
def test_any_value_for_any_key_gives_a_model_or_an_error_of_ours(saved, data):
    files = sorted(path for path in saved.rglob("*.json") if path.name != "tokenizer.json")
    path = data.draw(st.sampled_from(files))
    original = path.read_text()
    parent = contents = json.loads(original)
    while True:
        key = data.draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
        if not (isinstance(parent[key], dict | list) and parent[key] and data.draw(st.booleans())):
            break
        parent = parent[key]
    parent[key] = data.draw(st.sampled_from(ODD_VALUES))
    path.write_text(json.dumps(contents))
    try:
        model = ffncc.load_model(saved / path.relative_to(saved).parts[0])
    except ffncc.Error as error:
        assert str(error).startswith(str(saved))
    else:
        assert np.isfinite(answers_of(model, Batch.of([[7, 8]]))).all()
    finally:
        path.write_text(original)


def test_loading_imports_neither_torch_nor_transformers(saved):
    script = "import ffncc, sys; ffncc.load_model(sys.argv[1])"
    script += "; assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script, saved / "embedder"], check=True)
