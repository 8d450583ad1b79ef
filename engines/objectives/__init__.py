"""What is minimised and measured."""
