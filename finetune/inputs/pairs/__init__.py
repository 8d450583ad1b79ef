"""From rows of preference data to examples: pairs of answers, labelled answers, or pairs of complete texts."""
