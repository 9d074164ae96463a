"""The ONNX frontend reads a lone feed-forward block, or the blocks of a whole model."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import onnx_ir

from ffncc.frontends.onnx.blocks import ModelBlocks
from ffncc.frontends.onnx.exported import read_export
from ffncc.frontends.onnx.inlining import inline_functions
from ffncc.frontends.onnx.reader import deserialize, read_model
from ffncc.frontends.onnx.translate import Translator
from ffncc.frontends.wording import blaming
from ffncc.ir import Graph
from ffncc.support.errors import InputError, UnsupportedError


@contextmanager
def _opened(path: Path) -> Iterator[Graph | ModelBlocks]:
    """Opens a file as its one block if that is all it holds, and otherwise as a model with blocks."""
    # Constants may overflow. What matters of that is checked afterwards.
    with blaming(str(path)), np.errstate(all="ignore"):
        try:
            proto = read_model(path)
            yield read_export(proto, path) or _block_or_model(deserialize(proto, path), path)
        except MemoryError as error:
            raise UnsupportedError("its weights do not fit in memory") from error


def _block_or_model(source: onnx_ir.Model, path: Path) -> Graph | ModelBlocks:
    inline_functions(source)
    model = ModelBlocks(Translator(source, path), str(path))
    if not model.sublayers:
        return model.whole()
    first, *others = model.sublayers
    if not others and (first.kind in ("bare", "stray") or model.is_only_block(first) or not _loads(model)):
        with suppress(UnsupportedError):
            return model.whole()
    return model


def _loads(model: ModelBlocks) -> bool:
    try:
        model.block(0)
    except UnsupportedError:
        return False
    return True


def _only_block(model: ModelBlocks) -> Graph:
    if (count := len(model.sublayers)) > 1:
        raise InputError(f"has {count} feed-forward blocks; set layer between 0 and {count - 1}")
    try:
        return model.whole()
    except UnsupportedError as error:
        if not _loads(model):
            raise
        raise InputError(f"holds more than a block ({error}); set layer to 0 for the block alone") from error


def load_onnx(path: Path, layer: int | None = None) -> Graph:
    """Loads block number `layer`, or without `layer` all of a file that holds one block."""
    with _opened(path) as found:
        count = 1 if isinstance(found, Graph) else len(found.sublayers)
        if layer is not None and not 0 <= layer < count:
            raise InputError(f"layer is {layer}; set it between 0 and {count - 1}")
        if isinstance(found, Graph):
            return found
        return _only_block(found) if layer is None else found.block(layer)


def find_blocks(path: Path) -> dict[int | None, Graph | UnsupportedError]:
    """What each `layer` loads, in the order in which the model runs them, or why it cannot be loaded."""
    with _opened(path) as found:
        if isinstance(found, Graph):
            return {0: found}
        blocks: dict[int | None, Graph | UnsupportedError] = {}
        with suppress(UnsupportedError):
            blocks |= {None: found.whole()} if len(found.sublayers) == 1 else {}
        for layer in range(len(found.sublayers)):
            try:
                blocks[layer] = found.block(layer)
            except UnsupportedError as error:
                blocks[layer] = UnsupportedError(f"{path}: layer {layer}: {error}")
        return blocks
