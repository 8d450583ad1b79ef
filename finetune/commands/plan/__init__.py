"""`finetune plan`: the memory that a run will need, from a config alone, and the layout to choose."""
