"""A saved adapter, and the checks that it fits its base model."""

import dataclasses
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftConfig
from torch import Tensor

from engines.errors import UsageError
from engines.models import bottleneck
from engines.models.adapters import peft_adapter
from engines.models.adapters.folder import BASE_FILE, CONFIG_FILE, WEIGHT_FILES, AdapterFolder
from engines.models.formats import named_tensors
from engines.models.source import ModelHandle
from engines.models.weight_files import WeightFiles
from engines.storage.manifest import check_weights

logger = logging.getLogger(__name__)

_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_PLAIN_LORA_FIELDS = {
    *(field.name for field in dataclasses.fields(PeftConfig)),
    *("r", "lora_alpha", "lora_dropout", "rank_pattern", "alpha_pattern"),
    *("use_dora", "use_rslora", "bias", "lora_bias"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying", "fan_in_fan_out"),
    *("init_lora_weights", "eva_config"),
}


def is_plain_lora(config: Any) -> bool:
    """Whether an adapter can be set up without weights. Other kinds may read or change the base model's weights."""
    if type(config) is not LoraConfig or config.init_lora_weights not in _INITS_THAT_KEEP_THE_BASE:
        return False
    defaults = LoraConfig()
    others = {field.name for field in dataclasses.fields(defaults)} - _PLAIN_LORA_FIELDS
    return all(getattr(config, name) in (getattr(defaults, name), None) for name in others)


class SavedAdapter:
    def __init__(self, path: Path, *, is_merging: bool = False) -> None:
        self._is_merging = is_merging
        check_weights(path)
        folder = AdapterFolder.at(path)
        files = WeightFiles.in_folder(path, *WEIGHT_FILES, bottleneck.STEM_PREFIX + WEIGHT_FILES[0])
        if folder is None or files is None:
            raise UsageError(f"{path} has no {WEIGHT_FILES[0]}. Name a finished run, or a checkpoint.")
        self.path, self.folder, self._files = path, folder, files
        self.bits = folder.bits
        try:
            self.config: Any = PeftConfig.from_pretrained(str(path))
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"{path / CONFIG_FILE} is not a valid PEFT config: {error}.") from error

    @property
    def depends_on_position(self) -> bool:
        """Whether it adds tokens before each row, or is active only after certain tokens of a row."""
        return self.config.is_prompt_learning or bool(getattr(self.config, "alora_invocation_tokens", None))

    def fingerprint(self) -> str:
        return self._files.fingerprint()

    def check_base(self, base: ModelHandle) -> None:
        recorded, found = self.folder.base_record.get("fingerprint"), base.reference().get("fingerprint")
        if recorded and found and recorded != found:
            raise UsageError(
                f"{self.path} was trained on other weights than {self.folder.base_name} now holds. Set "
                f"base_model_name_or_path in its {CONFIG_FILE} to the right model; or, to use this one all the same, "
                f'remove "fingerprint" from its {BASE_FILE}.'
            )

    def tensors_for(self, model: Any) -> dict[str, Tensor]:
        """Return the memory-mapped tensors by the adapted model's names. Refuse any that does not fit the model."""
        loaded, tensors = self._by_models_names(model), named_tensors(model)
        if unexpected := loaded.keys() - tensors.keys():
            # With the embeddings, peft saves second copies under keys that it never reads.
            unexpected -= peft_adapter.stored_tensors(model, save_embedding_layers=True).keys()
        if unexpected:
            kind = type(model.get_base_model()).__name__
            raise UsageError(f"{self.path} holds {min(unexpected)}, which a {kind} has no place for.")
        supplied = {name: loaded[name] for name in loaded if name in tensors and not peft_adapter.is_replaced(name)}
        for name, tensor in supplied.items():
            if tensor.shape != tensors[name].shape:
                raise UsageError(
                    f"{self.path}: the adapter's {peft_adapter.base_name(name)} is {tuple(tensor.shape)}, but "
                    f"{tuple(tensors[name].shape)} is needed. {self._remedy}"
                )
        return supplied

    def check_complete(self, missing: Collection[str], supplied: Collection[str]) -> None:
        """Refuse missing tensors, except entire layers: a later peft may target some that an earlier one did not."""
        layers = {added[0] for added in map(peft_adapter.added_tensor, supplied) if added}
        for name in missing:
            added = peft_adapter.added_tensor(name)
            if self.folder.base_record or added is None or added[0] in layers or not layers:
                raise UsageError(f"{self.path} lacks {len(missing)} of the model's tensors, such as {name}.")
        if missing:
            message = "%s lacks %d of the tensors that its config asks for, such as %s. They start anew, as in peft."
            logger.warning(message, self.path, len(missing), next(iter(missing)))

    def unsaved_tensors(self, base: ModelHandle, supplied: Mapping[str, Tensor]) -> list[str]:
        """Return the tensors that the base model lacks and plain peft did not save, such as new rows or a pooler."""
        originals = named_tensors(base.model)
        new_rows: list[str] = []
        drawn: list[str] = []
        has_its_head = any(peft_adapter.is_in_classifier(peft_adapter.base_name(name)) for name in supplied)
        held = {id(originals.get(peft_adapter.base_name(name))) for name in supplied}
        for name, stored_rows in base.new_parameters().items():
            has_its_rows = stored_rows and self.folder.trained_token_ids.issuperset(
                range(stored_rows, len(originals[name]))
            )
            if id(originals[name]) in held or has_its_rows or self._is_new(name):
                continue
            if self.folder.base_record or not (stored_rows or has_its_head):
                raise UsageError(f"neither {self.path} nor its base model has all of {name}. {self._remedy}")
            if stored_rows:
                new_rows.append(name)
            else:
                drawn.append(name)
        if drawn:
            message = "Neither %s nor its base model has %s. As in peft, it is random: train on before you rely on it."
            logger.warning(message, self.path, drawn[0])
        if new_rows:
            message = "%s has no embeddings for its added tokens, so they are the mean of the others%s"
            logger.warning(
                message, self.path, "." if self._is_merging else f", and frozen. To train them: {self._remedy}"
            )
        return new_rows + drawn

    def warn_of_frozen_rows(self, needed: Collection[int]) -> None:
        if frozen := sorted(set(needed) - self.folder.trained_token_ids):
            logger.warning(
                "The base model has not learned token %d, and %s does not train its embedding row by itself. If it "
                "does not train all the embeddings, merge it with `finetune export --merge` and start a new adapter.",
                frozen[0],
                self.path,
            )

    @property
    def _remedy(self) -> str:
        if self._is_merging:
            return (
                f"Set base_model_name_or_path in its {CONFIG_FILE} to the model that it was trained on. If that was "
                "changed after loading, save the changed model and name its folder there."
            )
        return f"Merge it first (finetune export {self.path} --merge --output_dir OUT), and name that folder."

    def _is_new(self, name: str) -> bool:
        """Whether a tensor is meant to start from random values."""
        return False

    def _stored(self) -> Mapping[str, Tensor]:
        return self._files.read_all()

    def _by_models_names(self, model: Any) -> dict[str, Tensor]:
        stored = self._stored()
        if is_plain_lora(self.config):
            tensors = named_tensors(model)
            name_of = {id(tensor): name for name, tensor in tensors.items()}
            stored_by_peft = peft_adapter.stored_tensors(model, save_embedding_layers=False)
            known = {name: name for name in tensors} | {
                key: name_of[id(tensor)] for key, tensor in stored_by_peft.items()
            }
            if stored.keys() <= known.keys():
                return {known[key]: tensor for key, tensor in stored.items()}
        try:
            return peft_adapter.as_peft_would_load(model, stored)
        except KeyError as error:
            raise UsageError(f"{self.path} lacks {error.args[0]}, which its {CONFIG_FILE} asks for.") from error
        except (RuntimeError, ValueError) as error:
            raise UsageError(f"peft cannot load {self.path}: {str(error).splitlines()[0]}") from error
