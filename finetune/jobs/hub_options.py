"""The flags that upload a model to the Hugging Face hub."""

from dataclasses import dataclass

from engines.options import check_options, option

GROUP = "uploading"


@dataclass(frozen=True, kw_only=True)
class RepositoryOptions:
    hub_model_id: str | None = option(
        None, "The repository on the Hugging Face hub to upload to: NAME in your account, or OWNER/NAME.", group=GROUP
    )
    hub_private_repo: bool = option(
        True, "Create the repository as private, and refuse one that exists and is public.", group=GROUP
    )
    hub_revision: str | None = option(None, "The branch to upload to, created if need be. Default: main.", group=GROUP)

    def __post_init__(self) -> None:
        check_options(self)


@dataclass(frozen=True, kw_only=True)
class UploadOptions(RepositoryOptions):
    push_to_hub: bool = option(
        False,
        "Upload the final model and its card, to --hub_model_id or else to the name of --output_dir. The right to do "
        "so is checked before training.",
        group=GROUP,
    )
