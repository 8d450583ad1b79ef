"""Fused versions of a model's common layers, which replace them while a step runs.

Two kinds of test guard them. A *trial* (trials.py) runs one kernel on the device against a reference. A *check*
(objectives/fast_paths.py) runs a fast path on a *probe model* (probe.py), a cheap copy of the model.
"""
