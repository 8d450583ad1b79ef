"""Services for a single process: files, memory, the device, the terminal and random numbers."""
