"""Tensor parallelism: the ranks of a replica share each layer."""
