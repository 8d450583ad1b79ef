"""From class folders and list files to an image model's examples."""
