"""Training between an edge, which has the data and runs the loop, and a cloud, which does as it is asked."""
