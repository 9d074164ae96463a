"""Decodes stored tensors (plain, FP8 or MXFP4) into weights."""

import math
import reprlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from operator import itemgetter

import ml_dtypes
import numpy as np

from ffncc.frontends.checkpoint.family import Config
from ffncc.frontends.checkpoint.tensor_index import TensorIndex
from ffncc.frontends.tensors import ExpertStack, LazyTensor
from ffncc.ir import BFLOAT16, Array
from ffncc.ir.precision import spread
from ffncc.ir.weights import FLOAT_DTYPES
from ffncc.support.errors import InputError, ShapeError, UnsupportedError

_FLOATS = (*FLOAT_DTYPES, np.dtype(np.float64))
_OLD_SUFFIXES = {".weight": ".gamma", ".bias": ".beta"}
_FP8 = (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)
# What takes the place of `.weight` in the name of its scales. Despite "inv", all of them multiply.
_SCALE_SUFFIXES = (".weight_scale", ".scale", ".qscale_weight")
_MOST_AXES = 4  # MXFP4's blocks
_MXFP4_BYTES = 16  # A block is 32 values of 4 bits.

BlockSize = tuple[int, int] | None


class Dequantizer:
    """Reads weights by name, and records the tensors used so that leftovers can be refused."""

    def __init__(self, index: TensorIndex, config: Config) -> None:
        self.index, self.used = index, set[str]()
        self.method, self.block = quantization(config)

    def weight(self, name: str) -> LazyTensor:
        if self.method == "mxfp4" and f"{name}_blocks" in self.index:
            return _mxfp4(name, self._take(f"{name}_blocks"), self._take(f"{name}_scales"))
        for suffix, old in _OLD_SUFFIXES.items():
            if (
                name not in self.index
                and name.endswith(suffix)
                and name.removesuffix(suffix) + old in self.index
            ):
                name = name.removesuffix(suffix) + old
        tensor = self._take(name)
        if self.method == "fp8" and tensor.dtype in _FP8:
            names = [f"{name}_scale_inv", *(name.removesuffix(".weight") + end for end in _SCALE_SUFFIXES)]
            scales = self._take(next(filter(self.index.__contains__, names), names[0]))
            return _fp8(tensor, scales, self.block)
        if tensor.dtype not in _FLOATS:
            raise UnsupportedError(
                f"{name} is stored as {tensor.dtype.name}, and no quantization_config says how to decode that"
            )
        return tensor

    def _take(self, name: str) -> LazyTensor:
        self.used.add(name)
        tensor = self.index[name]
        if len(tensor.shape) > _MOST_AXES or 0 in tensor.shape:
            raise ShapeError(f"{name} has shape {reprlib.repr(tensor.shape)}, which no weight has")
        return tensor


def quantization(config: Config) -> tuple[str | None, BlockSize]:
    """The method, and FP8's block size if it has one. Refuses the methods that cannot be decoded exactly."""
    settings = config.get("quantization_config")
    if settings is None:
        return None, None
    method = settings.get("quant_method") if isinstance(settings, Mapping) else None
    if method not in ("fp8", "mxfp4"):
        raise UnsupportedError(
            f"quantization_config has quant_method {reprlib.repr(method)}, and ffncc decodes only fp8 and "
            "mxfp4; load the model that it was made from"
        )
    match settings.get("weight_block_size", [128, 128]):
        case None:
            return method, None
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return method, (rows, columns)
        case other:
            raise UnsupportedError(
                f"quantization_config has weight_block_size {reprlib.repr(other)}; expected two sizes"
            )


def _fp8(values: LazyTensor, scales: LazyTensor, block: BlockSize) -> LazyTensor:
    if scales.dtype not in (*_FLOATS, ml_dtypes.float8_e8m0fnu, np.uint8):
        raise InputError(f"{scales.name} holds {scales.dtype.name}; expected floating-point scales")
    if len(values.shape) == 3 and scales.shape[:1] == values.shape[:1]:  # stacked experts
        if block and "gate_up" in values.name and values.shape[1] > block[0] and values.shape[1] % block[0]:
            raise UnsupportedError(
                f"{values.name} is not a whole number of blocks, so its scales may or may not start "
                "again at the up half; save it with a tensor for each expert"
            )
        parts = [
            [each.viewed(itemgetter((e, ...))) for each in (values, scales)] for e in range(values.shape[0])
        ]
        return ExpertStack.join(values.name, [_fp8(matrix, grid, block) for matrix, grid in parts])
    grid = (1, 1) if math.prod(scales.shape) == 1 else scales.shape
    rows, columns = _block_size(values.shape, grid, block) or (0, 0)
    if not rows:
        blocks = f", or one for each {block}," if block else ""
        raise ShapeError(
            f"{scales.name} has shape {scales.shape}; expected one scale{blocks} of {values.shape}"
        )

    def decode() -> Array:
        weight, stored = values.read().astype(np.float32), scales.read().reshape(grid)
        stored = stored.view(ml_dtypes.float8_e8m0fnu) if stored.dtype == np.uint8 else stored
        with np.errstate(all="ignore"):  # A weight that is not finite is refused by name later.
            for band, factors in enumerate(stored.astype(np.float32)):
                weight[band * rows : (band + 1) * rows] *= spread(factors, columns, weight.shape[1])
        return weight

    return replace(values, dtype=np.dtype(np.float32), whole=decode)


def _block_size(shape: tuple[int, ...], grid: tuple[int, ...], block: BlockSize) -> BlockSize:
    """The part of a matrix that one scale covers, if the grid of scales fits it."""
    if len(shape) != 2 or len(grid) != 2:
        return None
    if block and grid == (-(-shape[0] // block[0]), -(-shape[1] // block[1])):
        return min(block[0], shape[0]), min(block[1], shape[1])
    # One scale for the tensor, for each of the matrices that are joined in it, or for each row.
    if grid[1] == 1 and shape[0] % grid[0] == 0 and (block is None or grid[0] <= 2):
        return shape[0] // grid[0], shape[1]
    return None


def _mxfp4(name: str, blocks: LazyTensor, scales: LazyTensor) -> LazyTensor:
    """Decodes MXFP4 into the unquantized layout, (experts, in, out). bfloat16 holds it exactly."""
    if len(scales.shape) != 3 or blocks.shape != (*scales.shape, _MXFP4_BYTES):
        raise ShapeError(
            f"{blocks.name} has shape {blocks.shape} and its scales {scales.shape}; "
            "expected (experts, out, in / 32, 16) and (experts, out, in / 32)"
        )
    if blocks.dtype != np.uint8 or scales.dtype not in (np.uint8, ml_dtypes.float8_e8m0fnu):
        raise InputError(f"{blocks.name} and its scales must hold bytes")
    experts, out, groups = scales.shape
    # The two values that each byte stands for at each scale, low nibble first.
    codes = np.arange(256, dtype=np.uint8)
    pairs = np.stack([codes & 15, codes >> 4], axis=-1).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    with np.errstate(over="ignore"):
        table = (codes.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)[:, None, None] * pairs).astype(
            BFLOAT16
        )

    def decode(expert: int) -> Array:
        exponents = scales.read()[expert].view(np.uint8)[..., None]
        return (
            np.asarray(table.view(np.uint32)[exponents, blocks.read()[expert], 0].view(BFLOAT16))
            .reshape(out, -1)
            .T
        )

    shape = (groups * 2 * _MXFP4_BYTES, out)
    return ExpertStack.join(
        name, [LazyTensor(name, shape, BFLOAT16, partial(decode, expert)) for expert in range(experts)]
    )
