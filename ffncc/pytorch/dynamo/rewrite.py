"""Rewrites a graph from torch.compile, with a call of a kernel in the place of each partition."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, fx

from ffncc.hosts.partitioner import Partition
from ffncc.hosts.report import LOG
from ffncc.pytorch.code.modules import Autocast, Dtypes
from ffncc.pytorch.dynamo.analysis import GraphInfo, leading, name_of, size_of
from ffncc.pytorch.dynamo.effects import example
from ffncc.pytorch.dynamo.joining import JoinedKernel, kernel_for
from ffncc.pytorch.dynamo.partitioning import DynamoSupport, runner_of
from ffncc.pytorch.running.launcher import Launcher
from ffncc.pytorch.running.operators import BLOCK
from ffncc.pytorch.running.runner import Runner
from ffncc.pytorch.watching.conditions import Conditions
from ffncc.pytorch.weights.aliases import is_shared
from ffncc.pytorch.weights.digests import Digest, cached_digest, digest_of
from ffncc.support.errors import Error, OutOfMemoryError, UnsupportedError
from ffncc.support.text import printable

_PRODUCTS = ("linear", "addmm")


class RewrittenGraph:
    """A graph with kernels in it, for one set of weights."""

    def __init__(self, info: GraphInfo, args: Sequence[Any], settings: Mapping[str, Any]) -> None:
        support = DynamoSupport(info, args)
        writer, origins = _Writer(info), set[fx.Node]()
        # Each joined block, with the dtypes of its inputs and the autocast that it was traced under.
        self._blocks: list[tuple[Runner, Dtypes, Autocast]] = []
        partitioning = support.partition()
        for step in partitioning.steps:
            if not isinstance(step, Partition):
                writer.copy(*dict.fromkeys([step.node, *step.outputs]))
                if name_of(step.node) in _PRODUCTS and (reason := partitioning.left.get(step)):
                    _warn_left(f"{step.name}: it {reason}")
            elif joined := _kernel(step, settings):
                writer.call(step, joined)
                origins.update(*map(support.origins_of, step.operations))
                self._blocks += [
                    _block_call(each.node) for each in step.operations if each.node.target is BLOCK
                ]
            else:
                writer.copy(*step.outputs)
        self.run = fx.GraphModule(info.module, writer.graph).forward
        self._numbers = {info.places[n]: args[info.places[n]].item() for n in origins & info.numbers}
        self._places = sorted(info.places[node] for node in origins & info.stored)
        self._digests: list[Digest] = []
        self._conditions = Conditions(each for runner, _, _ in self._blocks for each in runner.conditions)
        self._was_admitted = False
        self._writes_arguments = info.writes_arguments

    def note_weights(self, args: Sequence[Any]) -> bool:
        """Notes the weights' digests, and says whether a call can check them without reading the weights."""
        self._digests = [digest_of(args[place]) for place in self._places]
        return all(cached_digest(args[place]) for place in self._places)

    def holds(self, args: Sequence[Any]) -> bool:
        """Says whether its kernels have these arguments' weights."""
        if any(args[place].item() != number for place, number in self._numbers.items()):
            return False
        return [digest_of(args[place]) for place in self._places] == self._digests

    def may_run(self, args: Sequence[Any]) -> bool:
        """Says whether each joined block would run its kernel now, and no weight can change meanwhile."""
        if self._writes_arguments and self._has_aliased_weight(args):
            return False
        if self._was_admitted and self._conditions.are_untouched():
            return True
        fit = [runner for runner, dtypes, autocast in self._blocks if runner.admit(dtypes, autocast)]
        for runner in fit:
            runner.resume()
        self._was_admitted = len(fit) == len(self._blocks)
        return self._was_admitted

    def _has_aliased_weight(self, args: Sequence[Any]) -> bool:
        is_aliased = any(is_shared(args[place]) or not cached_digest(args[place]) for place in self._places)
        stores = (runner.store for runner, _, _ in self._blocks)
        return is_aliased or any(each.check_aliases() or each.aliased for each in stores)


def _block_call(block: fx.Node) -> tuple[Runner, Dtypes, Autocast]:
    inputs, *_, autocast = cast(Any, block.args)
    return runner_of(block), tuple(example(x).dtype for x in inputs), autocast


def _warn_left(what: str) -> None:
    LOG.warning("%s", printable(f"torch.compile leaves {what}"))


def _kernel(partition: Partition, settings: Mapping[str, Any]) -> JoinedKernel | None:
    try:
        joined = kernel_for(partition.graph, settings)
    except OutOfMemoryError:
        raise
    except Error as error:
        _warn_left(f"the partition from {partition.graph.name}: {error}")
        return None
    form = " ".join(name_of(each.node) for each in partition.operations)
    LOG.info("torch.compile made a kernel from %s on: %s", partition.graph.name, form)
    return joined


class _Writer:
    """Writes the new FX graph, step by step."""

    def __init__(self, info: GraphInfo) -> None:
        self.info, self.graph = info, fx.Graph()
        self.nodes: dict[fx.Node, fx.Node] = {}
        self.copy(*info.places)

    def copy(self, *nodes: fx.Node) -> None:
        """Copies nodes, with whatever they need that is not there yet."""
        for node in nodes:
            if node not in self.nodes:
                self.copy(*node.all_input_nodes)
                self.nodes[node] = self.graph.node_copy(node, self.nodes.__getitem__)

    def call(self, partition: Partition, joined: JoinedKernel) -> None:
        shape = leading(next(iter(partition.inputs)))
        inputs = [
            self._shaped(self.nodes[x], leading(x), shape, tensor.width)
            for x, tensor in partition.inputs.items()
        ]
        results = list(map(example, partition.outputs))
        call = _call(joined, [y.dtype for y in results], any(y.requires_grad for y in results))
        outputs = fx.Proxy(self.graph.call_function(call, tuple(inputs)))
        for place, (y, tensor) in enumerate(partition.outputs.items()):
            rows = self._shaped(outputs[place].node, shape, leading(y), tensor.width)  # type: ignore[index]
            self.nodes[y] = self._laid_out(rows, example(y))

    def _laid_out(self, node: fx.Node, like: Tensor) -> fx.Node:
        """Gives a value the order in memory of `like`, which decides what can be viewed without a copy."""
        strides = [each.node.hint or 0 if isinstance(each, torch.SymInt) else each for each in like.stride()]
        order = sorted(range(like.ndim), key=lambda axis: -strides[axis])
        long = [axis for axis in order if size_of(like.shape[axis]) != 1]
        if long == sorted(long):
            return node
        back = [order.index(axis) for axis in range(like.ndim)]
        return fx.Proxy(node).permute(order).contiguous().permute(back).node

    def _shaped(self, node: fx.Node, shape: Sequence[Any], wanted: Sequence[Any], width: int) -> fx.Node:
        if shape == wanted:
            return node
        known = {size: self.nodes[argument] for size, argument in self.info.sizes.items()}
        sizes = [size if isinstance(size, int) else known.get(size, -1) for size in wanted]
        return self.graph.call_method("reshape", (node, *sizes, width))


def _call(joined: JoinedKernel, dtypes: list[torch.dtype], trains: bool) -> Any:
    launcher = Launcher(joined.block, torch.device("cpu"), joined.block.options.threads)
    launch = functools.partial(launcher.launch_checked, dtypes=dtypes)

    def partition(*inputs: Tensor, kept: JoinedKernel = joined) -> Sequence[Tensor]:
        if trains and torch.is_grad_enabled():
            return _Inference.apply(launch, torch.zeros((), requires_grad=True), *inputs)  # type: ignore[no-any-return,no-untyped-call]
        return launch(inputs)

    return partition


class _Inference(torch.autograd.Function):
    """Puts a kernel's results in autograd's graph, so that a backward pass comes here and raises."""

    @staticmethod
    def forward(ctx: Any, launch: Any, trainable: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(launch(inputs))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise UnsupportedError('backend="ffncc" is for inference, and has no backward pass; train without it')
