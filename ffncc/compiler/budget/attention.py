"""The narrow forms that the planner may give an attention, in a whole model or inside a host."""

from ffncc.backend import Abilities
from ffncc.compiler.budget.decisions import Alternative, worthwhile

USUAL_KEYS = 256  # that a query meets, to weigh attention's time against the matmuls'
# Roughly. Only their ratios matter, since each kind's effect is measured.
_FORMS = {"bfloat16": (16, 1e-5), "int8": (8, 1e-4)}  # bits and variance


def attention_alternatives(
    abilities: Abilities, exact_time: float, decodes: bool = False
) -> tuple[Alternative, ...]:
    """Each one's `form` is the name of a precision. A model that `decodes` also waits for its cache."""
    shares = {
        name: (share + _FORMS[name][0] / 32) / 2 if decodes else share
        for name, share in abilities.attention.items()
    }
    forms = (
        Alternative(name, _FORMS[name][0], exact_time * (1 - share), _FORMS[name][1])
        for name, share in shares.items()
    )
    return worthwhile(forms, exact_time)
