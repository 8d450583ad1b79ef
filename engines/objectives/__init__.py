"""Objectives: the loss that a run minimises, and the metrics that it reports."""
