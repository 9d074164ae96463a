"""The CPU kernel of a whole model: every step's code and weights, joined into one build."""

import dataclasses
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ffncc.cache import digest
from ffncc.ir import Weight
from ffncc.ir.dead_tokens import next_token_models
from ffncc.ir.model import Attend, Call, Model, Step
from ffncc.ir.packing import MatrixPlace, Place, pack_weights
from ffncc.ir.record import to_record
from ffncc.runtime.abi import LINE, WORD, BlockField, Flow, ModelSetting
from ffncc.runtime.block import Build
from ffncc.runtime.image import Image
from ffncc.runtime.memory import allocate, spilled
from ffncc.runtime.native_model import NativeModel, model_ports
from ffncc.runtime.targets import Target
from ffncc.support.integers import round_up
from ffncc_backends.tvm.cpu import model_program as p
from ffncc_backends.tvm.cpu.builder import build_together, code_record, step_image
from ffncc_backends.tvm.cpu.kernel import CpuKernel
from ffncc_backends.tvm.cpu.model_program import DriverSetting, GroupField
from ffncc_backends.tvm.cpu.model_steps import LoweredStep, attention_settings, lower_step
from ffncc_backends.tvm.stages import assign_scratch

_OVERREAD = 1024  # A vector may be read past the end of a table or of a value, and its extra lanes ignored.
_DEFAULT_SCHEDULE = {"group_tokens": 512, "solo_tokens": 96}


class _Written(NamedTuple):
    """One output of a step, as `assign_scratch` takes it."""

    reads: tuple[str, ...]
    writes: str


@dataclass(frozen=True)
class _Code:
    """What the driver calls for a step. Its scratch is for each thread."""

    image: Image
    settings: tuple[int, ...]
    scratch: int


class CpuModel(NativeModel):
    """A model as native code with packed weights. Equal layers share one of `blocks`.

    It keeps the model's steps in `outline`, with placeholders for their weights.
    """

    def __init__(self, model: Model, target: Target, threads: int, l2_bytes: int, packs: bool = True) -> None:
        """Without `packs`, the memory for the weights is left empty."""
        self.outline = outline = model.without_weights()
        self.names = [weight.name for weight in model.all_weights]
        self._flows = [outline, *next_token_models(outline)] if outline.decodes else [outline]
        self._lowered = {
            step: lower_step(step, flow, target, outline.decodes)
            for flow in self._flows
            for step in flow.steps
            if not isinstance(step, Call)
        }
        self._build_code(target, threads, l2_bytes)
        sizes = self._place_weights(target)
        hot, cold = map(allocate, sizes)
        if packs:
            pack_weights(model.all_weights, self.places, hot, cold)
            cold = spilled(cold)
        for graph, block in reversed(
            self._block_of.items()
        ):  # So that each can be timed and tuned by itself.
            at, cold_at = self._offsets[graph]
            own = (
                hot[at : at + len(block.build.weights)],
                cold[cold_at : cold_at + len(block.build.cold_weights)],
            )
            block.use(dataclasses.replace(block.build, weights=own[0], cold_weights=own[1]))
        self._schedule = dict(_DEFAULT_SCHEDULE)
        ports = model_ports(model.interface)
        super().__init__(
            self._linked(Build(target, self._driver, ports, hot, cold, p.JOB_BYTES, 0, (), {})), threads
        )

    def _build_code(self, target: Target, threads: int, l2_bytes: int) -> None:
        kinds = {
            graph: digest(code_record(to_record(graph))) for flow in self._flows for graph in flow.graphs
        }
        # The largest go first, so that the builds end together.
        distinct = dict(
            sorted(
                {kind: graph for graph, kind in kinds.items()}.items(), key=lambda each: -len(each[1].nodes)
            )
        )
        labels = {each.request: each.label for each in self._lowered.values()} | {
            ("driver", "emit_driver", ()): "model driver"
        }
        built = build_together(
            [partial(CpuKernel, graph, target, threads, l2_bytes, packs=False) for graph in distinct.values()]
            + [partial(step_image, request, label, target) for request, label in labels.items()]
        )
        self.blocks: list[CpuKernel] = built[: len(distinct)]
        self._block_of = {graph: self.blocks[list(distinct).index(kind)] for graph, kind in kinds.items()}
        self._images, self._driver = dict(zip(labels, built[len(distinct) :], strict=True)), built[-1]

    def _place_weights(self, target: Target) -> tuple[int, int]:
        """Puts the steps' weights end to end, in the order in which they are read. Gives the two sizes."""
        numbers = {weight: number for number, weight in enumerate(self.outline.all_weights)}
        self.places: list[tuple[int, Place]] = []
        self._offsets: dict[object, tuple[int, int]] = {}
        sizes = (0, 0)
        for step in (*self.outline.steps, *self.outline.shortlist):
            if _weights_key(step) in self._offsets:
                continue
            self._offsets[_weights_key(step)] = sizes
            if isinstance(step, Call):
                block = self._block_of[step.graph]
                own = [(step.graph.all_weights[number], place) for number, place in block.places]
                more = len(block.build.weights), len(block.build.cold_weights)
            else:
                lowered = lower_step(step, self.outline, target, self.outline.decodes)
                own, more = list(lowered.places), lowered.sizes
            self.places += [(numbers[weight], _moved(place, sizes[place.cold])) for weight, place in own]
            sizes = round_up(sizes[0] + more[0], LINE), round_up(sizes[1] + more[1], LINE)
        return sizes[0] + _OVERREAD, sizes[1]

    def unpack(self) -> list[Weight]:
        places, memories = dict(self.places), (self.build.weights, self.build.cold_weights)
        return [
            places[number].unpack(memories[places[number].cold], name, like.facts)
            for number, (name, like) in enumerate(zip(self.names, self.outline.all_weights, strict=True))
        ]

    def relink(self) -> None:
        """Takes up the blocks' present schedules."""
        self.use(self._linked(self.build))

    def _codes(self, flow: Model) -> list[_Code]:
        pages = [self._lowered[step].page_bytes for step in flow.steps if isinstance(step, Attend)]
        cache_offsets, codes = itertools.accumulate(pages, initial=0), []
        for step in flow.steps:
            if isinstance(step, Call):
                build = self._block_of[step.graph].build
                codes.append(_Code(build.image, build.settings, build.shared_scratch + build.thread_scratch))
            else:
                settings = (
                    attention_settings(step, next(cache_offsets), sum(pages))
                    if isinstance(step, Attend)
                    else ()
                )
                codes.append(
                    _Code(self._images[self._lowered[step].request], settings, self._lowered[step].scratch)
                )
        return codes

    def _linked(self, build: Build) -> Build:
        """`build` with one image that holds every step's code, and the settings that the driver reads."""
        codes = [self._codes(flow) for flow in self._flows]
        distinct = [code for each in codes for code in each]
        image, starts = self._driver, {}
        for part in (code.image for code in distinct):
            if part.code not in starts:
                image = Image(image.joined(part).code, image.symbols)
                starts[part.code] = len(image.code) - len(part.code) - image.symbols["ffncc_work"]
        words, settings_at = [0] * (DriverSetting.FLOWS + len(Flow)), {}
        for settings in dict.fromkeys(code.settings for code in distinct):
            settings_at[settings] = len(words)
            words += settings
        row_bytes = 0
        for number, (flow, own) in enumerate(zip(self._flows, codes, strict=True)):
            words[DriverSetting.FLOWS + number] = len(words)
            values, size = _place_values(flow)
            row_bytes, answer = max(row_bytes, size), flow.types[flow.output]
            words += [len(flow.steps), 4 * answer.width, answer.per_text]
            for step, code in zip(flow.steps, own, strict=True):
                entries = [
                    starts[code.image.code] + code.image.symbols.get(f"ffncc_{name}", 0)
                    for name in ("run", "work")
                ]
                ports = [values[name] for name in (*step.inputs, *step.outputs)]
                words += [
                    *entries,
                    *self._offsets.get(_weights_key(step), (0, 0)),
                    settings_at[code.settings],
                    len(code.settings),
                ]
                words += [flow.types[step.outputs[0]].per_text, len(ports), *ports]
        most_ports = max(len(step.inputs) + len(step.outputs) for step in self.outline.steps) + 2
        header_words = len(GroupField) + most_ports + BlockField.SETTINGS + max(map(len, settings_at))
        attentions = [self._lowered[step] for step in self.outline.steps if isinstance(step, Attend)]
        fields: Mapping[int, int] = {
            ModelSetting.TOKEN_SCRATCH: row_bytes + max((each.key_scratch for each in attentions), default=0),
            ModelSetting.PAGE_BYTES: sum(each.page_bytes for each in attentions) * self.outline.decodes,
            ModelSetting.ANSWERS_TEXTS: not self.outline.interface.answers_tokens,
            DriverSetting.GROUP_TOKENS: self._schedule["group_tokens"],
            DriverSetting.SOLO_TOKENS: self._schedule["solo_tokens"],
            DriverSetting.ROW_BYTES: row_bytes,
            DriverSetting.HEADER_BYTES: round_up(header_words * WORD, LINE),
            DriverSetting.STEP_SCRATCH: round_up(max(code.scratch for code in distinct) + _OVERREAD, LINE),
        }
        for field, value in fields.items():
            words[field] = value
        values_bytes = (words[DriverSetting.GROUP_TOKENS] + p.ROWS_MULTIPLE) * row_bytes
        return dataclasses.replace(
            build,
            image=image,
            thread_scratch=words[DriverSetting.HEADER_BYTES]
            + values_bytes
            + words[DriverSetting.STEP_SCRATCH],
            settings=tuple(map(int, words)),
            description=self._description(attentions),
        )

    def _description(self, attentions: list[LoweredStep]) -> dict[str, str]:
        forms = (
            form
            for block in self.blocks
            for form in block.build.description["arithmetic"].split("; ")
            if form
        )
        return {
            "arithmetic": "; ".join(dict.fromkeys(forms)),
            "attention": "; ".join(
                dict.fromkeys(each.label.removeprefix("attention of ") for each in attentions)
            ),
            "code": f"{len(self.blocks)} blocks for {len(self._block_of)} graphs",
            "batches": f"groups of about {self._schedule['group_tokens']} tokens; "
            f"a thread takes whole groups from {self._schedule['solo_tokens']} tokens for each",
        }


def _weights_key(step: Step) -> object:
    """Steps with the same key read the same memory."""
    return step.graph if isinstance(step, Call) else step.weights


def _moved(place: Place, distance: int) -> Place:
    if isinstance(place, MatrixPlace):
        place = dataclasses.replace(place, scales_offset=place.scales_offset + distance)
    return dataclasses.replace(place, offset=place.offset + distance)


def _place_values(flow: Model) -> tuple[dict[str, int], int]:
    """Each value's offset among one token's bytes, and those bytes in all. A dead value's are used again."""
    accesses = [[_Written(step.inputs, name) for name in step.outputs] for step in flow.steps]
    offsets, size = assign_scratch(accesses, lambda name: 4 * flow.types[name].width * (name != flow.output))
    return offsets | {flow.output: p.ANSWERS}, round_up(size, LINE)
