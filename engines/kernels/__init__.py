"""Leaner versions of a model's common layers, which take their place while a step runs."""
