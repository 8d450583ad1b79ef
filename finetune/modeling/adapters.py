"""Any job's model with the adapters that the flags ask for."""

from collections.abc import Collection

from engines.models.source import ModelSource
from finetune.modeling.options import AdapterOptions


def with_adapters(source: ModelSource, options: AdapterOptions, *, token_ids: Collection[int] = ()) -> ModelSource:
    """`token_ids` are tokens whose embedding rows must train. Rows that the base model lacks always do."""
    if not options.use_peft:
        return source
    # peft takes seconds to import, and only its users should wait for that.
    from engines.models.adapters.lora import Lora
    from engines.models.adapters.source import Adapted

    lora = Lora(
        r=options.lora_r,
        lora_alpha=options.lora_alpha,
        lora_dropout=options.lora_dropout,
        use_dora=options.use_dora,
        use_rslora=options.use_rslora,
        target_modules=_names(options.lora_target_modules),
        modules_to_save=_names(options.lora_modules_to_save),
        token_ids=token_ids,
    )
    return Adapted(source, lora, options.bits)


def _names(words: tuple[str, ...]) -> tuple[str, ...]:
    """Other toolkits take these lists with commas."""
    return tuple(name.strip() for word in words for name in word.split(",") if name.strip())
