"""ffncc as a contender. Its stack is built through the public API alone, so another checkout's can be too."""

import shutil
import tempfile
from functools import cached_property
from pathlib import Path

from ffncc.bench.stack import Setup, Stack
from ffncc.bench.variants import variant
from ffncc.compiler.roofline import Roofline, RooflineMeter
from ffncc.ir import Graph
from ffncc.support.options import DEFAULT_TOLERANCE


class FfnccStack(Stack):
    """A stack of blocks that ffncc compiled."""

    def __init__(self, graph: Graph, setup: Setup) -> None:
        super().__init__(graph, setup)
        ffncc, self.version = setup.import_ffncc()
        options = setup.options | {"threads": setup.threads}

        def layer(number: int) -> Graph:
            """Another checkout knows only its own graphs, so it loads them itself."""
            return setup.block.load(ffncc) if setup.checkout and setup.block else variant(graph, number)

        self.first = ffncc.compile(layer(0), **options)
        report = self.first.report
        if options.get("tokens"):
            self.predicted = next((trial.time for trial in report.trials if trial.chosen), None)
        numbers = range(1, setup.layer_count(report.weight_bytes))
        if report.tolerance > DEFAULT_TOLERANCE and report.backend == "tvm":
            # Planning hundreds of layers would take minutes. Each has its own file, in case that is mapped.
            with tempfile.TemporaryDirectory() as folder:
                self.first.save(path := Path(folder, "0.ffn"))
                copies = (shutil.copy(path, path.with_stem(str(number))) for number in numbers)
                others = [ffncc.load_compiled(copy, threads=setup.threads) for copy in copies]
        else:
            others = [ffncc.compile(layer(number), **options | {"tune": 0}) for number in numbers]
        self.layers = [self.first, *others]

    @cached_property
    def roofline_meter(self) -> RooflineMeter:
        roofline_meter: RooflineMeter = self.first.roofline_meter()
        return roofline_meter

    def roof(self, tokens: int, seconds: float) -> Roofline:
        return self.roofline_meter.roofs([tokens], seconds)[0]
