"""The tagging job's examples: from words with tags, or texts with spans, to windows of tokens."""
