"""Makes graphs of a model's feed-forward sublayers, with the norms that belong to each."""

from collections.abc import Callable

from ffncc.frontends.onnx.sublayers import Sublayer, SublayerFinder, is_affine, is_nonlinear
from ffncc.frontends.onnx.translate import Translator
from ffncc.frontends.terms import Term, between, input_widths, lift
from ffncc.frontends.terms.lift import computed
from ffncc.ir import Graph, Input
from ffncc.support.errors import ShapeError, UnsupportedError

_QUANTIZED = ("Quantize", "Dequantize", "QLinear", "Integer", "NBits", "Bnb4", "QGemm")


def _is_statistic(term: Term) -> bool:
    return any(word in term.operator.lower() for word in ("mean", "sum", "reduce", "norm"))


class ModelBlocks:
    """The feed-forward blocks of one translated model, from which any can be taken as a graph."""

    def __init__(self, translator: Translator, name: str) -> None:
        self.name, self.outputs = name, translator.outputs()
        search = SublayerFinder(self.outputs.values())
        self.terms, self.places, self.readers = search.terms, search.places, search.readers
        self.sublayers = search.found
        self._check_countable(translator.subgraph_with_matmul)

    def _check_countable(self, hidden: str | None) -> None:
        """Refuses a model in which a block could be missed, and so shift the numbers of later ones."""
        if hidden:
            raise UnsupportedError(f"{hidden} has matmuls in a subgraph; export without control flow")
        last = self.places[self.sublayers[-1].end] if self.sublayers else 0
        for place, term in enumerate(self.terms):
            if any(word in term.operator for word in _QUANTIZED):
                raise UnsupportedError(
                    f"{term.origin} is quantized; load the float model that this was made from"
                )
            if term.operator.endswith("MoE") or (term.operator == "TopK" and place < last):
                raise UnsupportedError(f"{term.origin} chooses experts; load the model's checkpoint instead")

    def whole(self) -> Graph:
        """The graph of the whole model, as one block."""
        if len(self.outputs) > 1:
            raise UnsupportedError(
                f"has the outputs {list(self.outputs)[:8]}, but a block has one; remove the others"
            )
        [output] = self.outputs.values()
        sources = [term for term in self.terms if term.op == "input"]
        if not (matmuls := [term for term in computed([output], sources) if term.op == "matmul"]):
            raise UnsupportedError("has no matmul with a constant matrix, so no feed-forward block")
        if len(sources) > 2:
            raise UnsupportedError(f"has {len(sources)} inputs, but a block has x and at most a residual")
        x = next((term for term in between(matmuls) if term.op == "input"), sources[0])
        return self._lifted(output, x, next((term for term in sources if term is not x), None), self.name)

    def _lifted(self, output: Term, x: Term, residual: Term | None, name: str) -> Graph:
        names = {x: "x"} | ({residual: "residual"} if residual else {})
        computed([output], names)
        widths = input_widths([output], list(names))
        for term in names.keys() - widths:
            raise ShapeError(f"nothing shows the width of {term.origin}; state it in the file")
        return lift([output], {term: Input(names[term], widths[term]) for term in names}, name)

    def is_only_block(self, sublayer: Sublayer) -> bool:
        """Whether all of the model outside `sublayer` is norms, scales and sums."""
        inside = set(between([sublayer.end], {sublayer.x}))
        return not any(term.op == "matmul" or is_nonlinear(term) for term in self.terms if term not in inside)

    def block(self, layer: int) -> Graph:
        """The graph of one sublayer, with its norms, any layer scale, and the residual."""
        sublayer = self.sublayers[layer]
        output, residual = self._output(sublayer), sublayer.skip if sublayer.kind == "parallel" else None
        inside = set(computed([output], filter(None, [sublayer.x, residual])))
        # In a parallel block, attention reads these too.
        shared = set(between([sublayer.hidden], {sublayer.x})) if residual else set()
        names = {term: name for name, term in self.outputs.items()}
        for term in sorted(inside - shared - {output}, key=self.places.__getitem__):
            outsiders = [reader.origin for reader in self.readers[term] if reader not in inside]
            if outsiders := outsiders + [f"the output {names[term]!r}" for _ in {term} & names.keys()]:
                raise UnsupportedError(
                    f"{term.origin} is in the block, but {outsiders[0]} reads it too; a block has one output"
                )
        return self._lifted(output, sublayer.x, residual, f"{self.name} layer {layer}")

    def _output(self, sublayer: Sublayer) -> Term:
        end = sublayer.end
        if sublayer.kind == "stray":
            raise UnsupportedError(f"{end.origin} adds the block's result to something other than its input")
        if sublayer.kind == "bare":
            self._check_bare(_without_constants(sublayer.x), end)
        before = between([sublayer.hidden], {sublayer.x})
        has_pre_norm = any(term.op != "matmul" and not is_affine(term) for term in before)
        return self._past_norm(end) if sublayer.kind == "residual" and not has_pre_norm else end

    def _reader(self, term: Term, wanted: Callable[[Term], bool]) -> Term | None:
        return next(filter(wanted, self.readers[term]), None)

    def _past(self, term: Term, *ops: str) -> Term:
        """The end of the chain of `ops` with constants that starts at `term`."""
        while reader := self._reader(term, lambda reader: is_affine(reader, *ops)):
            term = reader
        return term

    def _past_norm(self, total: Term) -> Term:
        """The output of the norm that reads `total`, or `total` if there is none."""
        if norm := self._reader(total, lambda term: term.op == "norm"):
            return self._past(self._past(norm, "multiply", "divide"), "add", "subtract")
        # A norm that was not recognised must not pass for the next part of the model.
        near = [total, *(reader for reader in self.readers[total] if reader.op != "matmul")]
        for term in filter(_is_statistic, (reader for source in near for reader in self.readers[source])):
            reason = (
                term.detail.reason if term.op == "opaque" else "may begin a norm that ffncc does not have"
            )
            raise UnsupportedError(f"{term.origin} {reason}")
        return total

    def _check_bare(self, before: Term, output: Term) -> None:
        """Refuses a block with no residual if it is unclear whether a neighbour belongs to it."""
        for term in (before, _without_constants(output), *self.readers[output]):
            joins = len(term.operands) > 1 and (term in self.readers[output] or term.op != "add")
            if joins or term.op == "opaque" or _is_statistic(term):
                reason = f", and it {term.detail.reason}" if term.op == "opaque" else ""
                raise UnsupportedError(
                    f"cannot tell whether {term.origin} is part of a block with no residual{reason}"
                )


def _without_constants(term: Term) -> Term:
    while is_affine(term):
        term = term.operands[0]
    return term
