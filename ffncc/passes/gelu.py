"""Give each GELU a form: the cheapest whose error the budget covers, or the one that the user named."""

from ffncc.ir import Activation, Node
from ffncc.ir.activations import FORMS, GeluForm
from ffncc.passes.driver import Rule
from ffncc.support.errors import InputError

# On real layers a token's error reaches about 30 times its GELU's. The rest is left for rounding.
AMPLIFICATION = 100


def forms_of(function: str) -> list[GeluForm]:
    """Returns a GELU's forms, the most accurate first. Any other function has none."""
    return [form for form in FORMS.values() if form.function == function]


def cheapest_form(function: str, budget: float) -> GeluForm:
    best, *others = forms_of(function)
    allowed = [form for form in others if form.error * AMPLIFICATION <= budget]
    return min([best, *allowed], key=lambda form: form.cost)


def choose_gelu(name: str, budget: float) -> Rule:
    """Returns the rule that picks forms. `auto` may spend `budget`, a relative error in a token's output."""
    if name != "auto" and name not in FORMS:
        raise InputError(f"gelu is {name!r}; set it to auto, or one of: {', '.join(FORMS)}")

    def rule(node: Node) -> tuple[Node, str] | None:
        if not isinstance(node, Activation) or node.form or not forms_of(node.function):
            return None
        form = cheapest_form(node.function, budget) if name == "auto" else FORMS[name]
        facts = f"error {form.error:.1e}" if name == "auto" else "forced"
        change = f"{node.function} as {form.name} ({form.cost} instructions, {facts})"
        return Activation(node.x, node.function, form.name), change

    return rule
