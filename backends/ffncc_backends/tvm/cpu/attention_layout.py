"""Attention's instructions, and where it keeps its packed keys and values, its queries and its scores.

Keys are the weights of the first product, and values those of the second, so both lie in strips as a
matrix's weights do. They are packed in pages, so that a cache grows by adding pages at its end.
"""

from dataclasses import dataclass, replace
from typing import Any

from ffncc.ir.numbers import NUMBERS
from ffncc.runtime.abi import KEY_RUN, LINE, PAGE_KEYS
from ffncc.runtime.targets import Target
from ffncc_backends.tvm.cpu import forms
from ffncc_backends.tvm.cpu.forms import MatMulForm

Size = Any  # a Python int, or an expression where a host gives the size only at run time

QUERY_BLOCK = 24  # Every tile's height divides this.
UNROLL = 4  # steps of a sum in one turn of a tile's loop

# For each precision, best first: an instruction, and how it keeps keys and values. Without VNNI, the same
# 8-bit integers go through the 16-bit instruction, whose sums cannot saturate.
_CHOICES = {
    "float32": [],
    "bfloat16": [(forms.BFLOAT16_DOT, "bfloat16"), (forms.FMA, "bfloat16")],
    "int8": [(forms.VNNI_INT8, "int8"), (forms.INT16_PAIRS, "int16")],
}


def attention_form(target: Target, precision: str) -> MatMulForm:
    """How `target` multiplies queries by keys. It is float32 where nothing narrower would be faster."""
    for instruction, stored in _CHOICES[precision]:
        if not instruction.features or any(map(target.has, instruction.features)):
            return MatMulForm(instruction, NUMBERS[instruction.operand], NUMBERS[stored])
    return MatMulForm(forms.FMA, NUMBERS["float32"], NUMBERS["float32"])


def attention_times(target: Target) -> dict[str, float]:
    """Each narrow precision's time on a long text, as a share of float32's. A third is the softmax."""
    forms = {precision: attention_form(target, precision) for precision in ("bfloat16", "int8")}
    return {precision: (1 + 2 * form.time) / 3 for precision, form in forms.items() if form.stored.bits < 32}


def padded(size: Size, multiple: int) -> Size:
    """Rounds up to a power of two. Like `_count`, it has no division, which an expression could not take."""
    return size + (multiple - 1) & -multiple


def _count(size: Size, unit: int) -> Size:
    return size + (unit - 1) >> unit.bit_length() - 1


@dataclass(frozen=True)
class AttentionLayout:
    """Sizes in bytes, for heads whose keys have `depth` channels and whose values have `width`."""

    form: MatMulForm
    lanes: int
    depth: Size
    width: Size
    query_rows: int = QUERY_BLOCK  # whose scores exist at one time: a multiple of that

    @property
    def value_form(self) -> MatMulForm:
        """The second product's. VNNI has one unsigned operand, and there it is the softmax's weights."""
        vnni = self.form.instruction == forms.VNNI_INT8
        return replace(self.form, instruction=forms.VNNI_UNSIGNED_INPUTS) if vnni else self.form

    @property
    def turn_terms(self) -> int:
        """The terms of a sum that a tile takes in one turn."""
        return UNROLL * self.form.operand.terms

    @property
    def term_bytes(self) -> int:
        """Of one term in one strip."""
        return self.lanes * self.form.stored.bits // 8

    @property
    def key_strip(self) -> Size:
        """Keys are transposed four 32-bit words at a time, which also covers whole turns."""
        return padded(self.depth, 4 * self.form.stored.terms) * self.term_bytes

    @property
    def value_strip(self) -> int:
        """A line more than it holds, which spreads a page's strips over the cache's sets."""
        return PAGE_KEYS * self.term_bytes + LINE

    @property
    def value_strips(self) -> Size:
        return _count(self.width, self.lanes)

    @property
    def values_offset(self) -> Size:
        return PAGE_KEYS // self.lanes * self.key_strip

    @property
    def steps_offset(self) -> Size:
        """Of three float32 for each key, which only integers need."""
        return self.values_offset + self.value_strips * self.value_strip

    @property
    def page(self) -> Size:
        return self.steps_offset + 3 * 4 * PAGE_KEYS * self.form.integer

    @property
    def row(self) -> Size:
        """Room for one float32 query, key, value or result."""
        return padded(self.depth + self.width, KEY_RUN) * 4 + LINE

    @property
    def fixed_scratch(self) -> Size:
        """A thread's two spare rows, a block's queries, results, factors and padding, and a last page."""
        return 2 * self.row + self.query_rows * (2 * self.row + 3 * LINE) + self.page

    @property
    def key_scratch(self) -> Size:
        """What a thread needs more for each key of the longest text: its scores, and its share of a page."""
        return padded(self.query_rows * 4 + _count(self.page, PAGE_KEYS), LINE)
