"""A tag for each word, as in named entity recognition, and the entities that the tags spell."""
