"""Saving, finding and restoring checkpoints. docs/checkpoint-format.md describes the files."""
