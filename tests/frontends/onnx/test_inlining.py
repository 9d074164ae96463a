"""Local functions are inlined under the names that saved plans hold, and within a limit."""

import onnx
import onnx_ir as ir
import pytest
from onnx_ir.passes.common import InlinePass

import ffncc
from ffncc.frontends.onnx.inlining import inline_functions


def nested(levels, fan_out):
    """A model in which each function calls the next so many times, and the last has a branch."""
    header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    text = """<ir_version: 10, opset_import: ["": 18, "local": 1]>
        net (float[2] x, bool c) => (float[2] y) { t_2 = Neg(x)  t = local.F0(t_2, c)  y = Neg(t) }"""
    for level in range(levels):
        calls = " ".join(f"v{n + 1} = local.F{level + 1}(v{n}, c)" for n in range(fan_out))
        text += f"{header} F{level} (v0, c) => (v{fan_out}) {{ {calls} }}"
    branches = "then_branch = a () => (u) { u = Abs(t) }, else_branch = b () => (w) { w = Neg(t) }"
    text += f"{header} F{levels} (p, c) => (q) {{ t = Relu(p)  q = If<{branches}>(c) }}"
    return onnx.parser.parse_model(text)


def test_the_names_are_those_of_the_plain_pass():
    ours, theirs = (ir.from_proto(nested(2, 3)) for _ in range(2))
    inline_functions(ours)
    InlinePass()(theirs)
    assert ir.to_proto(ours) == ir.to_proto(theirs)


@pytest.mark.parametrize("verb", [ffncc.load, ffncc.accelerate])
def test_too_many_functions_are_refused(verb, tmp_path):
    model = nested(1, 1)
    model.functions.extend(onnx.FunctionProto(name=f"G{n}", domain="local") for n in range(4096))
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(ffncc.UnsupportedError, match="4,096 local functions"):
        verb(tmp_path / "model.onnx")
