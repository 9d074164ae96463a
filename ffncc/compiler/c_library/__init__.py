"""Exports a compiled block or whole model as a shared library and a header."""

import os
import re
import shutil
from importlib.resources import files
from pathlib import Path
from string import Template

import numpy as np

from ffncc.compiler.bundle import Bundle
from ffncc.compiler.c_library.calls import LibraryCall, block_call, model_call
from ffncc.compiler.c_library.toolchain import link
from ffncc.compiler.model_save import ModelBundle
from ffncc.compiler.variants import Variants
from ffncc.runtime.abi import LINE
from ffncc.runtime.c import braces, build_words, host_source
from ffncc.runtime.probes import Probes
from ffncc.support.errors import InputError, UnsupportedError
from ffncc.support.files import Output, make_folder, writing
from ffncc.support.integers import round_up
from ffncc.support.staging import temporary_folder

# A library's code reaches its data by 32-bit offsets. Only x86-64 has a last section for larger data.
_MAX_ARM_WEIGHT_BYTES = 1900 << 20
_HEADER_SIGNATURE = rb"\A/\* [^\n]* compiled by ffncc"
_LIBRARY_SIGNATURE = rb"\A\x7fELF.*?the code gave wrong answers on its stored probes"


def export_c(contents: Bundle | ModelBundle, folder: str | os.PathLike[str], name: str) -> list[Path]:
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
        call = block_call(contents) if isinstance(contents, Bundle) else model_call(contents)
        _write_sources(work, contents.variants, call, name)
        link(work, machines.pop(), library)
        make_folder(folder)
        with writing() as written:
            for file, signature in ((header, _HEADER_SIGNATURE), (library, _LIBRARY_SIGNATURE)):
                output = Output(Path(folder, file), signature, named=False)
                with (work / file).open("rb") as built, written.open(output) as target:
                    shutil.copyfileobj(built, target)
    return [Path(folder, library), Path(folder, header)]


def probe_blobs(probes: Probes) -> dict[str, memoryview]:
    """The bytes that a `host_probes` points at, by their C names."""
    return {
        "probe_inputs": np.concatenate([rows.ravel() for rows in probes.inputs]).data,
        "probe_exact": probes.exact.data,
        "probe_allowed": probes.allowed.data,
    }


def _statuses(call: LibraryCall, targets: str) -> dict[str, str]:
    """Each status's name and text, in the order of their numbers."""
    errors = {
        "ARGUMENT": "a null or needless pointer, a count out of range, or an output overlaps another array",
        "CPU": f"this CPU runs none of the library's instruction sets: {targets}",
        "RESOURCES": "the system refused memory, executable memory or a thread",
        "CHECK": "the code gave wrong answers on its stored probes",
    }
    return {"OK": "no error"} | {f"ERROR_{name}": text for name, text in (errors | call.errors).items()}


def _write_sources(work: Path, variants: Variants, call: LibraryCall, name: str) -> None:
    blobs, stored, builds = probe_blobs(call.probes), variants.stored, []
    with (work / "stored_weights").open("wb") as file:
        file.writelines([stored.weights.data, bytes(-len(stored.weights) % LINE), stored.cold_weights.data])
    for number, variant in enumerate(variants.each):
        own = {
            f"build{number}": build_words(variant.build, variant.copies).data,
            f"code{number}": memoryview(variant.build.image.code),
        }
        blobs |= own
        builds.append(braces(own))
    for symbol, data in blobs.items():
        (work / symbol).write_bytes(data)
    prefix, targets = name.upper(), ", ".join(variant.build.target.name for variant in variants.each)
    statuses = _statuses(call, targets)
    values = dict(call.values) | {
        "name": name,
        "NAME": prefix,
        "title": call.title,
        "kind": call.kind,
        "handle": f"{name}_{call.kind}",
        "targets": targets,
        "constants": "\n".join(f"#define {prefix}_{line}" for line in call.constants),
        "statuses": ",\n".join(
            f"  {prefix}_{status} = {number} /* {text} */"
            for number, (status, text) in enumerate(statuses.items())
        ),
        "status_texts": braces(f'"{text}"' for text in statuses.values()),
        "embedded": "\n".join(f'EMBED({symbol}, ".rodata", 64)' for symbol in blobs),
        "cold_offset": str(round_up(len(stored.weights), LINE)),
        "builds": braces(builds),
        "probe_rows": len(call.probes.exact),
    }

    def filled(template: str) -> str:
        return Template(files(__name__).joinpath(template).read_text()).substitute(values)

    values |= {
        "call_declaration": filled(f"{call.kind}.h.in"),
        "call_definition": filled(f"{call.kind}.c.in"),
    }
    (work / f"{name}.h").write_text(filled("library.h.in"))
    (work / "library.c").write_text(host_source("host.c") + filled("library.c.in"))
