"""The tensor class that a parameter turns into once its values are packed."""

import copy
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ffncc.ir import Array
from ffncc.pytorch.weights.parameters import View
from ffncc.pytorch.weights.store import WeightStore
from ffncc.support.errors import UnsupportedError

_MATMULS = ("mm", "addmm", "bmm", "mv", "addmv", "matmul", "linear")


def refuse_change(what: str) -> NoReturn:
    raise UnsupportedError(
        f"{what}: an accelerated model runs on packed copies of its weights, for inference only. "
        "Call ffncc.pytorch.restore(model) first, and ffncc.accelerate(model) again afterwards"
    )


class PackedWeight(Tensor):
    """A tensor with no storage: `part` of the store's parameter `label`. Reading unpacks; writing raises."""

    store: WeightStore
    label: str
    part: View

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Any:
        """Gives an ordinary parameter, since libraries that move weights call `type(old)(values)`."""
        return nn.Parameter(data, requires_grad)

    @classmethod
    def of(cls, store: WeightStore, label: str, part: View = lambda whole: whole) -> "PackedWeight":
        like = part(store.entries[label].like)
        layout = like.shape, like.stride(), like.storage_offset()
        with torch.inference_mode(False):  # A view shares its base's version counter, so it needs one.
            self = Tensor._make_wrapper_subclass(cls, *layout, dtype=like.dtype, device=store.device)
        torch._C._set_throw_on_mutable_data_ptr(self)
        self.store, self.label, self.part = store, label, part
        return self

    def alias(self) -> Tensor:
        return self.part(self.store.alias(self.label))

    def _values(self) -> Tensor:
        return self.part(self.store.values(self.label))

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        given = dict(zip((formal.name for formal in op._schema.arguments), args, strict=False)) | kwargs
        for formal in op._schema.arguments:
            if formal.alias_info and formal.alias_info.is_write:
                tree_map_only(cls, cls._refuse_write, given.get(formal.name))
        if (composed := op.decompose(*args, **kwargs)) is not NotImplemented:
            return composed
        if op.is_view and isinstance(args[0], cls):
            return args[0]._viewed(lambda tensor: op(tensor, *args[1:], **kwargs))
        name = op.overloadpacket.__name__

        def unpacked(weight: PackedWeight) -> Tensor:
            if name in _MATMULS and weight.store.is_costly(weight.label):
                message = f"{weight.label} is used outside its compiled block, which is slow"
                warnings.warn(message, stacklevel=2)
            return weight.alias() if name == "set_" else weight._values()

        args, kwargs = tree_map_only(cls, unpacked, (args, kwargs))
        return op(*args, **kwargs)

    def _viewed(self, view: Callable[[Tensor], Any]) -> Any:
        """Gives a view of this weight, or a list of them, as `chunk` does."""
        part = self.part
        like = view(part(self.store.entries[self.label].like))
        if isinstance(like, Tensor):
            return PackedWeight.of(self.store, self.label, lambda whole: view(part(whole)))
        return [self._viewed(partial(lambda at, tensor: view(tensor)[at], at)) for at in range(len(like))]

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:
            self._refuse_write()

    # These routes to a tensor's memory go past the dispatcher.

    def numpy(self, *, force: bool = False) -> Array:
        return self.alias().numpy(force=force)

    def tolist(self) -> list[Any]:
        return self._values().tolist()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.alias().untyped_storage()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.alias().__dlpack__(*args, **kwargs)

    def data_ptr(self) -> NoReturn:
        refuse_change(f"{self.label} has no address")

    def _refuse_write(self, *_: object) -> NoReturn:
        refuse_change(f"{self.label} cannot change")

    # `torch.utils.swap_tensors` asks both tensors for their use count before it changes either.
    apply_ = map_ = map2_ = _use_count = _refuse_write  # type: ignore[assignment]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.label}: {self.dtype} {tuple(self.shape)}, packed by ffncc>"

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedWeight":
        other = PackedWeight.of(copy.deepcopy(self.store, memo), self.label, self.part)
        vars(other).update(copy.deepcopy(vars(self), memo))
        return other.requires_grad_(self.requires_grad)  # type: ignore[return-value]

    def __copy__(self) -> Tensor:
        return self.alias()

    def __reduce_ex__(self, protocol: Any) -> Any:
        values = self._values().clone()
        plain = nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values
        return plain.__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def pack(tensor: Tensor, store: WeightStore, label: str) -> None:
    """Turns a parameter in place into a packed weight, since an optimizer or the user may hold it too.

    The store takes over its memory, as aliases of that may live on.
    """
    packed = PackedWeight.of(store, label)
    vars(packed)["_is_param"] = isinstance(tensor, nn.Parameter)  # What `isinstance` asks of a subclass.
    _exchange(tensor, packed)
    store.aliased[label] = packed


def unpack(weight: PackedWeight, values: Tensor) -> None:
    """Undoes `pack`."""
    is_parameter = isinstance(weight, nn.Parameter)
    for key in ("store", "label", "part", "_is_param"):
        del vars(weight)[key]
    _exchange(weight, nn.Parameter(values) if is_parameter else values)


def _exchange(tensor: Tensor, new: Tensor) -> None:
    """Swaps two tensors. `torch.utils.swap_tensors` refuses one that a graph or weak reference has seen."""
    new.requires_grad, new.grad = tensor.requires_grad, tensor.grad
    vars(tensor).update(vars(new))
    vars(new).clear()
    tensor.__class__, new.__class__ = new.__class__, tensor.__class__
    torch._C._swap_tensor_impl(tensor, new)
