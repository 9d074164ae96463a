"""Joins the code of a model's steps into one image, and writes the table of them that the driver reads."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ffncc.ir.model import Model
from ffncc.runtime.abi import LINE, WORD, BlockField, Flow, ModelSetting
from ffncc.runtime.block import Build
from ffncc.runtime.image import Image
from ffncc.support.integers import round_up
from ffncc_backends.tvm.cpu import model_program as p
from ffncc_backends.tvm.cpu.model_program import DriverSetting, GroupField
from ffncc_backends.tvm.stages import assign_scratch


@dataclass(frozen=True)
class StepCall:
    """What the driver needs to call one step."""

    image: Image
    settings: tuple[int, ...]
    weights: tuple[int, int]  # where its hot and its cold ones start
    scratch: int  # bytes for each thread,
    key_scratch: int = 0  # and more for each token of the longest text
    rowwise: bool = False


class _Written(NamedTuple):
    """One output of a step, as `assign_scratch` takes it."""

    reads: tuple[str, ...]
    writes: str


def link_model(
    build: Build, driver: Image, flows: Sequence[tuple[Model, list[StepCall]]], given: Mapping[int, int]
) -> Build:
    """`build` with the code and the settings that run `flows`. `given` has the other settings."""
    calls = [call for _, own in flows for call in own]
    image, starts = _joined(driver, [call.image for call in calls])
    words, settings_at = [0] * (DriverSetting.FLOWS + len(Flow)), {}
    for settings in dict.fromkeys(call.settings for call in calls):
        settings_at[settings] = len(words)
        words += settings
    token_bytes = text_bytes = most_ports = 0
    for number, (flow, own) in enumerate(flows):
        words[DriverSetting.FLOWS + number] = len(words)
        (of_tokens, token_size), (of_texts, text_size) = _place_values(flow, False), _place_values(flow, True)
        token_bytes, text_bytes = max(token_bytes, token_size), max(text_bytes, text_size)
        offsets, types = of_tokens | of_texts | {flow.output: p.ANSWERS}, flow.types
        words.append(len(flow.steps))  # FlowField
        for step, call in zip(flow.steps, own, strict=True):
            symbols, ports = call.image.symbols, (*step.inputs, *step.outputs)
            words += [starts[call.image.code] + symbols.get(name, 0) for name in ("ffncc_run", "ffncc_work")]
            words += [*call.weights, settings_at[call.settings], len(call.settings)]
            words += [types[step.outputs[0]].per_text, call.rowwise, len(ports)]  # the last of StepField
            for name in ports:
                words += [offsets[name], types[name].per_text, 4 * types[name].width]  # PortField
            most_ports = max(most_ports, len(ports))
    header_words = len(GroupField) + most_ports + BlockField.SETTINGS + max(map(len, settings_at))
    derived = {
        ModelSetting.SCRATCH_FUNCTION: driver.symbols["ffncc_scratch"] - driver.symbols["ffncc_work"],
        DriverSetting.TOKEN_BYTES: token_bytes,
        DriverSetting.TEXT_BYTES: text_bytes,
        DriverSetting.HEADER_BYTES: round_up(header_words * WORD, LINE),
        DriverSetting.STEP_SCRATCH: round_up(max(call.scratch for call in calls) + p.OVERREAD, LINE),
        DriverSetting.KEY_SCRATCH: max(call.key_scratch for call in calls),
    }
    for field, value in (*given.items(), *derived.items()):
        words[field] = value
    return dataclasses.replace(build, image=image, settings=tuple(map(int, words)))


def _joined(driver: Image, parts: Sequence[Image]) -> tuple[Image, dict[bytes, int]]:
    """One image with the driver and each distinct part, and where each starts from ffncc_work."""
    image, starts = driver, {}
    for part in parts:
        if part.code not in starts:
            image = Image(image.joined(part).code, driver.symbols)
            starts[part.code] = len(image.code) - len(part.code) - driver.symbols["ffncc_work"]
    return image, starts


def _place_values(flow: Model, per_text: bool) -> tuple[dict[str, int], int]:
    """The offsets of one token's values, or one text's, and their bytes in all. Dead values' are reused."""

    def size(name: str) -> int:
        return 4 * flow.types[name].width * (name != flow.output and flow.types[name].per_text == per_text)

    accesses = [[_Written(step.inputs, name) for name in step.outputs] for step in flow.steps]
    offsets, total = assign_scratch(accesses, size)
    return offsets, round_up(total, LINE)
