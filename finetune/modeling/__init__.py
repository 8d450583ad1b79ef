"""From a model's name to a tokenizer and a source of weights."""
