"""Saves and loads a `ModelPlan`: a whole model's kernels, from which another process can start.

A host keeps its plan in the attribute `ffncc_plan` of the model or session that it returns.
"""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from ffncc.cache import digest
from ffncc.compiler.budget.quality import Quality
from ffncc.compiler.built import Built
from ffncc.hosts.attention import AttentionKernel, add_attention, read_attention
from ffncc.hosts.budget import Outcome
from ffncc.hosts.report import HostReport, Replaced, form_of, why_float32
from ffncc.hosts.subgraph import Subgraph
from ffncc.ir import Array, Graph, Weight
from ffncc.ir.packing import places_from, unpack_weights
from ffncc.ir.record import from_record, placeholder_weights, to_record
from ffncc.runtime.block import NativeBlock
from ffncc.runtime.container import Header, Reader, Writer, reading
from ffncc.runtime.load import open_saved
from ffncc.runtime.migrations import migrated
from ffncc.support.errors import InputError, needing_memory
from ffncc.support.limits import Promise
from ffncc.support.options import Options
from ffncc.support.version import __version__

Fingerprints = dict[str, str]  # of each of a model's weights, by its name

_BYTES_AT_ONCE = 1 << 24  # bounds the copy of an array that is not contiguous


@dataclass(frozen=True)
class Entry:
    """The kernel of one subgraph in a plan. `graph` is a digest of what it computes, weights included."""

    block: Built
    graph: str
    why_float32: str | None


@dataclass(frozen=True, repr=False)
class ModelPlan:
    """The kernels of an accelerated model, and the quality that was measured with them."""

    entries: dict[str, Entry]  # by the names of the parts' graphs, which must all differ
    weights: Fingerprints
    tolerance: float
    quality: Quality
    promise: Promise | None
    attention: dict[str, AttentionKernel] = field(default_factory=dict, kw_only=True)  # by nodes' names

    @classmethod
    def of(cls, outcome: Outcome, weights: Fingerprints, options: Options) -> "ModelPlan":
        entries = {
            part.graph.name: Entry(
                block,
                _graph_digest(part.graph),
                why_float32(block.report, options, outcome.reasons.get(part)),
            )
            for part, block in outcome.blocks.items()
        }
        assert len(entries) == len(outcome.blocks)
        return cls(entries, weights, options.tolerance, outcome.quality, outcome.promise)

    def replaced(self, name: str, kind: str, graph: Graph, narrow: str | None = None) -> Replaced:
        """The report's line for `graph`, which is the subgraph of that name or a piece of it."""
        entry = self.entries[name]
        return Replaced(
            kind, form_of(graph), entry.block.report, None if narrow else entry.why_float32, narrow
        )

    def report(self, replaced: dict[str, Replaced], left: dict[str, str]) -> HostReport:
        return HostReport(
            **vars(self.quality), replaced=replaced, left=left, tolerance=self.tolerance, promise=self.promise
        )

    def __deepcopy__(self, memo: object) -> "ModelPlan":
        return self  # Kernels never change.


def fingerprints(weights: Iterable[tuple[str, Array]]) -> Fingerprints:
    """Hashes each weight. It takes all of a model's: those outside the kernels decide the kernels' inputs."""
    return {name: _fingerprint(values) for name, values in weights}


def _fingerprint(values: Array) -> str:
    hashed = xxhash.xxh3_128(f"{values.dtype} {values.shape}".encode())
    rows = np.atleast_1d(values)
    step = max(1, _BYTES_AT_ONCE * len(rows) // max(1, rows.nbytes))
    for start in range(0, len(rows), step):
        hashed.update(np.ascontiguousarray(rows[start : start + step]).reshape(-1).view(np.uint8).data)
    return hashed.hexdigest()


def _graph_digest(graph: Graph) -> str:
    return digest(to_record(graph), [(each.name, _fingerprint(each.values)) for each in graph.weights])


@needing_memory("saving the plan")
def save_plan(model: object, path: str | os.PathLike[str], also: Sequence[str] = ()) -> None:
    """Writes the plans, code and packed weights of what `accelerate` returned. `also` adds CPU targets."""
    if not isinstance(plan := getattr(model, "ffncc_plan", None), ModelPlan):
        raise InputError(f"save_plan: this {type(model).__name__} is not one that ffncc.accelerate returned")
    writer, parts, added = Writer(), {}, [also] if isinstance(also, str) else also
    for name, entry in plan.entries.items():
        kernel = entry.block.kernel  # A plan that was loaded keeps the targets of its file.
        kept = kernel.targets if isinstance(kernel, _SavedKernel) else []
        parts[name] = vars(entry) | {"block": entry.block.add_to(writer, [*kept, *added])}
    facts = {"weights": plan.weights, "tolerance": plan.tolerance, "quality": vars(plan.quality)}
    facts["promise"] = plan.promise and dataclasses.asdict(plan.promise)
    targets = (build["target"] for part in parts.values() for build in part["block"]["builds"])
    attention = add_attention(writer, plan.attention, targets) if plan.attention else []
    writer.write(path, {"written_by": __version__, "parts": parts, "attention": attention, **facts})


@needing_memory("loading the plan")
def read_plan(
    path: str | os.PathLike[str],
    parts: Sequence[Subgraph],
    weights: Fingerprints,
    settings: Mapping[str, Any],
) -> ModelPlan:
    """Loads a saved plan, which has entries for some or all of `parts`.

    The file holds native code. Trust it as you would a library.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"plan is {path!r}; set it to the path of a file that ffncc.save_plan wrote")
    if fixed := sorted(settings.keys() - {"threads"}):
        raise InputError(f"{fixed[0]}: the plan has settled that; beside plan, give only threads")
    by_name = {part.graph.name: part for part in parts}
    with reading(path) as file:
        header = file.header
        if "parts" not in header:
            held = "a whole model" if "interface" in header else "a single block"
            raise InputError(f"{path}: holds {held}, and no model's plan; ffncc.load_compiled runs it")
        if difference := _difference(header["weights"], weights):
            raise InputError(f"{path}: is a plan for other weights ({difference}); plan this model anew")
        entries = {}
        for name, saved in header["parts"].items():
            if name not in by_name or saved["graph"] != _graph_digest(by_name[name].graph):
                raise InputError(
                    f"{path}: its kernel for {name} computes something that this model does not, as "
                    "ffncc reads it now; plan this model anew"
                )
            with (part := by_name[name]).scope():
                block = _opened(file, migrated(saved["block"], file.version), part.options.threads)
            if (block.options.target == "cuda") != (part.options.target == "cuda"):
                raise InputError(f"{path}: its kernel for {name} is for another device; plan this model anew")
            entries[name] = Entry(**saved | {"block": block})
        promise = Promise.from_dict(header["promise"]) if header.get("promise") else None
        plan = ModelPlan(entries, weights, float(header["tolerance"]), Quality(**header["quality"]), promise)
        plan.attention.update(read_attention(file, header.get("attention", [])))
        return plan


def _opened(file: Reader, header: Header, threads: int | None) -> Built:
    block, record = open_saved(file, header, Options(threads=threads)), header["graph"]
    if isinstance(kernel := block.kernel, NativeBlock):
        kernel = _SavedKernel(kernel, header)
    return Built(kernel, from_record(record, placeholder_weights(record)), block.report, block.options)


class _SavedKernel(NativeBlock):
    """A loaded kernel that can give its weights back, as one that was just built does."""

    def __init__(self, kernel: NativeBlock, header: Header) -> None:
        super().__init__(kernel.build, kernel.threads)
        entry = next(each for each in header["builds"] if each["target"] == kernel.build.target.name)
        self.places = places_from(entry["places"])
        self.targets = [each["target"] for each in header["builds"]]
        self.record, self.names = header["graph"], header["weight_names"]

    def unpack(self) -> list[Weight]:
        build = self.build
        return unpack_weights(self.record, self.names, self.places, build.weights, build.cold_weights)


def _difference(saved: Fingerprints, own: Fingerprints) -> str | None:
    for name in (*own, *saved):
        if saved.get(name) != own.get(name):
            both = name in saved and name in own
            return f"{name} has other values, or another dtype" if both else f"only one of them has {name}"
    return None
