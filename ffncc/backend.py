"""What a backend is, and how one is found."""

import functools
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from ffncc.support.arrays import Array
from ffncc.support.errors import InputError
from ffncc.support.options import Options

if TYPE_CHECKING:  # A saved block is a kernel too, and runs without the IR.
    from ffncc.ir import Graph, Precision, Weight


class Kernel(Protocol):
    """A built block. It keeps no reference to the graph's matrices unless it computes from them."""

    @property
    def runs_here(self) -> bool:
        """False for code that this machine cannot run. Then only its plan is checked."""

    def __call__(self, *inputs: Array) -> Sequence[Array]:
        """Inputs are aligned, C-contiguous float32 of shape (tokens >= 1, width). The outputs are new."""

    def describe(self) -> dict[str, str]:
        """Lines for the report: the target, the arithmetic, the schedule."""


@runtime_checkable
class DeviceKernel(Kernel, Protocol):
    """A kernel that also takes tensors which live on its device."""

    def on_device(self, *inputs: Any) -> Sequence[Any]:
        """Take (..., width) PyTorch or CuPy tensors of checked shape; give some of the first one's kind."""

    def repeat(self, inputs: Sequence[Any]) -> Sequence[Any] | None:
        """The outputs, soon, if `on_device` has had tensors just like these. They may be anything."""


@runtime_checkable
class Unpackable(Kernel, Protocol):
    def unpack(self) -> "list[Weight]":
        """The built graph's `all_weights`, in order and to the bit, recovered from their packed copies."""


@runtime_checkable
class Guarded(Kernel, Protocol):
    @property
    def redone(self) -> int:
        """How many tokens its guard has had redone, in all calls so far."""


Schedule = Mapping[str, int]


@runtime_checkable
class Tunable(Kernel, Protocol):
    """A kernel whose speed, but never its accuracy, depends on one schedule per range of token counts."""

    @property
    def tuning_key(self) -> str:
        """A digest of the generated code and the device: all that affects which schedule is best."""

    @property
    def token_ranges(self) -> Sequence[int]:
        """Each range's largest count, rising, which names it. The last also serves all larger counts."""

    def choices(self, tokens: int) -> Mapping[str, Sequence[int]]:
        """The values that each knob may take in a range."""

    def schedule(self, tokens: int) -> Schedule: ...

    def set_schedule(self, tokens: int, schedule: Schedule) -> None:
        """Raises UnsupportedError, and changes nothing, if the schedule cannot run."""

    def time(self, tokens: int) -> float:
        """Seconds for one call, taken once, with weights that come from memory as in a real model."""


@dataclass(frozen=True)
class Limits:
    """A machine's best passes, of all threads together. `matrix_flops` is AMX's, in bfloat16."""

    fma_flops: float
    matrix_flops: float | None
    bytes_per_second: float


@runtime_checkable
class Searchable(Tunable, Protocol):
    """A kernel for a CPU, whose schedules also choose its code, and which knows what is worth trying."""

    @property
    def local_threads(self) -> int:
        """How many of this machine's cores it is timed on; 0 on another device."""

    @property
    def similarity(self) -> tuple[str, list[int]]:
        """A key that is the same for kernels with the same knobs on the same device, and this one's sizes."""

    def moves(self, tokens: int, schedule: Schedule) -> Sequence[Schedule]:
        """Changes to `schedule`, likeliest first."""

    def prepare(self, wanted: Sequence[Schedule]) -> None:
        """If the first needs code that is not built yet, build that of all at once."""

    def time_on(self, rows: Sequence[Array]) -> None:
        """From now on, `time` uses tokens like these."""

    def peak_flops(self, limits: Limits, tokens: int) -> float:
        """The useful FLOP/s at which the arithmetic units would be full."""


@runtime_checkable
class NarrowKernel(DeviceKernel, Protocol):
    """One that has faster programs for 16-bit tensors, which it uses only once they have been checked."""

    @property
    def narrow(self) -> Mapping[str, Tunable]:
        """By dtype. On the host, each rounds its inputs and its outputs to that."""

    @property
    def adopted(self) -> Set[str]: ...

    def adopt(self, dtype: str) -> None:
        """From now on, `on_device` gives tensors of this dtype to its program."""


@dataclass(frozen=True)
class Abilities:
    """What a backend can do on one target, and what that costs. The planner times nothing, and goes by this.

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


class Backend(Protocol):
    """A module registered under the entry point `ffncc.backends`."""

    def build(self, graph: "Graph", options: Options) -> Kernel:
        """Lower a graph that has been through the passes."""

    def abilities(self, options: Options) -> Abilities: ...


@dataclass(frozen=True)
class GpuCode:
    """Every kernel that a schedule may pick, by name: as source, and perhaps built for `arch`.

    `schedules` has each range's, by the tuning key of a program on the device that chose them.
    """

    sources: Mapping[str, str]
    arch: str | None = None
    cubins: Mapping[str, bytes] = field(default_factory=dict)
    schedules: Mapping[str, Mapping[int, Schedule]] = field(default_factory=dict)


@runtime_checkable
class Portable(Unpackable, Protocol):
    """A GPU's kernel, which can be saved."""

    @property
    def code(self) -> GpuCode: ...


@runtime_checkable
class MeteredBackend(Backend, Protocol):
    def meter(self, options: Options) -> Callable[[float], Limits]:
        """What measures this CPU's limits, in about so many seconds each. It holds much memory."""


@runtime_checkable
class SourceBackend(Backend, Protocol):
    """One whose GPU kernels can be written on one machine, and run on another."""

    def unbuilt(self, graph: "Graph", options: Options) -> Portable:
        """Like `build`, but it only writes the source."""

    def prebuilt(self, code: GpuCode) -> GpuCode:
        """With every cubin. It needs no GPU."""

    def from_code(self, graph: "Graph", code: GpuCode) -> Kernel:
        """Like `build`, for the current GPU, and with none of the compiler's packages."""


@runtime_checkable
class FileBackend(Backend, Protocol):
    """One whose blocks are files that other programs run."""

    SIGNATURE: bytes  # a regular expression that is found in every such file

    def write(self, graph: "Graph", path: Path, rank: int, options: Options) -> Kernel:
        """Write the file, whose ports have `rank` axes, and any data beside it. The kernel runs that file."""

    def data_files(self, path: Path) -> list[Path]:
        """Those that were written with the file at `path`, if there is one."""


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
