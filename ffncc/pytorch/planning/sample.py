"""Runs a PyTorch model on the user's sample, and collects the values that the tolerance is about."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import keystr, tree_leaves, tree_leaves_with_path

from ffncc.compiler.budget.quality import Results
from ffncc.frontends.terms.arguments import mapped
from ffncc.hosts.outputs import Outputs, Padding
from ffncc.ir import Array
from ffncc.pytorch.code.modules import is_transformers_model
from ffncc.pytorch.code.patches import Patch, patched
from ffncc.support.errors import Error, InputError, needing_memory

_NARROW = (torch.bfloat16, torch.float16)


def is_narrow(model: nn.Module) -> bool:
    return any(tensor.dtype in _NARROW for tensor in model.parameters())


@contextmanager
def as_input_error(task: str, problem: str, advice: str = "") -> Iterator[None]:
    """Turns whatever the model's code raises into an InputError about `problem`."""
    try:
        with needing_memory(task):
            yield
    except Error:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{problem} ({type(error).__name__}: {cause}){advice}") from error


def run_sample(model: nn.Module, sample: Any, patches: list[Patch], widen: bool = False) -> Results:
    """Gives the final hidden states and the outputs; or, if there are none, what the sample returns.

    Pooling averages errors away, so the states are judged even where the model does not return them.
    With `widen`, the model computes in float32 whatever its dtypes.
    """
    outputs = Outputs()
    taken: list[Tensor] = []  # what `outputs` has of the model's current call
    paddings: list[Padding | None] = []  # of the states among those

    def keep_state(module: nn.Module, inputs: Mapping[str, Tensor], output: object) -> None:
        state = getattr(output, "last_hidden_state", None)
        if isinstance(output, tuple) and output and module.base_model is module and module not in heads:
            state = output[0]
        if isinstance(state, Tensor) and not any(state is each for each in taken):
            paddings.append(_padding(inputs))
            outputs.add_states(_array(state), paddings[-1], pool=module.base_model is module and not heads)
            taken.append(state)
        if module in heads and isinstance(logits := _logits(module, output), Tensor):
            outputs.add_logits(_array(logits), paddings[-1] if paddings else _padding(inputs))
            taken.append(logits)

    def keep_output(module: nn.Module, inputs: Mapping[str, Tensor], output: object) -> None:
        padding = paddings[-1] if paddings else _padding(inputs)
        examples = next((len(x) for x in inputs.values() if x.ndim and not x.is_nested), None)
        for name, tensor in _floats(output):
            if not any(tensor is each for each in taken):
                outputs.add(name, _array(tensor), padding, examples)
        taken.clear()
        paddings.clear()

    transformers = list(filter(is_transformers_model, model.modules()))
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
    if outputs.has_floats:
        return outputs.results("the model's outputs")
    for name, tensor in _floats(returned):
        outputs.add(name, _array(tensor), None, None)
    return outputs.results("what the sample's function returns")


def _padding(inputs: Mapping[str, Tensor]) -> Padding | None:
    wanted = (name for name in inputs if name.endswith(("mask", "input_ids", "inputs_embeds")))
    return Padding.of({name: _array(inputs[name]) for name in wanted})


def _logits(head: Any, output: Any) -> object:
    """Finds the logits over a vocabulary in the output of a model with a head, if it has any."""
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


def _listener(module: nn.Module, keep: Callable[[nn.Module, Mapping[str, Tensor], object], None]) -> Patch:
    """Makes a `forward` that also shows `keep` its tensor inputs, by name, and its output."""
    forward = module.forward

    @functools.wraps(forward, updated=())
    def listening(*args: Any, **kwargs: Any) -> Any:
        given = kwargs
        with suppress(TypeError, ValueError):
            given = inspect.signature(forward).bind_partial(*args).arguments | kwargs
        # A mapping among the arguments holds inputs too, as in sentence-transformers.
        groups = (x.items() if isinstance(x, Mapping) else [(name, x)] for name, x in given.items())
        inputs = {str(name): x for group in groups for name, x in group if isinstance(x, Tensor)}
        keep(module, inputs, output := forward(*args, **kwargs))
        return output

    return module, "forward", listening


def _floats(output: object) -> list[tuple[str, Tensor]]:
    """Lists the floating-point tensors and arrays in an output, each with its name."""
    found = []
    for path, leaf in tree_leaves_with_path(dict(output) if isinstance(output, Mapping) else output):
        is_array = isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f"
        if is_array or (isinstance(leaf, Tensor) and leaf.is_floating_point()):
            found.append((keystr(path).strip("[]'."), torch.tensor(leaf) if is_array else leaf))
    return found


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
