"""The preference tuning job."""
