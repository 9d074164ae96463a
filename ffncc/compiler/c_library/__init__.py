"""Exports a compiled block as a shared library and a header."""

import os
import re
import shutil
from importlib.resources import files
from pathlib import Path
from string import Template

import numpy as np

from ffncc.compiler.bundle import Bundle
from ffncc.compiler.c_library.toolchain import link
from ffncc.runtime.abi import LINE
from ffncc.runtime.c import braces, build_words, host_source
from ffncc.runtime.probes import Probes
from ffncc.support.arrays import Ports
from ffncc.support.errors import InputError, UnsupportedError
from ffncc.support.files import Output, make_folder, writing
from ffncc.support.integers import round_up
from ffncc.support.staging import temporary_folder

# A library's code reaches its data by 32-bit offsets. Only x86-64 has a last section for larger data.
_MAX_ARM_WEIGHT_BYTES = 1900 << 20
_HEADER_SIGNATURE = rb"\A/\* [^\n]* compiled by ffncc"
_LIBRARY_SIGNATURE = rb"\A\x7fELF.*?the code gave wrong answers on its stored probes"


def export_c(contents: Bundle, folder: str | os.PathLike[str], name: str) -> list[Path]:
    """Writes lib`name`.so and `name`.h. `name` also starts every C name in them."""
    if not re.fullmatch(r"(?!host$)[a-z][a-z0-9_]{1,39}", name):
        raise InputError(
            f"name is {name!r}; use 2 to 40 lower-case letters, digits and _, a letter first, not 'host'"
        )
    machines = {variant.build.target.machine for variant in contents.variants.each}
    if len(machines) > 1:
        raise InputError("a library is for x86-64 or for Arm, not both; export each to a folder of its own")
    stored = contents.variants.stored
    if "aarch64" in machines and len(stored.weights) + len(stored.cold_weights) > _MAX_ARM_WEIGHT_BYTES:
        raise UnsupportedError(
            f"a library for Arm holds at most {_MAX_ARM_WEIGHT_BYTES >> 20} MiB of weights; save an .ffn file"
        )
    library, header = f"lib{name}.so", f"{name}.h"
    with temporary_folder() as work:
        _write_sources(work, contents, name)
        link(work, machines.pop(), library)
        make_folder(folder)
        with writing() as written:
            for file, signature in ((header, _HEADER_SIGNATURE), (library, _LIBRARY_SIGNATURE)):
                output = Output(Path(folder, file), signature, named=False)
                with (work / file).open("rb") as built, written.open(output) as target:
                    shutil.copyfileobj(built, target)
    return [Path(folder, library), Path(folder, header)]


def _signature(ports: Ports, prefix: str) -> dict[str, str]:
    """The templates' text for the ports. A feed-forward block takes x, a residual that may be NULL, and y."""
    if list(ports.inputs) in (["x"], ["x", "residual"]) and len(ports.outputs) == 1:
        inputs, outputs, residual = ["x", "residual"], ["y"], ports.inputs.get("residual", 0)
        widths = [
            f"D_MODEL {ports.d_model} /* floats in a token of x */",
            f"D_RESIDUAL {residual} /* floats in a token of the residual; 0 if the block takes none */",
            f"D_OUT {ports.outputs[0]} /* floats in a token of y */",
        ]
    else:
        inputs, outputs = (
            [f"{c}{place}" for place in range(len(each))]
            for c, each in (("x", ports.inputs), ("y", ports.outputs))
        )
        named = zip(
            inputs + outputs,
            [*ports.inputs, *ports.output_names],
            [*ports.inputs.values(), *ports.outputs],
            strict=True,
        )
        widths = [
            f"D_{port.upper()} {width} /* floats in a token of {name!a} */" for port, name, width in named
        ]
    return {
        "widths": "\n".join(f"#define {prefix}_{line}" for line in widths),
        "parameters": ", ".join([*(f"const float *{x}" for x in inputs), *(f"float *{y}" for y in outputs)]),
        "ports": braces(inputs[: len(ports.inputs)] + outputs),
        "needless": " || ".join(inputs[len(ports.inputs) :]) or "0",
        "port_widths": braces([*ports.inputs.values(), *ports.outputs]),
        "inputs": str(len(ports.inputs)),
    }


def probe_blobs(probes: Probes) -> dict[str, memoryview]:
    """The bytes that a `host_probes` points at, by their C names."""
    return {
        "probe_inputs": np.concatenate([rows.ravel() for rows in probes.inputs]).data,
        "probe_exact": probes.exact.data,
        "probe_allowed": probes.allowed.data,
    }


def _write_sources(work: Path, contents: Bundle, name: str) -> None:
    probes = contents.probes
    blobs = probe_blobs(probes)
    stored, builds = contents.variants.stored, []
    with (work / "stored_weights").open("wb") as file:
        file.writelines([stored.weights.data, bytes(-len(stored.weights) % LINE), stored.cold_weights.data])
    for number, variant in enumerate(contents.variants.each):
        own = {
            f"build{number}": build_words(variant.build, variant.copies).data,
            f"code{number}": memoryview(variant.build.image.code),
        }
        blobs |= own
        builds.append(braces(own))
    for symbol, data in blobs.items():
        (work / symbol).write_bytes(data)
    values = _signature(contents.compiled.ports, name.upper()) | {
        "name": name,
        "NAME": name.upper(),
        "targets": ", ".join(variant.build.target.name for variant in contents.variants.each),
        "embedded": "\n".join(f'EMBED({symbol}, ".rodata", 64)' for symbol in blobs),
        "cold_offset": str(round_up(len(stored.weights), LINE)),
        "builds": braces(builds),
        "probes": str(len(probes.exact)),
    }

    def filled(template: str) -> str:
        return Template(files(__name__).joinpath(template).read_text()).substitute(values)

    (work / f"{name}.h").write_text(filled("library.h.in"))
    (work / "library.c").write_text(host_source("host.c") + filled("library.c.in"))
