"""Runs the MLPs of a long micro-batch on a tile of tokens at a time."""
