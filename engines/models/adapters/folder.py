"""What an adapter's folder says of the base model that it belongs on. It is read without importing peft."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engines.checkpoint.manifest import is_unlisted
from engines.errors import UsageError
from engines.nesting import load_json

CONFIG_FILE = "adapter_config.json"
BASE_FILE = "base_model.json"


@dataclass(frozen=True)
class AdapterFolder:
    path: Path
    base_name: str
    base_revision: str | None
    config: dict[str, Any]
    base_record: dict[str, Any]
    """What PEFT's config has no place for: `bits`, `vocab_size`, `fingerprint`. Empty if another tool saved it."""

    @classmethod
    def at(cls, name: str | Path) -> "AdapterFolder | None":
        """None if `name` is not a folder with an adapter."""
        path = Path(name)
        if not (path / CONFIG_FILE).is_file() or is_unlisted(path / CONFIG_FILE):
            return None
        config = _read(path / CONFIG_FILE)
        base = config.get("base_model_name_or_path")
        if not base or (Path(base).is_absolute() and not Path(base).is_dir()):
            fault = f"its base model, {base}, is not there" if base else "it names no base model"
            raise UsageError(f"{path} holds an adapter, but {fault}. Set base_model_name_or_path in its {CONFIG_FILE}.")
        if (Path(base) / CONFIG_FILE).is_file():
            raise UsageError(
                f"{path} holds an adapter whose base, {base}, is an adapter too. Set base_model_name_or_path in its "
                f"{CONFIG_FILE} to a whole model."
            )
        record = _read(path / BASE_FILE) if (path / BASE_FILE).is_file() else {}
        return cls(path, base, config.get("revision"), config, record)


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(load_json(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(f"{path} cannot be read: {error}.") from error
