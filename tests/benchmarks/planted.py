"""Mistakes that a GPU would punish, for the tracer to find. Each is made in a model's last norm."""

import torch


def a_host_tensor(model):
    model.model.norm.register_forward_hook(lambda norm, inputs, output: output + torch.zeros(output.shape[-1]))


def a_read_of_a_value(model):
    model.model.norm.register_forward_hook(lambda norm, inputs, output: output * output.detach().max().item())
