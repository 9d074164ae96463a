"""Running a model on the user's sample, and collecting the values that the tolerance is about."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ffncc.frontends.terms.arguments import mapped
from ffncc.hosts.quality import Results, is_narrow_row, mean_pooled, narrow_as_one, next_words
from ffncc.ir import Array
from ffncc.pytorch.code import Patch
from ffncc.pytorch.install import patched

_NARROW = (torch.bfloat16, torch.float16)


def is_narrow(model: nn.Module) -> bool:
    return any(tensor.dtype in _NARROW for tensor in model.parameters())


def run_sample(model: nn.Module, sample: Any, patches: list[Patch], widen: bool = False) -> Results:
    """Pooling averages errors away, so this takes the earliest of the results below that there are.

    With `widen`, the model computes in float32 whatever its dtypes.
    """
    states: list[tuple[Tensor, Array]] = []
    outputs: list[Array] = []
    logits: list[Array] = []
    later: list[Array] = []
    kept: list[Tensor] = []  # what this call of the model has had judged already
    means: list[Array] = []
    embeddings: list[Array] = []

    def keep_state(module: nn.Module, given: Mapping[str, Any], output: object) -> None:
        state = getattr(output, "last_hidden_state", None)
        if isinstance(output, tuple) and output and module.base_model is module and module not in heads:
            state = output[0]
        if isinstance(state, Tensor) and not any(state is seen for seen, _ in states):
            states.append((state, _array(state)))
            kept.append(state)
            mask = given.get("attention_mask")
            if state.ndim == 3 and module.base_model is module and not heads:
                means.append(mean_pooled(states[-1][1], _array(mask) if isinstance(mask, Tensor) else None))
        if module in heads and isinstance(scores := _logits(module, output), Tensor):
            logits.append(next_words(_array(scores)))
            kept.append(scores)

    def keep_output(module: nn.Module, given: Mapping[str, Any], output: object) -> None:
        (later if states else outputs).extend(_floats(output, kept))
        kept.clear()
        if isinstance(output, Mapping) and "sentence_embedding" in output:
            embeddings.extend(_floats(output["sentence_embedding"]))

    transformers = [module for module in model.modules() if hasattr(module, "base_model_prefix")]
    heads = {module for module in transformers if any(m in transformers for m in module.children())}
    # Wrappers and not hooks, since sentence-transformers calls `forward` itself.
    with (
        patched(model, patches),
        patched(model, [_listener(module, keep_state) for module in transformers]),
        patched(model, [_listener(model, keep_output)]),
        torch.random.fork_rng(devices=[]),  # Each run draws the same numbers, if the sample draws any.
        Widened() if widen else nullcontext(),
    ):
        returned = _call(model, sample)
    if states:
        later = [y for y in later if not is_narrow_row(y)] + narrow_as_one(later)
        copies = [copy for _, copy in states]
        return Results("the final hidden states", copies, logits, embeddings or means, later)
    if outputs:
        return Results("the model's outputs", outputs)
    return Results("what the sample's function returns", _floats(returned))


def _logits(head: Any, output: Any) -> object:
    """Over a vocabulary. Near a tie, the relative error of a classifier's would say nothing."""
    if not isinstance(layer := head.get_output_embeddings(), nn.Linear):
        return None
    found = tree_leaves(output) if isinstance(output, tuple) else [getattr(output, "logits", None)]
    return next((t for t in found if isinstance(t, Tensor) and t.shape[-1:] == (layer.out_features,)), None)


class Widened(TorchFunctionMode):
    """Gives each operation float32 for every 16-bit tensor and dtype. The model itself does not change."""

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.__name__, kwargs or {}
        if name in ("half", "bfloat16"):
            return args[0].float()
        is_write = name in ("__set__", "__setitem__") or (name.endswith("_") and not name.endswith("__"))
        if name == "__get__":
            found = op(*args, **kwargs)
            return found if isinstance(found, Tensor) else _widened(found)
        wide, kwargs = mapped(_widened, (args[is_write:], kwargs))
        return op(*args[:is_write], *wide, **kwargs)


def _widened(value: object) -> object:
    if isinstance(value, torch.dtype):
        return torch.float32 if value in _NARROW else value
    return value.float() if isinstance(value, Tensor) and value.dtype in _NARROW else value


def _array(tensor: Tensor) -> Array:
    wide = tensor.dtype if tensor.dtype == torch.float64 else torch.float32
    return tensor.detach().to("cpu", wide, copy=True).numpy()


def _listener(module: nn.Module, keep: Callable[[nn.Module, Mapping[str, Any], object], None]) -> Patch:
    forward = module.forward

    @functools.wraps(forward, updated=())
    def listening(*args: Any, **kwargs: Any) -> Any:
        keep(module, kwargs, output := forward(*args, **kwargs))
        return output

    return module, "forward", listening


def _floats(output: object, without: Sequence[Tensor] = ()) -> list[Array]:
    leaves = tree_leaves(dict(output) if isinstance(output, Mapping) else output)
    leaves = [leaf for leaf in leaves if not any(leaf is each for each in without)]
    arrays = (leaf for leaf in leaves if isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f")
    tensors = [*(leaf for leaf in leaves if isinstance(leaf, Tensor)), *map(torch.tensor, arrays)]
    return [_array(each) for each in tensors if each.is_floating_point() and each.ndim and each.numel()]


def _call(model: nn.Module, sample: Any) -> object:
    if callable(sample):
        return sample(model)
    if isinstance(sample, tuple):
        return model(*sample)
    if isinstance(sample, Mapping):
        try:
            inspect.signature(model.forward).bind(**sample)
        except TypeError:  # sentence-transformers takes the mapping itself, and writes into it.
            return model(dict(sample))
        return model(**sample)
    return model(torch.from_numpy(sample) if isinstance(sample, np.ndarray) else sample)
