"""The model's own code for a block, and the patches that let something else stand in for it."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor, nn

from ffncc.pytorch.code.modules import converted_copy
from ffncc.pytorch.code.patches import Patch

Convert = Callable[[Tensor], Tensor]


class StandIn(Protocol):
    """Something that computes a block in place of its code, with the inputs and outputs of its graph."""

    def admits(self, inputs: Sequence[Tensor]) -> bool:
        """Says whether the stand-in would take these inputs now."""

    def attempt(self, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
        """Gives the outputs, or None if the model's own code must compute them."""

    def decline(self, cause: str) -> None:
        """Takes note that the model's own code is about to run, and why."""


@dataclass(frozen=True, eq=False)
class BlockCode(ABC):
    """The model's own code for one block: `method` of each of `roots`, which the model calls `names`."""

    roots: list[nn.Module]
    names: list[str]
    method: str

    is_traced: ClassVar[bool] = True  # False if the table of families describes it instead

    @property
    def paths(self) -> dict[nn.Module, str]:
        return dict(zip(self.roots, self.names, strict=True))

    def converted(self, convert: Convert) -> Self:
        """Gives the same code on converted parameters, and without hooks."""
        return replace(self, roots=[converted_copy(root, convert) for root in self.roots])

    @abstractmethod
    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]: ...

    @abstractmethod
    def patches(self, stand_in: StandIn) -> list[Patch]: ...

    def still_calls(self, module: nn.Module) -> bool:
        """Says whether the patches call this inner module themselves, and so see to its hooks."""
        return False


@torch.compiler.disable  # type: ignore[untyped-decorator]
def run_own(module: nn.Module, method: str, /, *args: Any, **kwargs: Any) -> Any:
    """Calls the class's method, which a patch hides. torch.compile cannot follow it into a packed weight."""
    return getattr(type(module), method)(module, *args, **kwargs)


@dataclass(frozen=True, eq=False)
class MethodCode(BlockCode):
    """A method that computes the block and nothing else. The graph's input `i` is its argument `order[i]`."""

    order: tuple[int, ...]

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        [root] = self.roots
        arguments = [inputs[self.order.index(place)] for place in range(len(inputs))]
        return [getattr(type(root), self.method)(root, *arguments)]

    def patches(self, stand_in: StandIn) -> list[Patch]:
        return [(self.roots[0], self.method, _MethodPatch(self, stand_in))]


class _MethodPatch:
    """Replaces a block's method: it tries the stand-in, and then the method itself."""

    def __init__(self, code: MethodCode, stand_in: StandIn) -> None:
        self.code, self.stand_in, self.count = code, stand_in, len(code.order)
        # What sentence-transformers and torch.export look for on a method.
        self.__signature__ = inspect.signature(getattr(code.roots[0], code.method))
        self.__name__ = code.method
        self.keywords = tuple(self.__signature__.parameters)

    @property
    def __code__(self) -> CodeType:
        return _MethodPatch.__call__.__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = args if len(args) == self.count == 1 and not kwargs else self._inputs(args, kwargs)
        if inputs is None:
            self.stand_in.decline("it was called with other arguments")
        elif (outputs := self.stand_in.attempt(inputs)) is not None:
            return outputs[0]
        return run_own(self.code.roots[0], self.code.method, *args, **kwargs)

    def _inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any] | None:
        given = [*args, *(kwargs[name] for name in self.keywords[len(args) :] if name in kwargs)]
        is_complete = len(given) == len(args) + len(kwargs) == self.count
        return [given[place] for place in self.code.order] if is_complete else None
