"""The flags that name a model and its tokenizer, and those that put adapters on it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from engines.errors import UsageError
from engines.models.config_file import JOB_RECORD
from engines.options import check_options, option

# The entry of a classifier's config.json that says how its training data was read.
CONFIG_RECORD = JOB_RECORD
# That entry's "objective" in a reward model, which is otherwise like a regressor.
REWARD_OBJECTIVE = "reward"

DtypeName = Literal["float32", "bfloat16", "float16", "fp32", "bf16", "fp16"]


def dtype_named(name: DtypeName) -> Any:
    import torch

    return getattr(torch, {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}.get(name, name))


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    name_flag: ClassVar[str] = "--model_name_or_path"
    """The flag that errors blame for the model's name."""

    model_name_or_path: str | None = option(None, "A model on the Hugging Face hub, or a folder.", group="model")
    model_revision: str | None = option(None, "The branch, tag or commit of a hub model.", group="model")
    tokenizer_name: str | None = option(None, "The tokenizer, if it is not stored with the model.", group="model")
    added_tokens: tuple[str, ...] = option((), "Ordinary tokens to add to the vocabulary.", group="model")
    added_special_tokens: tuple[str, ...] = option((), "Special tokens to add to the vocabulary.", group="model")
    eos_token: str | None = option(
        None,
        "The token that ends a text and stops generation, such as <|im_end|>. Default: the tokenizer's.",
        group="model",
    )
    pad_token: str | None = option(None, "The padding token. Default: the tokenizer's.", group="model")
    attn_implementation: str | None = option(
        None, "The attention implementation, as in transformers: sdpa, eager, flash_attention_2.", group="model"
    )
    cache_dir: str | None = option(
        None, "Where downloads and tokenised data are cached. Default: Hugging Face's cache.", group="model"
    )
    trust_remote_code: bool = option(False, "Run the Python code that comes with a model.", group="model")

    def __post_init__(self) -> None:
        check_options(self)


@dataclass(frozen=True, kw_only=True)
class AdapterOptions:
    use_peft: bool = option(False, "Freeze the model and train LoRA adapters, and any new head.", group="adapters")
    lora_r: int = option(16, "The LoRA rank.", group="adapters", at_least=1, at_most=65_536)
    lora_alpha: int = option(32, "An adapter's output is scaled by lora_alpha / lora_r.", group="adapters", at_least=1)
    lora_dropout: float = option(0.0, "Dropout on an adapter's input.", group="adapters", at_least=0, below=1)
    lora_target_modules: tuple[str, ...] = option(
        (),
        "The layers that get adapters, by name suffix: q_proj v_proj. Default: all-linear, which is every linear layer "
        "outside the head and any vision or audio tower, and an image model's convolutions. gate_proj up_proj "
        "down_proj also adapt the experts of a mixture-of-experts model.",
        group="adapters",
    )
    lora_modules_to_save: tuple[str, ...] = option(
        (), "Modules to train in full and save with the adapters, besides a classifier's head.", group="adapters"
    )
    use_dora: bool = option(False, "DoRA: also train a magnitude for each of a layer's outputs.", group="adapters")
    use_rslora: bool = option(False, "rsLoRA: scale by lora_alpha / sqrt(lora_r).", group="adapters")
    load_in_4bit: bool = option(False, "QLoRA: quantise the frozen layers and experts to 4 bits.", group="adapters")
    load_in_8bit: bool = option(False, "Quantise the frozen layers and experts to 8 bits.", group="adapters")
    bnb_4bit_quant_type: Literal["nf4", "fp4"] | None = option(
        None, "With --load_in_4bit: the data type. Default: nf4, or a saved adapter's own.", group="adapters"
    )
    bnb_4bit_use_double_quant: bool | None = option(
        None,
        "With --load_in_4bit: quantise the blocks' scales too, which saves 0.37 bits a weight. Default: true, or a "
        "saved adapter's own.",
        group="adapters",
        aliases=("use_bnb_nested_quant",),
    )

    origins: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    """Where each flag that was given came from."""

    def __post_init__(self) -> None:
        check_options(self)
        if self.load_in_4bit and self.load_in_8bit:
            raise UsageError("--load_in_4bit and --load_in_8bit are both set. Choose one.")
        if self.use_peft:
            return
        if self.bits:
            raise UsageError(f"--load_in_{self.bits}bit is set, but quantised weights cannot train. Add --use_peft.")
        # TRL's configs list the 4-bit format whether or not they use it.
        unused = [name for name in self.origins if getattr(self, name) and not name.startswith("bnb_4bit_")]
        # `--use_peft false` may switch off the adapters of a YAML file.
        if unused and "use_peft" not in self.origins:
            raise UsageError(f"{self.origins[unused[0]]} is set, but adapters are off. Add --use_peft.")

    @property
    def bits(self) -> int | None:
        return quantisation_bits(self.load_in_4bit, self.load_in_8bit)

    @property
    def four_bit(self) -> dict[str, Any]:
        """The fields of the engine's `FourBitFormat` that were given."""
        given = {"quant_type": self.bnb_4bit_quant_type, "double_quant": self.bnb_4bit_use_double_quant}
        return {name: value for name, value in given.items() if value is not None}


def quantisation_bits(load_in_4bit: bool, load_in_8bit: bool) -> int | None:
    if load_in_4bit:
        return 4
    return 8 if load_in_8bit else None
