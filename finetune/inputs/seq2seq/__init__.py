"""The examples of the sequence-to-sequence job: a source and a target for each row."""
