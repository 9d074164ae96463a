"""The data that describes how the CPU runs a whole model: a table of steps, and what each one's code is.

Every step's code has a block's `ffncc_run`, and one driver calls them in turn for a group of texts. The table
is in the build's settings, so one driver serves every model.
"""

from dataclasses import dataclass
from enum import IntEnum

from ffncc.runtime.abi import LINE, WORD, ModelSetting
from ffncc.support.integers import round_up
from ffncc_backends.tvm.cpu.attention_layout import AttentionLayout

JOB_BYTES = 4096  # at the start of a scratch
ROWS_MULTIPLE = 16  # A value has room for a multiple of so many rows, so the next starts on a cache line.
OVERREAD = 1024  # A vector may be read past the end of a table or of a value, and its extra lanes ignored.
ANSWERS = -1  # in place of a value's offset: the caller's array


class DriverSetting(IntEnum):
    """Indexes the driver's settings, which follow those that its callers read. Then each flow has a word."""

    GROUP_TOKENS = len(ModelSetting)  # about how many tokens go through all the steps together
    # Each thread takes groups, or else a block's rows, of its own if it then has this many tokens.
    SOLO_TOKENS = GROUP_TOKENS + 1
    TOKEN_BYTES = GROUP_TOKENS + 2  # of the values that have a row for each token
    TEXT_BYTES = GROUP_TOKENS + 3  # of those that have a row for each text
    HEADER_BYTES = GROUP_TOKENS + 4  # for a thread's group, ports and step record
    STEP_SCRATCH = GROUP_TOKENS + 5  # for each thread,
    KEY_SCRATCH = GROUP_TOKENS + 6  # and more for each key of the longest text
    FLOWS = GROUP_TOKENS + 7  # where each flow starts among the settings


class FlowField(IntEnum):
    """Indexes the words of a flow, which is a list of steps. Its steps follow."""

    STEPS = 0


class StepField(IntEnum):
    """Indexes the words of a step. Each port's `PortField` words follow."""

    RUN = 0  # where the step's functions are, from the driver's ffncc_work
    WORK = 1
    WEIGHTS = 2  # where its weights are, within the model's
    COLD_WEIGHTS = 3
    SETTINGS = 4  # where its settings start among the model's
    SETTING_COUNT = 5
    PER_TEXT = 6  # whether it is run on a row for each text
    ROWWISE = 7  # whether each thread may run it on rows of its own
    PORTS = 8


class PortField(IntEnum):
    """Indexes the words that say where one of a step's inputs or outputs lies."""

    OFFSET = 0  # among one token's or one text's values, or ANSWERS
    PER_TEXT = 1
    ROW_BYTES = 2


class GroupField(IntEnum):
    """Indexes the words that tell a step about its texts. They lie just before its ports."""

    IDS = 0  # of the whole batch
    TYPES = 1
    OFFSETS = 2  # from the group's first text on
    CACHES = 3  # likewise, or 0
    TEXTS = 4
    LONGEST = 5  # the most keys of any text
    PROMPT_TOKENS = 6
    BEST = 7


class AttentionSetting(IntEnum):
    """Indexes an attention step's settings. Layers that differ only in these share their code."""

    BEFORE = 0  # how many earlier keys a query sees
    AFTER = 1
    ONLY = 2  # a place in `ONLY`
    CACHE_OFFSET = 3  # of this layer within a page of a cache
    PAGE_BYTES = 4


ONLY = (None, "first", "last")
EVERY_KEY = 1 << 40


@dataclass(frozen=True)
class TableCode:
    """What code that reads a table depends on. Each row's scale, if it has one, is at `scales_offset`."""

    rows: int
    width: int
    number: str  # one of `NUMBERS`
    row_bytes: int
    scales_offset: int | None
    cold: bool

    @property
    def refine_scratch(self) -> int:
        """A thread's bytes for refining logits: for each row, a word to list it and a byte for maxima."""
        return round_up((WORD + 1) * self.rows + LINE, LINE)


@dataclass(frozen=True)
class LookupCode:
    """What a lookup's code depends on."""

    table: TableCode
    by: str
    first_row: int
    padding_id: int | None


@dataclass(frozen=True)
class PoolCode:
    """What a pool's code depends on."""

    width: int
    kind: str
    skips_prompt: bool
    padding_id: int | None


@dataclass(frozen=True)
class AttentionCode:
    """What an attention's code depends on. `vectors` are the offsets of its bias and norms, by field name."""

    layouts: tuple[AttentionLayout, ...]  # one for all texts, or those for short and for long ones
    tile_vectors: int
    heads: int
    kv_heads: int
    scale: float
    cap: float | None
    angles: int  # the number of cosines
    distances: int  # in a row of the bias
    norm_eps: float
    centres: bool  # whether integer keys lose their mean, which makes them depend on later tokens
    vectors: tuple[tuple[str, int], ...]

    @property
    def fixed_scratch(self) -> int:
        return int(max(layout.fixed_scratch for layout in self.layouts))

    @property
    def key_scratch(self) -> int:
        return int(max(layout.key_scratch for layout in self.layouts))
