"""Makes seeded weights for a spec that asks for them, sized so that values stay near 1 through the block."""

from functools import partial
from typing import Any

import numpy as np

from ffncc.frontends.spec import layout
from ffncc.frontends.spec.schema import Spec
from ffncc.frontends.tensors import LazyTensor
from ffncc.ir import Array
from ffncc.ir.weights import SLAB_SIZE
from ffncc.support.errors import InputError

# Large enough that a dropped bias or scale fails a check.
VECTOR_SPREAD = 0.1


def random_tensors(spec: Spec) -> dict[str, LazyTensor]:
    sizes = layout.stated_sizes(spec)
    if "d_model" not in sizes:
        raise InputError("random weights need the key d_model")
    if spec.experts and "experts" not in sizes:
        raise InputError("random weights need the key experts.count")
    if spec.experts and spec.experts.shared_switch and "shared_d_ff" not in sizes:
        raise InputError("experts.shared_switch needs a shared expert; set experts.shared_d_ff")
    sizes.setdefault("d_ff", 4 * sizes["d_model"])

    matrices = layout.matrices(spec, shared="shared_d_ff" in sizes)
    names = [*matrices, *(name for name, flag in layout.flags(spec).items() if flag)]
    biased = spec.bias is not False
    names += [layout.bias_of(name) for name in matrices if biased]
    centred = biased and spec.norm and spec.norm.kind == "layer"
    names += [name for name in layout.norm_weights(spec) if centred or name.endswith("_scale")]

    axes, dtype = layout.weight_axes(spec), np.dtype(spec.dtype or "float32")
    tensors = {}
    for name in names:
        shape = tuple(sizes[axis] for axis in axes[name])
        offset = spec.norm and spec.norm.unit_offset and name != "layer_scale"
        mean = 1 if name.endswith("_scale") and not offset else 0
        spread = shape[-1] ** -0.5 if name in (*matrices, "shared_switch") else VECTOR_SPREAD
        # A stream for each name: one weight does not change when another is added.
        seed = [spec.seed or 0, *name.encode()]
        tensors[name] = LazyTensor(name, shape, dtype, partial(_normal, seed, shape, dtype, mean, spread))
    return tensors


def _normal(
    seed: list[int], shape: tuple[int, ...], dtype: np.dtype[Any], mean: float, spread: float
) -> Array:
    generator, values = np.random.default_rng(seed), np.empty(shape, dtype)
    for start in range(0, values.size, SLAB_SIZE):
        slab = values.reshape(-1)[start : start + SLAB_SIZE]
        slab[:] = generator.standard_normal(slab.size, np.float32) * spread + mean
    return values
