"""A graph from torch.compile with kernels in the places of its partitions, for one set of weights."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, fx

from ffncc.hosts.partitioner import Partition
from ffncc.hosts.report import LOG
from ffncc.pytorch.dynamo.cutting import Cutting, runner_of
from ffncc.pytorch.dynamo.effects import example
from ffncc.pytorch.dynamo.joining import JoinedKernel, kernel_for
from ffncc.pytorch.dynamo.survey import Survey, leading, name_of, size_of
from ffncc.pytorch.facts import Facts
from ffncc.pytorch.launcher import Launcher
from ffncc.pytorch.memory import is_shared
from ffncc.pytorch.operators import BLOCK
from ffncc.pytorch.runner import Runner
from ffncc.pytorch.seals import Digest, digest_of, sealed
from ffncc.pytorch.weights import Dtypes
from ffncc.support.errors import Error, OutOfMemoryError, UnsupportedError
from ffncc.support.text import printable

_PRODUCTS = ("linear", "addmm")


class Program:
    def __init__(self, survey: Survey, args: Sequence[Any], settings: Mapping[str, Any]) -> None:
        cutting = Cutting(survey, args)
        writer, origins = _Writer(survey), set[fx.Node]()
        # Each joined block, with the dtypes of its inputs and the autocast that it was traced under.
        self._blocks: list[tuple[Runner, Dtypes, Any]] = []
        cut = cutting.cut()
        for step in cut.steps:
            if not isinstance(step, Partition):
                writer.copy(*dict.fromkeys([step.node, *step.outputs]))
                if name_of(step.node) in _PRODUCTS and step in cut.left:
                    LOG.warning("%s", printable(f"torch.compile leaves {step.name}: it {cut.left[step]}"))
            elif joined := _kernel(step, settings):
                writer.call(step, joined)
                origins.update(*map(cutting.origins_of, step.operations))
                self._blocks += [_use(each.node) for each in step.operations if each.node.target is BLOCK]
            else:
                writer.copy(*step.outputs)
        self.run = fx.GraphModule(survey.module, writer.graph).forward
        self._numbers = {survey.places[n]: args[survey.places[n]].item() for n in origins & survey.numbers}
        self._places = sorted(survey.places[node] for node in origins & survey.stored)
        self._digests: list[Digest] = []
        self._is_usual = Facts(
            fact for block, _, _ in self._blocks for fact in block.conditions
        ).are_untouched
        self._was_usual = False
        self._writes_arguments = survey.writes_arguments

    def seal(self, args: Sequence[Any]) -> bool:
        """Note the weights' values, and say whether a call can check them without reading them."""
        self._digests = [digest_of(args[place]) for place in self._places]
        return all(sealed(args[place]) for place in self._places)

    def holds(self, args: Sequence[Any]) -> bool:
        """Whether its kernels have these arguments' weights."""
        if any(args[place].item() != number for place, number in self._numbers.items()):
            return False
        return [digest_of(args[place]) for place in self._places] == self._digests

    def may_run(self, args: Sequence[Any]) -> bool:
        """Whether each block that it joined would run its kernel now, and no weight can change meanwhile."""
        if self._writes_arguments and self._has_aliased_weight(args):
            return False
        if self._was_usual and self._is_usual():
            return True
        fit = [runner for runner, dtypes, autocast in self._blocks if runner.judge(dtypes, autocast)]
        for runner in fit:
            runner.resume()
        self._was_usual = len(fit) == len(self._blocks)
        return self._was_usual

    def _has_aliased_weight(self, args: Sequence[Any]) -> bool:
        is_aliased = any(is_shared(args[place]) or not sealed(args[place]) for place in self._places)
        return is_aliased or any(
            r.vault.loans and (r.vault.audit() or r.vault.loans) for r, _, _ in self._blocks
        )


def _use(block: fx.Node) -> tuple[Runner, Dtypes, Any]:
    inputs: Any = block.args[0]
    return runner_of(block), tuple(example(x).dtype for x in inputs), block.args[5]


def _kernel(partition: Partition, settings: Mapping[str, Any]) -> JoinedKernel | None:
    try:
        joined = kernel_for(partition.graph, settings)
    except OutOfMemoryError:
        raise
    except Error as error:
        LOG.warning(
            "%s", printable(f"torch.compile leaves the partition from {partition.graph.name}: {error}")
        )
        return None
    form = " ".join(name_of(each.node) for each in partition.operations)
    LOG.info("torch.compile made a kernel from %s on: %s", partition.graph.name, form)
    return joined


class _Writer:
    def __init__(self, survey: Survey) -> None:
        self.survey, self.graph = survey, fx.Graph()
        self.nodes: dict[fx.Node, fx.Node] = {}
        self.copy(*survey.places)

    def copy(self, *nodes: fx.Node) -> None:
        """With whatever they need that is not there yet."""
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
        """With its axes in the same order in memory, which decides what can be viewed without a copy."""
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
        known = {size: self.nodes[argument] for size, argument in self.survey.sizes.items()}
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
    """Its results are in autograd's graph, so that a backward pass comes here and raises."""

    @staticmethod
    def forward(ctx: Any, launch: Any, trainable: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(launch(inputs))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise UnsupportedError('backend="ffncc" is for inference, and has no backward pass; train without it')
