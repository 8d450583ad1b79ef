"""Split training, between an edge, which has the data and runs the loop, and a cloud, which serves its requests."""
