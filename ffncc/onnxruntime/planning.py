"""Plans a kernel for each partition of an ONNX model, and checks them by the whole model's outputs."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from ffncc.backend import find_backend
from ffncc.compiler.budget.quality import Comparison, Results, judge
from ffncc.compiler.built import Built
from ffncc.frontends.onnx.reader import operator_of
from ffncc.hosts.attention import AttentionDecisions
from ffncc.hosts.budget import HOST_ROUNDING, Outcome, compile_each, judged_by, spend
from ffncc.hosts.partitioner import Partition
from ffncc.hosts.plan import ModelPlan, fingerprints, read_plan
from ffncc.hosts.report import HostReport
from ffncc.hosts.subgraph import Subgraph
from ffncc.hosts.tuning import tune_shapes
from ffncc.onnxruntime.attention import ATTENTION
from ffncc.onnxruntime.diagnosis import diagnose
from ffncc.onnxruntime.library import PartitionCode
from ffncc.onnxruntime.model import SourceModel
from ffncc.onnxruntime.partitioning import partition_model
from ffncc.onnxruntime.rewrite import Rewriter
from ffncc.onnxruntime.sample import Sample, is_decoder
from ffncc.onnxruntime.session import Session, session_options
from ffncc.runtime.compiled import Compiled
from ffncc.support.errors import AccuracyError, UnsupportedError
from ffncc.support.inputs import AnyPath
from ffncc.support.limits import MOST_SHARE, AnswerLimit
from ffncc.support.options import DEFAULT_TOLERANCE, Options

_NO_FLOATS = (onnx.TensorProto.INT64, onnx.TensorProto.BOOL)
_PRODUCTS = ("MatMul", "Gemm", "subgraphs")


class Planner:
    """Chooses and builds the kernels for one ONNX model.

    Its files go in the private `folder`. Without a `sample` it can only read a saved plan.
    """

    def __init__(self, model: SourceModel, sample: Sample | None, options: Options, folder: Path) -> None:
        self.model, self.sample, self.options = model, sample, options
        self.limit = max(options.tolerance, HOST_ROUNDING)
        self.weights = fingerprints(model.contents())
        self.partitioning, self.shapes = partition_model(model)
        if not self.partitioning.partitions:
            left = (f"{name}: {why}" for name, why in self._left().items())
            reasons = sorted(left, key=lambda line: not any(word in line for word in _PRODUCTS))[:3]
            raise UnsupportedError(
                "; ".join(["has no product with a constant matrix in float32 that can be compiled", *reasons])
            )
        decodes = is_decoder(model)
        self.parts = {
            each: Subgraph(each.graph, options.for_block(), decodes=decodes)
            for each in self.partitioning.partitions
        }
        self._kernels: dict[Partition, PartitionCode] = {}  # Those of the last session keep their checksums.
        self.rewriter = Rewriter(model, self.partitioning, folder)

    def read_plan(self, path: AnyPath, settings: Mapping[str, Any]) -> ModelPlan:
        """Opens a saved plan. What the release that wrote it had no kernel for is compiled now."""
        plan = read_plan(path, list(self.parts.values()), self.weights, settings)
        if new := [part for part in self.parts.values() if part.graph.name not in plan.entries]:
            plan.entries.update(ModelPlan.of(compile_each(new), self.weights, self.options).entries)
        attention = self.rewriter.attention
        for name, saved in plan.attention.items():
            if (own := attention.get(name)) and (own.depth, own.width) == (saved.depth, saved.width):
                attention[name] = saved
        return dataclasses.replace(plan, attention=attention)

    def plan(self) -> ModelPlan:
        """Builds every partition, in the fastest formats that the limit and the sample allow."""
        assert self.sample
        parts = list(self.parts.values())
        if not self.options.allows_rounding:
            outcome = compile_each(parts)
        elif self.sample.is_made_up:
            outcome = self._plan_without_sample(compile_each(parts))
        else:
            outcome = self._plan_on_sample(self.sample)
        if self.options.tune:
            tune_shapes(outcome.blocks, self.options.tune)
        plan = ModelPlan.of(outcome, self.weights, self.options)
        return dataclasses.replace(plan, attention=self.rewriter.attention)

    def _compile_exact(self) -> dict[Subgraph, Built]:
        options = dataclasses.replace(self.options.for_block(), tolerance=DEFAULT_TOLERANCE, gelu="auto")
        blocks = compile_each([Subgraph(part.graph, options) for part in self.parts.values()]).blocks
        return dict(zip(self.parts.values(), blocks.values(), strict=True))

    def _plan_without_sample(self, outcome: Outcome) -> Outcome:
        """Keeps kernels that each hold the tolerance, unless the whole model then misses it."""
        assert self.sample
        error = judge(self._run(outcome.blocks), self.sample.expected).error or 0
        if error <= self.limit or self.options.gelu != "auto":
            return outcome
        why = "the whole model would lose more than the tolerance; a sample would let some layers round"
        return Outcome(self._compile_exact(), dict.fromkeys(outcome.blocks, why), outcome.quality)

    def _plan_on_sample(self, sample: Sample) -> Outcome:
        """Records each partition's inputs on the sample, and shares the limit among them."""
        exact = self._compile_exact()
        names = list(dict.fromkeys(value.name for partition in self.parts for value in partition.inputs))
        results, layers, layer = {}, {}, 0  # of each attention
        for step in self.partitioning.steps:
            if isinstance(step, Partition):
                layer += 1
            elif (name := step.node.name) in self.rewriter.attention:
                results[name], layers[name] = step.node.outputs[0].name, layer
        names, sizes = list(dict.fromkeys([*names, *results.values()])), Counter[str]()
        recording = self.session(exact, quiet=True, shown=names)
        for feeds, padding in sample.split.calibration:
            values = dict(zip(names, recording.run(names, feeds), strict=True))
            for partition, part in self.parts.items():
                part.record(*(values[value.name] for value in partition.inputs), padding=padding)
            sizes.update({name: values[result].size for name, result in results.items()})
        del recording, values
        abilities = find_backend(self.options.backend).abilities(self.options)
        attention = AttentionDecisions(self.rewriter.attention, sizes, layers, abilities)

        def install(blocks: Mapping[Subgraph, Built]) -> Callable[[Any], Results]:
            return partial(sample.results, self.session(exact | dict(blocks), quiet=True))

        try:
            return spend(list(exact), sample.split, self.options, sample.original_results, install, attention)
        except AccuracyError as error:
            raise self._failure(str(error)) from error

    def _failure(self, problem: str) -> AccuracyError:
        assert self.sample
        reason = diagnose(self.model, self.shapes, self.partitioning, self.sample, self.limit)
        return AccuracyError(f"{problem}; {reason}")

    def _run(self, blocks: Mapping[Subgraph, Compiled]) -> Results:
        assert self.sample
        return self.sample.results(self.session(blocks, quiet=True))

    def blocks(self, plan: ModelPlan) -> dict[Subgraph, Compiled]:
        return {part: plan.entries[part.graph.name].block for part in self.parts.values()}

    def session(
        self, blocks: Mapping[Subgraph, Compiled], quiet: bool = False, shown: Sequence[str] = ()
    ) -> Session:
        """Opens the model with these kernels. It also gives the values that `shown` names."""
        for partition, part in self.parts.items():
            own, last = PartitionCode.for_this_cpu(part.graph, blocks[part]), self._kernels.get(partition)
            self._kernels[partition] = last if last and last.variants.stored is own.variants.stored else own
        return self.rewriter.session(self._kernels, session_options(self.options.threads, quiet), shown)

    def checked(self, plan: ModelPlan, session: Session) -> ModelPlan:
        """Checks the session that the user gets. Gives the plan with its quality, or raises AccuracyError."""
        assert self.sample
        limit = plan.promise.limit if plan.promise else AnswerLimit("tolerance", self.limit)
        found, expected = (judged_by(limit, r) for r in (self.sample.results(session), self.sample.expected))
        quality = (comparison := Comparison([(found, expected)])).quality()
        planned = plan.promise and plan.promise.steered
        most = max(MOST_SHARE, MOST_SHARE * float(limit.shares(planned))) if planned else MOST_SHARE
        holds = plan.promise and limit.shares(comparison.summary(limit)) <= most
        if not (holds or (quality.error or 0) <= self.limit):
            where = f"the tolerance of {self.options.tolerance:g}" if limit.name == "tolerance" else limit
            raise self._failure(f"the result is past {where}: {quality.describe()}")
        return plan if plan.promise else dataclasses.replace(plan, quality=quality)

    def report(self, plan: ModelPlan) -> HostReport:
        graphs = [partition.graph for partition in self.parts]
        report = plan.report({g.name: plan.replaced(g.name, "partition", g) for g in graphs}, self._left())
        precisions = Counter(kernel.precision for kernel in plan.attention.values())
        return dataclasses.replace(
            report, attention=precisions.total(), attention_precisions=dict(precisions)
        )

    def _left(self) -> dict[str, str]:
        """Gives the report's line for each operator and reason, except for work on shapes and masks."""
        alike = defaultdict(list)
        for operation, reason in self.partitioning.left.items():
            node = operation.node
            is_plumbing = all(self.shapes.types.get(value) in _NO_FLOATS for value in node.outputs)
            if not is_plumbing and operator_of(node) not in (ATTENTION, "Identity"):
                alike[node.op_type, reason].append(operation.name)
        return {
            f"{operator} {names[0]}" + f" and {len(names) - 1} more" * (len(names) > 1): reason
            for (operator, reason), names in alike.items()
        }
