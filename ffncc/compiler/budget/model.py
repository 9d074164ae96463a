"""A `Model` of the IR as the planner sees it: its sample, its decisions, and a kernel for any choices."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ffncc.backend import Abilities, ModelKernel
from ffncc.compiler.budget.attention import USUAL_KEYS, attention_alternatives
from ffncc.compiler.budget.decisions import Alternative, Choices, Decision, worthwhile
from ffncc.compiler.budget.narrowing import ENCODER_TOKENS, Narrowing, narrow_redo, with_quick_gelu
from ffncc.compiler.budget.quality import Results
from ffncc.compiler.budget.sample import (
    ENOUGH_HELD_OUT,
    GIVEN,
    SHIPPED,
    Split,
    Text,
    shipped_texts,
    split_indices,
)
from ffncc.compiler.model_check import batch_of
from ffncc.compiler.planner.sample import MIN_TOKENS
from ffncc.ir import Array, Format, Graph, Weight
from ffncc.ir.model import Attend, Call, Lookup, Model, Step
from ffncc.ir.model_reference import compute_step, run_steps
from ffncc.passes.driver import count_changes
from ffncc.support.batch import Batch
from ffncc.support.errors import InputError
from ffncc.support.interface import Interface
from ffncc.support.limits import ANSWER_LIMITS, AnswerLimit
from ffncc.support.options import Options
from ffncc.support.progress import progress_bar

SUITED_LIMITS = {
    "embedder": "min_cosine",
    "token embedder": "min_cosine",
    "classifier": "max_logit_error",
    "tagger": "max_logit_error",
    "language model": "max_kl",
}
_JUDGED_AS = {
    "min_cosine": "embeddings",
    "max_logit_error": "scores",
    "max_kl": "logits",
    "tolerance": "states",
}

_CHAT_EVERY = 12  # More would let the template's own tokens thin out the mean.
_CALIBRATION_TOKENS = 3000  # at most, since they run in NumPy
_MOST_TOKENS_AT_ONCE, _MOST_ANSWERS_AT_ONCE = 2048, 1 << 24
# A step that has one row for each text waits for its weights in a short call, so it counts as this share of
# one that has every token.
_PER_TEXT_LOAD = 0.2
# Variances, roughly. Only their ratios matter, since each kind's effect is measured.
# A table has no 8-bit form: its rows cannot be rotated, and those of BERT's commonest tokens would be 3% off.
_TABLES = {"int16": 1e-8, "int12": 2e-7}
# A narrower table saves only memory. All of a model's float32 bytes count as this share of its time.
_MEMORY_SHARE = 0.5


def limit_for(interface: Interface, options: Options) -> AnswerLimit:
    """The limit that `options` put on a model with this interface."""
    suited = SUITED_LIMITS[interface.task]
    if (limit := options.answer_limit(suited)).name in set(ANSWER_LIMITS) - {suited}:
        raise InputError(f"{limit.name} does not apply to this {interface.task}; set {suited} or quality")
    return limit


def results_of(answers: Array, limit: AnswerLimit) -> Results:
    """A kernel's answers, where the limit's measure looks for them."""
    fields: dict[str, Any] = {_JUDGED_AS[limit.name]: [answers]}
    return Results("the answers", **fields)


def pieces_of(batch: Batch, interface: Interface) -> list[Batch]:
    """Cuts a batch so that no piece's answers take much memory."""
    width = interface.width if interface.answers_tokens else 1
    return list(batch.pieces(min(_MOST_TOKENS_AT_ONCE, _MOST_ANSWERS_AT_ONCE // width)))


def _shipped_for(interface: Interface) -> list[Text]:
    """The shipped texts. A chat model gets some of them as its answers to their queries."""
    texts, text = shipped_texts(interface.takes_pairs), interface.text
    if interface.task == "language model" and text and text.chat_template:
        from ffncc.runtime.generation.chat import render_chat  # Jinja is slow to import.

        with suppress(InputError):  # A template may take only other roles.
            for at, pair in list(enumerate(shipped_texts(True)))[::_CHAT_EVERY]:
                turns = [
                    {"role": role, "content": said}
                    for role, said in zip(("user", "assistant"), pair, strict=True)
                ]
                texts[at] = render_chat("sample", turns, text, {"add_generation_prompt": False})
    return texts


def split_sample(model: Model, sample: Any) -> Split[Batch]:
    """Inputs with the same tokens count once, or one could be both planned on and held out."""
    interface = model.interface
    if sample is None and interface.text is None:
        raise InputError("sample: the checkpoint has no tokenizer for ffncc's texts; give lists of token ids")
    batch = batch_of(model, _shipped_for(interface) if sample is None else sample, name="sample")
    distinct = list(
        {batch.ids[rows].tobytes(): rows for rows in batch.rows() if rows.stop > rows.start}.values()
    )
    if (tokens := sum(rows.stop - rows.start for rows in distinct)) < MIN_TOKENS:
        raise InputError(
            f"sample: has {tokens} tokens in different inputs; give 400 or more inputs, or leave it out"
        )

    def part(indices: Array) -> list[Batch]:
        ids, types = ([array[distinct[at]].tolist() for at in indices] for array in (batch.ids, batch.types))
        return pieces_of(Batch.of(ids, types, batch.prompt_tokens), interface)

    indices = split_indices(len(distinct), ENOUGH_HELD_OUT if interface.task == "language model" else None)
    calibration, steering, held_out = map(part, indices)
    return Split(
        calibration, steering, held_out, list(map(len, indices)), SHIPPED if sample is None else GIVEN
    )


def joined(pieces: Sequence[Batch]) -> Batch:
    """One batch of all the pieces' texts."""
    ids, types, lengths = (
        np.concatenate(part) for part in zip(*((b.ids, b.types, b.lengths) for b in pieces), strict=True)
    )
    return Batch(ids, types, np.cumsum([0, *lengths]), pieces[0].prompt_tokens)


@dataclass(frozen=True)
class PlannedModel:
    """A lowered model, how many changes each pass made to it, and its kernel."""

    model: Model
    changes: Counter[str]
    kernel: ModelKernel


class PlannableModel:
    """A simplified model with its decisions. `exact` is its float32 kernel, and `build` makes others."""

    def __init__(
        self,
        model: Model,
        calibration: Sequence[Batch],
        limit: AnswerLimit,
        options: Options,
        abilities: Abilities,
        exact: ModelKernel,
        build: Callable[[Model], ModelKernel],
    ) -> None:
        self.model, self.limit, self.options, self.abilities = model, limit, options, abilities
        self._exact, self._build = exact, build
        self._narrowings = self._study(calibration)
        self.exact_time = sum(each.exact_time for each in self._narrowings.values())
        self._steps: dict[Step, Decision] = {}
        for layer, step in enumerate(model.steps):
            if alternatives := self._alternatives(step):
                self._steps[step] = Decision(type(step).__name__, layer, alternatives)
        self.decisions = [d for each in self._narrowings.values() for d in each.decisions]
        self.decisions += self._steps.values()
        self._tables: dict[tuple[Weight, Format], Weight] = {}

    def expected(self, piece: Batch) -> Results:
        return results_of(self._exact(piece), self.limit)

    def run(self, built: PlannedModel, piece: Batch) -> Results:
        return results_of(built.kernel(piece), self.limit)

    def build(self, choices: Choices, is_probe: bool) -> PlannedModel:
        changes: Counter[str] = Counter()
        has_bytes = any(each.bits <= 8 for each in choices.values())
        redo = narrow_redo(self.abilities) if has_bytes else None

        def lowered(graph: Graph) -> Graph:
            results = self._narrowings[graph].lowered(choices, self.options.gelu, redo)
            changes.update(count_changes(results))
            return results[-1].graph

        steps = tuple(self._narrowed(step, choices) for step in self.model.steps)
        model = dataclasses.replace(self.model, steps=steps).with_graphs(lowered)
        return PlannedModel(model, changes, self._build(model))

    def _narrowed(self, step: Step, choices: Choices) -> Step:
        if step not in self._steps or not (chosen := choices.get(self._steps[step])):
            return step
        if isinstance(step, Attend):
            return dataclasses.replace(step, precision=chosen.form)
        assert isinstance(step, Lookup)
        if (key := (step.table, chosen.form)) not in self._tables:
            self._tables[key] = step.table.rounded(chosen.form)
        return dataclasses.replace(step, table=self._tables[key])

    def _study(self, calibration: Sequence[Batch]) -> dict[Graph, Narrowing]:
        model, narrowings = self.model, {}
        with progress_bar("Studying the layers", 2 * len(model.graphs)) as show:
            show(0, "running the sample")
            batch = next(joined(calibration).pieces(_CALIBRATION_TOKENS))
            inputs, lengths = self._record(batch), batch.lengths
            # Where a text has one answer, a short text's few tokens matter as much as a long text's many.
            shares = None if model.interface.answers_tokens else np.repeat(1 / lengths, lengths)
            calls = [(layer, step) for layer, step in enumerate(model.steps) if isinstance(step, Call)]
            for done, graph in enumerate(model.graphs):
                show(len(model.graphs) + done, graph.name)
                layers, steps = zip(*(call for call in calls if call[1].graph is graph), strict=True)
                per_text = model.types[steps[0].outputs[0]].per_text
                tokens = None if model.interface.task == "language model" else ENCODER_TOKENS
                if model.interface.task == "language model" and steps[0] is model.steps[-1]:
                    tokens = 1  # Generation runs the output layer only on each prompt's last token.
                rows = [np.concatenate(columns) for columns in zip(*inputs.pop(graph), strict=True)]
                load = len(steps) * (_PER_TEXT_LOAD if per_text else 1)
                tokens = self.options.tokens or tokens
                own = None if shares is None or per_text else np.tile(shares, len(steps))
                narrowings[graph] = Narrowing(graph, rows, self.abilities, layers[0], tokens, load, own)
        return narrowings

    def _record(self, batch: Batch) -> dict[Graph, list[list[Array]]]:
        """Runs the model in NumPy, and gives the inputs of each call of each graph."""
        inputs: dict[Graph, list[list[Array]]] = defaultdict(list)

        def run(step: Step, values: list[Array]) -> list[Array]:
            if isinstance(step, Call):
                inputs[step.graph].append(values)
                if step is self.model.steps[-1]:
                    return [np.zeros(0)] * len(step.outputs)  # Nothing reads them.
                step = dataclasses.replace(step, graph=with_quick_gelu(step.graph))
            return compute_step(step, values, batch, np.float32)

        run_steps(self.model, run)
        return inputs

    def _alternatives(self, step: Step) -> tuple[Alternative, ...]:
        if isinstance(step, Attend) and not step.only:
            time = (
                2 * min(USUAL_KEYS, self.model.interface.max_length) * self.model.types[step.inputs[0]].width
            )
            self.exact_time += time
            return attention_alternatives(self.abilities, time, self.model.interface.task == "language model")
        if isinstance(step, Lookup) and step.by == "id" and self.abilities.precisions:
            bit = _MEMORY_SHARE * self.exact_time * step.table.values.size / self.model.parameters / 32
            # A language model's shortlist reads 16-bit rows, which a tied table then shares.
            names = ["int16"] if self.model.decodes else list(_TABLES)
            held, bits = step.table.number.bits, {name: Format(name).number.bits for name in names}
            forms = (Alternative(Format(n), bits[n], bit * (held - bits[n]), _TABLES[n]) for n in names)
            return worthwhile(forms, bit * held)
        return ()
