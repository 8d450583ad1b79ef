"""Measurements of this product beside its peers."""
