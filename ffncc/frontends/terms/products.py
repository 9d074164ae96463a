"""Takes a term apart into a product of powers, so that the order of its factors does not matter."""

from ffncc.frontends.terms.language import Term

_DEEPEST = 5

Factors = list[tuple[Term, float]]


def factors(term: Term, keep: Term | None = None, roots: bool = False) -> Factors:
    """The factors of `term` with their powers. `keep` stays whole, and `roots` splits square roots too."""

    def split(term: Term, power: float, depth: int) -> Factors:
        if term is not keep and depth:
            match term.op, term.args:
                case "multiply" | "divide", (a, b):
                    sign = 1 if term.op == "multiply" else -1
                    return split(a, power, depth - 1) + split(b, sign * power, depth - 1)
                case "sqrt", (a,) if roots:
                    return split(a, power / 2, depth - 1)
        return [] if term.number == 1 else [(term, power)]

    return split(term, 1, _DEEPEST)
