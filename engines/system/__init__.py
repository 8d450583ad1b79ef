"""What one process needs of its machine: files, memory, a device, a terminal and random numbers."""
