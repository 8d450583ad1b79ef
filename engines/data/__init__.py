"""Datasets, the order of their examples, and how a global batch is divided into micro-batches."""

IGNORE_INDEX = -100
"""The label of a position that is not trained on, as in PyTorch and transformers."""

DOCUMENT_LENGTHS = "document_lengths"
"""An optional key of a causal LM's example: the tokens of each of its documents, which do not attend to each other."""
