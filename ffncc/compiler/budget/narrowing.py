"""The ways to round one graph of a whole model: what each saves and costs, and the graph that does it."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ffncc.backend import Abilities
from ffncc.compiler.budget.decisions import Alternative, Choices, Decision, worthwhile
from ffncc.compiler.budget.guard import UsualTokens, following_norm, guarded
from ffncc.compiler.planner.cost import CostModel
from ffncc.compiler.planner.estimate import Site, balance_of, estimate, find_sites
from ffncc.ir import BFLOAT16, Array, Combine, Format, Graph, Precision, Weight
from ffncc.ir.reference import trace
from ffncc.passes import FINISH, approximate, pipeline
from ffncc.passes.driver import Pass, PassResult, run_passes
from ffncc.passes.quantize import Rounding

ENCODER_TOKENS = 64  # to plan for, in a model that never decodes
_REDO_BITS = 12  # A redone token's error is then some twenty times smaller than with 8.

_MOST_ROWS = 2048  # that roundings are fitted to
_ESTIMATED_ROWS = 96  # on which each precision's error is estimated
_TYPICAL = 0.95  # A token past this quantile counts as if it were at it, since a guard would catch it.
# The error that a GELU's form may cause beside 8-bit matmuls, and beside wider ones.
_COARSE_GELU, _FINE_GELU = 0.02, 1e-3


@dataclass(frozen=True, eq=False)
class _Rounded(Rounding):
    """A rounding whose weights were rounded once, for every plan that has it."""

    weights: Mapping[str, Weight] = field(default_factory=dict)

    def weight(self, weight: Weight) -> Weight:
        return self.weights.get(weight.name, weight)


@dataclass(frozen=True, eq=False)
class _StudiedSite:
    """A site's matrices, and what the sample showed of its input."""

    matrices: tuple[Weight, ...]
    balance: Array
    usual: UsualTokens
    shares: Array | None  # how much each of those counts


def narrow_redo(abilities: Abilities) -> Precision | None:
    """The precision that can stand in for float32 when a guard redoes a token of an 8-bit plan."""
    return next((each for each in abilities.precisions if _bits(each) == _REDO_BITS), None)


def with_quick_gelu(graph: Graph) -> Graph:
    """The graph with a GELU that NumPy computes quickly, and closely enough to calibrate on."""
    return run_passes(graph, approximate("auto", _FINE_GELU, ()))[-1].graph


class Narrowing:
    """The decisions for a simplified graph, which is the model's `layer`th and meets `rows` of inputs.

    Its times are for `tokens` at a call, or for both one and many if that is None. They are multiplied by
    `load`, which says how much the graph is run, beside the model's others.
    `shares` say how much each row matters to the answers, if not all the same.
    """

    def __init__(
        self,
        graph: Graph,
        rows: Sequence[Array],
        abilities: Abilities,
        layer: int,
        tokens: int | None,
        load: float,
        shares: Array | None = None,
    ) -> None:
        self.graph, self.abilities = graph, abilities
        self.exact_time = load * graph.flops_per_token / 2
        self._sites: dict[Decision, _StudiedSite] = {}
        self._weights: dict[tuple[Decision, Format], Mapping[str, Weight]] = {}
        self._lowered: dict[Hashable, list[PassResult]] = {}
        quick = with_quick_gelu(graph)
        costs = CostModel(quick, abilities, tokens)
        if not abilities.precisions or not (sites := find_sites(quick)):
            return
        drawn = np.random.default_rng(0).permutation(len(rows[0]))[:_MOST_ROWS]
        few = trace(quick, *(each[drawn[:_ESTIMATED_ROWS]] for each in rows), dtype=np.float32)
        for site, usual in zip(sites, _usual_tokens(quick, sites, [x[drawn] for x in rows]), strict=True):
            savings = {p: saved for p in abilities.precisions if (saved := costs.saving(site, p)) > 0}
            alternatives = [
                Alternative(
                    p := each.rounding.precision,
                    _bits(p),
                    savings[p] * self.exact_time,
                    _variance(each.errors),
                )
                for each in (estimate(quick, few, site, list(savings)) if savings else ())
            ]
            if kept := worthwhile(alternatives, load * sum(m.flops_per_token for m in site) / 2):
                kind = site[0].x.op, *(matmul.w.shape for matmul in site)
                balance = balance_of(site, usual.rows.astype(np.float32))
                self._sites[Decision(kind, layer, kept)] = _StudiedSite(
                    tuple(m.w for m in site),
                    balance,
                    usual,
                    None if shares is None or site[0].route else shares[drawn],
                )

    @property
    def decisions(self) -> list[Decision]:
        return list(self._sites)

    def own(self, choices: Choices) -> Choices:
        return {decision: choices[decision] for decision in self._sites if decision in choices}

    def lowered(self, choices: Choices, gelu: str, redo: Precision | None = None) -> list[PassResult]:
        """The passes that carry out `choices`. A guard redoes a token in `redo`, or else in float32."""
        own = self.own(choices)
        if (key := (*own.items(), gelu, redo)) not in self._lowered:
            self._lowered[key] = self._lower(own, gelu, redo)
        return self._lowered[key]

    def _lower(self, own: Choices, gelu: str, redo: Precision | None) -> list[PassResult]:
        if not own:
            return run_passes(self.graph, pipeline(gelu))
        # More bits than a redone token gets would only take memory.
        forms = {
            d: redo if redo and a.form.inputs == redo.inputs and a.bits > _REDO_BITS else a.form
            for d, a in own.items()
        }
        roundings = {decision: self._rounding(decision, form) for decision, form in forms.items()}
        budget = _COARSE_GELU if min(each.bits for each in own.values()) <= 8 else _FINE_GELU
        passes = list(approximate(gelu, budget * (not self.abilities.own_gelu), list(roundings.values())))
        watched = [d for d, each in own.items() if each.bits < _REDO_BITS or not redo]
        if self.abilities.guards and watched:
            finer = roundings | {d: self._rounding(d, redo) for d in watched} if redo else {}
            exact = run_passes(self.graph, pipeline(gelu, _FINE_GELU if redo else 0, list(finer.values())))
            usual = {roundings[decision]: self._sites[decision].usual for decision in watched}
            change = ("redo a token whose rounding noise is far past the sample's",)
            passes.append(Pass("guard", lambda lossy: (guarded(lossy, usual, exact[-1].graph), change)))
        return run_passes(self.graph, [*passes, *FINISH])

    def _rounding(self, decision: Decision, precision: Precision) -> Rounding:
        site, format = self._sites[decision], precision.weights
        plain = _Rounded(tuple(w.name for w in site.matrices), precision, site.balance)
        if not format:
            return plain
        if (decision, format) not in self._weights:
            fitted = dataclasses.replace(plain, tokens=site.usual.rows.astype(np.float32), shares=site.shares)
            encode = fitted.encoder(format)
            self._weights[decision, format] = {w.name: w.rounded(format, encode) for w in site.matrices}
        return dataclasses.replace(plain, weights=self._weights[decision, format])


@np.errstate(all="ignore")
def _usual_tokens(graph: Graph, sites: Sequence[Site], rows: Sequence[Array]) -> list[UsualTokens]:
    """Runs the graph as far as its last site's input. The rows are kept in 16 bits, to halve their memory."""
    inputs, norms = [site[0].x for site in sites], [following_norm(graph, site[0]) for site in sites]
    needed = [Combine(x) if x.route else x for x in inputs] + [norm.x for norm in norms if norm]
    values = trace(Graph(needed, inputs=list(graph.inputs.values())), *rows, dtype=np.float32)
    return [
        UsualTokens(
            np.nan_to_num(values[x].reshape(-1, x.width)).astype(BFLOAT16),
            np.nan_to_num(np.vecdot(values[norm.x], values[norm.x])) if norm else None,
        )
        for x, norm in zip(inputs, norms, strict=True)
    ]


def _bits(precision: Precision) -> int:
    return min(format.number.bits for format in (precision.inputs, precision.weights) if format)


def _variance(errors: Array) -> float:
    return float(np.square(np.minimum(errors, np.quantile(errors, _TYPICAL))).mean())
