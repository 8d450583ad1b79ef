"""A kit that tests and times ds-finetune on a GPU machine with no network. docs/gpu.md describes it."""
