"""From a command line to dataclasses, and back."""
