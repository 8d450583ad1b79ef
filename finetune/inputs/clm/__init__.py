"""From rows to a causal language model's examples: token ids, and which of them are trained."""
