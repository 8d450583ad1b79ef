"""This product's speed and memory, beside its peers'."""
