"""Puts the adapters that the flags ask for on any job's model."""

import logging
from collections.abc import Collection
from typing import Any

from engines.errors import UsageError
from engines.models.adapters.folder import AdapterFolder
from engines.models.adapters.names import aliases_of, matching
from engines.models.heads import gets_new_head
from engines.models.source import ModelSource
from finetune.modeling.options import AdapterOptions, ModelOptions

logger = logging.getLogger(__name__)

_KEY_OF = {
    "lora_r": "r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "use_dora": "use_dora",
    "use_rslora": "use_rslora",
}
_LIST_KEY_OF = {"lora_target_modules": "target_modules", "lora_modules_to_save": "modules_to_save"}


def with_adapters(
    source: ModelSource,
    options: AdapterOptions,
    *,
    token_ids: Collection[int] = (),
    token_ids_if_blank: Collection[int] = (),
) -> ModelSource:
    """The embeddings of `token_ids` train too, as do those of `token_ids_if_blank` that were never trained.

    Embeddings that the base model lacks always train.
    """
    if source.adapter_folder is not None and (saved := AdapterFolder.at(source.adapter_folder)):
        if not options.use_peft and saved.base_class and gets_new_head(saved, source.handle(seed=0).model):
            return _merged(source, saved)
        _check_same_adapter(saved, options)
        logger.info("%s is an adapter on %s, which stays frozen.", saved.path, saved.base_name)
    if options.four_bit and not options.load_in_4bit:
        logger.info("The --bnb_4bit flags have no effect without --load_in_4bit.")
    if not options.use_peft:
        return source
    # peft takes seconds to import, and only its users should wait for that.
    from engines.models.adapters.lora import Lora
    from engines.models.adapters.source import Adapted

    lora = Lora(
        **{key: getattr(options, flag) for flag, key in _KEY_OF.items()},
        target_modules=_names(options.lora_target_modules),
        modules_to_save=_names(options.lora_modules_to_save),
        token_ids=token_ids,
        token_ids_if_blank=token_ids_if_blank,
    )
    return Adapted(source, lora, options.bits, four_bit=options.four_bit if options.load_in_4bit else {})


def added_token_ids(options: ModelOptions, tokenizer: Any) -> list[int]:
    return tokenizer.convert_tokens_to_ids([*options.added_tokens, *options.added_special_tokens])


def adapters_of(model: ModelOptions, options: AdapterOptions) -> AdapterOptions:
    """Return the adapters that `model` trains with. A saved adapter continues training even without --use_peft."""
    if (saved := AdapterFolder.at(model.model_name_or_path or "")) is None:
        return options
    bits = options.bits or saved.bits
    rank = saved.config.get("r") or options.lora_r
    double_quant = {**saved.four_bit, **options.four_bit}.get("double_quant")
    return AdapterOptions(
        use_peft=True,
        lora_r=rank,
        load_in_4bit=bits == 4,
        load_in_8bit=bits == 8,
        bnb_4bit_use_double_quant=double_quant,
    )


def _merged(source: ModelSource, saved: AdapterFolder) -> ModelSource:
    from engines.models.adapters.merged_source import Merged

    logger.info(
        "%s is a masked language model's adapter. It is merged into %s, and all weights train under a new head. With "
        "--use_peft, only the adapter and the head do.",
        *(saved.path, saved.base_name),
    )
    return Merged(source)


def _check_same_adapter(saved: AdapterFolder, options: AdapterOptions) -> None:
    """A saved adapter continues training unchanged, so refuse a flag that asks for anything else."""
    for flag, origin in options.origins.items():
        value, key = getattr(options, flag), (_KEY_OF | _LIST_KEY_OF).get(flag)
        own = saved.config.get(key) if key else None
        if flag in _LIST_KEY_OF:
            differs = not all(_has_module(saved, key, name) for name in _names(value) if name != "all-linear")
        elif key:
            differs = value != (own or 0)
        else:
            differs = flag == "use_peft" and not value
        if differs:
            held = f"an adapter with {key} {own}" if key else "an adapter"
            raise UsageError(
                f"{origin} is {value}, but {saved.path} holds {held}, which would keep training. Leave the flag out; "
                f"or merge the adapter (finetune export {saved.path} --merge --output_dir OUT) and name that folder."
            )


def _has_module(saved: AdapterFolder, key: Any, suffix: str) -> bool:
    own = saved.config.get(key) or ()
    if isinstance(own, str):
        # A regular expression, which could only be matched against the model's own module names.
        return suffix in own
    if key == "target_modules":
        own = [*own, *(alias for weight in saved.config.get("target_parameters") or () for alias in aliases_of(weight))]
    return bool(matching([suffix], own))


def _names(words: tuple[str, ...]) -> tuple[str, ...]:
    """Other toolkits take these lists with commas."""
    return tuple(name.strip() for word in words for name in word.split(",") if name.strip())
