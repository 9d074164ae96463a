"""What a race of whole models is asked to do, and the files that it prepares for the peers."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ffncc import cache
from ffncc.bench.race import Contender
from ffncc.frontends import as_path, source_kind
from ffncc.frontends.checkpoint.hub import Repository
from ffncc.frontends.wording import blaming
from ffncc.support.errors import InputError
from ffncc.support.files import make_folder
from ffncc.support.options import DEFAULT_TOLERANCE
from ffncc.support.staging import staging_folder


@dataclass(frozen=True)
class RacedModel:
    """A checkpoint, and the folder that holds the peers' forms of it."""

    name: str
    source: str
    revision: str | None
    folder: Path

    @classmethod
    def find(cls, name: str, revision: str | None, prepared: Path) -> "RacedModel":
        """Other weights get another folder within `prepared`."""
        kind, source = source_kind(name, revision=revision), name
        identity: object
        if kind == "hub":
            with blaming(name):
                identity = revision = Repository(name, revision).revision
        elif kind == "folder" and (as_path(name) / "config.json").is_file():
            source = str(root := as_path(name).resolve())
            files = (path for path in sorted(root.rglob("*")) if path.is_file())
            own = (path for path in files if not path.is_relative_to(prepared.resolve()))
            identity = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in own]
        else:
            raise InputError(f"{name}: --whole needs a transformers model's folder or hub id")
        return cls(name, source, revision, prepared / f"{Path(source).name}-{cache.digest(identity)[:12]}")

    def prepared(self, file: str, key: object, write: Callable[[Path], object]) -> Path:
        """The path of `file`, which `write` makes unless an earlier race did. `key` is what shapes it."""
        home = make_folder(self.folder) / f"{Path(file).stem}-{cache.digest(key)[:12]}"
        if not home.exists():
            with staging_folder(home) as staging:
                (made := staging / "made").mkdir()
                write(made / file)
                made.rename(home)
        return home / file


@dataclass(frozen=True)
class Job:
    """A user's choices. What is None or empty takes the race's default."""

    settings: dict[str, Any]  # for `ffncc.compile` and `ffncc.accelerate`
    threads: int
    rounds: int
    workloads: Sequence[str] = ()
    tokens: Sequence[int] = ()
    names: Sequence[str] | None = None  # of contenders
    baseline: Path | None = None
    llama_cpp: Sequence[Path] = ()

    def options(self, quality: str | None = None) -> dict[str, Any]:
        """Keyword arguments for ffncc: float32, or a quality. A given tolerance stands in for "high"."""
        exact = {name: value for name, value in self.settings.items() if name != "tolerance"}
        if quality == "high" and self.settings["tolerance"] > DEFAULT_TOLERANCE:
            return self.settings
        return exact | ({"quality": quality} if quality else {})

    def chosen_workloads(self, known: Sequence[str]) -> list[str]:
        return [name for name in known if name in self.workloads or not self.workloads]

    def with_baselines(self, contenders: Sequence[Contender]) -> list[Contender]:
        """Adds a copy, from the other checkout, of each of ffncc's contenders."""
        copies = (
            dataclasses.replace(other, name=each.name.replace("ffncc", other.name))
            for each in contenders
            if each.name.startswith("ffncc")
            for other in each.in_checkout(self.baseline)
        )
        return [*contenders, *copies]
