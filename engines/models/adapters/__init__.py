"""LoRA on a frozen model: what trains, how a folder stores it, and how it is merged back."""
