"""How a step is run, and where each tensor lives."""
