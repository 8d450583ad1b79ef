"""Text generation, and the metrics that evaluate a model by what it generates."""
