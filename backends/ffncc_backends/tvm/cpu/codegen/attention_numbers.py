"""How attention rounds and packs its operands, in float32, bfloat16 or 8-bit integers.

With integers, each query, key and value has a step of its own. A value's step is folded into its weight, as
a term of the exponent, so that the weights' 255 levels go to the keys that matter most to the result.
"""

from collections.abc import Callable

from ffncc.ir.activations import EXP2_TERMS
from ffncc.runtime.abi import KEY_RUN, PAGE_KEYS
from ffncc_backends.tvm.cpu.attention_layout import AttentionLayout, padded
from ffncc_backends.tvm.cpu.codegen.tir import Expr, T, Variable, div, let, loop, mod, steps
from ffncc_backends.tvm.cpu.codegen.vectors import ROUNDER, Vectors

Column = Callable[[Expr], Expr]  # gives a row's vector of float32 at a column

_LEVELS, _WEIGHT_LEVELS, _KEY_OFFSET = 127, 255, 128
_LEAST_STEP = 2.0**-30  # A finer one would put a value's weight out of float32's range.
# Cheaper fits of 2^r on [-1/2, 1/2] for narrow keys, minimax in relative error: 1e-4 and 2e-3. They are
# exactly 1 at 0, so that no weight passes 1.
_QUADRATIC = (0.23986, 0.70294, 1.0)
_EXP2_FITS = {"bfloat16": (0.055009, 0.242211, 0.693283, 1.0), "int16": _QUADRATIC, "int8": _QUADRATIC}
_KEY_STEP, _VALUE_POWER, _VALUE_INVERSE = range(3)  # a page's arrays
_QUERY_STEP, _CORRECTION, _INVERSE = 0, 4, 8  # bytes within a row's factors


class AttentionNumbers:
    """Emits the conversions for one `AttentionLayout`. A `place` is a key's number within its page."""

    def __init__(self, v: Vectors, layout: AttentionLayout) -> None:
        self.v, self.module, self.layout, self.form = v, v.module, layout, layout.form
        self.key_offset = _KEY_OFFSET * self.form.instruction.unsigned_weights
        self.exp2_terms = _EXP2_FITS.get(self.form.stored.name, EXP2_TERMS)
        self.key_words = let(div(layout.key_strip, v.bytes))

    def _steps(self, page: Expr, array: int, place: Expr) -> Expr:
        return page + self.layout.steps_offset + (array * PAGE_KEYS + place) * 4

    def _step(self, row: Column, width: Expr) -> Expr:
        """The float32 that a row's integers count."""
        v, largest = self.v, Variable(self.v.bits(self.v.constant(_LEAST_STEP * _LEVELS)))
        with steps(0, width, v.lanes) as column:  # Sizes rise with their bits, and a NaN's are the highest.
            largest.set(T.Max(largest.get(), v.bits(v.abs(row(column)))))
        return let(T.reinterpret("float32", v.across(largest.get(), T.Max)) * T.float32(1 / _LEVELS))

    def _rounded(self, x: Expr, factor: Expr, offset: int = 0) -> Expr:
        """The integers nearest to x × factor + offset, in the low bits of each lane."""
        return let(self.v.bits(self.v.fma(x, factor, self.v.constant(ROUNDER + offset))))

    def _store(self, x: Expr, bits: int, row: Expr, column: Expr) -> None:
        """Writes floats as float32 or bfloat16, or `_rounded` integers, as `bits` each."""
        v = self.v
        if self.form.integer:
            x = T.Cast(f"int{bits}x{v.lanes}", x)
        elif bits == 16:
            x = v.as_bfloat16(x)
        self.module.store(x, row, column * (bits // 8))

    def pack_query(self, row: Column, scale: Expr, packed: Expr, factors: Expr) -> None:
        v, depth, bits = self.v, self.layout.depth, self.form.operand.bits
        if not self.form.integer:
            with steps(0, padded(depth, KEY_RUN), v.lanes) as column:
                self._store(let(row(column) * v.splat(scale)), bits, packed, column)
            return
        step, total = self._step(row, depth), Variable(v.integer(0))
        inverse = v.splat(let(T.float32(1) / step))
        with steps(0, padded(depth, KEY_RUN), v.lanes) as column:
            self._store(integers := self._rounded(row(column), inverse), bits, packed, column)
            total.add(integers - v.bits(v.constant(ROUNDER)))
        self.module.store(step * scale, factors, _QUERY_STEP)
        if self.key_offset:
            self.module.store(v.across(total.get(), T.Add) * T.int32(-self.key_offset), factors, _CORRECTION)

    def stage_key(self, row: Column, staged: Expr, page: Expr, place: Expr) -> None:
        """Writes a key as a row of words, which `transpose_keys` or `insert_key` then puts in its strip."""
        v, depth = self.v, self.layout.depth
        if self.form.integer:
            self.module.store(step := self._step(row, depth), self._steps(page, _KEY_STEP, place))
            inverse = v.splat(let(T.float32(1) / step))
        with steps(0, padded(depth, KEY_RUN), v.lanes) as column:
            x = (
                self._rounded(row(column), inverse, self.key_offset)
                if self.form.integer
                else let(row(column))
            )
            self._store(x, self.form.stored.bits, staged, column)

    def insert_key(self, staged: Expr, page: Expr, place: Expr) -> None:
        v = self.v
        lane = let(page + div(place, v.lanes) * self.layout.key_strip + mod(place, v.lanes) * 4)
        with loop(self.key_words) as word:
            self.module.store(self.module.load("int32", staged, word * 4), lane, word * v.bytes)

    def transpose_keys(self, staged: Expr, row_bytes: Expr, page: Expr, place: Expr) -> None:
        """Puts a whole run of staged keys in their strips, four words of each at a time."""
        v, module, lanes = self.v, self.module, self.v.lanes
        with steps(0, KEY_RUN, lanes) as first, steps(0, self.key_words, 4) as word:
            rows = let(staged + first * row_bytes + word * 4)
            strip = let(page + div(place + first, lanes) * self.layout.key_strip + word * v.bytes)
            # Vector j has the words of keys j, j + 4, ..., so each group of four lanes is a 4 × 4 transpose.
            parts = [
                let(
                    T.Shuffle(
                        [module.load("float32x4", rows, row_bytes * key) for key in range(j, lanes, 4)],
                        list(range(lanes)),
                    )
                )
                for j in range(4)
            ]
            for _ in range(2):
                parts = [v.interleaved(parts[j // 2], parts[j // 2 + 2], half=j % 2) for j in range(4)]
            for j, part in enumerate(parts):
                module.store(part, strip, j * v.bytes)

    def pack_value(self, row: Column, page: Expr, place: Expr) -> None:
        """Neighbouring keys' values share a lane, as many as fit in its 32 bits."""
        v, module, layout, bits = self.v, self.module, self.layout, self.form.stored.bits
        terms = 32 // bits
        words = let(page + layout.values_offset + div(place, terms) * v.bytes)
        shift = v.splat(let(T.Cast("int32", mod(place, terms) * bits)))
        if self.form.integer:
            power, step = _with_logarithm(v, self._step(row, layout.width))
            inverse = let(T.float32(1) / step)
            module.store(power, self._steps(page, _VALUE_POWER, place))
            module.store(inverse, self._steps(page, _VALUE_INVERSE, place))
        with loop(layout.value_strips) as strip:
            x, at = let(row(strip * v.lanes)), let(words + strip * layout.value_strip)
            if terms > 1:
                x = (
                    self._rounded(x, v.splat(inverse))
                    if self.form.integer
                    else v.shift_right(v.bits(v.nearest_bfloat16(x)), 16)
                )
                mask = let(v.integer((1 << bits) - 1) << shift)
                x = module.load(v.ints, at) & ~mask | x << shift & mask
            module.store(x, at)

    def clear_run(self, page: Expr, place: Expr) -> None:
        """Zeroes a run that a text does not fill. Its weights are 0, but 0 times a stale NaN is not."""
        v, layout = self.v, self.layout
        values = let(page + layout.values_offset + place * layout.term_bytes)
        with loop(layout.value_strips) as strip:
            for at in range(0, KEY_RUN * layout.term_bytes, v.bytes):
                self.module.store(v.constant(0), values, strip * layout.value_strip + at)
        for array in range(3 * self.form.integer):
            for lane in range(0, KEY_RUN, v.lanes):
                self.module.store(v.constant(0), self._steps(page, array, place + lane))

    def scores(self, products: Expr, factors: Expr) -> Callable[[Expr, Expr], Expr]:
        """A function from a page and a key to the scaled scores of the vector of keys that starts there."""
        v, load = self.v, self.module.load
        if not self.form.integer:
            return lambda _, key: load(v.floats, products, key * 4)
        step = v.splat(load("float32", factors, _QUERY_STEP))
        correction = v.splat(load("int32", factors, _CORRECTION)) if self.key_offset else v.integer(0)

        def score(page: Expr, key: Expr) -> Expr:
            key_steps = load(v.floats, self._steps(page, _KEY_STEP, key))
            return let(T.Cast(v.floats, load(v.ints, products, key * 4) + correction) * key_steps * step)

        return score

    def with_value_steps(self, score: Expr, page: Expr, key: Expr, unit: float) -> Expr:
        """`unit` times a score is its power of two."""
        if not self.form.integer:
            return score
        powers = self.module.load(self.v.floats, self._steps(page, _VALUE_POWER, key))
        return self.v.fma(powers, self.v.constant(1 / unit), score)

    def add_weight(self, total: Expr, weight: Expr, page: Expr, key: Expr) -> Expr:
        """The softmax's denominator so far."""
        if not self.form.integer:
            return total + weight
        inverses = self.module.load(self.v.floats, self._steps(page, _VALUE_INVERSE, key))
        return self.v.fma(weight, inverses, total)

    def store_weights(self, weights: list[Expr], row: Expr, key: Expr) -> None:
        v = self.v
        if self.form.integer:
            integers = [self._rounded(weight, v.constant(_WEIGHT_LEVELS)) for weight in weights]
            bits = self.form.operand.bits
            run = T.Cast(f"int{bits}x{KEY_RUN}", T.Shuffle(integers, list(range(KEY_RUN))))
            return self.module.store(run, row, key * (bits // 8))
        for place, weight in enumerate(weights):
            self._store(weight, self.form.operand.bits, row, key + place * v.lanes)
        return None

    def set_denominator(self, factors: Expr, total: Expr) -> None:
        self.module.store(
            T.float32(1 / _WEIGHT_LEVELS if self.form.integer else 1) / total, factors, _INVERSE
        )

    def result(self, sums: Expr, factors: Expr) -> Column:
        v, load, sums = self.v, self.module.load, let(sums)
        inverse = v.splat(load("float32", factors, _INVERSE))
        kind = v.ints if self.form.integer else v.floats
        return lambda column: T.Cast(v.floats, load(kind, sums, column * 4)) * inverse


def _with_logarithm(v: Vectors, step: Expr) -> tuple[Expr, Expr]:
    """A power p, and the step 2^p, which is at most 6% coarser than `step` and never finer."""
    # Read as an integer, a float32 is a piecewise linear logarithm that is up to 0.0861 too low.
    power = let(
        T.Cast("float32", T.reinterpret("int32", step)) * T.float32(2.0**-23) + T.float32(0.0862 - 127)
    )
    power = let(power + T.Mul(step, T.float32(0)))  # which keeps a NaN
    return power, let(T.Shuffle([v.exp2(v.splat(power))], [0]))
