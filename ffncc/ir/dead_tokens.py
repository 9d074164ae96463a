"""The pass that stops a model from computing tokens which no answer reads.

Choosing a text's first or last row commutes with a call, which treats each row alone, and with attention's
queries. So the choice moves up, as far as the last attention's keys and values.
"""

import dataclasses

from ffncc.ir.model import Attend, Call, Model, Pool, Step


def drop_dead_tokens(model: Model) -> Model:
    """The model with each choice of one token made as early as can be."""
    steps = list(model.steps)
    while (moved := _move_one_choice(steps)) is not None:
        steps = moved
    return dataclasses.replace(model, steps=tuple(steps))


def next_token_models(model: Model) -> list[Model]:
    """The model that gives only the logits after each text's last token, then the same by its shortlist.

    They share `model`'s graphs.
    """
    last = Pool((f"{model.output}.next",), (model.output,), "last")
    interface = dataclasses.replace(model.interface, task="classifier")
    whole = drop_dead_tokens(Model(model.name, (*model.steps, last), interface))
    if not model.shortlist:
        return [whole, whole]
    renamed = dict(zip(model.steps[-1].inputs, whole.steps[-1].inputs, strict=True))
    steps = (
        dataclasses.replace(s, inputs=tuple(renamed.get(name, name) for name in s.inputs))
        for s in model.shortlist
    )
    return [whole, dataclasses.replace(whole, steps=(*whole.steps[:-1], *steps))]


def _move_one_choice(steps: list[Step]) -> list[Step] | None:
    for place, step in enumerate(steps):
        readers = [reader for reader in steps[place + 1 :] if set(reader.inputs) & set(step.outputs)]
        choices = [r for r in readers if isinstance(r, Pool) and not r.skips_prompt and r.padding_id is None]
        kinds = {choice.kind for choice in choices}
        renamed = {choice.inputs[0]: choice.outputs[0] for choice in choices}
        if (
            not isinstance(step, Call | Attend)
            or len(renamed) < len(readers)
            or kinds not in ({"first"}, {"last"})
        ):
            continue
        kind = choices[0].kind
        narrowed = step.inputs if isinstance(step, Call) else step.inputs[:1]
        chosen = {name: f"{name}.{kind}{place}" for name in narrowed}
        step = dataclasses.replace(
            step,
            outputs=tuple(renamed.get(name, name) for name in step.outputs),
            inputs=(*(chosen[name] for name in narrowed), *step.inputs[len(narrowed) :]),
        )
        if isinstance(step, Attend):
            step = dataclasses.replace(step, only="first" if kind == "first" else "last")
        pools = [Pool((new,), (old,), kind) for old, new in chosen.items()]
        return [
            *steps[:place],
            *pools,
            step,
            *(later for later in steps[place + 1 :] if later not in choices),
        ]
    return None
