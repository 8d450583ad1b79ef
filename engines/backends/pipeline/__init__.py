"""A model cut into stages by layers."""
