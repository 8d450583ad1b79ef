"""The strategies, which choose how a model is placed on the ranks, and their backends, which run the steps."""
