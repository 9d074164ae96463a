"""Lowers a model's steps other than calls: what each one's code depends on, its settings, and its weights."""

import math
from dataclasses import dataclass, replace

from ffncc.backend import Schedule
from ffncc.ir import Weight
from ffncc.ir.model import Attend, Lookup, Model, Pool, Positions, Refine, Step
from ffncc.ir.packing import Place, TablePlace, VectorPlace
from ffncc.runtime.abi import LINE
from ffncc.runtime.targets import Target
from ffncc.support.integers import round_up
from ffncc_backends.tvm.cpu import model_program as p
from ffncc_backends.tvm.cpu.attention_layout import AttentionLayout, attention_form
from ffncc_backends.tvm.cpu.worker import Request

_HUGE_TABLE = 64 << 20  # bytes, as for a hundred languages


@dataclass(frozen=True)
class LoweredStep:
    """One step for one target. `request` builds its code; `places` are within its own weights."""

    request: Request
    label: str
    places: tuple[tuple[Weight, Place], ...] = ()
    sizes: tuple[int, int] = (0, 0)  # of its hot and its cold weights
    scratch: int = 0  # bytes for each thread,
    key_scratch: int = 0  # and more for each token of the longest text
    page_bytes: int = 0  # of a cache


def lower_step(step: Step, model: Model, target: Target, schedule: Schedule, decodes: bool) -> LoweredStep:
    match step:
        case Positions():
            return LoweredStep(("lookup", "emit_positions", ()), "positions")
        case Lookup():
            table, places, sizes = _table(step.table, decodes)
            lookup = p.LookupCode(table, step.by, step.first_row, step.padding_id)
            return LoweredStep(("lookup", "emit_lookup", (lookup,)), f"lookup by {step.by}", places, sizes)
        case Refine():
            table, places, sizes = _table(step.table, decodes)
            return LoweredStep(
                ("refine", "emit_refine", (table,)),
                "refinement",
                places,
                sizes,
                p.JOB_BYTES + table.refine_scratch,
            )
        case Pool():
            width = model.types[step.inputs[0]].width
            code = p.PoolCode(width, step.kind, step.skips_prompt, step.padding_id)
            return LoweredStep(("pool", "emit_pool", (code,)), f"pool of {width}", scratch=4 * width + LINE)
        case Attend():
            return _attention(step, model, target, schedule)
    raise AssertionError(f"{step} is a call, or no step of a model")


def _table(
    table: Weight, decodes: bool
) -> tuple[p.TableCode, tuple[tuple[Weight, Place], ...], tuple[int, int]]:
    """A table's code, place and sizes. It is cold if few of its rows are ever read."""
    (rows, width), size = table.shape, TablePlace.size(table)
    cold = decodes or (table.format is not None and size > _HUGE_TABLE)
    scales = None if table.scales is None else TablePlace.scales_offset(table)
    code = p.TableCode(rows, width, table.number.name, TablePlace.row_bytes(table), scales, cold)
    return code, ((table, TablePlace(0, cold)),), (0, size + LINE) if cold else (size, 0)


def _attention(step: Attend, model: Model, target: Target, schedule: Schedule) -> LoweredStep:
    q, _, _, *angles = (model.types[name].width for name in step.inputs)
    head_dim = q // step.heads
    layout = AttentionLayout(
        attention_form(target, step.precision), target.lanes, head_dim, head_dim, schedule["query_rows"]
    )
    # A causal text has one layout at any length, so that its cache can grow.
    short = [replace(layout, form=attention_form(target, "float32"))] * (
        layout.form.integer and not step.causal
    )
    offsets, size = {}, 0
    for name, weight in vars(step).items():
        if isinstance(weight, Weight):
            offsets[name], size = size, size + round_up(4 * math.prod(weight.shape), LINE)
    code = p.AttentionCode(
        (*short, layout),
        schedule["attention_vectors"],
        step.heads,
        step.kv_heads,
        step.scale,
        step.cap,
        angles=sum(angles) // 2,
        distances=step.bias.shape[1] if step.bias else 0,
        norm_eps=step.norm_eps,
        centres=not step.causal,
        vectors=tuple(offsets.items()),
    )
    return LoweredStep(
        ("model_attention", "emit_model_attention", (code,)),
        f"attention of {step.heads}×{head_dim} in {layout.form}",
        tuple((vars(step)[name], VectorPlace(offset)) for name, offset in offsets.items()),
        (size, 0),
        p.JOB_BYTES + code.fixed_scratch,
        code.key_scratch,
        step.kv_heads * layout.page,
    )


def attention_settings(step: Attend, cache_offset: int, page_bytes: int) -> tuple[int, ...]:
    """The words that `AttentionSetting` indexes."""
    reach = p.EVERY_KEY if step.window is None else step.window
    return reach, 0 if step.causal else reach, p.ONLY.index(step.only), cache_offset, page_bytes
