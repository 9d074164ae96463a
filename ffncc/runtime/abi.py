"""The records that generated code shares with its callers, in Python and in C. Every field is 64 bits.

A build exports:

    void ffncc_run(Block *, void *const *ports, int64_t tokens, int64_t threads, void *scratch);
    void ffncc_work(void *job);  /* one thread's share of a run; any number of threads may join */
    void ffncc_serve(Pool *);    /* a pool thread's whole life */
    void ffncc_wake(Pool *);     /* rouses sleeping pool threads, to spin or to see `stop` */
    void ffncc_evict(void *, int64_t bytes);  /* drops memory from the caches, for timing */

A shipped build whose weights are stored in another target's layout also exports:

    void ffncc_repack(const Copy *, int64_t count, void *const memories[4]);

A whole model also exports this, which gives the scratch that a call needs beyond what its build states:

    void ffncc_scratch(Block *, void *const *ports, int64_t texts, int64_t threads, int64_t *bytes);

A host's attention exports `ffncc_run`, which takes the number of queries, `ffncc_work`, and:

    void ffncc_scratch(void *const *ports, int64_t threads, int64_t *bytes);

A block's `ports` are the addresses of the inputs and then of the outputs. What a build keeps in its scratch,
and what its settings mean, is its own business: a new knob or number format changes nothing here.
"""

from enum import IntEnum

WORD = 8
LINE = 64


class BlockField(IntEnum):
    """The words of a block's record, which generated code takes as its first argument."""

    WORK = 0  # the address of ffncc_work
    WEIGHTS = 1
    POOL = 2
    # 0, or a function to use in place of the pool. It gets (work, job, 0, 0, threads wanted), which suits
    # GOMP_parallel: that then uses its whole team, and so never ends and restarts threads.
    BORROWED = 3
    COLD_WEIGHTS = 4  # those that only redone tokens read
    REDONE = 5  # a count that the code adds to
    SETTINGS = 6  # the build's own words start here


class PoolField(IntEnum):
    """The words of the thread pool's shared state."""

    BUSY = 0
    WORK = 1
    JOB = 2
    STOP = 3
    SEATS = 16  # threads that may still join the current job
    GENERATION = 17  # what sleepers wait on
    LEFT = 32
    SLEEPERS = 33


POOL_BYTES = 48 * WORD


class ModelPort(IntEnum):
    """A whole model's `ports`. Its `ffncc_run` takes the number of texts in place of that of tokens."""

    IDS = 0  # int32, every text's end to end
    TYPES = 1  # int32
    OFFSETS = 2  # int64: where each text starts, from 0, and where the last ends. No text is empty.
    ANSWERS = 3
    PROMPT_TOKENS = 4  # a count
    CACHES = 5  # 0, or the `CacheField` words of each text
    FLOW = 6
    BEST = 7  # a count, for BEST_LOGITS


class Flow(IntEnum):
    """What a whole model is asked for."""

    ANSWERS = 0
    NEXT_LOGITS = 1  # after each text's last token
    BEST_LOGITS = 2  # the same, but all but the BEST largest may be too high, yet lower than those


class ModelSetting(IntEnum):
    """The first of a whole model's settings, which its callers read."""

    SCRATCH_FUNCTION = 0  # where ffncc_scratch is, from ffncc_work
    PAGE_BYTES = 1  # of a cache, for each PAGE_KEYS tokens; 0 if the model has no cache
    ANSWERS_TEXTS = 2  # whether an answer is one row for a whole text


class CacheField(IntEnum):
    """One text's cache of keys and values. The caller adds a call's tokens to the length afterwards."""

    PAGES = 0
    LENGTH = 1


CACHE_WORDS = len(CacheField)
PAGE_KEYS = 256
KEY_RUN = 16  # Keys are packed, masked and weighed in runs of so many: whole vectors on every target.


class AttentionPort(IntEnum):
    """The `ports` of a host's attention: softmax(masked(scale * q @ k)) @ v. No size is 0.

    The words of each `AttentionOperand` follow them.
    """

    BATCH = 0
    HEADS = 1
    QUERIES = 2
    KEYS = 3
    DEPTH = 4  # of a query and a key
    WIDTH = 5  # of a value and a result
    SCALE = 6  # float64
    ZEROES_NAN = 7  # whether a row of weights that is NaN becomes 0
    MASKS = 8  # a count


class AttentionOperand(IntEnum):
    """The order of the float32 tensors of a host's attention. The masks apply in their order."""

    Q = 0
    K = 1
    V = 2
    RESULT = 3
    FIRST_MASK = 4


class OperandField(IntEnum):
    """Where one `AttentionOperand` lies. Strides count floats, and are 0 along an axis that is broadcast."""

    DATA = 0
    BATCH_STRIDE = 1
    HEAD_STRIDE = 2
    ROW_STRIDE = 3
    COLUMN_STRIDE = 4  # A mask's is 0 or 1.
    MASK_KIND = 5
    FILL = 6  # float64


OPERAND_WORDS = len(OperandField)


class MaskKind(IntEnum):
    """How a mask changes the scores. A condition holds ones and zeros."""

    ADD = 0
    FILL_WHERE_TRUE = 1
    FILL_WHERE_FALSE = 2


class Copy(IntEnum):
    """The fields of one strided copy of `ffncc_repack`. The source's `Side` follows, then the destination's.

    A piece is the outputs of one strip of the narrower layout. For each expert, piece and word, `BYTES`
    contiguous bytes of the source are converted and stored.
    """

    CONVERSION = 0
    ADDEND = 1  # added to each byte, for integers that are stored with another zero
    EXPERTS = 2
    PIECES = 3
    WORDS = 4
    BYTES = 5


class Side(IntEnum):
    """The fields that say where one side of a `Copy` lies. Offsets and strides are bytes."""

    MEMORY = 0  # which of the `memories`: the source's hot and cold weights, then the destination's
    OFFSET = 1
    EXPERT_STRIDE = 2
    STRIP_STRIDE = 3
    PIECES = 4  # in one strip
    PIECE_STRIDE = 5
    WORD_STRIDE = 6


class Conversion(IntEnum):
    """The number format that a `Copy` widens to float32."""

    NONE = 0
    BFLOAT16_PAIRS = 1  # Its word is two words of each side: two terms, in two pieces or as two float32.
    FLOAT16 = 2


COPY_WORDS = len(Copy) + 2 * len(Side)
