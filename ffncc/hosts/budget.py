"""A model inside a host as the planner sees it: its subgraphs' decisions, and kernels for any choices."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic

from ffncc.backend import find_backend
from ffncc.compiler.budget import search
from ffncc.compiler.budget.decisions import Choices
from ffncc.compiler.budget.narrowing import ENCODER_TOKENS, Narrowing
from ffncc.compiler.budget.quality import Comparison, Quality, Results
from ffncc.compiler.budget.sample import Piece, Split
from ffncc.compiler.built import Built
from ffncc.compiler.planner.sample import MIN_TOKENS
from ffncc.compiler.planner.search import simplify
from ffncc.hosts.attention import AttentionDecisions
from ffncc.hosts.blocks import compile_alone, compile_exact, compile_planned, require_finite
from ffncc.hosts.subgraph import Subgraph
from ffncc.support.errors import InputError
from ffncc.support.limits import AnswerLimit, Promise
from ffncc.support.options import MODEL_TOLERANCE, Options
from ffncc.support.progress import progress_bar

# A host's float32 results have rounding errors of their own.
HOST_ROUNDING = MODEL_TOLERANCE

Blocks = Mapping[Subgraph, Built]
Run = Callable[[Piece], Results]


@dataclass(frozen=True)
class Outcome:
    """Each subgraph's kernel, the `reasons` for any float32 in it, and the model's accuracy with them."""

    blocks: dict[Subgraph, Built]
    reasons: dict[Subgraph, str]
    quality: Quality
    promise: Promise | None = None


def compile_each(subgraphs: Sequence[Subgraph]) -> Outcome:
    """Without a sample, the tolerance is for each subgraph."""
    blocks = {}
    with progress_bar("Compiling", len(subgraphs)) as show:
        for done, subgraph in enumerate(subgraphs):
            show(done, subgraph.graph.name)
            blocks[subgraph] = compile_alone(subgraph, subgraph.options)
    return Outcome(blocks, {}, Quality())


def spend(
    subgraphs: Sequence[Subgraph],
    sample: Split[Piece],
    options: Options,
    expected: Run[Piece],
    install: Callable[[Blocks], Run[Piece]],
    attention: AttentionDecisions | None = None,
) -> Outcome:
    """Chooses and builds the fastest kernels with which the model holds the limit in `options`.

    Each subgraph has recorded its inputs on the sample's calibration part. `expected` runs the model in
    float32. `install` gives the model with some kernels in it, where the other subgraphs compute exactly.
    Any `attention` has its choices before each call of `install`, and keeps those of the plan.
    """
    calibration = [expected(piece) for piece in sample.calibration]
    if not any(results.has_numbers for results in calibration):
        raise InputError("sample: the model gives no finite hidden states for it")
    if not any(subgraph.rows() for subgraph in subgraphs):
        raise InputError(
            f"sample: no block sees {MIN_TOKENS} tokens of it, at least half of them different; "
            "give more, from real inputs"
        )
    limit = options.answer_limit(calibration[0].suited_limit)
    model = _PlannableHost(subgraphs, limit, expected, install, attention)
    spent = search.spend(model, sample, limit)
    if attention:
        attention.choose(spent.choices)
    whole = spent.comparison
    if sample.steering:
        found = (model.run(spent.built, piece) for piece in sample.calibration)
        whole += Comparison(zip(found, (judged_by(limit, each) for each in calibration), strict=True))
    reasons = {subgraph: model.reason(subgraph, spent.choices) for subgraph in subgraphs}
    return Outcome(spent.built[0], reasons, whole.quality(), spent.promise)


class _PlannableHost(Generic[Piece]):
    def __init__(
        self,
        subgraphs: Sequence[Subgraph],
        limit: AnswerLimit,
        expected: Run[Piece],
        install: Callable[[Blocks], Run[Piece]],
        attention: AttentionDecisions | None,
    ) -> None:
        self.limit, self._expected, self._install, self._attention = limit, expected, install, attention
        self._parts: dict[Subgraph, _PlannedBlock] = {}
        with progress_bar("Studying the layers", len(subgraphs)) as show:
            for layer, subgraph in enumerate(subgraphs):
                show(layer, subgraph.graph.name)
                self._parts[subgraph] = _PlannedBlock(subgraph, layer)
        narrowings = [part.narrowing for part in self._parts.values() if part.narrowing]
        self.decisions = [decision for each in narrowings for decision in each.decisions]
        self.exact_time = sum(each.exact_time for each in narrowings)
        if attention:
            self.decisions += attention.by_name.values()
            self.exact_time += attention.exact_time

    def expected(self, piece: Piece) -> Results:
        return judged_by(self.limit, self._expected(piece))

    def build(self, choices: Choices, is_probe: bool) -> tuple[dict[Subgraph, Built], Run[Piece]]:
        blocks = {
            subgraph: part.build(own, is_probe)
            for subgraph, part in self._parts.items()
            if (own := part.own(choices)) or not is_probe
        }
        if self._attention:
            self._attention.choose(choices)
        return blocks, self._install(blocks)

    def run(self, built: tuple[dict[Subgraph, Built], Run[Piece]], piece: Piece) -> Results:
        return judged_by(self.limit, built[1](piece))

    def reason(self, subgraph: Subgraph, choices: Choices) -> str:
        """Why the subgraph multiplies a matrix in float32, if it does."""
        if not subgraph.tokens:
            return "the sample never reaches it"
        if not (narrowing := self._parts[subgraph].narrowing):
            return f"it sees under {MIN_TOKENS} tokens of the sample, or too few that differ"
        if len(narrowing.own(choices)) < len(narrowing.decisions):
            share = "tolerance" if self.limit.name == "tolerance" else "limit"
            return f"narrower formats lose more than its share of the {share}, for what they save"
        return "no narrower format is faster"


class _PlannedBlock:
    """One subgraph's decisions, if it met enough tokens. It keeps its first kernel and its latest."""

    def __init__(self, subgraph: Subgraph, layer: int) -> None:
        require_finite(subgraph.graph)
        self.subgraph, self.narrowing = subgraph, None
        self._built: list[tuple[Choices, Built]] = []
        if rows := subgraph.rows(thinned=False):
            options = subgraph.options
            with subgraph.scope():
                abilities = find_backend(options.backend).abilities(options)
            self._simplified, self._reference = simplify(subgraph.graph, abilities), subgraph.reference()
            tokens = options.tokens or (None if subgraph.decodes else ENCODER_TOKENS)
            graph = self._simplified[-1].graph
            self.narrowing = Narrowing(graph, list(rows.values()), abilities, layer, tokens, subgraph.tokens)

    def own(self, choices: Choices) -> Choices:
        return self.narrowing.own(choices) if self.narrowing else {}

    def build(self, own: Choices, is_probe: bool) -> Built:
        for choices, block in self._built:
            if choices == own:
                return block
        if own and self.narrowing:
            steps = [*self._simplified, *self.narrowing.lowered(own, self.subgraph.options.gelu)]
            block = compile_planned(self.subgraph, steps, self._reference)
        else:
            block = compile_exact(self.subgraph)
        if not is_probe:
            self._built[1:] = [(own, block)]
        return block


def judged_by(limit: AnswerLimit, results: Results) -> Results:
    """Where a model's kind of answer is unknown, the limit that the user named holds on all its outputs."""
    outputs = results.later or results.states
    if limit.name != "tolerance" and not (outputs or results.logits):
        raise InputError(
            f"{limit.name}: the model gives only labels, which must stay the same; set a tolerance"
        )
    if limit.name == "min_cosine" and not results.embeddings:
        return dataclasses.replace(results, embeddings=results.logits or outputs)
    if limit.name == "max_logit_error" and not results.scores:
        return dataclasses.replace(results, scores=results.logits or outputs)
    if limit.name == "max_kl" and not results.logits:
        return dataclasses.replace(results, logits=results.scores or outputs)
    return results
