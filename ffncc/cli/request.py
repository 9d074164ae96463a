"""The block or model and the compiler's options, declared once for all the verbs that take them."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ffncc.cli import arguments as a
from ffncc.cli.texts import sample_texts
from ffncc.support.errors import InputError
from ffncc.support.inputs import protect
from ffncc.support.options import Options

if TYPE_CHECKING:
    from ffncc.hosts.text import PaddedBatch
    from ffncc.ir import Graph
    from ffncc.ir.model import Model
    from ffncc.runtime.model import CompiledModel

Command = Callable[..., None]

_RESERVED_POSITIONS = 2  # RoBERTa and its kin count from there.


@dataclass(frozen=True)
class Request:
    """The source and the compiler's options that a command line gave, and what is loaded from them."""

    source: a.Source
    whole: a.Whole = False
    pooling: a.Pooling = None
    layer: a.Layer = None
    stack: a.Stack = None
    revision: a.Revision = None
    backend: a.Backend = None
    target: a.Target = Options.target
    threads: a.Threads = None
    tune: a.Tune = 0
    tolerance: a.OptionalTolerance = None
    quality: a.Quality = None
    min_cosine: a.MinCosine = None
    max_logit_error: a.MaxLogitError = None
    max_kl: a.MaxKl = None
    sample: a.Sample = None
    text: a.Text = None
    gelu: a.Gelu = Options.gelu
    tokens: a.Tokens = None
    arch: a.Arch = None
    remote: a.Remote = None

    @property
    def loaded(self) -> "Graph | Model":
        return self.whole_model if self.whole else self.graph

    @functools.cached_property
    def whole_model(self) -> "Model":
        from ffncc import load_model

        for name in self.changed(Request).keys() & {"layer", "stack", "sample"}:
            raise InputError(f"--{name} is for a block, and not a whole model; leave it out")
        Options.parse(self.changed(Options))
        return load_model(self.source, revision=self.revision, pooling=self.pooling)

    @property
    def is_saved(self) -> bool:
        return Path(self.source).suffix.lower() == ".ffn"

    @property
    def is_saved_model(self) -> bool:
        """Whether the source is a saved whole model. This runs none of its code."""
        from ffncc.runtime.container import reading

        if not self.is_saved:
            return False
        with reading(self.source) as file:
            return "interface" in file.header

    def load_saved(self, *used: str) -> Any:
        """Loads the saved block or model. Of the options, only `threads` and those `used` may be given."""
        from ffncc.runtime.load import load_compiled

        for name in self.changed(Request):
            if name not in ("source", "threads", *used):
                raise InputError(f"{self.source}: is already compiled, so --{name} does not apply to it")
        protect(self.source)
        return load_compiled(self.source, threads=self.threads)

    def saved_model(self, *used: str) -> "CompiledModel":
        if not self.is_saved_model:
            raise InputError(
                f"{self.source}: is one block, so it takes --input; compile a model with --whole"
            )
        model: CompiledModel = self.load_saved("whole", *used)
        return model

    @functools.cached_property
    def graph(self) -> "Graph":
        from ffncc.frontends import load

        if self.pooling:
            raise InputError("--pooling is for a whole model; give it with --whole")
        Options.parse(self.changed(Options))  # A mistyped option should not have to wait for a download.
        return load(self.source, self.layer, self.stack, self.commit)

    @functools.cached_property
    def commit(self) -> str | None:
        """The revision to read. For `text` it is resolved once, so the block, model and tokenizer agree."""
        from ffncc.frontends import source_kind

        if self.text is None or source_kind(self.source, revision=self.revision) != "hub":
            return self.revision
        from ffncc.frontends.checkpoint.hub import Repository
        from ffncc.frontends.wording import blaming

        with blaming(self.source):
            return Repository(self.source, self.revision).revision

    @functools.cached_property
    def model(self) -> Any:
        """The whole transformers model, which `text` is run through."""
        from ffncc.frontends import as_path
        from ffncc.pytorch.planning.capture import open_model

        return open_model(str(as_path(self.source)), self.commit)

    @functools.cached_property
    def batch(self) -> "PaddedBatch | None":
        """The tokens of `text`."""
        if self.text is None or self.whole:
            return None
        from ffncc.frontends import source_kind
        from ffncc.hosts.text import LONGEST, TextSample, open_tokenizer

        if self.sample:
            raise InputError("give --sample or --text, and not both")
        if source_kind(self.source) not in ("hub", "folder"):
            raise InputError(
                f"--text needs a whole model, by its hub id or folder; {self.source} takes --sample"
            )
        text = TextSample.from_file(self.text, open_tokenizer(self.source, self.commit))
        _ = self.graph  # A wrong layer should not have to wait for the whole model.
        positions = getattr(self.model.config.get_text_config(), "max_position_embeddings", None) or 0
        return text.batch(positions - _RESERVED_POSITIONS if positions > 0 else LONGEST)

    def changed(self, kind: type[Any]) -> dict[str, Any]:
        """Those of the dataclass `kind`'s fields that the user set to something other than the default."""
        wanted = {field.name for field in dataclasses.fields(kind)}
        fields = (field for field in dataclasses.fields(self) if field.name in wanted)
        return {f.name: getattr(self, f.name) for f in fields if getattr(self, f.name) != f.default}

    def settings(self) -> dict[str, Any]:
        """Keyword arguments for `compile` and its kin."""
        if self.whole and self.text:
            return self.changed(Options) | {"sample": sample_texts(self.text, self.whole_model.interface)}
        if self.batch:
            from ffncc.pytorch.planning.capture import capture

            rows = capture(self.model, self.graph, self.layer or 0, self.batch)
            return self.changed(Options) | {"sample": rows}
        return self.changed(Options) | ({"sample": a.read_arrays(self.sample)} if self.sample else {})


def takes_request(*omitted: str) -> Callable[[Command], Command]:
    """Show the fields of a command's first parameter, a `Request`, as options of the command."""

    def decorate(command: Command) -> Command:
        shared = [p for p in inspect.signature(Request).parameters.values() if p.name not in omitted]
        own = list(inspect.signature(command).parameters.values())[1:]
        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *shared)]

        @functools.wraps(command)
        def spliced(**values: Any) -> None:
            command(Request(**{p.name: values.pop(p.name) for p in shared}), **values)

        spliced.__annotations__ = {p.name: p.annotation for p in parameters}
        vars(spliced)["__signature__"] = inspect.Signature(parameters)
        return spliced

    return decorate
