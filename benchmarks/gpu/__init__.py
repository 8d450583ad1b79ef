"""A kit that tests and times this product on a GPU machine with no network. docs/gpu.md describes it."""
