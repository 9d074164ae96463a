"""The state of one replaced block: whether its kernel runs, is paused, or was taken out."""

import copy
import itertools
import operator
import secrets
from collections.abc import Callable, Sequence
from typing import Any, NoReturn
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

from ffncc.hosts.report import Pauses
from ffncc.pytorch.facts import Fact, Facts
from ffncc.pytorch.guard import Guard
from ffncc.pytorch.launcher import Launcher
from ffncc.pytorch.packed import refuse_change
from ffncc.pytorch.vault import Vault
from ffncc.pytorch.weights import Dtypes
from ffncc.support.errors import UnsupportedError

# A PyTorch operator takes only tensors and numbers, so a traced graph finds its runner here, by a handle.
_RUNNERS: "WeakValueDictionary[int, Runner]" = WeakValueDictionary()
_COUNT = itertools.count()


class Runner:
    """Runs a block's kernel while that gives what the block's own code would, and pauses it otherwise."""

    # The last input dtype, its results' dtypes, and the test that nothing has changed since.
    usual: tuple[torch.dtype | None, Dtypes, Callable[[], bool]]

    def __init__(self, guard: Guard, launcher: Launcher) -> None:
        self.guard, self.launcher = guard, launcher
        self.forget()
        self.device_type = launcher.device.type
        # `install` fills these.
        self.vault, self.pauses = Vault(launcher.weights, launcher.device), Pauses()
        self.weights: list[Tensor] = []
        self._is_retired = False
        # What torch.compile has made of graphs that start with this block, by graph.
        self.rewritten: WeakKeyDictionary[object, dict[object, Any]] = WeakKeyDictionary()
        self._register()
        # Stands for trainable weights in autograd's graph, so that a backward pass comes here and raises.
        with torch.inference_mode(False):
            self.trainable = torch.zeros((), device=launcher.device, requires_grad=True)

    def _register(self) -> None:
        # The first handle is the same in each run of a program, so that torch.compile's cache hits.
        # The second is for graphs that can be saved: in another process it must find no block.
        self.handles = next(_COUNT), 1 << 62 | secrets.randbits(62)
        _RUNNERS.update(dict.fromkeys(self.handles, self))

    @staticmethod
    def find(handle: int) -> "Runner":
        if (runner := _RUNNERS.get(handle)) is None:
            raise UnsupportedError(
                "this graph was traced from a model that ffncc accelerated, and runs only beside that model, "
                "in its process; to save a trace, make it before ffncc.accelerate or after "
                "ffncc.pytorch.restore"
            )
        return runner

    @property
    def conditions(self) -> list[Fact]:
        """While these hold, a call that the kernel once took needs no judging."""
        no_loans = Fact(operator.length_hint, self.vault.loans, 0, 0, "a weight is lent")
        in_use = Fact(dict.get, self, "_is_retired", False, "the model was restored", in_vars=True)
        return [no_loans, in_use, *self.guard.facts.facts]

    def judge(self, dtypes: Dtypes, autocast: torch.dtype | None) -> Dtypes | None:
        """Gives the results' dtypes, or pauses the kernel and gives None."""
        if self._is_retired:
            return None
        verdict = (self.vault.loans and self.vault.audit()) or self.guard.result_dtypes(dtypes, autocast)
        if isinstance(verdict, str):
            self.pause(verdict)
            return None
        return verdict

    def remember(self, dtype: torch.dtype, results: Dtypes) -> None:
        """Lets calls with this dtype skip `judge` while nothing changes."""
        self.usual = dtype, results, Facts(self.conditions).are_untouched

    def forget(self) -> None:
        """Makes the next call go through `judge`."""
        self.usual = None, (), bool

    def pause(self, cause: str) -> None:
        if not self._is_retired:
            if torch._C._is_tracing():
                refuse_change("TorchScript cannot hold a packed weight")
            self.pauses.begin(self.launcher.name, cause)
            self.vault.is_open = True
            self.forget()

    def resume(self) -> None:
        if self.vault.is_open:
            self.vault.close()
            self.pauses.end(self.launcher.name)

    def retire(self) -> None:
        """Leaves every call to the model's own code. A wrapper or a traced graph may still come here."""
        self._is_retired = True
        self.rewritten.clear()
        self.forget()

    def run_traced(
        self, inputs: Sequence[Tensor], dtypes: Dtypes, autocast: torch.dtype | None
    ) -> list[Tensor]:
        """A call that was put into a graph, since when the model may have changed."""
        if self.judge(tuple(x.dtype for x in inputs), autocast) is not None:
            self.resume()
            return self.launcher.launch(inputs, dtypes)
        with torch.no_grad(), torch.autocast(self.device_type, autocast, autocast is not None):
            outputs = self.guard.code.run(inputs)
        shapes = [(*inputs[0].shape[:-1], width) for width in self.launcher.output_widths]
        if [(y.shape, y.dtype) for y in outputs] != list(zip(shapes, dtypes, strict=True)):
            raise UnsupportedError(
                f"{self.launcher.name}: its results changed type since it was traced; trace it again"
            )
        return [y.clone(memory_format=torch.contiguous_format) for y in outputs]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Runner":
        other = memo[id(self)] = object.__new__(Runner)
        self.forget()
        state: dict[str, Any] = vars(self) | {"rewritten": WeakKeyDictionary()}
        vars(other).update(copy.deepcopy(state, memo))
        other._register()
        return other

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise UnsupportedError(
            "an accelerated model cannot be pickled; save its state_dict(), or call "
            "ffncc.pytorch.restore(model) first, and accelerate it in the process that runs it"
        )
