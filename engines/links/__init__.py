"""Sends activations and their gradients between stages, with optional compression for slow networks."""
