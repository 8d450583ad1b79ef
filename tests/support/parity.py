"""The run of a tiny language model that the parity tests compare with plain PyTorch."""

import torch

import engines
from engines.objectives.causal_lm.objective import CausalLM
from tests.support import tiny
from tests.support.layouts import train_on

# Adam would hide a constant error in the gradient's scale, so most cases use SGD.
LR = 0.1
PLAIN = {"optim": "sgd", "learning_rate": LR, "lr_scheduler_type": "constant", "shuffle": False, "save_steps": 0}
PLAIN |= {"global_batch_size": 4, "num_train_epochs": 2, "max_grad_norm": 0, "max_tokens_per_microbatch": 40}
# Three steps, the last of them short: enough wherever the turn from one epoch to the next is not the subject.
ONE_EPOCH = {"num_train_epochs": 1}
PACKED = {"packing": True, "fused_loss": True}
PADDED = {"packing": False, "fused_loss": False}


def trained(layout, name, count, folder, settings):
    result = train_on(layout, name, tiny.rows(count), output_dir=folder, **PLAIN | settings)
    return result.history, result.model.state_dict()


def prepared(model, loss_fn=None, **settings):
    objective = CausalLM(loss_fn)
    return objective, objective.prepare(model, engines.Settings(**settings), torch.device("cpu"), has_collator=False)
