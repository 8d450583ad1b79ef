"""Preference tuning: DPO and its variants, SimPO, ORPO and KTO."""
