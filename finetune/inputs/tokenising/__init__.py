"""What the data of the clm, dpo and reward jobs has in common, from a stream of rows to cached splits."""
