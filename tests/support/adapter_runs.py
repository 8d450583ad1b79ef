"""The run of a tiny model with LoRA that the parity tests compare with plain peft."""

import engines
from engines.models.adapters.lora import Lora
from engines.models.adapters.source import Adapted
from tests.support import tiny
from tests.support.layouts import train_on

LR = 0.1
PLAIN = {"optim": "sgd", "learning_rate": LR, "lr_scheduler_type": "constant", "shuffle": False, "save_steps": 0}
PLAIN |= {"global_batch_size": 4, "num_train_epochs": 1, "max_grad_norm": 0, "max_tokens_per_microbatch": 40}
ROWS = tiny.rows(10)


def trained(layout, base, folder, lora, bits, settings):
    source = Adapted(engines.Pretrained(base), Lora(r=4, lora_alpha=16, **lora), bits)
    result = train_on(layout, source, ROWS, output_dir=folder, **PLAIN | settings)
    return result.history, result.metrics
