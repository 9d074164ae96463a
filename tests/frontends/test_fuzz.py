"""Damaged specs, weights and configs load or raise ffncc.Error; nothing else may happen.

For a longer hunt: `ulimit -v 4000000; timeout 600 python -m tests.frontends.test_fuzz FIRST_SEED`.
"""

import contextlib
import copy
import io
import itertools
import json
import random
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import yaml

import ffncc
from ffncc.frontends.checkpoint.families import FAMILIES, WRAPPERS
from ffncc.frontends.listing import list_blocks

SPEC = {
    "d_model": 3,
    "d_ff": 2,
    "activation": "quick_gelu",
    "gated": True,
    "limit": 7,
    "residual": True,
    "norm": {"kind": "rms", "position": "sandwich", "eps": 1e-5},
    "experts": {"count": 4, "top_k": 2, "score": "sigmoid", "normalize": True, "groups": 2, "top_groups": 1},
}
WEIGHTS = {weight.name: weight.values for weight in ffncc.load(SPEC | {"weights": "random"}).weights}
del WEIGHTS["w_up.offset"]
CONFIG = {"model_type": "qwen3_moe", "hidden_size": 3, "num_hidden_layers": 1, "num_experts_per_tok": 2}
CONFIG |= dict.fromkeys(["decoder_sparse_step", "num_hidden_groups", "first_k_dense_replace"], 1)
CONFIG |= dict.fromkeys(
    ["quantization_config", "mlp_only_layers", "num_experts", "hidden_act", "rms_norm_eps"]
)
CONFIG |= {"text_config": {"model_type": "llama"}, "vision_config": {}, "encoder": {}, "decoder": {}}
TENSORS = {"mlp.gate": WEIGHTS["w_router"], "post_attention_layernorm": WEIGHTS["norm_scale"]}
for expert, part in itertools.product(range(4), ("gate", "up", "down")):
    TENSORS[f"mlp.experts.{expert}.{part}_proj"] = WEIGHTS[f"w_{part}"][expert]
TENSORS = {f"model.layers.0.{name}.weight": values for name, values in TENSORS.items()}

ODD = [
    None,
    True,
    False,
    0,
    -1,
    1,
    3,
    2**64,
    10**400,
    0.5,
    1e308,
    float("nan"),
    float("inf"),
    "",
    "x",
    "\0",
    "\ud800",
]
ODD += ["random", "parallel", "../x", "a.npz", "x" * 5000, [], [[]], [1], [[1], 2], [None], {}, {"a": 1}]
ODD += [{"quant_method": "fp8"}, {"quant_method": "mxfp4", "weight_block_size": [1]}]
PIECES = [
    b"[",
    b"]",
    b"{",
    b"}",
    b":",
    b",",
    b"&a ",
    b"*a",
    b"!!",
    b"? ",
    b"- ",
    b"\n",
    b"'",
    b'"',
    b"\\",
    b"9" * 5000,
]


def with_odd_value(rng, data):
    data = node = copy.deepcopy(data)
    while True:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.7):
            break
        node = node[key]
    if rng.random() < 0.2:
        del node[key]
    else:
        node[key] = copy.deepcopy(rng.choice(ODD))
    return data


def with_odd_bytes(rng, contents):
    for _ in range(rng.randint(1, 3)):
        at, piece = (
            rng.randrange(len(contents) + 1),
            rng.choice([rng.choice(PIECES), rng.randbytes(1), b"1", b""]),
        )
        contents = contents[:at] + piece + contents[at + rng.choice([0, 1, 1, 1, 5]) :]
    return contents


def with_odd_array(rng, arrays):
    shape = [rng.randrange(5) for _ in range(rng.randrange(4))]
    return arrays | {rng.choice(list(arrays)): np.ones(shape, rng.choice(["f2", "f8", "i1", "?"]))}


def spec_text(rng, folder):
    weights = rng.choice(["random", {name: values.round(1).tolist() for name, values in WEIGHTS.items()}])
    data, path = SPEC | {"weights": weights}, folder / rng.choice(["a.yaml", "a.json"])
    if rng.random() < 0.5:
        path.write_text(json.dumps(with_odd_value(rng, data)))
    else:
        text = json.dumps(data) if path.suffix == ".json" else yaml.dump(data, Dumper=yaml.CSafeDumper)
        path.write_bytes(with_odd_bytes(rng, text.encode()))
    ffncc.load(path)


def spec_mapping(rng, _):
    ffncc.load(
        with_odd_value(
            rng, SPEC | {"weights": with_odd_array(rng, WEIGHTS) if rng.random() < 0.3 else WEIGHTS}
        )
    )


def weights_file(rng, folder):
    path = folder / rng.choice(["w.npz", "w.safetensors"])
    rng.choice([np.savez, np.savez_compressed])(buffer := io.BytesIO(), **WEIGHTS)
    path.write_bytes(
        with_odd_bytes(rng, buffer.getvalue() if path.suffix == ".npz" else safetensors.numpy.save(WEIGHTS))
    )
    ffncc.load(SPEC | {"weights": path})


def checkpoint(rng, folder):
    config = CONFIG | ({"model_type": rng.choice([*FAMILIES, *WRAPPERS])} if rng.random() < 0.5 else {})
    files = {
        "config.json": config,
        "model.safetensors.index.json": {"weight_map": dict.fromkeys(TENSORS, "s")},
    }
    victim = rng.choice([*files, "config.json", "s"])
    for name, data in files.items():
        (folder / name).write_text(json.dumps(with_odd_value(rng, data) if name == victim else data))
    safetensors.numpy.save_file(with_odd_array(rng, TENSORS) if victim == "s" else TENSORS, folder / "s")
    with contextlib.suppress(ffncc.Error):
        list_blocks(folder)
    ffncc.load(folder, 0, rng.choice([None, "decoder", "text"]))


TARGETS = [spec_text, spec_mapping, weights_file, checkpoint]


def loads(target, seed, folder):
    try:
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            target(random.Random(seed), folder)
    except ffncc.Error:
        return False
    except Exception as error:
        error.add_note(f"{target.__name__} with seed {seed}")
        raise
    return True


@pytest.mark.parametrize("target", TARGETS)
def test_damage_gives_a_graph_or_a_clear_error(target, tmp_path):
    assert {loads(target, seed, tmp_path) for seed in range(200)} == {True, False}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for seed in itertools.count(int(sys.argv[1])):
            loads(TARGETS[seed % len(TARGETS)], seed, Path(scratch))
