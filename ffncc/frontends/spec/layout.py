"""Says which weights a spec has and in which shapes, and checks the given ones against that."""

import reprlib
from collections import ChainMap
from collections.abc import Collection, Mapping

from ffncc.frontends.spec.schema import MAX_EXPERTS, Spec
from ffncc.frontends.tensors import MAX_WIDTH, LazyTensor
from ffncc.frontends.wording import suggest
from ffncc.support.errors import InputError, ShapeError

Axes = tuple[str, ...]

# The down projection is last.
PLAIN = ("w1", "w2")
GATED = ("w_gate", "w_up", "w_down")
SHARED = "shared_"


def bias_of(matrix: str) -> str:
    """The name of a matrix's bias: w1 gives b1, and shared_w_up gives shared_b_up."""
    return matrix.replace("w", "b", 1)


def matrices(spec: Spec, shared: bool) -> dict[str, Axes]:
    """The axes of each matrix that the block requires."""

    def network(prefix: str, hidden: str, *stack: str) -> dict[str, Axes]:
        *ups, down = (prefix + name for name in (GATED if spec.gated else PLAIN))
        return dict.fromkeys(ups, (*stack, hidden, "d_model")) | {down: (*stack, "d_model", hidden)}

    if spec.experts is None:
        return network("", "d_ff")
    routed = network("", "d_ff", "experts") | {"w_router": ("experts", "d_model")}
    return routed | (network(SHARED, "shared_d_ff") if shared else {})


def norm_weights(spec: Spec) -> list[str]:
    norms = (
        () if spec.norm is None else ("norm", "sandwich") if spec.norm.position == "sandwich" else ("norm",)
    )
    return [f"{norm}_{part}" for norm in norms for part in ("scale", "bias")]


def weight_axes(spec: Spec) -> dict[str, Axes]:
    """The axes of every weight that the spec can use."""
    axes = matrices(spec, shared=True)
    axes |= {bias_of(name): matrix[:-1] for name, matrix in axes.items()}
    axes |= dict.fromkeys([*norm_weights(spec), "layer_scale"], ("d_model",))
    return axes | ({"choice_bias": ("experts",), "shared_switch": ("1", "d_model")} if spec.experts else {})


def flags(spec: Spec) -> dict[str, bool | None]:
    """The value of each key that asks for a weight of its own name."""
    experts = spec.experts
    routing = {"choice_bias": experts.choice_bias, "shared_switch": experts.shared_switch} if experts else {}
    return {"layer_scale": spec.layer_scale} | routing


def stated_sizes(spec: Spec) -> dict[str, int]:
    sizes = {"1": 1, "d_model": spec.d_model, "d_ff": spec.d_ff}
    if spec.experts:
        sizes |= {"experts": spec.experts.count, "shared_d_ff": spec.experts.shared_d_ff}
    return {axis: size for axis, size in sizes.items() if size is not None}


def check_names(spec: Spec, names: Collection[str]) -> None:
    axes = weight_axes(spec)
    for name in names:
        if name not in axes:
            raise InputError(f"the weight {reprlib.repr(name)} is unused: {_why_unused(spec, name, axes)}")
    shared = "shared_d_ff" in stated_sizes(spec) or any(name.startswith(SHARED) for name in names)
    needed = matrices(spec, shared)
    for name in needed:
        if name not in names:
            raise InputError(f"the weight {name} is missing; this block needs {', '.join(needed)}")
    biases = [name for name in map(bias_of, needed) if name in names]
    if spec.bias is not None and spec.bias != bool(biases):
        found = ", ".join(biases) or "no bias"
        raise InputError(f"bias is {str(spec.bias).lower()}, but the weights have {found}; drop the key")
    for name, flag in flags(spec).items():
        if flag is not None and flag != (name in names):
            raise InputError(
                f"{name} is {str(flag).lower()}, but that weight is {'missing' if flag else 'given'}"
            )
    if spec.limit is not None and not spec.gated:
        raise InputError("limit clamps the two halves of a gated block, but this block is not gated")


def _why_unused(spec: Spec, name: object, known: Collection[str]) -> str:
    if name in (*PLAIN, "w3", "b1", "b2", "b3") and (spec.gated or name == "w3"):
        return "a gated block takes w_gate, w_up and w_down, since codebases number them differently"
    if name in (*GATED, *map(bias_of, GATED)):
        return "it belongs to a gated block, and this one is plain; use w1, w2, b1 and b2, or set gated"
    if name in ("norm_scale", "norm_bias"):
        return "the spec has no norm; add one, with kind, position and eps"
    if name in ("sandwich_scale", "sandwich_bias"):
        return "it needs a norm whose position is sandwich"
    if name in ("w_router", "b_router", "choice_bias"):
        return "the spec has no experts; add that key"
    return suggest(name, known)


def check_shapes(spec: Spec, tensors: Mapping[str, LazyTensor]) -> dict[str, int]:
    """Checks that the weights' shapes agree, and gives the size of each axis."""
    axes = {name: axes for name, axes in weight_axes(spec).items() if name in tensors}
    claims = {name: _claim(tensors[name], wanted) for name, wanted in axes.items()}
    stated = stated_sizes(spec)
    sizes = _likeliest_sizes(stated, list(claims.values()))
    agreeing = [tensors[name].name for name, claim in claims.items() if claim.items() <= sizes.items()]
    for name, wanted in axes.items():
        tensor, shape = tensors[name], tuple(sizes[axis] for axis in wanted)
        if tensor.shape != shape:
            witnesses = [f"{axis}: {stated[axis]}" for axis in wanted if axis in stated and axis != "1"]
            if any(axis not in stated for axis in wanted):
                witnesses += agreeing[:3]
            flipped = tensor.shape == (*shape[:-2], *shape[:-3:-1])
            raise ShapeError(
                f"{tensor.name} has shape {tensor.shape}; expected ({', '.join(wanted)}) = {shape}"
                + (f", going by {', '.join(witnesses)}" if witnesses else "")
                + (". Matrices are (out, in), so one is transposed" if flipped else "")
            )
    return sizes


def _claim(tensor: LazyTensor, axes: Axes) -> dict[str, int]:
    """The size that one tensor gives each of its axes."""
    if len(tensor.shape) != len(axes):
        raise ShapeError(f"{tensor.name} has shape {tensor.shape}; expected ({', '.join(axes)})")
    claim = dict(zip(axes, tensor.shape, strict=True))
    for axis, size in claim.items():
        most = MAX_EXPERTS if axis == "experts" else MAX_WIDTH
        if not 1 <= size <= most:
            raise ShapeError(f"{tensor.name} has shape {tensor.shape}; {axis} must be from 1 to {most:,}")
    return claim


def _likeliest_sizes(stated: dict[str, int], claims: list[dict[str, int]]) -> dict[str, int]:
    """The sizes that most weights fit, so that an error blames the odd one. On a tie, d_ff is the wider."""

    def trusting(first: dict[str, int]) -> dict[str, int]:
        return dict(ChainMap(stated, first, *claims))

    def merit(sizes: dict[str, int]) -> tuple[int, bool]:
        return sum(claim.items() <= sizes.items() for claim in claims), sizes["d_ff"] >= sizes["d_model"]

    return max(map(trusting, claims), key=merit)
