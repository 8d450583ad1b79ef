"""The independent side of the adapter tests: plain peft and transformers, with nothing from `engines`."""

import bitsandbytes.functional as bnb
import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

IDS = torch.tensor([[5, 200, 17, 257, 258, 9, 256, 31]])


def base_model(folder, bits=None, **keywords):
    nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": torch.float32}
    if bits:
        config = BitsAndBytesConfig(load_in_4bit=True, **nf4) if bits == 4 else BitsAndBytesConfig(load_in_8bit=True)
        keywords |= {"quantization_config": config, "device_map": {"": "cpu"}}
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **keywords)
    for module in model.modules():
        # On a CPU with bf16, bitsandbytes would compute in bf16 in evaluation.
        vars(module)["support_avx512bf16_for_cpu"] = False
    return model


def rounded_base(base, bits, quant_type="nf4", double_quant=True):
    """In fp32, with the values that bitsandbytes' formats give back."""
    model = base_model(base)
    for name, parameter in model.named_parameters() if bits else ():
        is_layer = type(model.get_submodule(name.rpartition(".")[0])) is torch.nn.Linear and "lm_head" not in name
        if parameter.ndim == 3 or (is_layer and parameter.ndim == 2):
            rows = parameter.data.flatten(0, -2)
            if bits == 4:
                packed = bnb.quantize_4bit(rows, compress_statistics=double_quant, quant_type=quant_type)
                rows = bnb.dequantize_4bit(*packed)
            else:
                rows = bnb.int8_vectorwise_dequant(*bnb.int8_vectorwise_quant(rows.half())[:2])
            parameter.data = rows.view(parameter.shape)
    return model


def adapted(base, adapter, bits=None):
    return PeftModel.from_pretrained(base_model(base, bits), adapter, is_trainable=True, torch_device="cpu")


def adapter_weights(model):
    return get_peft_model_state_dict(model, save_embedding_layers=False)


def saved_weights(folder):
    return load_file(folder / "adapter_model.safetensors")


def logits(model, ids=IDS):
    with torch.no_grad():
        return model.eval()(input_ids=ids).logits
