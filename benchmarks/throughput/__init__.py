"""Training speed and memory on a CPU, against transformers' Trainer and TRL."""
