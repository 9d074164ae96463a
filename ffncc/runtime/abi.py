"""The records that generated code shares with its callers, in Python and in C. Every field is 64 bits.

A build exports:

    void ffncc_run(Block *, void *const *ports, int64_t tokens, int64_t threads, void *scratch);
    void ffncc_work(void *job);  /* one thread's share of a run; any number of threads may join */
    void ffncc_serve(Pool *);    /* a pool thread's whole life */
    void ffncc_wake(Pool *);     /* rouses sleeping pool threads, to spin or to see `stop` */
    void ffncc_evict(void *, int64_t bytes);  /* drops memory from the caches, for timing */

A shipped build whose weights are stored in another target's layout also exports:

    void ffncc_repack(const Copy *, int64_t count, void *const memories[4]);

`ports` are the addresses of the inputs and then of the outputs. What a build keeps in its scratch, and what
its settings mean, is its own business: a new knob or number format changes nothing here.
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
