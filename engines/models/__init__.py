"""Loading a model's weights, and the formats in which a folder stores them."""
