"""What a spec means, against float64 maths written out here."""

import math
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import ffncc
from ffncc.frontends import open_block
from ffncc.frontends.spec.schema import Spec
from ffncc.ir import BFLOAT16, Activation
from ffncc.ir.reference import evaluate, trace
from tests.blocks import make_inputs, worst_error

EXAMPLES = Path(__file__).parents[2] / "examples"
W1, W2 = np.arange(12.0).reshape(4, 3), np.arange(12.0).reshape(3, 4) / 8
PLAIN = {"activation": "relu", "weights": {"w1": W1, "w2": W2}}
GATED = {"activation": "silu", "weights": {"w_gate": W1, "w_up": W1, "w_down": W2}}
RANDOM = {"d_model": 6, "activation": "relu", "weights": "random"}
NORM = {"kind": "layer", "position": "pre", "eps": 1e-5}
EXPERTS = {"count": 4, "top_k": 2, "score": "softmax", "normalize": True}


def with_weights(spec, **weights):
    return spec | {"weights": {k: v for k, v in (spec["weights"] | weights).items() if v is not None}}


def arrays(graph):
    return {weight.name: weight.values for weight in graph.weights}


def test_the_worked_example_gives_its_numbers():
    graph = ffncc.load(EXAMPLES / "worked_example.yaml")
    values = [value[0].tolist() for value in trace(graph, np.array([[2.0, 1, 3]])).values()]
    assert values[-3:] == [[4, 4, 7, 6], [11, 17, 14], [13, 18, 17]]


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("transformer_base", 2 * 512 * 2048 + 2048 + 3 * 512),
        ("bert_base", 2 * 768 * 3072 + 3072 + 3 * 768),
        ("swiglu", 3 * 576 * 1536 + 576),
        ("gpt3", 2 * 12288 * 49152 + 49152 + 3 * 12288),
        ("moe_small", 8 * 3 * 128 * 256 + 9 * 128),
        ("moe_large", 66 * 3 * 2048 * 1408 + 65 * 2048 + 64),
    ],
)
def test_the_examples_have_their_models_sizes(name, parameters):
    assert open_block(EXAMPLES / f"{name}.yaml").outline.parameters == parameters


@given(
    st.tuples(st.integers(2, 9), st.integers(1, 9)),
    st.tuples(st.booleans(), st.booleans(), st.booleans(), st.booleans()),
    st.sampled_from([False, True, "parallel"]),
    st.sampled_from([None, "pre", "post", "sandwich"]),
    st.sampled_from(["layer", "rms"]),
)
def test_every_dense_form_means_its_formula(sizes, flags, residual, position, kind):
    gated, bias, layer_scale, unit_offset = flags
    norm = position and {"kind": kind, "position": position, "eps": 0.1, "unit_offset": unit_offset}
    spec = {"activation": "swish", "residual": residual, "norm": norm}
    asked = {"d_model": sizes[0], "d_ff": sizes[1], "gated": gated, "bias": bias, "layer_scale": layer_scale}
    w = arrays(ffncc.load(spec | asked | {"weights": "random"}))
    graph = ffncc.load(spec | {"weights": w})
    x, other = make_inputs(graph, 3)

    def linear(h, name):
        return h @ w[f"w{name}"].T.astype(float) + (w[f"b{name}"] if bias else 0)

    def normed(h, name, *positions):
        if position not in positions:
            return h
        h = h - h.mean(-1, keepdims=True) * (kind == "layer")
        h = h / np.sqrt((h**2).mean(-1, keepdims=True) + 0.1)
        return h * (w[f"{name}_scale"].astype(float) + unit_offset) + w.get(f"{name}_bias", 0)

    h = normed(x.astype(float), "norm", "pre", "sandwich")
    z = linear(h, "_gate" if gated else "1")
    h = linear(z / (1 + np.exp(-z)) * (linear(h, "_up") if gated else 1), "_down" if gated else "2")
    h = normed(h, "sandwich", "sandwich") * (w["layer_scale"] if layer_scale else 1)
    y = normed(h + {False: 0, True: x, "parallel": other}[residual], "norm", "post")
    assert worst_error(evaluate(graph, x, other), y) < 1e-12


@pytest.mark.parametrize("name", ["gemma2", "dinov2", "phi", "qwen2_moe", "deepseek_v3", "gpt_oss"])
def test_a_spec_can_say_what_a_checkpoint_says(name, tiny):
    block = open_block(tiny(name)[1], layer=0 if name == "qwen2_moe" else 1)
    keys = block.spec.model_dump(exclude_none=True)
    graph = ffncc.load(keys | {"weights": {key: block.weight(key).values for key in block.tensors}})
    assert str(graph) == str(block.graph())


@pytest.mark.parametrize(
    ("word", "function", "gated"),
    [
        ("GELU", "gelu", False),
        ("gelu_new", "gelu_tanh", False),
        ("gelu-pytorch-tanh", "gelu_tanh", False),
        ("QuickGELU", "quick_gelu", False),
        ("squared_relu", "relu2", False),
        ("linear", "identity", False),
        ("SwiGLU", "silu", True),
        ("geglu", "gelu", True),
        ("reglu", "relu", True),
    ],
)
def test_activations_go_by_their_usual_names(word, function, gated):
    graph = ffncc.load(RANDOM | {"activation": word})
    assert [node.function for node in graph.nodes if isinstance(node, Activation)] == [function]
    assert ("w_gate" in arrays(graph)) == gated


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
def test_weights_keep_their_type_and_are_copied(dtype, tmp_path):
    given = {"w1": W1.astype(dtype), "w2": W2.astype(dtype)}
    path = tmp_path / "w.safetensors"
    safetensors.numpy.save_file(given, path)
    graphs = [ffncc.load(PLAIN | {"weights": weights}) for weights in (given, path)]
    given["w1"][:] = 0
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    for graph in graphs:
        assert arrays(graph)["w1"].dtype == dtype
        np.testing.assert_array_equal(arrays(graph)["w1"].astype(float), W1)
    assert str(path) not in Path("/proc/self/maps").read_text()


def test_weights_may_be_lists_integers_views_or_torch_parameters():
    import torch

    parameter = torch.nn.Parameter(torch.tensor(W1.T.copy(), dtype=torch.bfloat16).T)
    for w1 in (W1.tolist(), W1.astype(np.int8), np.asfortranarray(W1), W1.astype(">f4"), parameter):
        values = arrays(ffncc.load(with_weights(PLAIN, w1=w1)))["w1"]
        np.testing.assert_array_equal(values.astype(float), W1)
        assert values.flags.c_contiguous
    assert values.dtype == BFLOAT16


def test_numpy_scalars_are_numbers():
    graph = ffncc.load(
        RANDOM | {"d_model": np.int64(5), "residual": np.True_, "norm": NORM | {"eps": np.float32(2)}}
    )
    assert graph.d_model == 5
    assert "eps=2.0" in str(graph)


def test_random_weights_follow_the_seed_alone():
    first = arrays(ffncc.load(RANDOM))
    assert first["w1"].shape == (24, 6)
    np.testing.assert_array_equal(
        first["w1"], arrays(ffncc.load(RANDOM | {"norm": NORM, "bias": False}))["w1"]
    )
    assert not np.array_equal(first["w1"], arrays(ffncc.load(RANDOM | {"seed": 1}))["w1"])
    assert set(arrays(ffncc.load(RANDOM | {"norm": NORM, "bias": False}))) == {"w1", "w2", "norm_scale"}


@pytest.mark.parametrize(("dtype", "size"), [("float32", 4), ("bfloat16", 2)])
def test_random_weights_need_no_more_memory_than_they_fill(dtype, size):
    spec = RANDOM | {"d_model": 1280, "dtype": dtype}
    open_block(spec)
    tracemalloc.start()
    graph = ffncc.load(spec)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * size * graph.parameters
    assert math.isclose(arrays(graph)["w2"].astype(np.float32).std(), 5120**-0.5, rel_tol=0.01)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (PLAIN | {"activaton": "relu"}, "unknown key 'activaton'; did you mean 'activation'"),
        (PLAIN | {"norm": NORM | {"epsilon": 1}}, "norm: unknown key 'epsilon'; did you mean 'eps'"),
        (PLAIN | {"activation": "gleu"}, "activation is 'gleu'; did you mean 'gelu'"),
        (PLAIN | {"activation": "gelu_10"}, "activation is 'gelu_10'"),
        ({"weights": "random"}, "activation is missing"),
        ({"activation": "relu", "d_model": 4}, "weights is missing; .*random"),
        (PLAIN | {"weights": "w.pt"}, "weights is 'w.pt'"),
        (PLAIN | {"weights": "absent.npz"}, "absent.npz: No such file"),
        (PLAIN | {"norm": {"kind": "rms", "position": "pre"}}, "norm.eps is missing"),
        (PLAIN | {"norm": "rms"}, "norm is 'rms', but .* kind, position, eps"),
        (PLAIN | {"norm": NORM | {"eps": -1}}, "norm.eps is -1"),
        (PLAIN | {"norm": NORM | {"eps": math.nan}}, "norm.eps is nan"),
        (PLAIN | {"norm": NORM | {"kind": "batch"}}, "norm.kind is 'batch', but .*'layer' or 'rms'"),
        (PLAIN | {"residual": "x"}, "residual is 'x', but .*'parallel'"),
        (PLAIN | {"d_model": 4}, r"w1 has shape \(4, 3\).*d_model: 4"),
        (PLAIN | {"d_ff": 5}, r"w1 has shape \(4, 3\).*d_ff: 5"),
        (PLAIN | {"seed": 1}, "seed applies only to"),
        (PLAIN | {"slope": 2}, "slope belongs to quick_gelu"),
        (PLAIN | {"limit": 7}, "limit .* not gated"),
        (PLAIN | {"bias": True}, "bias is true, but the weights have no bias"),
        (PLAIN | {"layer_scale": True}, "layer_scale is true, but that weight is missing"),
        (PLAIN | {"activation": "swiglu"}, "'w1' is unused: a gated block takes w_gate"),
        (with_weights(PLAIN, w3=W1), "'w3' is unused: a gated block takes w_gate"),
        (with_weights(PLAIN, b1=np.ones(4)) | {"bias": False}, "bias is false, but the weights have b1"),
        (with_weights(PLAIN, w1=W1.T), r"w1 has shape \(3, 4\).*going by w2\. .* one is transposed"),
        (with_weights(PLAIN, w1=W1.T) | {"d_model": 3}, r"w1 has shape \(3, 4\); expected .* \(4, 3\)"),
        (with_weights(PLAIN, w1=W1.T, b1=np.ones(4), b2=np.ones(3)), r"w1 has shape \(3, 4\).*transposed"),
        (with_weights(PLAIN, w2=W2.T), r"w2 has shape \(4, 3\); expected .* \(3, 4\)"),
        (with_weights(GATED, w_gate=W1.T), r"w_gate has shape \(3, 4\).*transposed"),
        (with_weights(PLAIN, b2=np.ones(4)), r"b2 has shape \(4,\); expected \(d_model\) = \(3,\)"),
        (with_weights(PLAIN, w2=None), "w2 is missing"),
        (with_weights(PLAIN, W2=W2), "'W2' is unused: did you mean 'w2'"),
        (with_weights(PLAIN, norm_scale=np.ones(3)), "'norm_scale' is unused: the spec has no norm"),
        (with_weights(PLAIN, w2=W2 * math.nan), "w2: holds NaN"),
        (with_weights(PLAIN, w2=W2 * 1e60), "w2: holds NaN or infinity"),
        (with_weights(PLAIN, w2=W2 * 1j), "w2 holds complex128"),
        (with_weights(PLAIN, w1=[[1, 2], [3]]), "w1 is not a rectangular array"),
        (with_weights(PLAIN, w1=[["1"]]), "w1 .* holds '1'"),
        (with_weights(PLAIN, w1=np.ones((0, 3))), "w1 has shape .* must be from 1"),
        (GATED | {"gated": False}, "'w_gate' is unused"),
        (GATED | {"activation": "swiglu", "gated": False}, "swiglu is gated"),
        (GATED | {"experts": EXPERTS}, "w_router is missing"),
        (RANDOM | {"d_model": True}, "d_model is True"),
        (RANDOM | {"d_model": 1.5}, "d_model is 1.5"),
        (RANDOM | {"d_model": 0}, "d_model is 0"),
        (RANDOM | {"d_model": 10**12}, "d_model is .* 1048576"),
        (RANDOM | {"d_model": 200_000}, "past the limit"),
        (RANDOM | {"d_model": None}, "random weights need the key d_model"),
        (RANDOM | {"experts": EXPERTS | {"top_k": 5}}, "top_k is 5"),
        (RANDOM | {"experts": EXPERTS | {"groups": 2}}, "needs top_groups"),
        (RANDOM | {"experts": EXPERTS | {"groups": 3, "top_groups": 1}}, "3 equal groups"),
        (RANDOM | {"experts": EXPERTS | {"shared_switch": True}}, "set experts.shared_d_ff"),
    ],
)
def test_a_bad_spec_is_refused_with_its_key(spec, message):
    with pytest.raises(ffncc.InputError, match=f"^spec: .*{message}"):
        ffncc.load(spec)


def test_weights_that_cannot_fit_in_memory_are_refused_before_any_is_made(monkeypatch):
    monkeypatch.setattr("os.sysconf", {"SC_PHYS_PAGES": 1 << 18, "SC_PAGE_SIZE": 4096}.get)
    with pytest.raises(ffncc.UnsupportedError, match=r"take 4\.5 GiB, and this machine has 1\.0 GiB"):
        ffncc.load(EXAMPLES / "gpt3.yaml")


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (PLAIN, {"layer": 0}, "a spec has no layer"),
        ("model.onnx", {"stack": "encoder"}, "an ONNX file has no stack"),
        (EXAMPLES, {"revision": "main"}, "a local folder has no revision"),
        (EXAMPLES, {"layer": "1"}, "layer is '1'"),
        (EXAMPLES, {"layer": True}, "layer is True"),
        (EXAMPLES, {}, "has no config.json"),
        ("absent.yaml", {}, "absent.yaml: No such file"),
        ("./absent", {}, "no such file or folder"),
        (Path("absent"), {}, "no such file or folder"),
        ("model.safetensors", {}, "weights alone are not a block"),
        ("block.ffn", {"layer": 0}, "a saved block has no layer"),
        (__file__, {}, "not a kind of file that ffncc reads"),
        ("a\0.yaml", {}, "a\0.yaml"),
        ("", {}, "the source is ''"),
        (None, {}, "the source is None"),
    ],
)
def test_a_bad_source_or_option_is_refused(source, options, message):
    with pytest.raises(ffncc.InputError, match=message):
        ffncc.load(source, **options)


def test_the_docs_name_every_key():
    page = (EXAMPLES.parent / "docs/spec.md").read_text()
    schema = Spec.model_json_schema()
    keys = [key for section in (schema, *schema["$defs"].values()) for key in section["properties"]]
    assert [key for key in keys if f"| `{key}`" not in page] == []
