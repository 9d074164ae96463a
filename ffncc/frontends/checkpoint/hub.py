"""A repository on the Hugging Face hub, through huggingface_hub's cache, token and progress bars."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from ffncc.frontends.checkpoint.files import ADAPTER, CONFIG, explain_lack
from ffncc.frontends.formats import open_safetensors, safetensors_dtype
from ffncc.frontends.tensors import LazyTensor
from ffncc.ir import Array
from ffncc.support.errors import Error, InputError

# HTTPError belongs to the HTTP library, whose name differs between releases of huggingface_hub.
_NETWORK_FAULTS = (OSError, errors.HTTPError)  # type: ignore[attr-defined]
_DOWNLOAD_FAULTS = (*_NETWORK_FAULTS, ValueError, RuntimeError, errors.SafetensorsParsingError)


class Repository:
    """Every file is asked for by its commit, so all belong together, and the cache's branches stay put."""

    def __init__(self, repo: str, revision: str | None) -> None:
        self.repo, self.branch, self.revision = repo, revision, revision
        self.offline: Exception | None = None  # Why the hub cannot be reached at all.
        self.revision = self._commit()
        self.root = self._download(CONFIG, self.revision).parent
        self._follow_branch()

    def _commit(self) -> str | None:
        with self._fetching(CONFIG):
            try:
                return self._ask(CONFIG).commit_hash or self._cached_commit() or self.branch
            except errors.RevisionNotFoundError:
                raise
            except _NETWORK_FAULTS as error:
                cached = self._cached_commit()
                if isinstance(error, errors.RemoteEntryNotFoundError) or (_is_absence(error) and not cached):
                    raise self.lacking((CONFIG,)) from error
                if cached and not isinstance(error, errors.HfHubHTTPError):
                    self.offline = error
                # With nothing cached there is nothing to lose, and the client tries again or says why not.
                return cached or self._download(CONFIG, self.branch).parent.name

    def _cached_commit(self) -> str | None:
        config = hub.try_to_load_from_cache(self.repo, CONFIG, revision=self.branch)
        return Path(config).parent.name if isinstance(config, str) else None

    def _follow_branch(self) -> None:
        """Offline programs find a commit by its branch, so that moves only to one that has all its files."""
        ref = self.root.parents[1] / "refs" / (self.branch or "main")
        with suppress(OSError, InputError):  # The cache may be read-only.
            earlier = self.root.with_name(ref.read_text().strip()) if ref.is_file() else None
            kept = (path.relative_to(earlier) for path in earlier.rglob("*")) if earlier else ()
            is_behind = self.branch != self.revision and earlier != self.root
            if is_behind and all((self.root / name).exists() for name in kept):
                self._download(CONFIG, self.branch)

    def has(self, name: str) -> bool:
        """Without a network the cache is all there is. Any other failure is no answer."""
        known = hub.try_to_load_from_cache(self.repo, name, revision=self.revision)
        if known is not None or self.offline:
            return isinstance(known, str)
        try:
            self._ask(name)
        except _NETWORK_FAULTS as error:
            if not _is_absence(error):
                raise InputError(
                    f"the hub did not say whether it has {name} ({_cause(error)}); try again, "
                    "or set HF_HUB_OFFLINE=1 to go by the cache alone"
                ) from error
            if isinstance(error, errors.RemoteEntryNotFoundError):
                with suppress(InputError):
                    self._download(name, self.revision)  # It fails, and the cache remembers that.
            return False
        if name == ADAPTER:
            self.path(name)  # So that it is known offline too.
        return True

    def knows(self, name: str) -> bool:
        return (
            not self.offline
            or hub.try_to_load_from_cache(self.repo, name, revision=self.revision) is not None
        )

    def lacking(self, names: tuple[str, ...]) -> Error:
        lack = f"has no {' or '.join(names)}"
        if self.offline:
            return InputError(f"{lack} in the cache, and asking the hub failed ({self.offline})")
        present: list[str] = []
        with suppress(*_DOWNLOAD_FAULTS):
            present = hub.list_repo_files(self.repo, revision=self.revision)
        with suppress(*_NETWORK_FAULTS):  # A mirror may serve files and no lists.
            if not present and self._ask(ADAPTER):
                present = [ADAPTER]
        at = f" at revision {self.branch}" if self.branch else ""
        return explain_lack(names, present) or InputError(f"is not a folder here, and {lack} on the hub{at}")

    def path(self, name: str) -> Path:
        path = self._download(name, self.revision)
        self._follow_branch()
        return path

    def _ask(self, name: str) -> hub.HfFileMetadata:
        return hub.get_hf_file_metadata(hub.hf_hub_url(self.repo, name, revision=self.revision))

    def _download(self, name: str, revision: str | None) -> Path:
        with self._fetching(name):
            return Path(hub.hf_hub_download(self.repo, name, revision=revision))

    def safetensors(self, name: str) -> Mapping[str, LazyTensor]:
        downloaded = cache(lambda: open_safetensors(self.path(name)))

        def read(key: str) -> Array:
            return downloaded()[key].read()

        if isinstance(hub.try_to_load_from_cache(self.repo, name, revision=self.revision), str):
            return downloaded()
        with self._fetching(name):
            header = hub.parse_safetensors_file_metadata(self.repo, name, revision=self.revision)
        return {
            key: LazyTensor(key, tuple(entry.shape), safetensors_dtype(entry.dtype), partial(read, key))
            for key, entry in header.tensors.items()
        }

    @contextmanager
    def _fetching(self, name: str) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except errors.GatedRepoError as error:
            raise InputError("is gated; accept its terms on the hub, then run `hf auth login`") from error
        except errors.RevisionNotFoundError as error:
            raise InputError(f"has no revision {self.revision!r} on the hub") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise InputError(
                "is neither a folder here nor a model on the hub; if it is private, run `hf auth login`"
            ) from error
        except errors.RemoteEntryNotFoundError as error:
            raise InputError(f"has no {name} on the hub") from error
        except _DOWNLOAD_FAULTS as error:
            at = f" at revision {self.revision}" if self.revision else ""
            raise InputError(
                f"is not a folder here, and its {name}{at} is not in the hub's cache "
                f"and could not be downloaded ({_cause(error)})"
            ) from error


def _is_absence(error: Exception) -> bool:
    """A mirror may say that a file is absent with a bare status."""
    is_bare = type(error) is errors.HfHubHTTPError and error.response.status_code == 404
    return is_bare or isinstance(error, errors.RemoteEntryNotFoundError)


def _cause(error: Exception) -> str:
    return str(error.__cause__ or error).partition("\n")[0] or type(error).__name__
