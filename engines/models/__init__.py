"""Where a model's weights come from, and how a folder stores them."""
