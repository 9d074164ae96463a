"""The CPU kernel of a whole model: every step's code and weights, joined into one build."""

import dataclasses
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from ffncc.backend import Schedule
from ffncc.cache import digest
from ffncc.ir import Graph, Weight
from ffncc.ir.dead_tokens import next_token_models
from ffncc.ir.model import Attend, Call, Model, Step
from ffncc.ir.packing import MatrixPlace, Place, pack_weights
from ffncc.ir.record import to_record
from ffncc.runtime.abi import LINE, Flow, ModelSetting
from ffncc.runtime.block import Build
from ffncc.runtime.image import Image
from ffncc.runtime.memory import Bytes, allocate, spilled
from ffncc.runtime.native_model import NativeModel, model_ports
from ffncc.runtime.targets import Target
from ffncc.support import machine
from ffncc.support.errors import UnsupportedError
from ffncc.support.integers import round_up
from ffncc_backends.tvm.cpu import model_program as p
from ffncc_backends.tvm.cpu import model_schedule
from ffncc_backends.tvm.cpu.builder import build_together, code_record, step_image
from ffncc_backends.tvm.cpu.kernel import CpuKernel
from ffncc_backends.tvm.cpu.model_link import StepCall, link_model
from ffncc_backends.tvm.cpu.model_program import DriverSetting, FlowField
from ffncc_backends.tvm.cpu.model_steps import LoweredStep, attention_settings, lower_step
from ffncc_backends.tvm.cpu.schedule import wants_many_rows
from ffncc_backends.tvm.cpu.worker import Request

_DRIVER: Request = ("driver", "emit_driver", ())


class CpuModel(NativeModel):
    """A model as native code with packed weights. It can be called, tuned, and asked for its weights.

    `outline` is the model with placeholders for its weights. Equal layers share one of `blocks`.
    """

    token_ranges: Sequence[int] = (model_schedule.TIMED_TOKENS,)

    def __init__(self, model: Model, target: Target, threads: int, l2_bytes: int, packs: bool = True) -> None:
        """Without `packs`, the memory for the weights is left empty."""
        self.outline = outline = model.without_weights()
        self._target, self._names = target, [weight.name for weight in model.all_weights]
        self._flows = [outline, *next_token_models(outline)] if outline.decodes else [outline]
        self._schedule = model_schedule.default_schedule(target)
        self._images: dict[Request, Image] = {}
        self._build_blocks(threads, l2_bytes)
        hot, cold = map(allocate, self._place_weights())
        if packs:
            pack_weights(model.all_weights, self.places, hot, cold)
            cold = spilled(cold)
        self._lend_weights(hot, cold)
        bare = Build(
            target, self._images[_DRIVER], model_ports(model.interface), hot, cold, p.JOB_BYTES, 0, (), {}
        )
        super().__init__(self._linked(bare), threads)
        self.tuning_key = digest(self.build.image.code.hex(), str(outline), threads, machine.identity())

    def _lowered(self, step: Step, flow: Model) -> LoweredStep:
        return lower_step(step, flow, self._target, self._schedule, self.outline.decodes)

    def _missing_images(self) -> dict[Request, partial[Image]]:
        steps = (
            self._lowered(s, flow) for flow in self._flows for s in flow.steps if not isinstance(s, Call)
        )
        labels = {each.request: each.label for each in steps} | {_DRIVER: "model driver"}
        missing = (request for request in labels if request not in self._images)
        return {request: partial(step_image, request, labels[request], self._target) for request in missing}

    def _build_blocks(self, threads: int, l2_bytes: int) -> None:
        """Builds one block for each kind of graph, in parallel with the other steps' code."""
        kinds: dict[str, list[Graph]] = {}
        for graph in dict.fromkeys(graph for flow in self._flows for graph in flow.graphs):
            kinds.setdefault(digest(code_record(to_record(graph))), []).append(graph)
        groups = sorted(kinds.values(), key=lambda graphs: -len(graphs) * graphs[0].flops_per_token)
        blocks = [
            partial(CpuKernel, graphs[0], self._target, threads, l2_bytes, packs=False) for graphs in groups
        ]
        others = self._missing_images()
        built = build_together([*blocks, *others.values()])
        self.blocks: list[CpuKernel] = built[: len(blocks)]
        self._block_of = {
            graph: block for graphs, block in zip(groups, self.blocks, strict=True) for graph in graphs
        }
        self._images.update(zip(others, built[len(blocks) :], strict=True))

    def _place_weights(self) -> tuple[int, int]:
        """Puts the steps' weights end to end, in the order in which they are read. Gives the two sizes."""
        numbers = {weight: number for number, weight in enumerate(self.outline.all_weights)}
        self.places: list[tuple[int, Place]] = []
        self._starts: dict[object, tuple[int, int]] = {}
        sizes = (0, 0)
        for step in (*self.outline.steps, *self.outline.shortlist):
            if _weights_key(step) in self._starts:
                continue
            self._starts[_weights_key(step)] = sizes
            if isinstance(step, Call):
                block = self._block_of[step.graph]
                own = [(step.graph.all_weights[number], place) for number, place in block.places]
                more = len(block.build.weights), len(block.build.cold_weights)
            else:
                lowered = self._lowered(step, self.outline)
                own, more = list(lowered.places), lowered.sizes
            self.places += [(numbers[weight], _moved(place, sizes[place.cold])) for weight, place in own]
            sizes = round_up(sizes[0] + more[0], LINE), round_up(sizes[1] + more[1], LINE)
        return sizes[0] + p.OVERREAD, sizes[1]

    def _lend_weights(self, hot: Bytes, cold: Bytes) -> None:
        """Gives each block one layer's weights, so that it can be timed and tuned by itself."""
        for block, graph in {block: graph for graph, block in self._block_of.items()}.items():
            build, (start, cold_start) = block.build, self._starts[graph]
            own, own_cold = hot[start:][: len(build.weights)], cold[cold_start:][: len(build.cold_weights)]
            block.use(dataclasses.replace(build, weights=own, cold_weights=own_cold))

    def _calls(self, flow: Model, pages: Sequence[int]) -> Iterator[StepCall]:
        """`pages` are the bytes that each attention has in a page of the cache."""
        cache_offsets = itertools.accumulate(pages, initial=0)
        for step in flow.steps:
            starts = self._starts.get(_weights_key(step), (0, 0))
            if isinstance(step, Call):
                block = self._block_of[step.graph]
                build, scratch = block.build, block.build.shared_scratch + block.build.thread_scratch
                rowwise = not wants_many_rows(block.program)
                yield StepCall(build.image, build.settings, starts, scratch, rowwise=rowwise)
            else:
                own = self._lowered(step, flow)
                settings = (
                    attention_settings(step, next(cache_offsets), sum(pages))
                    if isinstance(step, Attend)
                    else ()
                )
                yield StepCall(self._images[own.request], settings, starts, own.scratch, own.key_scratch)

    def _linked(self, build: Build) -> Build:
        outline, schedule = self.outline, self._schedule
        attentions = [self._lowered(step, outline) for step in outline.steps if isinstance(step, Attend)]
        pages = [each.page_bytes for each in attentions]
        given: Mapping[int, int] = {
            ModelSetting.PAGE_BYTES: sum(pages) * outline.decodes,
            ModelSetting.ANSWERS_TEXTS: not outline.interface.answers_tokens,
            DriverSetting.GROUP_TOKENS: schedule["group_tokens"],
            DriverSetting.SOLO_TOKENS: schedule["solo_tokens"],
        }
        forms = (form for block in self.blocks for form in block.build.description["arithmetic"].split("; "))
        lines = {
            "arithmetic": "; ".join(filter(None, dict.fromkeys(forms))),
            "attention": "; ".join(
                dict.fromkeys(each.label.removeprefix("attention of ") for each in attentions)
            ),
            "code": f"{len(self.blocks)} blocks for {len(self._block_of)} graphs",
            "schedule": ", ".join(f"{knob} {value}" for knob, value in schedule.items()),
        }
        flows = [(flow, list(self._calls(flow, pages))) for flow in self._flows]
        return link_model(dataclasses.replace(build, description=lines), self._images[_DRIVER], flows, given)

    def unpack(self) -> list[Weight]:
        places, memories = dict(self.places), (self.build.weights, self.build.cold_weights)
        return [
            places[number].unpack(memories[places[number].cold], name, like.facts)
            for number, (name, like) in enumerate(zip(self._names, self.outline.all_weights, strict=True))
        ]

    def choices(self, tokens: int) -> Mapping[str, Sequence[int]]:
        return model_schedule.choices(self._target, self.threads)

    def schedule(self, tokens: int) -> Schedule:
        return self._schedule

    def set_schedule(self, tokens: int, schedule: Schedule) -> None:
        """Also takes up the blocks' present schedules."""
        choices = self.choices(tokens)
        if any(value not in choices.get(knob, ()) for knob, value in schedule.items()):
            raise UnsupportedError(f"the schedule {dict(schedule)} is outside this kernel's limits")
        self._schedule = {**self._schedule, **schedule}
        self._images |= {request: build() for request, build in self._missing_images().items()}
        self.use(self._linked(self.build))

    def time(self, tokens: int) -> float:
        """Times the first layers, which stand for all, on sentences, passages and a document."""
        words, steps = list(self.build.settings), self.outline.steps
        attentions = [place for place, step in enumerate(steps) if isinstance(step, Attend)]
        words[words[DriverSetting.FLOWS + Flow.ANSWERS] + FlowField.STEPS] = min(
            len(steps), max(attentions[:2], default=0) + 2
        )
        first_layers = NativeModel(dataclasses.replace(self.build, settings=tuple(words)), self.threads)
        batches = model_schedule.timed_batches(self.outline.interface, tokens)
        first_layers(batches[0].texts(0, 1))  # Its code is loaded at the first call.
        start = time.perf_counter()
        for batch in batches:
            first_layers(batch)
        return time.perf_counter() - start


def _weights_key(step: Step) -> object:
    """Steps with the same key read the same memory."""
    return step.graph if isinstance(step, Call) else step.weights


def _moved(place: Place, distance: int) -> Place:
    if isinstance(place, MatrixPlace):
        place = dataclasses.replace(place, scales_offset=place.scales_offset + distance)
    return dataclasses.replace(place, offset=place.offset + distance)
