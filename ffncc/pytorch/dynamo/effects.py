"""Finds what the operations of a Dynamo graph write to, by running them on fake tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensorMode
from torch.amp import autocast_mode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from ffncc.frontends.terms.arguments import leaves
from ffncc.pytorch.running.operators import BLOCK

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_IDLE = (torch._C._are_functorch_transforms_active, torch._C._log_api_usage_once)
_AUTOCAST = (autocast_mode._enter_autocast, autocast_mode._exit_autocast)
_LIBRARIES = ("torch", "_operator", "operator", "math", "builtins")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def example(node: fx.Node) -> Any:
    """Gives the fake value that Dynamo recorded for the node."""
    return node.meta.get("example_value")


class Effects(fx.Interpreter):
    """Finds which values share memory, which memory is written, and which nodes must keep their order.

    Dynamo's own examples cannot tell: some are copies where eager PyTorch gives the very input, and an
    operation such as `transpose_` changes the examples of the nodes before it.
    """

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.ordered: set[fx.Node] = set()  # These are neither moved, dropped nor compiled.
        self.changes_layout = False  # Whether a tensor gets another shape or storage in place.
        self._written: set[int] = set()
        self._owners: dict[int, fx.Node] = {}  # by storage: the node that made it, or privately wrote it
        self._views: set[fx.Node] = set()
        with _disable_current_modes(), torch._guards.tracing(None), FakeTensorMode(shape_env=ShapeEnv()):
            self.run(*map(_fresh, inputs), enable_io_processing=False)
        self._returned = self._storages_of(*module.graph.output_node().all_input_nodes)

    def is_written(self, node: fx.Node) -> bool:
        return not self._written.isdisjoint(self._storages_of(node))

    def is_exposed_view(self, node: fx.Node) -> bool:
        """Says whether a node shares an earlier one's memory, which the graph or its caller may write to."""
        return node in self._views and bool(self._storages_of(node) & (self._written | self._returned))

    def run_node(self, node: fx.Node) -> Any:
        if node.op.startswith("call"):
            value = self._call(node)
        else:
            value = super().run_node(node)
            self.ordered |= {node} if node.op == "output" else set()
        for storage in _storages(value):
            if self._owners.setdefault(storage, node) is not node:
                self._views.add(node)
        return value

    def _call(self, node: fx.Node) -> Any:
        given = _tensors([self.env[source] for source in node.all_input_nodes])
        results, layouts = leaves(example(node)), list(map(_layout, given))
        recorder, is_known = _Recorder(), _is_library_call(node)
        try:
            with recorder:
                # A call with no tensor in or out may change a setting of the process.
                is_safe = given or _tensors(results) or node.target in _AUTOCAST
                is_number = isinstance(example(node), _SYMBOLS)
                value = super().run_node(node) if is_safe and not is_number else _fresh(example(node))
        except Exception:  # Anything may refuse fake tensors. It then counts as writing all that it gets.
            value, is_known = _fresh(example(node)), False
        self.changes_layout |= layouts != list(map(_layout, given))
        written = _storages(given) & recorder.written if is_known else _storages(given)
        gives_values = all(isinstance(each, (Tensor, int, float, *_SYMBOLS)) for each in results)
        is_pure = is_known and gives_values and not recorder.has_other_effects
        if not (is_pure and self._is_private(written, node)) and node.target not in _IDLE:
            self.ordered.add(node)
            self._written |= written
        else:
            self._owners |= dict.fromkeys(written, node)
        return value

    def _is_private(self, written: set[int], writer: fx.Node) -> bool:
        """Says whether only the writer's own result can show the write, as with `layer(x).relu_()`."""
        return all(
            owner.op.startswith("call") and owner not in self.ordered and list(owner.users) == [writer]
            for owner in map(self._owners.__getitem__, written)
        )

    def _storages_of(self, *nodes: fx.Node) -> set[int]:
        return _storages([self.env.get(node) for node in nodes])


class _Recorder(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Notes what the schemas and tags of the operators that run say about their effects."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.written: set[int] = set()
        self.has_other_effects = False
        self._targets: list[Any] = []  # Kept alive, so that no other storage gets the address of one.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE):
            with self:  # In inference mode, these arrive whole.
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        defaults = {formal.name: formal.default_value for formal in op._schema.arguments}
        given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        # This also knows of writes that depend on a flag, as to a batch norm's running statistics.
        schema = torch._C._SchemaInfo(op._schema)
        schema.add_argument_values({name: value for name, value in given.items() if isinstance(value, bool)})
        self._targets += [value for name, value in given.items() if schema.is_mutable(name)]
        self.written = _storages(self._targets)
        draws = torch.Tag.nondeterministic_seeded in op.tags and given.get("dropout_p") != 0
        self.has_other_effects |= draws or (op.namespace not in ("aten", "prim") and op is not BLOCK)
        return op(*args, **kwargs)


def _is_library_call(node: fx.Node) -> bool:
    home = str(getattr(node.target, "__module__", "")).partition(".")[0]
    return node.op == "call_method" or home in _LIBRARIES


def _fresh(value: Any) -> Any:
    """Makes a like value, with plain sizes and memory of its own. None stands for an unusual tensor."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, _SYMBOLS):
            return 2 if leaf.node.hint is None else leaf.node.hint  # PyTorch treats 0 and 1 specially.
        if not isinstance(leaf, Tensor):
            return leaf
        if leaf.layout != torch.strided or leaf.is_nested or leaf.is_quantized:
            return None
        shape, strides = list(map(convert, leaf.shape)), list(map(convert, leaf.stride()))
        return torch.empty_strided(shape, strides, dtype=leaf.dtype, device=leaf.device)

    return torch.Size(map(convert, value)) if isinstance(value, torch.Size) else tree_map(convert, value)


def _tensors(value: Any) -> list[Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, Tensor) and torch._C._has_storage(each)]


def _storages(value: Any) -> set[int]:
    return {each.untyped_storage()._cdata for each in _tensors(value)}


def _layout(tensor: Tensor) -> object:
    geometry = str((tensor.shape, tensor.stride(), tensor.storage_offset()))
    return geometry, _storages(tensor), tensor.requires_grad
