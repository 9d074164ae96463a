"""Splits a matmul whose product is only read in slices into one for each slice, such as a gate and an up."""

from ffncc.ir import Bias, Graph, MatMul, Node, Slice, Weight
from ffncc.passes.driver import Changed


def split_matmuls(graph: Graph) -> Changed:
    changes = []

    def is_sliced_whole(node: Node) -> bool:
        readers = graph.readers[node]
        slices_only = node not in graph.roots and all(isinstance(reader, Slice) for reader in readers)
        return slices_only and sum(reader.width for reader in readers) <= node.width

    def split(old: Node, new: Node) -> Node:
        match old, new:
            case Slice(MatMul() as whole), Slice(MatMul(x, w)) as part if is_sliced_whole(whole):
                bias = None
            case Slice(Bias(MatMul() as inner) as whole), Slice(Bias(MatMul(x, w), bias)) as part if (
                graph.readers[inner] == [whole] and inner not in graph.roots and is_sliced_whole(whole)
            ):
                pass
            case _:
                return new
        rows = slice(part.start, None if part.stop < 0 else part.stop, part.step)
        suffix = f".{part.start}_to_{part.channels[-1]}"
        scales = None if w.scales is None else w.scales[..., rows, :]
        product = MatMul(x, Weight(w.name + suffix, w.values[..., rows, :], w.format, scales))
        changes.append(f"{w.name}{suffix} apart")
        return Bias(product, Weight(bias.name + suffix, bias.values[..., rows])) if bias else product

    return graph.mapped(split), tuple(changes)
