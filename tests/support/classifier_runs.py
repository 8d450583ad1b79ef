"""The run of a tiny classifier that the parity tests compare with plain PyTorch."""

import engines
from tests.support import classifiers
from tests.support.layouts import deepspeed_config

LR = 0.01
PLAIN = {"optim": "sgd", "learning_rate": LR, "lr_scheduler_type": "constant", "shuffle": False, "save_steps": 0}
PLAIN |= {"global_batch_size": 4, "num_train_epochs": 2, "max_grad_norm": 0, "bf16": False}


def trained(layout, model, rows, folder, settings, extras):
    settings = engines.Settings(deepspeed=deepspeed_config(layout), output_dir=folder, **PLAIN | settings)
    result = engines.train_dist(classifiers.classifier(*model), rows, settings, **extras)
    return result.history, result.model.state_dict()
