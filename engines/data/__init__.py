"""Datasets, the order of their examples, and how a global batch is divided into micro-batches."""

IGNORE_INDEX = -100
"""The label of a position that is not trained on, as in PyTorch and transformers."""
