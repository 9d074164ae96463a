"""PyTorch, eager and compiled, and transformers' own mixture of experts. A form is a dtype's name."""

import re
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ffncc.bench.peers.torch_module import block_module
from ffncc.bench.stack import Layer, Setup, Stack
from ffncc.ir import Array, Combine, Graph, Route
from ffncc.support.errors import UnsupportedError

_MKL_CALL = re.compile(r"_mkl_linear\.default\(.*, (\w+), (\w+), \w+, (\d+)\)$", re.MULTILINE)


def compiled(module: torch.nn.Module) -> Any:
    """Compiles for one input shape, with freezing and max-autotune. Call the result with gradients off."""
    from torch._inductor import config

    config.freezing = True  # Dynamo reads it too, so it cannot be an option of the one call.
    return torch.compile(module, mode="max-autotune", dynamic=False)


class _TorchStack(Stack):
    version = str(torch.__version__)

    def __init__(self, graph: Graph, setup: Setup) -> None:
        super().__init__(graph, setup)
        self.dtype: torch.dtype = getattr(torch, setup.form)
        self.layer_bytes = graph.parameters * self.dtype.itemsize

    def to_runtime(self, rows: Array) -> torch.Tensor:
        return torch.tensor(rows[None], dtype=self.dtype)

    def to_array(self, output: torch.Tensor) -> Array:
        return output.float().numpy()

    def run(self) -> None:
        with torch.inference_mode():
            super().run()


class EagerStack(_TorchStack):
    """A stack of modules in eager PyTorch."""

    def __init__(self, graph: Graph, setup: Setup) -> None:
        super().__init__(graph, setup)
        self.layers = [
            block_module(layer, self.dtype).forward for layer in setup.variants(graph, self.layer_bytes)
        ]


class CompiledStack(_TorchStack):
    """A stack that runs `torch.compile`'s generated code, without Dynamo's guards.

    Freezing makes weights constants, so each layer would be compiled anew for each token count. Instead one
    is compiled, and each layer runs its code on its own copies of the packed constants.
    """

    def __init__(self, graph: Graph, setup: Setup) -> None:
        super().__init__(graph, setup)
        if any(isinstance(node, Route) for node in graph.nodes):
            raise UnsupportedError("a loop over the chosen experts does not compile to one graph")
        self.graph, self.count = graph, setup.layer_count(self.layer_bytes)

    def specialize(self, inputs: Sequence[torch.Tensor]) -> None:
        from torch._inductor.codecache import PyCodeCache

        self.layers = []
        torch.compiler.reset()
        PyCodeCache.cache_clear()
        with torch.no_grad():
            compiled(block_module(self.graph, self.dtype))(*inputs)
        [code] = (module for module in PyCodeCache.modules if hasattr(module, "runner"))
        source = Path(str(code.__file__)).read_text()
        self.layers = [_with_own_constants(code.call, source) for _ in range(self.count)]


def _with_own_constants(call: types.MethodType, source: str) -> Layer:
    names = call.__func__.__globals__
    copies = {name: value.clone() for name, value in names.items() if isinstance(value, torch.Tensor)}
    # What MKL packed depends on the address that it lies at, so a copy is packed anew.
    for packed, plain, rows in _MKL_CALL.findall(source):
        copies[packed] = torch.ops.mkl._mkl_reorder_linear_weight(names[plain], int(rows))
    function = types.FunctionType(call.__func__.__code__, names | copies)
    return lambda *inputs: function(call.__self__, list(inputs))[0]


class TransformersStack(_TorchStack):
    """A stack of transformers' Qwen3 mixtures. The form names its implementation of experts."""

    def __init__(self, graph: Graph, setup: Setup) -> None:
        import transformers

        super().__init__(graph, Setup(setup.threads, setup.stack_bytes))
        self.version = transformers.__version__
        self.layers = [_qwen3_block(layer, setup.form) for layer in setup.variants(graph, self.layer_bytes)]


def _qwen3_block(graph: Graph, implementation: str) -> Layer:
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

    if not isinstance(graph.output, Combine) or len(graph.weights) != 4:
        raise UnsupportedError("its block is a bare mixture of SwiGLU experts, without biases")
    route = graph.output.choice
    router, gate, up, down = (torch.tensor(matmul.w.dense()) for matmul in graph.matmuls)
    config = qwen.Qwen3MoeConfig(
        hidden_size=graph.d_model,
        moe_intermediate_size=down.shape[-1],
        num_experts=route.experts,
        num_experts_per_tok=route.rule.top_k,
        norm_topk_prob=route.rule.normalize,
        experts_implementation=implementation,
    )
    block = qwen.Qwen3MoeSparseMoeBlock(config).eval().requires_grad_(False)
    state = {
        "gate.weight": router,
        "experts.gate_up_proj": torch.cat([gate, up], 1),
        "experts.down_proj": down,
    }
    block.load_state_dict(state, assign=True)
    forward: Layer = block.forward
    return forward
