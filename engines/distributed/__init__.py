"""The ranks of a run: launch, process groups, the device mesh, and errors and signals that affect all ranks."""
