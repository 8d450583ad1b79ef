"""Builds every text model of the installed transformers tiny, and compares its training with plain PyTorch."""
