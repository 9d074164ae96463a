"""`ffncc run` on a whole model: answers for a file of texts, or the continuation of a prompt."""

import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ffncc.cli.arguments import format_array, print_json
from ffncc.cli.texts import input_of
from ffncc.runtime.model import VERBS, CompiledModel
from ffncc.support.arrays import Array
from ffncc.support.errors import InputError
from ffncc.support.files import Output, atomic_write
from ffncc.support.interface import Interface
from ffncc.support.lines import Line, read_lines
from ffncc.support.progress import progress_bar
from ffncc.support.text import printable

# A file is read in chunks of about this size, which bounds the memory. A short line counts as a long one.
_CHUNK_CHARACTERS, _LEAST_PER_LINE = 1 << 18, 64


def check_request(
    interface: Interface, name: str, text: Path | None, prompt: str | None, output: Path | None
) -> None:
    """Refuses what `run` cannot do with such a model, before the wait for the compiler."""
    if interface.task == "language model":
        if prompt is None or text or output:
            raise InputError(f"{name}: is a language model; give it --prompt, and neither --text nor -o")
    elif text is None or (prompt is not None and VERBS[interface.task] != "encode"):
        raise InputError(f"{name}: this {interface.task} continues no --prompt; give it --text FILE")
    elif output:
        suffix = ".npz" if interface.answers_tokens else ".npy"
        if output.suffix.lower() != suffix:
            raise InputError(f"{output}: this {interface.task}'s answers go in a file that ends in {suffix}")
        Output(output).check()


def continue_prompt(model: CompiledModel, prompt: str, chat: bool, as_json: bool, **settings: Any) -> None:
    given = [{"role": "user", "content": prompt}] if chat else prompt
    if as_json:
        print_json({"text": model.generate(given, **settings)})
        return
    for piece in model.generate(given, stream=True, **settings):
        print(piece, end="", flush=True)
    print()


def answer_file(model: CompiledModel, path: Path, output: Path | None, as_json: bool, **prompts: Any) -> None:
    """Writes or prints one answer for each line that is not blank."""
    interface, count, blank = model.interface, 0, 0
    size = path.stat().st_size if path.is_file() else 0

    def answered() -> Iterator[tuple[Any, Array]]:
        nonlocal count, blank
        done = 0
        with progress_bar("Running the model", size, None if output else False) as show:
            for lines in _chunks(read_lines(path)):
                inputs = [input_of(line, interface) for line in lines]
                run = getattr(model, VERBS[interface.task])
                yield from zip(inputs, run(inputs, show_progress_bar=False, **prompts), strict=True)
                count, done = count + len(lines), done + sum(len(line.text.encode()) + 1 for line in lines)
                blank = lines[-1].number - count
                show(done, f"{count:,} texts")

    answers = (answer for _, answer in answered())
    if output:
        with atomic_write(output) as file:
            if interface.answers_tokens:
                _write_npz(file, answers)
            else:
                _write_npy(file, answers, interface.width)
        shape = (count, None, interface.width) if interface.answers_tokens else (count, interface.width)
        if as_json:
            print_json({"shape": shape, "file": str(output), "blank_lines": blank})
        else:
            skipped = f"; blank lines have none, and there were {blank:,}" * bool(blank)
            print(f"wrote {output}, with the answers for {count:,} text{'s' * (count != 1)}{skipped}")
    elif as_json:
        print_json({"y": [answer.tolist() for answer in answers], "labels": interface.labels})
    else:
        for given, answer in answered():
            print(printable(_described(model, given, answer)))


def _chunks(lines: Iterable[Line]) -> Iterator[list[Line]]:
    chunk, characters = [], 0
    for line in lines:
        chunk.append(line)
        if (characters := characters + max(len(line.text), _LEAST_PER_LINE)) >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


def _write_npy(file: BinaryIO, rows: Iterable[Array], width: int) -> None:
    def write_header(count: int) -> None:  # NumPy pads it, so that the count can grow in place.
        header = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": (count, width)}
        np.lib.format.write_array_header_1_0(file, header)

    write_header(0)
    count = sum(1 for row in rows if file.write(row.tobytes()))
    file.seek(0)
    write_header(count)


def _write_npz(file: BinaryIO, arrays: Iterable[Array]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for number, array in enumerate(arrays):
            with archive.open(f"arr_{number}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)


def _described(model: CompiledModel, given: Any, answer: Array) -> str:
    """An answer on one line: a tagger's likeliest labels, or the numbers, after a classifier's label."""
    labels = model.interface.labels
    if model.interface.task == "tagger" and labels:
        tokens = model.tokens(given)
        return " ".join(f"{token}/{labels[at]}" for token, at in zip(tokens, answer.argmax(-1), strict=True))
    numbers = " ".join(format_array(answer).split())
    return f"{labels[answer.argmax()]} {numbers}" if len(labels) > 1 else numbers
