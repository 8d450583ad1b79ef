"""The image classification job."""
