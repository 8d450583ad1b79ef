"""Masked language modelling: which tokens are masked, the loss on them, and filling in masks."""
