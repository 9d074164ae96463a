"""What a parameter turns into once its values are packed."""

import copy
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ffncc.ir import Array
from ffncc.pytorch.vault import Vault
from ffncc.pytorch.weights import View
from ffncc.support.errors import UnsupportedError

_MATMULS = ("mm", "addmm", "bmm", "mv", "addmv", "matmul", "linear")


def refuse_change(what: str) -> NoReturn:
    raise UnsupportedError(
        f"{what}: an accelerated model runs on packed copies of its weights, for inference only. "
        "Call ffncc.pytorch.restore(model) first, and ffncc.accelerate(model) again afterwards"
    )


class PackedWeight(Tensor):
    """`part` of the vault's parameter `label`, with no storage. Reading it unpacks; writing to it raises."""

    vault: Vault
    label: str
    part: View

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Any:
        """Libraries that move weights make each new one as `type(old)(values)`."""
        return nn.Parameter(data, requires_grad)

    @classmethod
    def of(cls, vault: Vault, label: str, part: View = lambda whole: whole) -> "PackedWeight":
        like = part(vault.entries[label].like)
        layout = like.shape, like.stride(), like.storage_offset()
        with torch.inference_mode(False):  # A view shares its base's version counter, so it needs one.
            self = Tensor._make_wrapper_subclass(cls, *layout, dtype=like.dtype, device=vault.device)
        torch._C._set_throw_on_mutable_data_ptr(self)
        self.vault, self.label, self.part = vault, label, part
        return self

    def lend(self) -> Tensor:
        return self.part(self.vault.lend(self.label))

    def _values(self) -> Tensor:
        return self.part(self.vault.values(self.label))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        given = dict(zip((formal.name for formal in op._schema.arguments), args, strict=False)) | kwargs
        for formal in op._schema.arguments:
            if formal.alias_info and formal.alias_info.is_write:
                tree_map_only(
                    cls, lambda weight: refuse_change(f"{weight.label} cannot change"), given.get(formal.name)
                )
        if (composed := op.decompose(*args, **kwargs)) is not NotImplemented:
            return composed
        if op.is_view and isinstance(args[0], cls):
            return args[0]._viewed(lambda tensor: op(tensor, *args[1:], **kwargs))
        name = op.overloadpacket.__name__

        def unpacked(weight: PackedWeight) -> Tensor:
            if name in _MATMULS and weight.vault.is_costly(weight.label):
                warnings.warn(
                    f"{weight.label} is used outside its compiled block, which is slow", stacklevel=2
                )
            return weight.lend() if name == "set_" else weight._values()

        args, kwargs = tree_map_only(cls, unpacked, (args, kwargs))
        return op(*args, **kwargs)

    def _viewed(self, view: Callable[[Tensor], Any]) -> Any:
        """Some views, such as `chunk`, give several tensors."""
        part = self.part
        like = view(part(self.vault.entries[self.label].like))
        if isinstance(like, Tensor):
            return PackedWeight.of(self.vault, self.label, lambda whole: view(part(whole)))

        def piece(place: int) -> Any:
            return self._viewed(lambda tensor: view(tensor)[place])

        return list(map(piece, range(len(like))))

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:
            refuse_change(f"{self.label} cannot change")

    # These routes to a tensor's memory go past the dispatcher.

    def numpy(self, *, force: bool = False) -> Array:
        return self.lend().numpy(force=force)

    def tolist(self) -> list[Any]:
        return self._values().tolist()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.lend().untyped_storage()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.lend().__dlpack__(*args, **kwargs)

    def data_ptr(self) -> NoReturn:
        refuse_change(f"{self.label} has no address")

    def apply_(self, *_: object) -> NoReturn:
        refuse_change(f"{self.label} cannot change")

    # `torch.utils.swap_tensors` asks both tensors for their use count before it changes either.
    map_ = map2_ = _use_count = apply_  # type: ignore[assignment]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.label}: {self.dtype} {tuple(self.shape)}, packed by ffncc>"

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedWeight":
        other = PackedWeight.of(copy.deepcopy(self.vault, memo), self.label, self.part)
        vars(other).update(copy.deepcopy(vars(self), memo))
        return other.requires_grad_(self.requires_grad)  # type: ignore[return-value]

    def __copy__(self) -> Tensor:
        return self.lend()

    def __reduce_ex__(self, protocol: Any) -> Any:
        values = self._values().clone()
        plain = nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values
        return plain.__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def pack(tensor: Tensor, vault: Vault, label: str) -> None:
    """Turns the very object into a packed weight, since an optimizer or the user may hold it too.

    Its memory becomes a loan, as aliases of that may live on.
    """
    packed = PackedWeight.of(vault, label)
    vars(packed)["_is_param"] = isinstance(tensor, nn.Parameter)  # What `isinstance` asks of a subclass.
    _exchange(tensor, packed)
    vault.loans[label] = packed


def unpack(weight: PackedWeight, values: Tensor) -> None:
    """The reverse of `pack`."""
    is_parameter = isinstance(weight, nn.Parameter)
    for key in ("vault", "label", "part", "_is_param"):
        del vars(weight)[key]
    _exchange(weight, nn.Parameter(values) if is_parameter else values)


def _exchange(tensor: Tensor, new: Tensor) -> None:
    """As `torch.utils.swap_tensors`, which refuses a tensor that any graph or weak reference has seen."""
    new.requires_grad, new.grad = tensor.requires_grad, tensor.grad
    vars(tensor).update(vars(new))
    vars(new).clear()
    tensor.__class__, new.__class__ = new.__class__, tensor.__class__
    torch._C._swap_tensor_impl(tensor, new)
