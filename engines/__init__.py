"""Train any torch model on any dataset."""
