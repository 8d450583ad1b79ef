"""What the data of the jobs on tokens has in common, from a stream of rows to cached splits."""
