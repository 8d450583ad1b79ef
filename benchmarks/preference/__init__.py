"""Preference tuning on a CPU, against TRL's DPOTrainer: speed, memory and held-out results."""
