"""The ranks of a run: how they find each other and stay in agreement."""
