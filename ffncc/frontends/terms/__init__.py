"""Terms are one small expression language for all that is read from code or from a model's graph.

A frontend translates one operation at a time, with the functions of `tensors`, `shapes` and `functions`.
Each gives `Tensor`s, or raises `NotRowwise` with the reason. `Terms` names the activations and norms as
their arithmetic is completed, and `lift` makes a graph of what lies between any inputs and outputs.
"""

from ffncc.frontends.terms.builder import Terms
from ffncc.frontends.terms.constants import Constant
from ffncc.frontends.terms.language import NotRowwise, Opaque, Term, between
from ffncc.frontends.terms.lift import input_widths, lift, shared_weight
from ffncc.frontends.terms.tensors import ROW, Tensor

__all__ = [
    "ROW",
    "Constant",
    "NotRowwise",
    "Opaque",
    "Tensor",
    "Term",
    "Terms",
    "between",
    "input_widths",
    "lift",
    "shared_weight",
]
