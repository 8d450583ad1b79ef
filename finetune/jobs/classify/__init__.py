"""The text classification job."""
