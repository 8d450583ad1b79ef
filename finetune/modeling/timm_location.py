"""Where a timm model is stored: in timm's own registry, on the hub, or in a folder."""

import difflib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import timm
import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError
from torch import nn

from engines.errors import UsageError
from engines.models.hub import explain_hub_errors, model_files
from engines.models.weight_files import WeightFiles
from engines.storage.manifest import check_weights
from engines.system.nesting import refuse_deep_json

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class TimmLocation:
    name: str
    """An absolute folder, `owner/model` on the hub, or `architecture.tag` in the registry."""
    revision: str | None
    cache_dir: str | None

    @classmethod
    def of(cls, name: str, revision: str | None, cache_dir: str | None) -> "TimmLocation":
        """timm's prefixes `hf-hub:` and `local-dir:` are optional in `name`."""
        bare = re.sub(r"^(hf[-_]hub|local[-_]dir):", "", name)
        prefix, folder = name.removesuffix(bare), Path(bare).expanduser()
        is_a_path = prefix.startswith("local") or bare.startswith((".", "/", "~")) or bare.count("/") > 1
        if not prefix.startswith("hf") and (folder / "config.json").is_file():
            refuse_deep_json(folder / "config.json")
            return cls(str(folder.absolute()), None, cache_dir)
        if is_a_path and not prefix.startswith("hf"):
            raise UsageError(f"{name}: {'the folder has no config.json' if folder.is_dir() else 'no such folder'}.")
        if "/" in bare:
            repository, _, pinned = bare.partition("@")
            return cls(repository, revision or pinned or None, cache_dir)
        if not timm.is_model(bare):
            close = difflib.get_close_matches(bare.partition(".")[0], timm.list_models(), n=1)
            advice = f"Did you mean {close[0]}?" if close else "`timm.list_pretrained()` lists those that it has."
            raise UsageError(f"{name} is neither a folder with a config.json nor a model that timm knows. {advice}")
        with _explain_errors(name):
            config = timm.models.get_pretrained_cfg(bare)
        if config is None or not config.has_weights:
            raise UsageError(f"timm has no pretrained weights for {name}. `timm.list_pretrained()` lists those it has.")
        if revision is not None and not config.hf_hub_id:
            raise UsageError(f"--model_revision is set, but {name} is not on the hub.")
        # Keep the tag, since another release of timm may have another default.
        tagged = bare if "." in bare or not config.tag else f"{bare}.{config.tag}"
        return cls(tagged if revision is None else config.hf_hub_id, revision, cache_dir)

    def create(self, *, pretrained: bool, **arguments: int) -> Any:
        with _explain_errors(self.name):
            return self._built(pretrained=pretrained, **arguments)

    def skeleton(self, **arguments: int) -> Any:
        """The model with its parameters on the meta device."""
        with torch.random.fork_rng(devices=[]):
            with _explain_errors(self.name), suppress(RuntimeError), init_empty_weights(include_buffers=False):
                model = self._built(pretrained=False, **arguments)
                if not any(buffer.is_meta for buffer in model.buffers()):
                    return model
            # Swin and a few others compute their buffers on the device that their parameters are on.
            model = self.create(pretrained=False, **arguments)
        for parameter in model.parameters():
            torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad))
        return model

    @cached_property
    def stored(self) -> Any:
        """The skeleton of the model as it is stored."""
        return self.skeleton()

    def folder_config(self) -> dict[str, Any]:
        """All of a folder's config.json, of which timm keeps only the entries that it knows."""
        return json.loads(Path(self.name, "config.json").read_bytes()) if self._is_folder else {}

    def fingerprint(self) -> str:
        """Identify the weights: by their file's contents where it is available, or else by their name."""
        return WeightFiles([self._weights_file]).fingerprint() if self._weights_file else self.name

    def commit(self) -> str | None:
        is_from_the_hub = "/" in self.name and not self._is_folder
        return WeightFiles([self._weights_file]).commit() if is_from_the_hub and self._weights_file else self.revision

    def _built(self, *, pretrained: bool, **arguments: int) -> Any:
        return timm.create_model(self._timm_name, pretrained=pretrained, cache_dir=self.cache_dir, **arguments)

    @property
    def _is_folder(self) -> bool:
        return Path(self.name).is_absolute()

    @property
    def _timm_name(self) -> str:
        if self._is_folder:
            return f"local-dir:{self.name}"
        return f"hf-hub:{self.name}@{self.revision or 'main'}" if "/" in self.name else self.name

    @cached_property
    def _weights_file(self) -> Path | None:
        if self._is_folder:
            check_weights(Path(self.name))
            return next((file for name in _WEIGHTS if (file := Path(self.name, name)).is_file()), None)
        repository = self.name if "/" in self.name else timm.models.get_pretrained_cfg(self.name).hf_hub_id
        if not repository:
            return None
        with (
            _explain_errors(self.name),
            model_files(repository, "timm weights", revision=self.revision, cache_dir=self.cache_dir) as files,
        ):
            path = files.fetch(_WEIGHTS[0])
            if path is None and files.failure is not None:
                # timm may yet find the weights in the cache, under another name. If not, this raises the cause.
                with torch.random.fork_rng(devices=[]):
                    self.create(pretrained=True)
                path = files.fetch(_WEIGHTS[0])
        return path


@contextmanager
def _explain_errors(name: str) -> Iterator[None]:
    try:
        with explain_hub_errors(name):
            yield
    except UsageError:
        raise
    except KeyError as error:
        if error.args != ("architecture",):
            raise
        raise UsageError(f'{name} is not a timm model: its config.json names no "architecture".') from error
    except (AssertionError, OSError, RuntimeError, SafetensorError, ValueError) as error:
        cause = " ".join(" ".join(str(error).strip().splitlines()[:2]).split())[:400] or type(error).__name__
        if isinstance(error, OSError) and not Path(name).is_absolute():
            cause = f"it is not a folder here, and the hub did not serve it. {cause}"
        raise UsageError(f"timm cannot load {name}: {cause}") from error
