"""The causal language modelling job."""
