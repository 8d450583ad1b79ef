"""From rows to a sequence classifier's examples: one text or a pair, and a label."""
