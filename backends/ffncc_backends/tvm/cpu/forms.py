"""Chooses each matmul's form: its instruction and number formats.

The target and the plan fix the form, and the form fixes the result's bits. The tuner picks the shape of the
register tile, which changes no bit.
"""

from dataclasses import dataclass

from ffncc.backend import Abilities
from ffncc.ir import Format, MatMul, Precision, Quantize
from ffncc.ir.numbers import NUMBERS, Bfloat16Pair, Float, Int8, Integer, NumberType, PackedInteger
from ffncc.runtime.abi import LINE
from ffncc.runtime.targets import Target
from ffncc.support.errors import UnsupportedError

_FLOAT32 = NUMBERS["float32"]

# Vector sums restart after this many terms, which keeps a long sum's rounding error near a short one's.
_FLOAT_GROUP = 256

# AMX has eight tile registers of 16 rows: 2 × 2 for sums, two for inputs and two for weights.
AMX_HALF, AMX_ROWS, AMX_VECTORS = 16, 32, 2


@dataclass(frozen=True)
class Instruction:
    """A multiply-add of two `operand` numbers. It needs any one of `features`, if there are any.

    `time` is that of a multiply-add in a whole kernel, where the same target's FMA takes 1.
    """

    name: str
    operand: str
    features: tuple[str, ...]
    time: float
    unsigned_weights: bool = False
    spare_registers: int = 0  # that it needs beside the sums, the weights and one input


_VNNI = ("avx512vnni", "avxvnni")
AMX_BFLOAT16 = Instruction("AMX", "bfloat16", ("amx-bf16",), 0.11)
AMX_INT8 = Instruction("AMX", "int8", ("amx-int8",), 0.06)
BFLOAT16_DOT = Instruction("dot products", "bfloat16", ("avx512bf16",), 0.6)
VNNI_INT8 = Instruction("VNNI", "int8", _VNNI, 0.26, unsigned_weights=True)
VNNI_INT16 = Instruction("VNNI", "int16", _VNNI, 0.52)
SHORT_SUMS = Instruction("pairs with 16-bit sums", "int8", ("avx2",), 0.38, True, spare_registers=1)
INT16_PAIRS = Instruction("pairs", "int16", ("avx2",), 0.64, spare_registers=1)
# The same instruction, with the inputs as its one unsigned operand.
VNNI_UNSIGNED_INPUTS = Instruction("VNNI", "int8", _VNNI, 0.26)
ARM_DOT = Instruction("dot products", "int8", ("dotprod",), 0.26)
FMA = Instruction("FMA", "float32", (), 1)

# Best first. Widening is slower than FMA: it is there so that any plan can be saved for any target.
INSTRUCTIONS = (
    *(AMX_BFLOAT16, AMX_INT8, BFLOAT16_DOT, VNNI_INT8, VNNI_INT16, SHORT_SUMS, INT16_PAIRS, ARM_DOT, FMA),
    *(Instruction("widened", operand, (), 2, spare_registers=3) for operand in ("int8", "int16")),
)


@dataclass(frozen=True)
class MatMulForm:
    """How a matmul is computed: its `inputs` and `stored` weights are converted for `instruction`."""

    instruction: Instruction
    inputs: NumberType
    stored: NumberType

    def __str__(self) -> str:
        if self.amx and not self.integer:
            return f"AMX, {len(self.products)} bfloat16 product{'s' * (len(self.products) > 1)}"
        return f"{self.instruction.operand} {self.instruction.name}"

    @property
    def operand(self) -> NumberType:
        return NUMBERS[self.instruction.operand]

    @property
    def amx(self) -> bool:
        return self.instruction in (AMX_BFLOAT16, AMX_INT8)

    @property
    def integer(self) -> bool:
        return isinstance(self.operand, Integer)

    @property
    def short_sums(self) -> bool:
        return self.instruction == SHORT_SUMS

    @property
    def zero(self) -> int:
        """The zero point added to each stored integer. The sum of a token's inputs corrects for it."""
        unsigned = self.instruction.unsigned_weights or self.converts_weights
        return self.stored.offset if unsigned and isinstance(self.stored, Integer) else 0

    @property
    def group(self) -> int:
        """The number of terms after which a sum in registers is added to the total in memory; 0 is never."""
        return 0 if self.amx or self.integer else _FLOAT_GROUP

    @property
    def chunk(self) -> int:
        """The number of terms whose inputs fill one cache line. Loops and layouts go by such chunks."""
        return LINE * 8 // self.operand.bits

    @property
    def line_bytes(self) -> int:
        """The bytes of one chunk of inputs: a cache line, then for 16-bit sums each span's initial value."""
        return LINE + 4 * (self.chunk // Int8.SPAN) * self.short_sums

    def chunk_bytes(self, lanes: int) -> int:
        """The bytes of one chunk of a strip, which is the weights of `lanes` output channels."""
        return self.chunk * lanes * self.stored.bits // 8

    def _pieces(self, number: NumberType) -> int:
        return number.pieces if self.operand.name == "bfloat16" and isinstance(number, Float) else 1

    @property
    def input_pieces(self) -> int:
        return self._pieces(self.inputs)

    @property
    def weight_pieces(self) -> int:
        return self._pieces(self.stored)

    @property
    def input_gain(self) -> float:
        """The factor that scales inputs up and sums down again, to centre the range of full accuracy.

        AMX flushes subnormal products, and the last pieces' are 2^-16 of the first's.
        """
        return 2.0**10 if self.input_pieces == 3 else 1.0

    @property
    def products(self) -> list[tuple[int, int]]:
        """The (input piece, weight piece) pairs to multiply: all that reach the operands' last bits.

        Neighbours share a piece, which then stays in its registers.
        """
        pieces = max(self.input_pieces, self.weight_pieces)
        order = ((2, 0), (1, 0), (0, 0), (0, 2), (0, 1), (1, 1))
        return [
            (i, j) for i, j in order if i < self.input_pieces and j < self.weight_pieces and i + j < pieces
        ]

    @property
    def time(self) -> float:
        return self.instruction.time * len(self.products) * (1.03 if self.converts_weights else 1)

    @property
    def converts_weights(self) -> bool:
        return self.stored != self.operand and not isinstance(self.stored, Bfloat16Pair)

    @property
    def can_skip_zeros(self) -> bool:
        """Whether each term's weights have cache lines to themselves, and are summed one at a time."""
        return self.instruction == FMA and self.stored.run == 1


@dataclass(frozen=True)
class TileShape:
    """A register tile of `rows` tokens by `vectors` strips of weights, and the knobs of its inner loop."""

    rows: int
    vectors: int
    unroll: int  # lanes of each row's inputs that one iteration takes
    packed: int  # whether the rows' inputs are interleaved by lines, or each lies by itself
    prefetch: int  # lines of each strip of the next panel that one iteration prefetches
    distance: int  # bytes ahead at which the present strips are prefetched, or 0
    hint: int  # for those: 0 to read once, 2 into L2, 3 into L1


def fits_registers(target: Target, form: MatMulForm, rows: int, vectors: int) -> bool:
    """Whether a tile's sums and one row of weights fit in registers."""
    available = 32 if target.lanes == 16 or target.machine == "aarch64" else 16
    spare = form.instruction.spare_registers + (not target.features)
    return rows * vectors + vectors + 1 + spare <= available


def _form(target: Target, inputs: NumberType, stored: NumberType, large: bool) -> MatMulForm | None:
    for instruction in INSTRUCTIONS:
        if instruction.features and not any(map(target.has, instruction.features)):
            continue
        form = MatMulForm(instruction, inputs, stored)
        if form.amx and not large:
            continue
        if isinstance(inputs, Integer) or isinstance(stored, Integer):
            narrower = isinstance(stored, PackedInteger | Int8) and stored.bits < inputs.bits
            if inputs == form.operand and form.integer and (stored == inputs or narrower):
                return form
        elif instruction == AMX_BFLOAT16 or inputs == stored == form.operand:
            return form
        elif instruction == FMA:
            widen = isinstance(stored, Bfloat16Pair) or (stored.name == "float16" and not target.features)
            return MatMulForm(FMA, inputs, _FLOAT32 if widen else stored)
    return None


def choose_form(target: Target, matmul: MatMul) -> MatMulForm:
    inputs = matmul.x.format if isinstance(matmul.x, Quantize) else None
    # A matrix smaller than a few of AMX's tiles would mostly multiply padding.
    large = min(matmul.w.shape[-2:]) >= 2 * AMX_ROWS
    form = _form(target, inputs.number if inputs else _FLOAT32, matmul.w.number, large)
    if not form or any(format and format.group for format in (inputs, matmul.w.format)):
        raise UnsupportedError(f"{target.name} has no kernel for {Precision(inputs, matmul.w.format)}")
    return form


# Measured on Zen 3, in multiply-adds: the time to bring a byte from memory, for each lane of the target's
# vectors; and the time to rotate and round one value.
_BYTE_TIME_FOR_A_LANE, _VALUE_TIME = 0.29, 15

_OFFERS = [
    *[(None, "bfloat16"), ("bfloat16", "bfloat16"), ("bfloat16x2", "bfloat16x2"), ("bfloat16x2", None)],
    *[("int16", "int16"), ("int16", "int12"), ("int16", "int8")],
    *[("int8", "int8"), ("int8", "int6"), ("int8", "int4")],
]


def abilities(target: Target) -> Abilities:
    exact = _form(target, _FLOAT32, _FLOAT32, large=True)
    assert exact
    precisions = {}
    for kinds in _OFFERS:
        inputs, weights = (NUMBERS[kind or "float32"] for kind in kinds)
        form = _form(target, inputs, weights, large=True)
        # Rounding the inputs is pointless unless an instruction is faster for it.
        if form and (not kinds[0] or form.time < exact.time):
            precision = Precision(*(Format(kind) if kind else None for kind in kinds))
            precisions[precision] = form.time / exact.time
    byte_time = _BYTE_TIME_FOR_A_LANE * target.lanes
    return Abilities(precisions, byte_time / exact.time, _VALUE_TIME / exact.time, guards=True)
