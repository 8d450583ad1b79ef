"""Reads what an adapter's folder records about its base model, without importing peft."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engines.errors import UsageError
from engines.models.hub import ModelFiles
from engines.storage.manifest import is_unlisted
from engines.system.nesting import load_json

CONFIG_FILE = "adapter_config.json"
BASE_FILE = "base_model.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# Keys of the base model's file.
ASKED_TARGETS, QUANTISED_EXPERTS = "asked_targets", "quantised_experts"
CONTEXT_EXTENSION, FOUR_BIT_FORMAT = "context_extension", "four_bit_format"


@dataclass(frozen=True)
class AdapterRecords:
    config: dict[str, Any]
    base_record: dict[str, Any]
    """What PEFT's config has no field for: `bits`, `vocab_size`, `fingerprint`. Empty if another tool saved it."""

    @classmethod
    def read(cls, path: Path) -> "AdapterRecords | None":
        if not (path / CONFIG_FILE).is_file() or is_unlisted(path / CONFIG_FILE):
            return None
        return cls(_read(path / CONFIG_FILE), _read(path / BASE_FILE) if (path / BASE_FILE).is_file() else {})

    @property
    def bits(self) -> int | None:
        return self.base_record.get("bits")

    @property
    def four_bit(self) -> dict[str, Any]:
        """The fields of its `FourBitFormat`. Empty if it has other bits, or is from a release with only one format."""
        return self.base_record.get(FOUR_BIT_FORMAT, {})

    @property
    def asked_targets(self) -> list[str] | None:
        """The names given to --lora_target_modules. The first release did not record them."""
        return self.base_record.get(ASKED_TARGETS)

    @property
    def base_class(self) -> str:
        """The class that it was trained on. peft records that only if it has no task type for it."""
        return (self.config.get("auto_mapping") or {}).get("base_model_class", "")

    @property
    def trained_token_ids(self) -> set[int]:
        """The tokens whose embedding rows are trained individually."""
        given = self.config.get("trainable_token_indices") or self.config.get("token_indices") or []
        if isinstance(given, dict):
            return {token for ids in given.values() for token in ids}
        return set(given)

    def skips_experts(self, bits: int | None) -> bool:
        """Whether the adapter was trained at `bits` with unquantised experts, as in the first release."""
        return bits is not None and bits == self.bits and not self.base_record.get(QUANTISED_EXPERTS)


@dataclass(frozen=True)
class AdapterFolder(AdapterRecords):
    path: Path
    base_name: str
    base_revision: str | None

    @classmethod
    def at(cls, name: str | Path) -> "AdapterFolder | None":
        """Read the adapter in folder `name`. Return None if there is none."""
        path = Path(name)
        if (records := AdapterRecords.read(path)) is None:
            return None
        base = records.config.get("base_model_name_or_path")
        if not base or (Path(base).is_absolute() and not Path(base).is_dir()):
            reason = f"its base model, {base}, is not there" if base else "it names no base model"
            raise UsageError(
                f"{path} holds an adapter, but {reason}. Set base_model_name_or_path in its {CONFIG_FILE}."
            )
        if (Path(base) / CONFIG_FILE).is_file():
            raise UsageError(
                f"{path} holds an adapter whose base, {base}, is an adapter too. Set base_model_name_or_path in its "
                f"{CONFIG_FILE} to a full model."
            )
        return cls(records.config, records.base_record, path, base, records.config.get("revision"))


def refuse_hub_adapter(name: str, files: ModelFiles, marker: str = CONFIG_FILE) -> None:
    """Refuse a repository on the hub that has the file `marker`, since adapters are read only from folders."""
    if not Path(name).is_dir() and files.fetch(marker):
        raise UsageError(
            f"{name} is an adapter on the hub, and adapters are read from folders. Download it with `hf download "
            f"{name} --local-dir FOLDER`, and name that folder."
        )


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(load_json(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(f"{path} cannot be read: {error}.") from error
