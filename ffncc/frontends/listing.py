"""Lists the blocks that a source holds, with their form and size."""

from dataclasses import dataclass

from ffncc.frontends import Source, as_path, load, open_block, open_checkpoint, source_kind
from ffncc.frontends.describe import activation_of, down_of, form_of, is_gated
from ffncc.ir import Graph
from ffncc.support.errors import UnsupportedError


@dataclass(frozen=True)
class ListedBlock:
    """One row of `ffncc list`: a block's form and size.

    `stack` and `layer` are what `load` takes for this block. `experts` and `top_k` are None if it is dense.
    """

    stack: str | None
    layer: int | None
    form: str
    activation: str
    gated: bool
    d_model: int
    d_ff: int
    experts: int | None
    top_k: int | None
    parameters: int


def list_blocks(
    source: Source, stack: str | None = None, revision: str | None = None
) -> tuple[list[ListedBlock], list[UnsupportedError]]:
    """The blocks of a source, and the reason for each tower or ONNX block that cannot be loaded."""
    kind = source_kind(source, None, stack, revision)
    if kind == "spec":
        return [_entry(None, None, open_block(source).outline)], []
    if kind == "artifact":
        return [_entry(None, None, load(source).expanded())], []
    entries: list[ListedBlock] = []
    refusals = []
    if kind == "onnx":
        from ffncc.frontends.onnx import find_blocks

        for layer, found in find_blocks(as_path(source)).items():
            if isinstance(found, Graph):
                entries.append(_entry(None, layer, found))
            else:
                refusals.append(found)
    else:
        checkpoint = open_checkpoint(source, revision)
        for name in checkpoint.stacks if stack is None else [stack]:
            try:
                entries += [_entry(name, n, graph) for n, graph in enumerate(checkpoint.outlines(name))]
            except UnsupportedError as error:
                refusals.append(error)
    if refusals and not entries:
        raise refusals[0]
    return entries, refusals


def _entry(stack: str | None, layer: int | None, graph: Graph) -> ListedBlock:
    down = down_of(graph)
    route = down.route if down else None
    return ListedBlock(
        stack,
        layer,
        form_of(graph),
        activation_of(graph),
        is_gated(graph),
        graph.d_model,
        down.x.width if down else graph.d_model,
        route.experts if route else None,
        route.width if route else None,
        graph.parameters,
    )
