"""The sequence-to-sequence job."""
