"""The question answering job."""
