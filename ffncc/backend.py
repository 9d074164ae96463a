"""The protocols that backends and their kernels follow, and the lookup of a backend by name."""

import functools
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from ffncc.support.arrays import Array
from ffncc.support.batch import Batch
from ffncc.support.errors import InputError
from ffncc.support.options import Options

if TYPE_CHECKING:  # A saved block is a kernel too, and runs without the IR.
    from ffncc.ir import Graph, Precision, Weight
    from ffncc.ir.model import Model


class Kernel(Protocol):
    """A built block. It keeps no reference to the graph's matrices unless it computes from them."""

    @property
    def runs_here(self) -> bool:
        """Whether this machine can run the code. If not, only the kernel's plan is checked."""

    def __call__(self, *inputs: Array) -> Sequence[Array]:
        """Computes new outputs from aligned, C-contiguous float32 inputs of shape (tokens >= 1, width)."""

    def describe(self) -> dict[str, str]:
        """Lines for the report: the target, the arithmetic, the schedule."""


@runtime_checkable
class DeviceKernel(Kernel, Protocol):
    """A kernel that also takes tensors which live on its device."""

    def on_device(self, *inputs: Any) -> Sequence[Any]:
        """Takes (..., width) PyTorch or CuPy tensors of checked shape; returns tensors like the first."""

    def repeat(self, inputs: Sequence[Any]) -> Sequence[Any] | None:
        """Runs unchecked inputs by a fast path if `on_device` has seen tensors like them; else gives None."""


@runtime_checkable
class Unpackable(Kernel, Protocol):
    """A kernel that can give its weights back."""

    def unpack(self) -> "list[Weight]":
        """The built graph's `all_weights`, in order and to the bit, recovered from their packed copies."""


@runtime_checkable
class Guarded(Kernel, Protocol):
    """A kernel that counts the tokens that its guard has redone."""

    @property
    def redone(self) -> int: ...


class ModelKernel(Protocol):
    """A built whole model."""

    @property
    def runs_here(self) -> bool: ...

    def __call__(self, batch: Batch) -> Array:
        """Computes float32 answers as packed rows, for one or more texts of checked, non-empty ids."""

    def describe(self) -> dict[str, str]:
        """Lines for the report: the target, the arithmetic, the schedule."""


class KeyValueCache(Protocol):
    """What a language model has computed for the first `length` tokens of one text. It grows as needed."""

    @property
    def length(self) -> int: ...

    def truncate(self, length: int) -> None:
        """Forgets the tokens from `length` on, and perhaps a few more."""


@runtime_checkable
class DecodingKernel(ModelKernel, Protocol):
    """A language model's kernel that can go on with texts which it has begun."""

    def new_cache(self) -> KeyValueCache: ...

    def next_logits(self, batch: Batch, caches: Sequence[KeyValueCache], best: int = 0) -> Array:
        """Appends each text's tokens to its cache, and gives the logits after its last, as a row.

        With `best`, only so many of the largest need be right. The others are then lower than those.
        """


Schedule = Mapping[str, int]


@runtime_checkable
class Schedulable(Protocol):
    """Code whose speed, but never its accuracy, depends on one schedule per range of token counts."""

    @property
    def tuning_key(self) -> str:
        """A digest of the generated code and the device: all that affects which schedule is best."""

    @property
    def token_ranges(self) -> Sequence[int]:
        """The largest token count of each range, rising. The last range also serves all larger counts."""

    def choices(self, tokens: int) -> Mapping[str, Sequence[int]]:
        """The values that each knob may take in a range."""

    def schedule(self, tokens: int) -> Schedule: ...

    def set_schedule(self, tokens: int, schedule: Schedule) -> None:
        """Switches to a schedule. If it cannot run, raises UnsupportedError and changes nothing."""

    def time(self, tokens: int) -> float:
        """Times one call in seconds, with weights that come from memory as in a real model."""


@runtime_checkable
class Tunable(Kernel, Schedulable, Protocol):
    """A block's kernel that has schedules."""


@runtime_checkable
class TunableModel(ModelKernel, Schedulable, Protocol):
    """A model's kernel with a schedule of its own. Setting that also takes up those of its `blocks`."""

    @property
    def blocks(self) -> Sequence[Tunable]:
        """The kernels that equal layers share, the busiest first."""


@dataclass(frozen=True)
class Limits:
    """A machine's measured peak rates, on all threads together. `matrix_flops` is AMX's, in bfloat16."""

    fma_flops: float
    matrix_flops: float | None
    bytes_per_second: float


@runtime_checkable
class Searchable(Tunable, Protocol):
    """A tunable CPU kernel, whose schedules also choose its code, and which proposes schedules to try."""

    @property
    def local_threads(self) -> int:
        """How many of this machine's cores it is timed on; 0 on another device."""

    @property
    def similarity(self) -> tuple[str, list[int]]:
        """A key shared by kernels with the same knobs and device, and the sizes that tell them apart."""

    def moves(self, tokens: int, schedule: Schedule) -> Sequence[Schedule]:
        """Returns changes to `schedule`, likeliest to help first."""

    def prepare(self, wanted: Sequence[Schedule]) -> None:
        """Builds the code of all `wanted` in parallel, if the first needs code that is not built yet."""

    def time_on(self, rows: Sequence[Array]) -> None:
        """Makes `time` use tokens like `rows`."""

    def peak_flops(self, limits: Limits, tokens: int) -> float:
        """The most FLOP/s that the kernel's instructions allow, padding not counted."""


@runtime_checkable
class NarrowKernel(DeviceKernel, Protocol):
    """A GPU kernel with faster programs for 16-bit tensors, each used only after it has been checked."""

    @property
    def narrow(self) -> Mapping[str, Tunable]:
        """The 16-bit programs by dtype. Called on the host, each rounds its inputs and outputs to it."""

    @property
    def adopted(self) -> Set[str]: ...

    def adopt(self, dtype: str) -> None:
        """Makes `on_device` send tensors of this dtype to its 16-bit program."""


@dataclass(frozen=True)
class Abilities:
    """What a backend can do on one target, and at what cost. The planner uses this in place of timing.

    Time is counted in float32 multiply-adds at the target's peak.
    """

    # Each lossy way to do a matmul that has a kernel, with the time of one of its multiply-adds.
    precisions: "Mapping[Precision, float]" = field(default_factory=dict)
    byte_time: float = 4  # to bring one byte of weights from memory
    value_time: float = 20  # to round one of a matmul's inputs to an integer
    product_time: float = 0  # to make a float of one of its integer sums
    fixed_time: float = 0  # that rounding one input to integers adds to each call
    widens: bool = False  # whether it keeps 16-bit weights as float32
    must_always_win: bool = False  # whether a format that is slower for few tokens, or for many, is barred
    guards: bool = False  # whether `build` takes a graph with a guard
    own_gelu: bool = False  # whether its exact GELU is faster than the cheaper forms
    # Each narrow `Attend.precision` that has a kernel, with its time as a share of float32 attention's.
    attention: Mapping[str, float] = field(default_factory=dict)


class Backend(Protocol):
    """A module registered under the entry point `ffncc.backends`."""

    def build(self, graph: "Graph", options: Options) -> Kernel:
        """Lower a graph that has been through the passes."""

    def build_model(self, model: "Model", options: Options) -> ModelKernel:
        """Lower a model whose graphs have been through the passes."""

    def abilities(self, options: Options) -> Abilities: ...


@dataclass(frozen=True)
class GpuCode:
    """Every GPU kernel that a schedule may pick, by name: as source, and perhaps built for `arch`.

    `schedules` has each range's, by the tuning key of a program on the device that chose them.
    """

    sources: Mapping[str, str]
    arch: str | None = None
    cubins: Mapping[str, bytes] = field(default_factory=dict)
    schedules: Mapping[str, Mapping[int, Schedule]] = field(default_factory=dict)


@runtime_checkable
class Portable(Unpackable, Protocol):
    """A GPU kernel that can be saved."""

    @property
    def code(self) -> GpuCode: ...


@runtime_checkable
class MeteredBackend(Backend, Protocol):
    """A backend that can measure this CPU's limits."""

    def meter(self, options: Options) -> Callable[[float], Limits]:
        """Returns a function that measures each limit for about so many seconds. It holds much memory."""


@runtime_checkable
class SourceBackend(Backend, Protocol):
    """A backend whose GPU kernels can be generated on one machine, and run on another."""

    def unbuilt(self, graph: "Graph", options: Options) -> Portable:
        """Generates a kernel's source without compiling it."""

    def prebuilt(self, code: GpuCode) -> GpuCode:
        """Returns `code` with every cubin compiled. It needs no GPU."""

    def from_code(self, graph: "Graph", code: GpuCode) -> Kernel:
        """Makes a kernel for the current GPU from saved code, with none of the compiler's packages."""


@runtime_checkable
class FileBackend(Backend, Protocol):
    """A backend whose blocks are files that other programs run."""

    SIGNATURE: bytes  # a regular expression that is found in every such file

    def write(self, graph: "Graph", path: Path, rank: int, options: Options) -> Kernel:
        """Write the file, whose ports have `rank` axes, and any data beside it. The kernel runs that file."""

    def write_model(self, model: "Model", path: Path, options: Options) -> ModelKernel:
        """Write a whole model's file, and any data beside it. The kernel runs that file."""

    def data_files(self, path: Path) -> list[Path]:
        """Returns the data files that were written with the file at `path`, if there is one."""


def backend_names() -> list[str]:
    return sorted(entry_points(group="ffncc.backends").names)


@functools.cache
def find_backend(name: str) -> Backend:
    for entry in entry_points(group="ffncc.backends", name=name):
        backend: Backend = entry.load()
        return backend
    raise InputError(f"backend is {name!r}; set it to one of: {', '.join(backend_names())}")


def source_backend() -> SourceBackend:
    backend = find_backend("tvm")
    assert isinstance(backend, SourceBackend)
    return backend
