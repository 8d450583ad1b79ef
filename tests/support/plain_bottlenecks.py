"""The independent side of the split tests: a classifier with a bottleneck, in plain PyTorch, one example at a time."""

from types import SimpleNamespace

import numpy as np
import torch
from sklearn.decomposition import PCA
from torch import nn


class BottleneckClassifier(nn.Module):
    """`layer` counts from 1. The principal components are those of `rows`."""

    def __init__(self, model, method, layer, rank, rows):
        super().__init__()
        self.model, self.method, self.layer = model, method, layer
        self.is_distilled = model.config.model_type == "distilbert"
        if method == "svd":
            block = self.layers()[layer - 1]
            first = block.ffn.lin1 if self.is_distilled else block.intermediate.dense
            u, sigma, vt = np.linalg.svd(first.weight.detach().double().numpy(), full_matrices=False)
            values = vt[:rank], np.zeros(rank), sigma[:rank], u[:, :rank], first.bias.detach().numpy()
        else:
            outputs = (model(torch.tensor([row["input_ids"]]), output_hidden_states=True) for row in rows)
            pca = PCA(rank).fit(torch.cat([each.hidden_states[layer][0] for each in outputs]).detach().double())
            values = pca.components_, -pca.components_ @ pca.mean_, np.ones(rank), pca.components_.T, pca.mean_
        self.factors = nn.ParameterList(torch.tensor(each.copy(), dtype=torch.float32) for each in values)

    def layers(self):
        return (self.model.base_model.transformer if self.is_distilled else self.model.base_model.encoder).layer

    def through_bottleneck(self, hidden):
        down, down_bias, scale, up, up_bias = self.factors
        return ((hidden @ down.T + down_bias) * scale) @ up.T + up_bias

    def forward(self, input_ids):
        hidden = self.model.base_model.embeddings(input_ids=input_ids)
        for number, block in enumerate(self.layers(), start=1):
            if number != self.layer:
                hidden = block(hidden)
            elif self.method == "pca":
                hidden = self.through_bottleneck(block(hidden))
            elif self.is_distilled:
                attended = block.sa_layer_norm(block.attention(hidden)[0] + hidden)
                hidden = block.output_layer_norm(block.ffn.lin2(nn.functional.gelu(self.through_bottleneck(attended))))
            else:
                inner = nn.functional.gelu(self.through_bottleneck(block.attention(hidden)[0]))
                hidden = block.output.LayerNorm(block.output.dense(inner))
        return SimpleNamespace(logits=self.head(hidden))

    def head(self, hidden):
        model = self.model
        if self.is_distilled:
            return model.classifier(model.pre_classifier(hidden[:, 0]).relu())
        return model.classifier(model.bert.pooler(hidden) if model.config.model_type == "bert" else hidden)
