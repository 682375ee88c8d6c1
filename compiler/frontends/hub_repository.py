"""The files of a model repository on the Hugging Face Hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

import huggingface_hub
from huggingface_hub import errors

from compiler.errors import CompileError, summarize
from compiler.frontends.imported import Request
from sdk.addresses import shown_address
from sdk.full_disk import is_disk_full, write_failure

_ADDRESS = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:@(refs/(?:pr|convert)/[\w-]+|[^/]+))?(?:/(.*))?")


class Repository:
    """`files` lists it. `path` is the file that the address names, if it names one."""

    def __init__(self, address: str, request: Request) -> None:
        parts = _ADDRESS.fullmatch(address)
        if parts is None:
            raise CompileError(
                f"{shown_address(address)!r} is not a Hub address: write hf://owner/name, perhaps "
                "followed by @revision and /path/of/model.onnx."
            )
        self.name, self.path = parts[1], parts[3] or None
        self._revision = unquote(parts[2] or "main")
        self._cached: Path | None = None
        self._say = request.say
        with self._explained():
            self.files = self._list()

    def fetch(self, file: str) -> Path:
        if self._cached:
            return self._cached / file
        with self._explained():
            return Path(huggingface_hub.hf_hub_download(self.name, file, revision=self._revision))

    def _list(self) -> list[str]:
        try:
            revision = None if self._revision == "main" else self._revision
            info = huggingface_hub.HfApi().model_info(self.name, revision=revision)
            return [sibling.rfilename for sibling in info.siblings or ()]
        except (errors.HfHubHTTPError, errors.HFValidationError):
            raise
        except Exception:
            self._cached = self._snapshot()
            if self._cached is None:
                raise
        self._say(f"The Hub cannot be reached: using the copy of {self.name} in its cache.")
        files = (path for path in self._cached.rglob("*") if path.is_file())
        return [path.relative_to(self._cached).as_posix() for path in files]

    def _snapshot(self) -> Path | None:
        try:
            repositories = huggingface_hub.scan_cache_dir().repos
        except errors.CacheNotFound:
            return None
        for repository in repositories:
            if (repository.repo_type, repository.repo_id) == ("model", self.name):
                for revision in repository.revisions:
                    if self._revision in (revision.commit_hash, *revision.refs):
                        return Path(revision.snapshot_path)
        return None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError as error:
            raise CompileError(
                f"The repository {self.name} is gated: accept its terms on the Hub, then log in "
                "with `hf auth login`."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise CompileError(
                f"The repository {self.name} has no revision {self._revision!r}: name a branch, a "
                "tag or a commit."
            ) from error
        except Exception as error:
            if is_disk_full(error):
                reason = write_failure(error, "Free some space, or set HF_HOME to another folder.")
                raise CompileError(f"Cannot store {self.name} in the cache: {reason}") from error
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
                raise CompileError(
                    f"The Hub has no model {self.name} that you may read: check the name, or log "
                    "in with `hf auth login` if it is private."
                ) from error
            raise CompileError(
                f"Cannot download {self.name} from the Hub ({summarize(error)}): check the network "
                "and HF_HUB_OFFLINE, or compile a folder that holds its files."
            ) from error
