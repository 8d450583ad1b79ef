"""A tiny model of any class, with weights so large that a leak between examples shows in the loss."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from benchmarks.models import classes
from benchmarks.models.configs import BOS, EOS, PAD, WORDS, tiny_config
from benchmarks.models.special_cases import NOISE

LABELS = 4
PROCESSOR_FILE = "preprocessor_config.json"

_MOST_PARAMETERS = 20_000_000
_USUAL_NOISE = 0.12


def tiny_model(class_name: str, **changes: Any) -> Any:
    """`changes` are keywords of the config; those of a sub-config go in a dict under its name."""
    model_class = getattr(transformers, class_name)
    if classes.is_classifier(class_name):
        changes = {"num_labels": LABELS} | changes
    elif hasattr(model_class.config_class, "is_decoder"):
        changes = {"is_decoder": True} | changes
    with torch.device("meta"):
        sizes = model_class(tiny_config(model_class.config_class, **changes)).named_parameters()
    sizes = {name: parameter.numel() for name, parameter in sizes}
    if (size := sum(sizes.values())) > _MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters, most in {max(sizes, key=sizes.__getitem__)}")
    torch.manual_seed(0)
    model = model_class(tiny_config(model_class.config_class, **changes)).float()
    _add_noise(model, NOISE.get(class_name, _USUAL_NOISE))
    return model


def save_tiny_model(class_name: str, folder: Path, **changes: Any) -> Path:
    """Save a tiny model with its tokenizer, as a published model's folder."""
    model = tiny_model(class_name, **changes)
    model.save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    # transformers also lists a few text-only classes as image-text-to-text.
    if classes.is_of_kind(class_name, classes.IMAGE_TEXT_TO_TEXT) and model.config.sub_configs:
        (folder / PROCESSOR_FILE).write_text(json.dumps({"do_resize": True}))
    return folder


def word_tokenizer() -> Any:
    """The word `w17` is token 17. A text is put between the tokens for its start and its end."""
    special = {0: "<unk>", PAD: "<pad>", BOS: "<s>", EOS: "</s>"}
    core = Tokenizer(models.WordLevel({special.get(n, f"w{n}"): n for n in range(WORDS.stop)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", BOS), ("</s>", EOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, unk_token="<unk>", pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


@torch.no_grad()
def _add_noise(model: Any, std: float) -> None:
    """Add noise to the weights, which keeps norms and decay rates near valid values."""
    # A router's bias may be a buffer.
    stored = model.state_dict()
    biases = [buffer for name, buffer in model.named_buffers() if name.endswith("_bias") and name in stored]
    for tensor in (*model.parameters(), *biases):
        if tensor.is_floating_point():
            # Some classes leave a tensor as `torch.empty` made it.
            tensor.masked_fill_(~(tensor.abs() < 1e3), 0)
            tensor.add_(torch.randn_like(tensor), alpha=std)
