"""The labels of texts and of images."""
