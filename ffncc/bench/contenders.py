"""The contenders for a block on the CPU, in each class of precision."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ffncc.bench.race import Contender, pick
from ffncc.ir import Graph
from ffncc.runtime.targets import find_target
from ffncc.support.options import DEFAULT_TOLERANCE, Options


def _if_narrow(graph: Graph) -> Graph | None:
    return graph if any(matmul.w.values.itemsize == 2 for matmul in graph.matmuls) else None


OURS = "ffncc.bench.ours:FfnccStack"
OUR_FLOAT32 = "ffncc-float32"
_ORT = "ffncc.bench.peers.onnx_runtime:OnnxRuntimeStack"
_OPENVINO = "ffncc.bench.peers.open_vino:OpenVinoStack"
_EAGER, _COMPILED, _TRANSFORMERS = (
    f"ffncc.bench.peers.pytorch:{kind}Stack" for kind in ("Eager", "Compiled", "Transformers")
)

INT8_TOLERANCE = 5e-2  # From here up, the rivals are those in int8.

# The peers of each precision class, by the least tolerance at which ffncc races them.
CLASSES = {
    0: (
        Contender("ort", _ORT),
        Contender("openvino", _OPENVINO),
        Contender("openvino-w16", _OPENVINO, form="narrow", block=_if_narrow),
        Contender("torch", _EAGER),
        Contender("torch-compile", _COMPILED),
    ),
    1e-2: (
        Contender("openvino-bf16", _OPENVINO, form="bfloat16"),
        Contender("torch-bf16", _EAGER, form="bfloat16"),
        Contender("torch-compile-bf16", _COMPILED, form="bfloat16"),
    ),
    INT8_TOLERANCE: (
        Contender("ort-int8", _ORT, form="int8"),
        Contender("ort-nbits8", _ORT, "shown", "nbits8"),
        Contender("ort-nbits4", _ORT, "shown", "nbits4"),
    ),
}
TRANSFORMERS = (
    Contender("transformers", _TRANSFORMERS, form="eager"),
    Contender("transformers-grouped", _TRANSFORMERS, form="grouped_mm"),
)
PEERS = {peer.name: peer for peers in CLASSES.values() for peer in peers}

# These limit oneDNN, MKL and PyTorch's own kernels to an instruction set. ONNX Runtime has no such switch.
_ISA_VARIABLES = "ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS", "ATEN_CPU_CAPABILITY"
_ISA_SETTINGS = {
    "avx2": ("AVX2", "AVX2", "avx2"),
    "avx2-vnni": ("AVX2_VNNI", "AVX2_E1", "avx2"),
    "avx512": ("AVX512_CORE", "AVX512", "avx512"),
    "avx512-vnni": ("AVX512_CORE_VNNI", "AVX512_E1", "avx512"),
    "avx512-bf16": ("AVX512_CORE_BF16", "AVX512_E3", "avx512"),
}


def lineup(
    settings: dict[str, Any], names: Sequence[str] | None = None, baseline: Path | None = None
) -> list[Contender]:
    """Lists ffncc with these compile options, then the named peers: by default, those of its class."""
    options = Options.parse(settings)
    same_class = CLASSES[max(least for least in CLASSES if options.tolerance >= least)]
    ours = Contender("ffncc", OURS, "subject", options=settings)
    contenders = [ours, *ours.in_checkout(baseline)]
    if options.tune:
        contenders.append(
            Contender("ffncc-untuned", OURS, "shown", options=settings | {"tune": 0}, fresh_cache=True)
        )
    if options.tolerance > DEFAULT_TOLERANCE:
        exact = settings | {"tolerance": DEFAULT_TOLERANCE, "tune": 0}
        contenders.append(Contender(OUR_FLOAT32, OURS, "shown", options=exact))
    held = dict(zip(_ISA_VARIABLES, _ISA_SETTINGS.get(options.target, ()), strict=False))
    wider_here = options.target.startswith("avx2") and find_target("native").name != options.target
    for peer in same_class if names is None else pick(list(PEERS.values()), names):
        role = peer.role if peer in same_class and not (wider_here and peer.runner == _ORT) else "shown"
        contenders.append(dataclasses.replace(peer, role=role, environment=held))
    return contenders
