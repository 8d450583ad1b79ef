"""A masked language model's examples, from any text that a causal one reads."""
