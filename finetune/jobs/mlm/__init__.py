"""The masked language modelling job."""
