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
from ffncc.pytorch.code.modules import Autocast, Dtypes
from ffncc.pytorch.running.launcher import Launcher
from ffncc.pytorch.watching.conditions import Condition, Conditions
from ffncc.pytorch.watching.watcher import Watcher
from ffncc.pytorch.weights.packed import refuse_change
from ffncc.pytorch.weights.store import WeightStore
from ffncc.support.errors import UnsupportedError

# A PyTorch operator takes only tensors and numbers, so a traced graph finds its runner here, by a handle.
_RUNNERS: "WeakValueDictionary[int, Runner]" = WeakValueDictionary()
_COUNT = itertools.count()


class Runner:
    """Runs a block's kernel while that gives what the block's own code would, and pauses it otherwise."""

    # The last input dtype, its results' dtypes, and the test that nothing has changed since.
    fast_path: tuple[torch.dtype | None, Dtypes, Callable[[], bool]]

    def __init__(self, watcher: Watcher, launcher: Launcher) -> None:
        self.watcher, self.launcher = watcher, launcher
        self.close_fast_path()
        self.device_type = launcher.device.type
        # `install` fills these.
        self.store, self.pauses = WeightStore(launcher.weights, launcher.device), Pauses()
        self.weights: list[Tensor] = []
        self._is_restored = False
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
    def conditions(self) -> list[Condition]:
        """The conditions under which a call that the kernel once took needs no other check."""
        no_aliases = Condition(operator.length_hint, self.store.aliased, 0, 0, "a weight is aliased")
        in_use = Condition(dict.get, self, "_is_restored", False, "the model was restored", in_vars=True)
        return [no_aliases, in_use, *self.watcher.conditions]

    def admit(self, dtypes: Dtypes, autocast: Autocast) -> Dtypes | None:
        """Gives the results' dtypes, or pauses the kernel and gives None."""
        if self._is_restored:
            return None
        verdict = (self.store.aliased and self.store.check_aliases()) or self.watcher.result_dtypes(
            dtypes, autocast
        )
        if isinstance(verdict, str):
            self.pause(verdict)
            return None
        return verdict

    def open_fast_path(self, dtype: torch.dtype, results: Dtypes) -> None:
        """Lets calls with this dtype skip `admit` while nothing changes."""
        self.fast_path = dtype, results, Conditions(self.conditions).are_untouched

    def close_fast_path(self) -> None:
        """Makes the next call go through `admit`."""
        self.fast_path = None, (), bool

    def pause(self, cause: str) -> None:
        if not self._is_restored:
            if torch._C._is_tracing():
                refuse_change("TorchScript cannot hold a packed weight")
            self.pauses.begin(self.launcher.name, cause)
            self.store.is_caching = True
            self.close_fast_path()

    def resume(self) -> None:
        if self.store.is_caching:
            self.store.stop_caching()
            self.pauses.end(self.launcher.name)

    def disable(self) -> None:
        """Leaves every call to the model's own code. A wrapper or a traced graph may still come here."""
        self._is_restored = True
        self.rewritten.clear()
        self.close_fast_path()

    def run_traced(self, inputs: Sequence[Tensor], dtypes: Dtypes, autocast: Autocast) -> list[Tensor]:
        """Runs a call that was put into a graph. The model may have changed since."""
        if self.admit(tuple(x.dtype for x in inputs), autocast) is not None:
            self.resume()
            return self.launcher.launch(inputs, dtypes)
        with torch.no_grad(), torch.autocast(self.device_type, autocast, autocast is not None):
            outputs = self.watcher.code.run(inputs)
        shapes = [(*inputs[0].shape[:-1], width) for width in self.launcher.output_widths]
        if [(y.shape, y.dtype) for y in outputs] != list(zip(shapes, dtypes, strict=True)):
            raise UnsupportedError(
                f"{self.launcher.name}: its results changed type since it was traced; trace it again"
            )
        return [y.clone(memory_format=torch.contiguous_format) for y in outputs]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Runner":
        other = memo[id(self)] = object.__new__(Runner)
        self.close_fast_path()
        state: dict[str, Any] = vars(self) | {"rewritten": WeakKeyDictionary()}
        vars(other).update(copy.deepcopy(state, memo))
        other._register()
        return other

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise UnsupportedError(
            "an accelerated model cannot be pickled; save its state_dict(), or call "
            "ffncc.pytorch.restore(model) first, and accelerate it in the process that runs it"
        )
