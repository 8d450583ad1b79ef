"""Attention kernels for packed documents. Each takes and gives tensors of (tokens, heads, head size)."""
