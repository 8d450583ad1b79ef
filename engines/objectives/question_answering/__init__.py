"""Extractive question answering: the loss, the choice of an answer, and SQuAD's metrics."""
