"""The objective of encoder-decoder models."""
