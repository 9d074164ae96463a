"""What differs between a block's library and a whole model's: its call, its constants and its probes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ffncc.compiler.bundle import Bundle
from ffncc.compiler.model_save import ModelBundle
from ffncc.runtime.c import braces
from ffncc.runtime.probes import Probes


@dataclass(frozen=True)
class LibraryCall:
    """One kind of library. `kind` names its handle and its templates, and `values` fill those."""

    kind: str
    title: str
    constants: list[str]  # each a macro's name without its prefix, its value and a comment
    values: Mapping[str, object]
    probes: Probes
    errors: dict[str, str] = field(default_factory=dict)  # its own statuses, with their texts


def block_call(contents: Bundle) -> LibraryCall:
    """A feed-forward block takes x, a residual that may be NULL, and y."""
    ports = contents.compiled.ports
    widths = [*ports.inputs.values(), *ports.outputs]
    if list(ports.inputs) in (["x"], ["x", "residual"]) and len(ports.outputs) == 1:
        inputs, outputs, residual = ["x", "residual"], ["y"], ports.inputs.get("residual", 0)
        constants = [
            f"D_MODEL {ports.d_model} /* floats in a token of x */",
            f"D_RESIDUAL {residual} /* floats in a token of the residual; 0 if the block takes none */",
            f"D_OUT {ports.outputs[0]} /* floats in a token of y */",
        ]
    else:
        inputs = [f"x{place}" for place in range(len(ports.inputs))]
        outputs = [f"y{place}" for place in range(len(ports.outputs))]
        named = zip(inputs + outputs, [*ports.inputs, *ports.output_names], widths, strict=True)
        constants = [
            f"D_{port.upper()} {width} /* floats in a token of {name!a} */" for port, name, width in named
        ]
    values = {
        "parameters": ", ".join([*(f"const float *{x}" for x in inputs), *(f"float *{y}" for y in outputs)]),
        "ports": braces(inputs[: len(ports.inputs)] + outputs),
        "needless": " || ".join(inputs[len(ports.inputs) :]) or "0",
        "port_widths": braces(widths),
        "inputs": len(ports.inputs),
    }
    return LibraryCall("block", "A feed-forward block", constants, values, contents.probes)


def model_call(contents: ModelBundle) -> LibraryCall:
    interface, probes, batch = contents.compiled.interface, contents.probes, contents.probes.batch
    constants = [
        f"VOCABULARY {interface.vocabulary} /* Ids lie below this. */",
        f"TOKEN_TYPES {interface.token_types} /* Types lie below this; 0 if the model ignores them. */",
        f"MAX_LENGTH {interface.max_length} /* the most tokens in a text */",
        f"WIDTH {interface.width} /* floats in a row of the answers */",
        f"ANSWERS_TOKENS {interface.answers_tokens:d} /* whether each token has a row, and not each text */",
    ]
    values = {
        "row": "token" if interface.answers_tokens else "text",
        "stride": probes.stride,
        "probe_lengths": braces(batch.lengths),
        "probe_tokens": len(batch.ids),
    }
    errors = {
        "ID": "a token id is outside the vocabulary",
        "TYPE": "a token type is not one that the model has",
        "LENGTH": "a text is empty, or longer than the model takes",
    }
    stored = Probes(
        (batch.ids, batch.types), np.ascontiguousarray(probes.exact), contents.allowed * probes.sizes
    )
    return LibraryCall("model", f"A whole {interface.task}", constants, values, stored, errors)
