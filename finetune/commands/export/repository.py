"""A model's repository on the Hugging Face hub: the right to write to it, and uploads."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, constants, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from engines.errors import TrainingFailed, UsageError
from engines.storage.run_folder import MODEL_FILES, TOKENIZER_FILES, WEIGHT_PATTERNS
from finetune.jobs.hub_options import RepositoryOptions

_LOG_IN = "Run `hf auth login` or set HF_TOKEN, with a token that may write to it."


@dataclass(frozen=True)
class Repository:
    name: str
    """With its owner."""
    branch: str | None

    @classmethod
    def writable(cls, options: RepositoryOptions) -> "Repository":
        """Create the repository if need be, and make sure that the user's token may write to it."""
        name, api = options.hub_model_id or "", HfApi()
        try:
            validate_repo_id(name)
        except HFValidationError as error:
            raise UsageError(f"{name!r:.200} cannot name a repository. {error} Correct --hub_model_id.") from error
        if constants.HF_HUB_OFFLINE:
            raise UsageError(f"nothing can be uploaded to {name} while HF_HUB_OFFLINE is set. Unset it.")
        if get_token() is None:
            raise UsageError(f"uploading to {name} needs a token for the hub. {_LOG_IN}")
        with _explained(UsageError, f"the model could not be uploaded to {name}"):
            if "/" not in name:
                name = f"{api.whoami()['name']}/{name}"
            api.create_repo(name, private=options.hub_private_repo, exist_ok=True)
            api.auth_check(name, write=True)
            if options.hub_private_repo and not api.repo_info(name).private:
                raise UsageError(
                    f"{name} exists and is public, so anyone could download the model. Pass --hub_private_repo false "
                    "if you mean that, or name another --hub_model_id."
                )
            if options.hub_revision is not None:
                api.create_branch(name, branch=options.hub_revision, exist_ok=True)
        return cls(name, options.hub_revision)

    @property
    def url(self) -> str:
        return f"{constants.ENDPOINT}/{self.name}" + (f"/tree/{self.branch}" if self.branch else "")

    def upload(self, folder: Path) -> None:
        """A model replaces the one that is there, whose leftover shards or adapter would be loaded in its place."""
        replaced = [*WEIGHT_PATTERNS, *MODEL_FILES, *TOKENIZER_FILES] if any(folder.glob("*.safetensors")) else []
        with _explained(TrainingFailed, f"the upload to {self.name} failed"):
            api = HfApi()
            there = api.list_repo_files(self.name, revision=self.branch)
            stale = [name for name in there if "/" not in name and any(map(Path(name).match, replaced))]
            api.upload_folder(
                repo_id=self.name,
                folder_path=folder,
                revision=self.branch,
                commit_message="Upload a model trained with ds-finetune",
                delete_patterns=stale or None,
            )


@contextmanager
def _explained(kind: type[Exception], what: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        # huggingface_hub passes on the errors of its HTTP client and of Xet, and wraps some in plain RuntimeErrors.
        refusal = next((each for each in (error, error.__cause__) if isinstance(each, HfHubHTTPError)), None)
        if refusal is None:
            cause = f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
            raise kind(f"{what} at {constants.ENDPOINT} ({cause}).") from error
        status = refusal.response.status_code
        cause = f"HTTP {status}: {refusal.server_message:.200}" if refusal.server_message else f"HTTP {status}"
        raise kind(f"{what} ({cause})." + (f" {_LOG_IN}" if status in (401, 403, 404) else "")) from error
