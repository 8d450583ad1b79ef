"""Which examples make a step, which rank takes each, and how they are grouped into forward passes."""
