"""An adapter that a folder holds, and the checks that it fits the model that it is put on."""

import logging
from collections.abc import Collection
from pathlib import Path

from peft import LoraConfig, PeftConfig
from torch import nn

from engines.checkpoint.manifest import check_weights
from engines.errors import UsageError
from engines.models import cut
from engines.models.adapters import peft_adapter
from engines.models.adapters.folder import BASE_FILE, CONFIG_FILE, AdapterFolder
from engines.models.adapters.format import AdapterFormat
from engines.models.formats import named_tensors
from engines.models.source import Blueprint
from engines.models.weight_files import WeightFiles

logger = logging.getLogger(__name__)

_LEAVE_THE_BASE_ALONE = (True, False, "gaussian", "eva", "orthogonal")


class SavedAdapter:
    def __init__(self, path: Path) -> None:
        check_weights(path)
        name = f"{AdapterFormat.stem}.safetensors"
        folder, files = AdapterFolder.at(path), WeightFiles.in_folder(path, name, cut.STEM_PREFIX + name)
        if folder is None or files is None:
            raise UsageError(f"{path} has no {name}. Name a finished run, or a checkpoint.")
        self.path, self._folder, self._files = path, folder, files
        self.bits: int | None = folder.base_record.get("bits")
        try:
            self.config = PeftConfig.from_pretrained(str(path))
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"{path / CONFIG_FILE} is not a sound PEFT config: {error}.") from error
        if type(self.config) is not LoraConfig or self.config.init_lora_weights not in _LEAVE_THE_BASE_ALONE:
            raise UsageError(f"{path} is not a LoRA adapter on an unchanged base. Load it with PEFT's own loader.")

    def names_in(self, model: nn.Module) -> list[str]:
        """The file's keys that are the model's own names for its tensors."""
        return sorted(named_tensors(model).keys() & self._files.keys())

    def check_base(self, base: Blueprint) -> None:
        recorded, found = self._folder.base_record.get("fingerprint"), base.reference().get("fingerprint")
        if recorded and found and recorded != found:
            raise UsageError(
                f"{self.path} was trained on other weights than {self._folder.base_name} now holds. Set "
                f"base_model_name_or_path in its {CONFIG_FILE} to the right model; or, to use this one all the same, "
                f'remove "fingerprint" from its {BASE_FILE}.'
            )

    def check_tensors(self, layout: AdapterFormat, base: Blueprint) -> None:
        """Nothing that was trained may be passed over, and nothing that the base lacks left at random values."""
        if strays := sorted(set(self._files.keys()) - layout.keys()):
            raise UsageError(f"{self.path} holds {strays[0]}, which a {type(base.model).__name__} has no place for.")
        way_out = f"Merge it first (finetune export {self.path} --merge --output_dir OUT), and name that folder."
        if not self._folder.base_record:
            way_out = "Save the config of the model that it was trained on beside it, as config.json."
        tensors = named_tensors(layout.model)
        for name, tensor in layout.read(self.path):
            if tensor.shape != tensors[name].shape:
                raise UsageError(
                    f"{self.path}: the adapter's {peft_adapter.base_name(name)} is {tuple(tensor.shape)}, but "
                    f"{tuple(tensors[name].shape)} is needed. {way_out}"
                )
        supplied, originals = set(map(peft_adapter.base_name, layout.names)), named_tensors(base.model)
        for name, kept in base.new_parameters().items():
            has_its_rows = kept and self._token_ids().issuperset(range(kept, len(originals[name])))
            if name not in supplied and not has_its_rows:
                raise UsageError(f"neither {self.path} nor its base model has all of {name}. {way_out}")

    def warn_of_frozen_rows(self, needed: Collection[int]) -> None:
        if frozen := sorted(set(needed) - self._token_ids()):
            logger.warning(
                "The base model has not learned token %d, and %s does not train its embedding row by itself. If it "
                "does not train the embeddings whole, merge it with `finetune export --merge` and start a new adapter.",
                frozen[0],
                self.path,
            )

    def _token_ids(self) -> set[int]:
        given = self.config.trainable_token_indices or []
        return {token for ids in (given.values() if isinstance(given, dict) else [given]) for token in ids}
