"""The examples of the question answering job."""
