"""What a packed kit holds, and where."""

from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class KitFolder:
    path: Path

    @property
    def manifest(self) -> Path:
        return self.path / "kit.json"

    @property
    def wheels(self) -> Path:
        return self.path / "wheels"

    @property
    def tokenizer(self) -> Path:
        return self.path / "tokenizer"

    @property
    def bert(self) -> Path:
        return self.path / "bert"

    @property
    def dolly(self) -> Path:
        return self.path / "data/dolly.json"

    @property
    def mrpc(self) -> Path:
        return self.path / "data/MRPC"
