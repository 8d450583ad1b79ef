"""The token classification job."""
