"""The reward modelling job."""
